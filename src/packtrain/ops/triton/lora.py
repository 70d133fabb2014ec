"""Computes LoRA's low-rank products. The dropout mask is regenerated from seeds in each kernel, and is never stored."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from packtrain.ops.triton.launch import ceil_divide, launch_kernel

# The ranks of the adapters that share an input are padded to a multiple of this. It is a GEMM's tile depth.
RANK_BLOCK = 64
_GRADIENT_COLUMNS = 128
_GRADIENT_TOKENS = 64
# The sum over tokens is split until there are about this many programs.
_GRADIENT_PROGRAMS = 512
_DROPOUT_ARGUMENTS = ["first_seed", "second_seed", "threshold"]


class DropoutParams(NamedTuple):
    """An element is kept if the hash of its index and both seeds, below 2**31, is at least `threshold`."""

    first_seed: int
    second_seed: int
    threshold: int
    keep_scale: float


_NO_DROPOUT = DropoutParams(0, 0, 0, 1.0)


def sample_dropout_params(probability: float) -> DropoutParams:
    """Sample seeds from torch's CPU generator, which needs no device synchronization.

    Activation checkpointing restores that generator, so recomputation gets the same mask.
    """
    first_seed, second_seed = torch.randint(1 << 31, (2,), device="cpu").tolist()
    return DropoutParams(first_seed, second_seed, int(probability * 2**31), 1 / (1 - probability))


@triton.jit
def _apply_mask(
    values: tl.tensor, rows: tl.tensor, columns: tl.tensor, width: tl.tensor, first_seed: tl.tensor,
    second_seed: tl.tensor, threshold: tl.tensor,
) -> tl.tensor:  # fmt: skip
    # The first round is linear in the index, so it costs one addition per element.
    row_terms = (rows * width).to(tl.uint32) * 0x61C88647 + first_seed
    hashes = row_terms[:, None] + (columns.to(tl.uint32) * 0x61C88647)[None, :]
    hashes = (hashes ^ (hashes >> 16)) * 0x7FEB352D
    hashes = (hashes ^ (hashes >> 15) ^ second_seed) * 0x31848BAB
    return tl.where(hashes >= tl.cast(threshold, tl.uint32) * 2, values, tl.zeros_like(values))


@triton.jit
def _load_tile(
    base: tl.tensor, rows: tl.tensor, columns: tl.tensor, row_stride: tl.tensor, row_count: tl.tensor, width: tl.tensor,
) -> tl.tensor:  # fmt: skip
    in_range = (rows[:, None] < row_count) & (columns[None, :] < width)
    return tl.load(base + rows[:, None].to(tl.int64) * row_stride + columns[None, :], in_range, 0.0)


@triton.jit(do_not_specialize=["token_count", *_DROPOUT_ARGUMENTS])
def _dropout_projection_kernel(
    inputs: tl.tensor, down: tl.tensor, output: tl.tensor, input_stride: tl.tensor, down_stride: tl.tensor,
    output_stride: tl.tensor, token_count: tl.tensor, width: tl.tensor, first_seed: tl.tensor, second_seed: tl.tensor,
    threshold: tl.tensor, keep_scale: tl.tensor, BLOCK_TOKENS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
    BLOCK_RANKS: tl.constexpr,
) -> None:  # fmt: skip
    rows = tl.program_id(0) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)
    ranks = tl.program_id(1) * BLOCK_RANKS + tl.arange(0, BLOCK_RANKS)
    total = tl.zeros([BLOCK_TOKENS, BLOCK_RANKS], tl.float32)
    for start in range(0, width, BLOCK_COLUMNS):
        columns = start + tl.arange(0, BLOCK_COLUMNS)
        x = _load_tile(inputs, rows, columns, input_stride, token_count, width)
        a = tl.load(down + ranks[:, None] * down_stride + columns[None, :], columns[None, :] < width, 0.0)
        x = _apply_mask(x, rows, columns, width, first_seed, second_seed, threshold)
        total = tl.dot(x, tl.trans(a), total, input_precision="ieee")
    pointers = output + rows[:, None].to(tl.int64) * output_stride + ranks[None, :]
    tl.store(pointers, total * keep_scale, rows[:, None] < token_count)


def project_with_dropout(inputs: Tensor, down: Tensor, output: Tensor, dropout: DropoutParams) -> None:
    """Write dropout(inputs) @ down.T to `output`, for `inputs` [tokens, width] and `down` [padded ranks, width]."""
    token_count, width = inputs.shape
    launch_kernel(
        _dropout_projection_kernel, (ceil_divide(token_count, 64), down.shape[0] // RANK_BLOCK),
        inputs, down, output, inputs.stride(0), down.stride(0), output.stride(0), token_count, width, *dropout,
        64, 256 // inputs.itemsize, RANK_BLOCK, num_warps=4, num_stages=3,
    )  # fmt: skip


@triton.jit(do_not_specialize=["token_count", *_DROPOUT_ARGUMENTS])
def _dropout_gradient_kernel(
    grad_inputs: tl.tensor, grad_hidden: tl.tensor, down: tl.tensor, grad_input_stride: tl.tensor,
    grad_hidden_stride: tl.tensor, down_stride: tl.tensor, token_count: tl.tensor, width: tl.tensor,
    first_seed: tl.tensor, second_seed: tl.tensor, threshold: tl.tensor, keep_scale: tl.tensor,
    RANK_COUNT: tl.constexpr, BLOCK_TOKENS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr, BLOCK_RANKS: tl.constexpr,
) -> None:  # fmt: skip
    column_blocks = tl.cdiv(width, BLOCK_COLUMNS)
    rows = tl.program_id(0) // column_blocks * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)
    columns = tl.program_id(0) % column_blocks * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    pointers = grad_inputs + rows[:, None].to(tl.int64) * grad_input_stride + columns[None, :]
    in_range = (rows[:, None] < token_count) & (columns[None, :] < width)
    base = tl.load(pointers, in_range, 0.0)
    total = tl.zeros([BLOCK_TOKENS, BLOCK_COLUMNS], tl.float32)
    for start in range(0, RANK_COUNT, BLOCK_RANKS):
        ranks = start + tl.arange(0, BLOCK_RANKS)
        dh = _load_tile(grad_hidden, rows, ranks, grad_hidden_stride, token_count, RANK_COUNT)
        a = _load_tile(down, ranks, columns, down_stride, RANK_COUNT, width)
        total = tl.dot(dh, a, total, input_precision="ieee")
    total = _apply_mask(total * keep_scale, rows, columns, width, first_seed, second_seed, threshold)
    tl.store(pointers, base + total, in_range)


def add_dropout_gradient(grad_inputs: Tensor, grad_hidden: Tensor, down: Tensor, dropout: DropoutParams) -> None:
    """Add dropout(grad_hidden @ down) to `grad_inputs`, [tokens, width]."""
    token_count, width = grad_inputs.shape
    launch_kernel(
        _dropout_gradient_kernel, (ceil_divide(token_count, 64) * ceil_divide(width, 128),),
        grad_inputs, grad_hidden, down, grad_inputs.stride(0), grad_hidden.stride(0), down.stride(0),
        token_count, width, *dropout, down.shape[0], 64, 128, RANK_BLOCK, num_warps=4, num_stages=1,
    )  # fmt: skip


@triton.jit
def _sum_over_tokens(
    activations: tl.tensor, lora_hidden: tl.tensor, activation_stride: tl.tensor, lora_hidden_stride: tl.tensor,
    columns: tl.tensor, ranks: tl.tensor, width: tl.tensor, token_count: tl.tensor, first_seed: tl.tensor,
    second_seed: tl.tensor, threshold: tl.tensor, DROPOUT: tl.constexpr, BLOCK_TOKENS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return this program's partial sum of activations[:, columns].T @ lora_hidden[:, ranks]."""
    total = tl.zeros([columns.shape[0], ranks.shape[0]], tl.float32)
    for block in range(tl.program_id(2), tl.cdiv(token_count, BLOCK_TOKENS), tl.num_programs(2)):
        rows = block * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)
        x = _load_tile(activations, rows, columns, activation_stride, token_count, width)
        h = tl.load(
            lora_hidden + rows[:, None].to(tl.int64) * lora_hidden_stride + ranks[None, :],
            rows[:, None] < token_count,
            0,
        )
        if DROPOUT:
            x = _apply_mask(x, rows, columns, width, first_seed, second_seed, threshold)
        total = tl.dot(tl.trans(x), h, total, input_precision="ieee")
    return total


@triton.jit(do_not_specialize=["token_count", *_DROPOUT_ARGUMENTS])
def _adapter_gradients_kernel(
    inputs: tl.tensor, grad_hidden: tl.tensor, grad_output: tl.tensor, hidden: tl.tensor, first_ranks: tl.tensor,
    partials: tl.tensor, input_stride: tl.tensor, grad_hidden_stride: tl.tensor, grad_output_stride: tl.tensor,
    hidden_stride: tl.tensor, token_count: tl.tensor, in_features: tl.tensor, out_features: tl.tensor,
    total_rank: tl.tensor, up_scale: tl.tensor, first_seed: tl.tensor, second_seed: tl.tensor, threshold: tl.tensor,
    keep_scale: tl.tensor, RANK: tl.constexpr, DROPOUT: tl.constexpr, BLOCK_TOKENS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr, BLOCK_RANKS: tl.constexpr,
) -> None:  # fmt: skip
    ranks = tl.program_id(0) * BLOCK_RANKS + tl.arange(0, BLOCK_RANKS)
    down_blocks = tl.cdiv(in_features, BLOCK_COLUMNS)
    partials += tl.program_id(2).to(tl.int64) * (total_rank * in_features + out_features * RANK)
    if tl.program_id(1) < down_blocks:
        columns = tl.program_id(1) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
        total = _sum_over_tokens(
            inputs, grad_hidden, input_stride, grad_hidden_stride, columns, ranks, in_features, token_count,
            first_seed, second_seed, threshold, DROPOUT, BLOCK_TOKENS,
        )  # fmt: skip
        in_range = (columns[:, None] < in_features) & (ranks[None, :] < total_rank)
        tl.store(partials + ranks[None, :] * in_features + columns[:, None], total * keep_scale, in_range)
    else:
        columns = (tl.program_id(1) - down_blocks) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
        total = _sum_over_tokens(
            grad_output, hidden, grad_output_stride, hidden_stride, columns, ranks, out_features, token_count,
            first_seed, second_seed, threshold, False, BLOCK_TOKENS,
        )  # fmt: skip
        local_ranks = ranks[None, :]
        if first_ranks is not None:
            local_ranks -= tl.load(first_ranks + columns, columns < out_features, 0)[:, None]
        pointers = partials + total_rank * in_features + columns[:, None] * RANK + local_ranks
        tl.store(
            pointers, total * up_scale, (columns[:, None] < out_features) & (local_ranks >= 0) & (local_ranks < RANK)
        )


class AdapterLayout(NamedTuple):
    """Adapters of one `rank` and `scale` whose A matrices are stacked, and whose B matrices form a block diagonal."""

    rank: int
    total_rank: int
    scale: float
    first_ranks: Tensor | None
    """[out_features] in int32: the column of the block diagonal at which each row's block starts. None means 0."""


def compute_adapter_gradients(
    inputs: Tensor,
    grad_hidden: Tensor,
    grad_output: Tensor,
    hidden: Tensor,
    layout: AdapterLayout,
    dropout: DropoutParams | None,
) -> tuple[Tensor, Tensor]:
    """Return, in fp32, grad_hidden.T @ dropout(inputs) and the diagonal blocks of scale * grad_output.T @ hidden.

    They are [total_rank, in_features] and [out_features, rank], so each adapter's gradient is a range of their rows.
    """
    token_count, in_features = inputs.shape
    out_features = grad_output.shape[1]
    rank_blocks = hidden.shape[1] // RANK_BLOCK
    column_blocks = ceil_divide(in_features, _GRADIENT_COLUMNS) + ceil_divide(out_features, _GRADIENT_COLUMNS)
    block_tokens = _GRADIENT_TOKENS * 2 // inputs.itemsize
    split_count = min(
        ceil_divide(_GRADIENT_PROGRAMS, rank_blocks * column_blocks), ceil_divide(token_count, 4 * block_tokens)
    )
    down_size = layout.total_rank * in_features
    partials = inputs.new_empty(split_count, down_size + out_features * layout.rank, dtype=torch.float32)
    launch_kernel(
        _adapter_gradients_kernel, (rank_blocks, column_blocks, split_count),
        inputs, grad_hidden, grad_output, hidden, layout.first_ranks, partials,
        inputs.stride(0), grad_hidden.stride(0), grad_output.stride(0), hidden.stride(0),
        token_count, in_features, out_features, layout.total_rank, layout.scale, *(dropout or _NO_DROPOUT),
        layout.rank, dropout is not None, block_tokens, _GRADIENT_COLUMNS, RANK_BLOCK, num_warps=4, num_stages=3,
    )  # fmt: skip
    total = partials.sum(0)
    return total[:down_size].view(-1, in_features), total[down_size:].view(-1, layout.rank)
