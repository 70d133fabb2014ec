"""Converts raw rows to cached, tokenized examples with loss masks. This package does not import torch."""
