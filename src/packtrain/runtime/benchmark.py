"""Measures the run time of a function and the peak matmul throughput of a device."""

import time
from collections.abc import Callable
from functools import cache, partial

import torch

from packtrain.ops.matmul import apply_weight


def measure_min_seconds(function: Callable[[], object], device: str, budget_seconds: float = 0.1) -> float:
    """Return the minimum duration of `function`, over at least two calls and as many as fit in `budget_seconds`."""
    durations: list[float] = []
    while len(durations) < 2 or sum(durations[1:]) < budget_seconds:
        start_time = time.perf_counter()
        function()
        if device != "cpu":
            torch.accelerator.synchronize(device)
        durations.append(time.perf_counter() - start_time)
    return min(durations)


@cache
def measure_peak_flops(device: str, dtype: torch.dtype, budget_seconds: float = 0.04) -> float:
    """Return the matmul throughput of `device` in FLOP/s.

    The matrices grow only until a product takes a few milliseconds, because an emulated `dtype` can be very slow.
    """
    size = 128
    while True:
        size *= 2
        # A GPU draws less power and runs faster on constant values. These values vary without using the RNG.
        matrix = torch.arange(size * size, device=device).sin().view(size, size).to(dtype)
        run_matmul = partial(apply_weight, matrix, matrix)
        if size >= 4096 or measure_min_seconds(run_matmul, device, 0) > 4e-3:
            return 2 * size**3 / measure_min_seconds(run_matmul, device, budget_seconds)
