"""Helpers that need no torch: logging, hub downloads and process state."""
