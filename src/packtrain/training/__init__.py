"""Trains a model with a subclass of the Hugging Face Trainer."""
