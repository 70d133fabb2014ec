"""Resolves a dataset's config to partitions of rows: local files, URLs, the hub and in-memory objects."""
