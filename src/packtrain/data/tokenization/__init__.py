"""Loads the tokenizer and converts parsed examples to token ids."""
