"""The outputs of training on rank 0: metrics, trackers, progress, profiles and sample completions."""
