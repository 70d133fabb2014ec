"""Applies dropout from a hash of each element's index, so that the mask is never stored.

Sampling a mask with torch's CPU generator is much slower.
"""

import torch
from torch import Tensor

from packtrain.ops.cpu.launch import run_tasks
from packtrain.ops.cpu.simd import VECTOR_WIDTH
from packtrain.ops.cpu.tracing import Array, Value, emit_task_range, get_lane_indices, select_value

_CHUNK_ELEMENTS = 1 << 16


@torch.library.custom_op("packtrain::drop", mutates_args=())
def apply_dropout(values: Tensor, seeds: Tensor, rate: float) -> Tensor:
    """Return `values` with each element zeroed with probability `rate`. The two 32-bit `seeds` determine the mask."""
    out = values.new_empty(values.shape)
    flat_views = out.view(-1), values.contiguous().view(-1)
    run_tasks(_dropout_kernel, -(-values.numel() // _CHUNK_ELEMENTS), *flat_views, *seeds.tolist(), int(rate * 2**32))
    return out


apply_dropout.register_fake(lambda values, *_: values.new_empty(values.shape))


def _dropout_kernel(
    task: Value, out: Array, values: Array, first_seed: Value, second_seed: Value, threshold: Value
) -> None:
    (end,) = values.shape
    for start in emit_task_range(task, _CHUNK_ELEMENTS, end, VECTOR_WIDTH):
        # This is MurmurHash3's finalizer, with a seed mixed into each round.
        hashes = get_lane_indices(VECTOR_WIDTH) + start + first_seed
        hashes = ((hashes ^ (hashes >> 16)) * 0x85EBCA6B) ^ second_seed
        hashes = (hashes ^ (hashes >> 13)) * 0xC2B2AE35
        # Flipping both sign bits turns the signed comparison into an unsigned one.
        keep_mask = (hashes ^ (hashes >> 16) ^ (1 << 31)) >= (threshold ^ (1 << 31))
        out.get_view(start).store_masked(
            select_value(keep_mask, values.get_view(start).load_vector(VECTOR_WIDTH, end - start), 0), end - start
        )
