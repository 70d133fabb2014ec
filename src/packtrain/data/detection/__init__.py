"""Detects a dataset's row format, and writes the starter config of `packtrain init`."""
