"""The state of a run in its output directory: metadata, checkpoints, metrics and the final model."""
