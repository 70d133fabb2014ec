"""Applies rotary position embeddings with one kernel for each of the forward and backward passes."""

import torch
from torch import Tensor

from packtrain.ops.autograd_context import AutogradContext
from packtrain.ops.dispatch import can_use_avx512_kernel, is_kernel_enabled


def can_fuse_rope(heads: Tensor, cos: Tensor, sin: Tensor) -> bool:
    """Return whether an enabled kernel supports these arguments of `apply_rope`."""
    has_expected_shape = heads.dim() == 4 and len(heads) == 1 and cos.shape == (1, *heads.shape[2:])
    if not has_expected_shape or cos.shape[2] % 2 or cos.requires_grad or sin.requires_grad:
        return False
    return is_kernel_enabled("triton.rope") or all(
        can_use_avx512_kernel("cpu.rope", tensor) for tensor in (heads, cos, sin)
    )


def apply_rope(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Return `heads * cos + rotate_half(heads) * sin`, for `heads` [1, heads, nodes, head_dim].

    `cos` and `sin` are [1, nodes, head_dim], and `can_fuse_rope` must be true.
    """
    if is_kernel_enabled("triton.rope"):
        from packtrain.ops.triton.rope import apply_triton_rope

        return apply_triton_rope(heads.squeeze(0).transpose(0, 1), cos[0], sin[0]).transpose(0, 1)[None]
    return _Rope.apply(heads, cos[0], sin[0])


class _Rope(torch.autograd.Function):
    """With each head split into halves, y = (x1 c1 - x2 s1, x2 c2 + x1 s2).

    The gradient has the same form, with (-s2, -s1) as the sines.
    """

    @staticmethod
    def forward(ctx: AutogradContext, heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _rotate_heads(heads, cos, sin)

    @staticmethod
    def backward(ctx: AutogradContext, grad: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return _rotate_heads(grad, cos, -sin.roll(sin.shape[1] // 2, 1)), None, None


def _rotate_heads(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    from packtrain.ops.cpu.rowwise import apply_cpu_rope

    return apply_cpu_rope(heads[0].transpose(0, 1), cos, sin).transpose(0, 1)[None]
