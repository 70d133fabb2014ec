"""Decides when to log, evaluate, save and stop, and measures the speed of training."""
