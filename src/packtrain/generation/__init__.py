"""Generates completions with a trained model."""
