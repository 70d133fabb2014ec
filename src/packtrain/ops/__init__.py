"""Tensor operators. Each has a PyTorch reference, and most have optimized kernels in `triton` or `cpu`."""
