"""Computes one step's gradient within the device's memory."""
