"""Selects the device for tests of Triton's kernels: a GPU if there is one, and otherwise the CPU interpreter."""

import pytest
import torch

HAS_GPU = torch.cuda.is_available()
DEVICE = "cuda" if HAS_GPU else "cpu"
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
