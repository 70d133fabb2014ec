"""Normalizes chat messages and renders them with a chat template."""
