"""Reads rows from files, with one module per file format."""
