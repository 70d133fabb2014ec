"""Prepares the tensors of the CPU attention kernel, and registers it as a custom op for autograd and torch.compile."""

import math
from typing import Any, Protocol

import torch
from torch import Tensor

from packtrain.ops.attention.metadata import AttentionParams, TrieMetadata
from packtrain.ops.autograd_context import AutogradContext
from packtrain.ops.cpu.attention_kernel import BLOCK_LANES, NO_SINK, TILE_ROWS, attention_kernel
from packtrain.ops.cpu.launch import ensure_contiguous_rows, require_shape, run_tasks

# Each split of a head's work needs its own key and value gradient buffers.
_MAX_SPLITS = 16


def compute_cpu_attention(
    query: Tensor, key: Tensor, value: Tensor, trie: TrieMetadata, params: AttentionParams
) -> Tensor:
    """Compute `compute_trie_attention` in fp32, without materializing scores or gathering keys."""
    output_indices = torch.arange(len(query)) if trie.output_indices is None else trie.output_indices
    trie_tensors = [output_indices, trie.subtree_ends, trie.positions]
    output, _ = _run_forward(
        query, key, value, params.sinks, trie_tensors, params.window or 0, params.scale, params.softcap or 0
    )
    return output


def _launch_attention(
    inputs: list[Tensor],
    grad: Tensor | None,
    stats: Tensor,
    trie: list[Tensor],
    window: int,
    score_params: tuple[float, float],
) -> list[Tensor]:
    """Return [output], or the gradients of `inputs` (query, key, value) if the output gradient `grad` is given.

    `trie` is [output_indices, subtree_ends, positions]. `attention_kernel` documents `stats` and `score_params`.
    """
    query, key, value = inputs
    node_count, head_count, _ = key.shape
    thread_count = torch.get_num_threads()
    require_shape(query, node_count, query.shape[1] // head_count * head_count, key.shape[2])
    require_shape(value, node_count, head_count, value.shape[2])
    for tensor in trie[1:]:
        require_shape(tensor, node_count)
    split_count = min(thread_count // math.gcd(thread_count, head_count), _MAX_SPLITS)
    padded_head_dim = -(-max(key.shape[2], value.shape[2]) // BLOCK_LANES) * BLOCK_LANES
    padded_node_count = node_count + -node_count % TILE_ROWS
    # The buffer has the keys, the values, and in the backward pass each split's gradients of both.
    buffer_count = 2 if grad is None else 2 + 2 * split_count
    kv_buffer = query.new_zeros(buffer_count, head_count, padded_node_count, padded_head_dim, dtype=torch.float32)
    for tiled, tensor in zip(kv_buffer, (key, value), strict=False):
        tiled[:, :node_count, : tensor.shape[2]] = tensor.transpose(0, 1)
    kv_grads = kv_buffer if grad is None else kv_buffer[2:].view(2, head_count * split_count, -1, padded_head_dim)

    allocate_result = kv_buffer.new_empty if len(trie[0]) == node_count else kv_buffer.new_zeros
    result = allocate_result(*query.shape[:2], (value if grad is None else query).shape[2])
    run_tasks(
        attention_kernel,
        head_count * split_count,
        *map(ensure_contiguous_rows, trie),
        *(
            ensure_contiguous_rows(tensor.float())
            for tensor in (query, result if grad is None else grad, result, stats)
        ),
        *kv_buffer[:2],
        *kv_grads,
        kv_buffer.new_tensor(score_params),
        window or node_count,
        split_count,
        width=padded_head_dim,
        backward=grad is not None,
        capped=bool(score_params[1]),
    )
    if grad is None:
        return [result.to(value.dtype)]
    summed_grads = kv_grads.unflatten(1, (head_count, split_count)).sum(2).transpose(1, 2)
    grads = [
        reference.new_empty(reference.shape).copy_(tensor[:node_count, :, : reference.shape[2]])
        for tensor, reference in zip(summed_grads, (key, value), strict=True)
    ]
    return [result.to(query.dtype), *grads]


@torch.library.custom_op("packtrain::attention", mutates_args=())
def _run_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    trie: list[Tensor],
    window: int,
    scale: float,
    softcap: float,
) -> tuple[Tensor, Tensor]:
    """Return the output and the logsumexp, [nodes, heads]. A sink is the initial state of the online softmax."""
    stats = query.new_ones(*query.shape[:2], 2, dtype=torch.float32)
    stats[..., 0] = NO_SINK if sinks is None else sinks
    (out,) = _launch_attention([query, key, value], None, stats, trie, window, (scale, softcap))
    return out, stats[..., 1].log().add_(stats[..., 0])


@torch.library.custom_op("packtrain::attention_backward", mutates_args=())
def _run_backward(
    inputs: list[Tensor], grad: Tensor, stats: Tensor, trie: list[Tensor], window: int, scale: float, softcap: float
) -> list[Tensor]:
    return _launch_attention(inputs, grad, stats, trie, window, (scale, softcap))


class _AttentionContext(AutogradContext, Protocol):
    scalar_arguments: tuple[int, float, float]


def _save_context(ctx: _AttentionContext, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    query, key, value, sinks, trie, window, scale, softcap = inputs
    ctx.save_for_backward(query, key, value, sinks, *output, *trie)
    ctx.scalar_arguments = window, scale, softcap


def _compute_gradients(ctx: _AttentionContext, grad: Tensor, _: Tensor) -> tuple[Tensor | list[None] | None, ...]:
    query, key, value, sinks, out, logsumexp, *trie = ctx.saved_tensors
    delta = (grad.float() * out).sum(-1)
    stats = torch.stack([logsumexp, delta], -1)
    grads = _run_backward([query, key, value], grad, stats, trie, *ctx.scalar_arguments)
    grad_sinks = None if sinks is None else -((sinks - logsumexp).exp() * delta).sum(0)
    return *grads, grad_sinks, [None] * len(trie), None, None, None


_run_forward.register_autograd(_compute_gradients, setup_context=_save_context)
_run_forward.register_fake(
    lambda query, key, value, *_: (
        value.new_empty(*query.shape[:2], value.shape[2]),
        query.new_empty(query.shape[:2], dtype=torch.float32),
    )
)
_run_backward.register_fake(lambda inputs, *_: [tensor.new_empty(tensor.shape) for tensor in inputs])
