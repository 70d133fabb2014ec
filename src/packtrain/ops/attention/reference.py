"""Dispatches causal attention over a trie, and implements its PyTorch reference.

Each segment's queries attend only to the keys on that segment's path from the root.
"""

import torch
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import dropout, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from packtrain.ops.attention.metadata import AttentionParams, TrieMetadata
from packtrain.ops.dispatch import is_kernel_enabled

MAX_TRITON_HEAD_DIM = 256
# Above this many gathered keys per node, the backward pass gathers them again instead of saving them.
_MAX_SAVED_KEYS_PER_NODE = 1.5


def compute_trie_attention(
    query: Tensor, key: Tensor, value: Tensor, trie: TrieMetadata, params: AttentionParams
) -> Tensor:
    """Return the attention output, [nodes, heads, head_dim].

    `query` is [nodes, heads, head_dim]. `key` and `value` are [nodes, key heads, head_dim].
    """
    trie.requested_windows.add(params.window)
    query = query.to(value.dtype)
    key = key.to(value.dtype)
    if not params.dropout:
        if is_kernel_enabled("triton.attention") and query.shape[-1] == value.shape[-1] <= MAX_TRITON_HEAD_DIM:
            from packtrain.ops.triton.attention.autograd import compute_triton_attention

            return compute_triton_attention(query, key, value, trie, params)
        if is_kernel_enabled("cpu.attention") and query.is_cpu:
            from packtrain.ops.cpu.attention import compute_cpu_attention

            return compute_cpu_attention(query, key, value, trie, params)
    if len(trie.paths) > _MAX_SAVED_KEYS_PER_NODE * len(query):
        return checkpoint(_attend_all_segments, query, key, value, trie, params, use_reentrant=False)
    return _attend_all_segments(query, key, value, trie, params)


def _gather_paths(keys: Tensor, trie: TrieMetadata) -> Tensor:
    """Return `keys` along each segment's path. Autograd sums the gradients of a key that several paths share."""
    return keys if trie.segment_lengths == trie.path_lengths else keys.index_select(0, trie.paths)


def _attend_all_segments(
    query: Tensor, key: Tensor, value: Tensor, trie: TrieMetadata, params: AttentionParams
) -> Tensor:
    """Compute attention segment by segment. This reference also serves pre-Ampere GPUs and attention dropout."""
    # With grouped heads, SDPA would fall back from its memory-efficient kernel to one that materializes all scores.
    key, value = (_repeat_heads(_gather_paths(tensor, trie), query) for tensor in (key, value))
    segment_inputs = zip(
        query.split(trie.segment_lengths), key.split(trie.path_lengths), value.split(trie.path_lengths), strict=True
    )
    return torch.cat([_attend_segment(queries, keys, values, params) for queries, keys, values in segment_inputs])


def _attend_segment(query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
    if params.softcap or params.sinks is not None:
        return _compute_eager_attention(query, key, value, params)
    mask = None
    if params.window and len(key) > params.window:
        mask = _build_causal_mask(query, key, params.window)
    elif len(key) > len(query):
        mask = causal_lower_right(len(query), len(key))
    return scaled_dot_product_attention(
        query.transpose(0, 1)[None],
        key.transpose(0, 1)[None],
        value.transpose(0, 1)[None],
        attn_mask=mask,
        is_causal=mask is None,
        dropout_p=params.dropout,
        scale=params.scale,
    )[0].transpose(0, 1)


def _compute_eager_attention(query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
    """Compute one segment's attention from explicit scores, because SDPA supports neither soft-capping nor sinks."""
    scores = torch.einsum("qhw,khw->hqk", query, key).float() * params.scale
    if params.softcap:
        scores = (scores / params.softcap).tanh() * params.softcap
    scores = scores.masked_fill(~_build_causal_mask(query, key, params.window), -torch.inf)
    if params.sinks is not None:
        scores = torch.cat([scores, params.sinks[:, None, None].expand(-1, len(query), 1)], dim=-1)
    probabilities = dropout(scores.softmax(-1)[..., : len(key)].to(value.dtype), params.dropout)
    return torch.einsum("hqk,khw->qhw", probabilities, value)


def _build_causal_mask(query: Tensor, key: Tensor, window: int | None) -> Tensor:
    prefix_length = len(key) - len(query)
    mask = torch.ones(len(query), len(key), dtype=torch.bool, device=query.device).tril_(prefix_length)
    return mask.triu_(prefix_length - window + 1) if window else mask


def _repeat_heads(keys: Tensor, query: Tensor) -> Tensor:
    group_size = query.shape[1] // keys.shape[1]
    return keys.repeat_interleave(group_size, dim=1) if group_size > 1 else keys
