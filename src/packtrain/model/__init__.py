"""Loads a model, adds adapters and patches to it, and computes the log-probabilities of packs."""
