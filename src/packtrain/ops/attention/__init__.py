"""Causal attention over a token trie."""
