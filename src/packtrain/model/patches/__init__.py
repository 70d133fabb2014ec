"""Replaces a model's modules with faster equivalents. `registry` lists the patches, and `families` their targets."""
