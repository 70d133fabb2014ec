"""Stores tokenized datasets on disk."""
