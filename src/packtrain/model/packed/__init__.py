"""Runs a transformers model on a pack, and verifies that the result matches the stock model."""
