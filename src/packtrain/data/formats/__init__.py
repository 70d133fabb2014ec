"""Parses rows into text or tokens with a loss mask, with one class per row format."""
