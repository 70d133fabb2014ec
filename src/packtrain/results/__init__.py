"""Loads a trained model for evaluation, export and inference."""
