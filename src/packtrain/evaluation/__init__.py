"""Evaluates a model on evaluation datasets."""
