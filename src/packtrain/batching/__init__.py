"""Supplies each step's packs to the training loop."""
