"""Gives the peers torch's variable-length flash attention, so that they need no flash-attn build."""

import inspect
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import varlen
from torch.nn.functional import scaled_dot_product_attention


def backport_grouped_varlen() -> None:
    """Add the `enable_gqa` parameter of torch 2.12 to an older `varlen_attn`, whose kernel already groups heads.

    Unsloth looks for that parameter. Without it and without xformers, it calls SDPA once per example.
    """
    original = varlen.varlen_attn
    if "enable_gqa" in inspect.signature(original).parameters:
        return

    def varlen_attn(
        *args: Any, window_size: tuple[int, int] = (-1, -1), enable_gqa: bool = False, **kwargs: Any
    ) -> Tensor:
        return original(*args, window_size=window_size, **kwargs)

    varlen.varlen_attn = varlen_attn


def compute_packed_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    scaling: float,
    cu_seq_lens_q: Tensor,
    max_length_q: int,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Apply causal attention within each example: (1, heads, tokens, head_dim) to (1, tokens, heads, head_dim)."""
    if not query.is_cuda:
        outputs = [
            scaled_dot_product_attention(
                *(states[:, :, start:end] for states in (query, key, value)),
                is_causal=True,
                scale=scaling,
                enable_gqa=True,
            )
            for start, end in pairwise(cu_seq_lens_q.unique().tolist())
        ]
        return torch.cat(outputs, dim=2).transpose(1, 2), None
    output = varlen.varlen_attn(
        *(states.squeeze(0).transpose(0, 1).to(value.dtype) for states in (query, key, value)),
        cu_seq_lens_q,
        cu_seq_lens_q,
        max_length_q,
        max_length_q,
        scale=scaling,
        window_size=(-1, 0),
        enable_gqa=True,
    )
    return output.unsqueeze(0), None
