"""Runs the attention kernels: their tile sizes, their schedule on the device, and their autograd functions."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from packtrain.ops.attention.metadata import AttentionParams, TrieMetadata
from packtrain.ops.autograd_context import AutogradContext
from packtrain.ops.transfer import copy_to_device
from packtrain.ops.triton.attention import kernels
from packtrain.ops.triton.attention.schedule import list_key_blocks, list_key_tasks
from packtrain.ops.triton.launch import (
    allocate_rows,
    flatten_rows,
    get_architecture,
    launch_kernel,
    round_to_power_of_two,
)
from packtrain.ops.triton.rope import HeadNorms, RotaryTables, rotate_heads, rotate_heads_backward


class Tiling(NamedTuple):
    BLOCK_Q: int
    BLOCK_K: int
    num_warps: int
    num_stages: int


# The tilings of the forward, query gradient and key-value gradient kernels. The tables' keys are the padded head_dim.
_Tilings = tuple[Tiling, Tiling, Tiling]
_HOPPER_TILINGS: dict[int, _Tilings] = {
    64: (Tiling(64, 64, 4, 3), Tiling(64, 64, 4, 3), Tiling(64, 64, 4, 3)),
    128: (Tiling(64, 64, 4, 2), Tiling(64, 64, 4, 2), Tiling(32, 64, 4, 2)),
    256: (Tiling(64, 32, 4, 3), Tiling(64, 32, 4, 2), Tiling(32, 64, 8, 2)),
}
# These fit in the 99 KiB of shared memory that consumer cards have.
_DEFAULT_TILINGS: dict[int, _Tilings] = {
    64: (Tiling(128, 64, 4, 3), Tiling(64, 64, 4, 2), Tiling(64, 64, 4, 2)),
    128: (Tiling(128, 64, 8, 2), Tiling(64, 64, 4, 2), Tiling(32, 64, 4, 2)),
    256: (Tiling(32, 32, 4, 2), Tiling(32, 32, 4, 2), Tiling(32, 32, 8, 2)),
}
_FP32_TILINGS: _Tilings = (Tiling(32, 16, 4, 1), Tiling(16, 16, 4, 1), Tiling(16, 16, 4, 1))
# The interpreter's run time is proportional to the number of tiles.
_INTERPRETER_TILINGS: _Tilings = (Tiling(128, 128, 4, 1),) * 3


def choose_tilings(head_dim: int, dtype: torch.dtype) -> _Tilings:
    """Return the three kernels' tilings. They are not autotuned, because tile sizes affect the rounding."""
    architecture = get_architecture()
    if architecture is None:
        return _INTERPRETER_TILINGS
    if dtype == torch.float32:
        return _FP32_TILINGS
    table = _HOPPER_TILINGS if architecture == 90 else _DEFAULT_TILINGS
    return table[max(round_to_power_of_two(head_dim), 64)]


class _Schedule:
    """One pack's mask and tile lists on the device, for all layers with the same window and head_dim."""

    def __init__(
        self, trie: TrieMetadata, window: int | None, head_dim: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        self.tilings = choose_tilings(head_dim, dtype)
        forward, query_grad, key_grad = self.tilings
        host_arrays = trie.host_subtree_ends, trie.host_positions
        forward_lists = list_key_blocks(*host_arrays, window, *forward[:2])
        query_lists = (
            forward_lists if query_grad[:2] == forward[:2] else list_key_blocks(*host_arrays, window, *query_grad[:2])
        )
        tasks, splits, self.slot_count = list_key_tasks(*host_arrays, window, *key_grad[:2])
        arrays = copy_to_device([*host_arrays, *forward_lists, *query_lists, tasks, splits], np.int32, device)
        self.trie = arrays[:2]
        self.forward_lists = arrays[2:4]
        self.query_lists = arrays[4:6]
        self.tasks, self.splits = arrays[6:]
        self.task_count = len(tasks)
        self.split_count = len(splits)


class _AttentionCall:
    """Both passes of one layer's attention. Tensors are [tokens, heads * head_dim] with any row stride."""

    def __init__(self, query: Tensor, key: Tensor, head_dim: int, trie: TrieMetadata, params: AttentionParams) -> None:
        cache_key = params.window, head_dim, query.dtype, query.device
        if cache_key not in trie.schedules:
            trie.schedules[cache_key] = _Schedule(trie, *cache_key)
        self.schedule: _Schedule = trie.schedules[cache_key]
        self.head_count = query.shape[1] // head_dim
        self.key_head_count = key.shape[1] // head_dim
        self.scalars = query.shape[0], float(params.scale)
        self.head_shape = head_dim, max(round_to_power_of_two(head_dim), 16)
        group_size = self.head_count // self.key_head_count
        self.constants = group_size, *self.head_shape, params.window or 0, float(params.softcap or 0)

    def run_forward(self, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, output: Tensor) -> Tensor:
        """Write `output`, and return the base-2 logsumexp, [heads, tokens]."""
        schedule = self.schedule
        logsumexp = query.new_empty(self.head_count, query.shape[0], dtype=torch.float32)
        launch_kernel(
            kernels.attention_forward_kernel, (self.head_count, schedule.forward_lists[0].shape[0] - 1),
            query, key, value, sinks, output, logsumexp, *schedule.trie, *schedule.forward_lists,
            query.stride(0), key.stride(0), value.stride(0), output.stride(0), *self.scalars, *self.constants,
            **schedule.tilings[0]._asdict(),
        )  # fmt: skip
        return logsumexp

    def run_backward(
        self, inputs: Sequence[Tensor], output: Tensor, logsumexp: Tensor, grad_output: Tensor, grad_qkv: Tensor
    ) -> Tensor:
        """Write the concatenated gradients of `inputs` (query, key, value) to `grad_qkv`, and return delta."""
        schedule = self.schedule
        grad_query, grad_key, grad_value = grad_qkv.split([tensor.shape[1] for tensor in inputs], 1)
        input_strides = [tensor.stride(0) for tensor in inputs]
        shared_arguments = grad_output.stride(0), grad_qkv.stride(0), *self.scalars, *self.constants
        delta = torch.empty_like(logsumexp)
        launch_kernel(
            kernels.attention_query_grad_kernel, (self.head_count, schedule.query_lists[0].shape[0] - 1),
            *inputs, output, grad_output, grad_query, logsumexp, delta, *schedule.trie, *schedule.query_lists,
            *input_strides, output.stride(0), *shared_arguments, **schedule.tilings[1]._asdict(),
        )  # fmt: skip
        key_block = schedule.tilings[2].BLOCK_K
        partials = delta.new_empty(schedule.slot_count, self.key_head_count, 2, key_block, self.head_shape[1])
        launch_kernel(
            kernels.attention_key_value_grad_kernel, (self.key_head_count, schedule.task_count),
            *inputs, grad_output, grad_key, grad_value, partials, logsumexp, delta, *schedule.trie, schedule.tasks,
            *input_strides, *shared_arguments, **schedule.tilings[2]._asdict(),
        )  # fmt: skip
        # An empty grid launches nothing, but compiles the kernel before the first pack that needs it.
        launch_kernel(
            kernels.attention_sum_partials_kernel, (self.key_head_count, schedule.split_count, 2),
            partials, grad_key, grad_value, schedule.splits, grad_qkv.stride(0), output.shape[0],
            *self.head_shape, key_block, num_warps=8,
        )  # fmt: skip
        return delta


def _compute_sink_gradient(sinks: Tensor | None, logsumexp: Tensor, delta: Tensor) -> Tensor | None:
    """Return the gradient of `sinks`, [heads]. A sink has no value, so each query adds -probability * delta."""
    if sinks is None or not sinks.requires_grad:
        return None
    return -((sinks.float()[:, None] - logsumexp * math.log(2)).exp() * delta).sum(1)


def compute_triton_attention(
    query: Tensor, key: Tensor, value: Tensor, trie: TrieMetadata, params: AttentionParams
) -> Tensor:
    """Return the attention output, [tokens, heads, head_dim], for `key` and `value` [tokens, key heads, head_dim]."""
    rows = (flatten_rows(tensor, tensor.shape[1] * tensor.shape[2]) for tensor in (query, key, value))
    return _Attention.apply(*rows, params.sinks, query.shape[2], trie, params).view(query.shape)


class _AttentionContext(AutogradContext, Protocol):
    call: _AttentionCall


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: _AttentionContext,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        head_dim: int,
        trie: TrieMetadata,
        params: AttentionParams,
    ) -> Tensor:
        ctx.call = _AttentionCall(query, key, head_dim, trie, params)
        output = query.new_empty(query.shape)
        logsumexp = ctx.call.run_forward(query, key, value, sinks, output)
        ctx.save_for_backward(query, key, value, sinks, output, logsumexp)
        return output

    @staticmethod
    def backward(ctx: _AttentionContext, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, sinks, output, logsumexp = ctx.saved_tensors
        widths = [tensor.shape[1] for tensor in inputs]
        grad_qkv = allocate_rows(output, sum(widths), 0)
        delta = ctx.call.run_backward(inputs, output, logsumexp, flatten_rows(grad_output, widths[0]), grad_qkv)
        return *grad_qkv.split(widths, 1), _compute_sink_gradient(sinks, logsumexp, delta), None, None, None


class HeadLayout(NamedTuple):
    """The column layout of the queries, keys and values in a merged projection's output."""

    query_width: int
    key_width: int
    head_dim: int
    output_reserved_columns: int
    grad_reserved_columns: int


def compute_rope_attention(
    qkv: Tensor,
    layout: HeadLayout,
    norms: HeadNorms | None,
    rotary_tables: RotaryTables,
    trie: TrieMetadata,
    params: AttentionParams,
) -> Tensor:
    """Apply the QK norm, RoPE and attention to `qkv`, [tokens, all three widths]. Return [tokens, query_width].

    Without `norms`, the queries and keys in `qkv` are overwritten by their rotations.
    """
    trie.requested_windows.add(params.window)
    norm_weights = (norms.query_weight, norms.key_weight) if norms else (None, None)
    return _RopeAttention.apply(qkv, *norm_weights, params.sinks, layout, norms, rotary_tables, trie, params)


class _RopeAttentionContext(_AttentionContext, Protocol):
    rope_arguments: tuple[HeadLayout, HeadNorms | None, RotaryTables]


class _RopeAttention(torch.autograd.Function):
    """Fuses RoPE and attention, so that all three gradients are written to the buffer that the projection reads."""

    @staticmethod
    def forward(
        ctx: _RopeAttentionContext,
        qkv: Tensor,
        query_norm_weight: Tensor | None,
        key_norm_weight: Tensor | None,
        sinks: Tensor | None,
        layout: HeadLayout,
        norms: HeadNorms | None,
        rotary_tables: RotaryTables,
        trie: TrieMetadata,
        params: AttentionParams,
    ) -> Tensor:
        unrotated = qkv[:, : layout.query_width + layout.key_width]
        rotated = unrotated.new_empty(unrotated.shape) if norms else unrotated
        rotate_heads(unrotated, rotated, layout.head_dim, layout.query_width, norms, rotary_tables)
        query, key, value = _split_heads(qkv, rotated, layout)
        ctx.call = _AttentionCall(query, key, layout.head_dim, trie, params)
        output = allocate_rows(qkv, layout.query_width, layout.output_reserved_columns)
        logsumexp = ctx.call.run_forward(query, key, value, sinks, output)
        ctx.save_for_backward(qkv, rotated, sinks, output, logsumexp)
        ctx.rope_arguments = layout, norms, rotary_tables
        return output

    @staticmethod
    def backward(ctx: _RopeAttentionContext, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        qkv, rotated, sinks, output, logsumexp = ctx.saved_tensors
        layout, norms, rotary_tables = ctx.rope_arguments
        grad_qkv = allocate_rows(qkv, qkv.shape[1], layout.grad_reserved_columns)
        grad_output = flatten_rows(grad_output, layout.query_width)
        delta = ctx.call.run_backward(_split_heads(qkv, rotated, layout), output, logsumexp, grad_output, grad_qkv)
        grad_rotated = grad_qkv[:, : rotated.shape[1]]
        grad_norms = rotate_heads_backward(
            grad_rotated, grad_rotated, qkv, layout.head_dim, layout.query_width, norms, rotary_tables
        )
        return grad_qkv, *grad_norms, _compute_sink_gradient(sinks, logsumexp, delta), None, None, None, None, None


def _split_heads(qkv: Tensor, rotated: Tensor, layout: HeadLayout) -> tuple[Tensor, Tensor, Tensor]:
    return rotated[:, : layout.query_width], rotated[:, layout.query_width :], qkv[:, rotated.shape[1] :]
