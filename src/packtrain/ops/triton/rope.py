"""Applies an optional per-head RMS norm and rotary position embeddings, with one launch for each pass.

With each head split into halves, y = (x1 c1 - x2 s1, x2 c2 + x1 s2), so dx = (dy1 c1 + dy2 s2, dy2 c2 - dy1 s1).
`rms_norm.py` derives the norm's gradients.
"""

from typing import NamedTuple, Protocol

import torch
import triton
import triton.language as tl
from torch import Tensor

from packtrain.ops.autograd_context import AutogradContext
from packtrain.ops.triton.launch import ceil_divide, flatten_rows, launch_kernel, round_to_power_of_two

_TILE_ELEMENTS = 1024
# Each program holds a partial sum of the weights' gradients.
_MAX_ACCUMULATING_PROGRAMS = 2048


class RotaryTables(NamedTuple):
    """Both are [tokens, head_dim], or [tokens, head_dim / 2] if both halves of a head use the same values."""

    cos: Tensor
    sin: Tensor


class HeadNorms(NamedTuple):
    query_weight: Tensor
    key_weight: Tensor
    epsilon: float
    weight_offset: float


@triton.jit
def _load_halves(pointers: tl.tensor, second_half: tl.tensor, in_range: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    low = tl.load(pointers, in_range, 0.0).to(tl.float32)
    return low, tl.load(pointers + second_half, in_range, 0.0).to(tl.float32)


@triton.jit(do_not_specialize=["token_count"])
def _rope_kernel(
    source: tl.tensor, target: tl.tensor, unrotated: tl.tensor, query_weight: tl.tensor, key_weight: tl.tensor,
    weight_partials: tl.tensor, cos: tl.tensor, sin: tl.tensor, source_stride: tl.tensor, target_stride: tl.tensor,
    unrotated_stride: tl.tensor, token_count: tl.tensor, epsilon: tl.tensor, weight_offset: tl.tensor,
    HEAD_COUNT: tl.constexpr, QUERY_HEAD_COUNT: tl.constexpr, HALF: tl.constexpr, TABLE_WIDTH: tl.constexpr,
    BACKWARD: tl.constexpr, BLOCK_HEADS: tl.constexpr, BLOCK_HALF: tl.constexpr,
) -> None:  # fmt: skip
    columns = tl.arange(0, BLOCK_HALF)[None, :]
    if query_weight is not None:
        query_low, query_high = _load_halves(query_weight + columns, HALF, columns < HALF)
        key_low, key_high = _load_halves(key_weight + columns, HALF, columns < HALF)
    if weight_partials is not None:
        # These accumulate the two halves of the gradients of the query's and the key's norm weights.
        query_sum_low = tl.zeros([BLOCK_HEADS, BLOCK_HALF], tl.float32)
        query_sum_high = query_sum_low
        key_sum_low = query_sum_low
        key_sum_high = query_sum_low
    for tile in range(tl.program_id(0), tl.cdiv(token_count * HEAD_COUNT, BLOCK_HEADS), tl.num_programs(0)):
        indices = tile * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
        tokens = (indices // HEAD_COUNT).to(tl.int64)
        offsets = indices % HEAD_COUNT * (2 * HALF) + columns
        in_range = (tokens < token_count) & (columns < HALF)
        low, high = _load_halves(source + tokens * source_stride + offsets, HALF, in_range)
        cos_low, cos_high = _load_halves(cos + tokens * TABLE_WIDTH + columns, TABLE_WIDTH - HALF, in_range)
        sin_low, sin_high = _load_halves(sin + tokens * TABLE_WIDTH + columns, TABLE_WIDTH - HALF, in_range)
        if BACKWARD:
            low, high = low * cos_low + high * sin_high, high * cos_high - low * sin_low
        if query_weight is not None:
            is_query = indices % HEAD_COUNT < QUERY_HEAD_COUNT
            x_low, x_high = low, high
            if BACKWARD:
                x_low, x_high = _load_halves(unrotated + tokens * unrotated_stride + offsets, HALF, in_range)
            inverse_rms = tl.rsqrt(tl.sum(x_low * x_low + x_high * x_high, 1)[:, None] / (2 * HALF) + epsilon)
            low *= inverse_rms
            high *= inverse_rms
            if weight_partials is not None:
                query_sum_low += tl.where(is_query, low * x_low, 0.0)
                query_sum_high += tl.where(is_query, high * x_high, 0.0)
                key_sum_low += tl.where(is_query, 0.0, low * x_low)
                key_sum_high += tl.where(is_query, 0.0, high * x_high)
            low *= tl.where(is_query, query_low, key_low) + weight_offset
            high *= tl.where(is_query, query_high, key_high) + weight_offset
            if BACKWARD:
                projection = tl.sum(low * x_low + high * x_high, 1)[:, None] * inverse_rms * inverse_rms / (2 * HALF)
                low -= x_low * projection
                high -= x_high * projection
        if not BACKWARD:
            low, high = low * cos_low - high * sin_low, high * cos_high + low * sin_high
        tl.store(target + tokens * target_stride + offsets, low, in_range)
        tl.store(target + tokens * target_stride + offsets + HALF, high, in_range)
    if weight_partials is not None:
        partials = weight_partials + tl.program_id(0) * (4 * HALF) + columns
        tl.store(partials, tl.sum(query_sum_low, 0)[None, :], columns < HALF)
        tl.store(partials + HALF, tl.sum(query_sum_high, 0)[None, :], columns < HALF)
        tl.store(partials + 2 * HALF, tl.sum(key_sum_low, 0)[None, :], columns < HALF)
        tl.store(partials + 3 * HALF, tl.sum(key_sum_high, 0)[None, :], columns < HALF)


def _launch_rope(
    source: Tensor,
    target: Tensor,
    unrotated: Tensor | None,
    head_dim: int,
    query_width: int,
    norms: HeadNorms | None,
    rotary_tables: RotaryTables,
) -> Tensor | None:
    """Run the forward pass, or the backward pass if `unrotated` is given.

    Return the partial sums of the norm weights' gradients, [programs, 2, head_dim], or None if there are none.
    """
    token_count, width = source.shape
    block_half = round_to_power_of_two(head_dim // 2)
    block_heads = _TILE_ELEMENTS // block_half
    program_count = ceil_divide(token_count * width // head_dim, block_heads)
    query_weight, key_weight, epsilon, weight_offset = norms or (None, None, 0.0, 0.0)
    partials = None
    if unrotated is not None and norms and (norms.query_weight.requires_grad or norms.key_weight.requires_grad):
        program_count = min(program_count, _MAX_ACCUMULATING_PROGRAMS)
        partials = source.new_empty(program_count, 2, head_dim, dtype=torch.float32)
    launch_kernel(
        _rope_kernel, (program_count,), source, target, unrotated, query_weight, key_weight, partials, *rotary_tables,
        source.stride(0), target.stride(0), 0 if unrotated is None else unrotated.stride(0), token_count,
        epsilon, weight_offset, width // head_dim, query_width // head_dim, head_dim // 2, rotary_tables.cos.shape[1],
        unrotated is not None, block_heads, block_half, num_warps=4,
    )  # fmt: skip
    return partials


def rotate_heads(
    source: Tensor,
    target: Tensor,
    head_dim: int,
    query_width: int,
    norms: HeadNorms | None,
    rotary_tables: RotaryTables,
) -> None:
    """Write the normalized and rotated `source` to `target`.

    Both are [tokens, heads * head_dim], with `query_width` columns of queries before the keys.
    """
    _launch_rope(source, target, None, head_dim, query_width, norms, rotary_tables)


def rotate_heads_backward(
    grad: Tensor,
    target: Tensor,
    unrotated: Tensor,
    head_dim: int,
    query_width: int,
    norms: HeadNorms | None,
    rotary_tables: RotaryTables,
) -> tuple[Tensor | None, ...]:
    """Write the gradient of `unrotated` to `target`, and return those of the query's and the key's norm weights."""
    partials = _launch_rope(grad, target, unrotated, head_dim, query_width, norms, rotary_tables)
    return (None, None) if partials is None else partials.sum(0).unbind()


def apply_triton_rope(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Return `heads`, [tokens, heads, head_dim], rotated by `cos` and `sin`, [tokens, head_dim]."""
    rows = flatten_rows(heads, heads.shape[1] * heads.shape[2])
    return _Rope.apply(rows, heads.shape[2], RotaryTables(cos.contiguous(), sin.contiguous())).view(heads.shape)


class _RopeContext(AutogradContext, Protocol):
    rope_arguments: tuple[int, int, None, RotaryTables]
    """The `head_dim`, `query_width`, `norms` and `rotary_tables` of `rotate_heads`."""


class _Rope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _RopeContext, rows: Tensor, head_dim: int, rotary_tables: RotaryTables) -> Tensor:
        ctx.rope_arguments = head_dim, rows.shape[1], None, rotary_tables
        rotated = rows.new_empty(rows.shape)
        rotate_heads(rows, rotated, *ctx.rope_arguments)
        return rotated

    @staticmethod
    def backward(ctx: _RopeContext, grad: Tensor) -> tuple[Tensor, None, None]:
        grad = flatten_rows(grad, grad.shape[1])
        grad_rows = grad.new_empty(grad.shape)
        # Without a norm, the kernel does not read the unrotated heads.
        rotate_heads_backward(grad, grad_rows, grad, *ctx.rope_arguments)
        return grad_rows, None, None
