"""Builds the optimizer."""
