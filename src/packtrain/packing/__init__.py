"""Packs examples into rows and steps, and converts each step to token tries. It depends only on numpy."""
