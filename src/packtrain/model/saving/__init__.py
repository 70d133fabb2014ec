"""Saves configs and tokenizers so that other libraries and versions load them."""
