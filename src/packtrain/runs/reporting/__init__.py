"""Publishes a run: the model card, the HTML report and hub uploads."""
