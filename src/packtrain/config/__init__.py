"""Loads a YAML config, validates it and resolves it into a `RunSpec`. Nothing in this package imports torch."""
