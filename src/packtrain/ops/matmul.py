"""Selects and runs the matrix product of every linear layer.

The selection follows fixed rules instead of autotuning, so that a seed reproduces a run.
"""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from packtrain.ops.dispatch import can_use_avx512_kernel

# torch sends fp32 products to MKL, which leaves AVX-512 unused on AMD processors. oneDNN, which torch bundles too, is
# up to twice as fast there.
_HAS_ONEDNN = torch.backends.mkldnn.is_available()
# If any dimension is smaller than this, packing the matrices costs more than Winograd's product saves.
_MIN_WINOGRAD_SIZE = 32


def multiply_matrices(left: Tensor, right: Tensor) -> Tensor:
    """Return `left @ right` for `left` [m, k] and `right` [k, n]. Call it only outside autograd."""
    if _HAS_ONEDNN and can_use_avx512_kernel("cpu.matmul", left):
        return torch.ops.mkldnn._linear_pointwise(left, right.T, None, "none", [], "")
    return left @ right


class LowRankUpdate(NamedTuple):
    """The term `lora_hidden @ up`, where `lora_hidden = source @ down`. If `up` is None, no term is added."""

    source: Tensor
    down: Tensor
    up: Tensor | None


def apply_weight(rows: Tensor, weight: Tensor, low_rank: LowRankUpdate | None = None) -> tuple[Tensor, Tensor | None]:
    """Return `rows @ weight` plus the `low_rank` term, and that term's `lora_hidden`.

    The rounding error can be proportional to a row's norm times a column's norm. Use `multiply_matrices` for sums over
    tokens, whose terms differ by orders of magnitude.
    """
    if (
        can_use_avx512_kernel("cpu.matmul", rows)
        and min(len(rows), *weight.shape) >= _MIN_WINOGRAD_SIZE
        and _has_dedicated_adders()
    ):
        from packtrain.ops.cpu.winograd import compute_winograd_product

        out, lora_hidden = compute_winograd_product(rows, weight, low_rank)
        return out, (lora_hidden if low_rank else None)
    if not low_rank:
        return multiply_matrices(rows, weight), None
    out = multiply_matrices(rows, weight)
    lora_hidden = multiply_matrices(low_rank.source, low_rank.down)
    if low_rank.up is not None:
        out.addmm_(lora_hidden, low_rank.up)
    return out, lora_hidden


@cache
def _has_dedicated_adders() -> bool:
    """Return whether the CPU is an AMD Zen, which can issue two vector additions alongside two multiply-adds."""
    from packtrain.ops.cpu.jit import CPU_NAME

    return CPU_NAME.startswith("znver")


def get_compute_dtype(activations: Tensor) -> torch.dtype:
    """Return the dtype of matrix products: the autocast dtype if enabled, or else that of `activations`."""
    device_type = activations.device.type
    return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else activations.dtype
