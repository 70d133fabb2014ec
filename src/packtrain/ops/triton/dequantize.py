"""Dequantizes a bitsandbytes 4-bit weight, including nested scales, directly into a strided matrix."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from packtrain.ops.quantization import QuantState
from packtrain.ops.triton.launch import ceil_divide, launch_kernel

_TILE_ELEMENTS = 4096


@triton.jit
def _dequantize_kernel(
    packed: tl.tensor, code: tl.tensor, scales: tl.tensor, scale_code: tl.tensor, outer_scales: tl.tensor,
    scale_offset: tl.tensor, output: tl.tensor, output_stride: tl.tensor, run_count: tl.tensor, runs_per_row: tl.tensor,
    RUN: tl.constexpr, RUNS_PER_SCALE: tl.constexpr, SCALES_PER_OUTER_SCALE: tl.constexpr, BLOCK_RUNS: tl.constexpr,
) -> None:  # fmt: skip
    # A run is RUN consecutive elements, which have one scale and lie in one row.
    runs = tl.program_id(0) * BLOCK_RUNS + tl.arange(0, BLOCK_RUNS)[:, None]
    in_range = runs < run_count
    scale = tl.load(scales + runs // RUNS_PER_SCALE, in_range, 0)
    if scale_code is not None:
        outer_scale = tl.load(outer_scales + runs // (RUNS_PER_SCALE * SCALES_PER_OUTER_SCALE), in_range, 0.0)
        scale = tl.load(scale_code + scale.to(tl.int32)) * outer_scale + tl.load(scale_offset)
    pairs = tl.load(packed + runs.to(tl.int64) * (RUN // 2) + tl.arange(0, RUN // 2)[None, :], in_range, 0)
    pairs = pairs.to(tl.int32)
    values = tl.load(code + tl.interleave(pairs >> 4, pairs & 15)) * scale
    starts = (runs // runs_per_row).to(tl.int64) * output_stride + runs % runs_per_row * RUN
    tl.store(output + starts + tl.arange(0, RUN)[None, :], values, in_range)


def dequantize_4bit(weight: Tensor, state: QuantState, output: Tensor) -> None:
    """Dequantize `weight` into `output`, [out_features, in_features]. `in_features` must be even."""
    row_count, width = output.shape
    run = math.gcd(width, state.blocksize)
    block_runs = _TILE_ELEMENTS // run
    run_count = row_count * width // run
    nested = (state.state2.code, state.state2.absmax, state.offset) if state.nested else (None, None, None)
    launch_kernel(
        _dequantize_kernel, (ceil_divide(run_count, block_runs),),
        # A checkpoint that was saved quantized may store the bytes as floats.
        weight.data.view(torch.uint8), state.code, state.absmax, *nested, output, output.stride(0), run_count,
        width // run, run, state.blocksize // run, state.state2.blocksize if state.nested else 1, block_runs,
        num_warps=4,
    )  # fmt: skip
