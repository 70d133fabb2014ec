"""Computes RMS normalization, saving only the input and one scalar per row for the backward pass."""

from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional

from packtrain.ops.autograd_context import AutogradContext
from packtrain.ops.dispatch import can_use_avx512_kernel, is_kernel_enabled


def apply_rms_norm(inputs: Tensor, weight: Tensor, epsilon: float, weight_offset: float = 0.0) -> Tensor:
    """Normalize the last axis of `inputs`, and scale it by `weight + weight_offset`."""
    if is_kernel_enabled("triton.rms_norm"):
        from packtrain.ops.triton.rms_norm import apply_triton_rms_norm

        return apply_triton_rms_norm(inputs, weight, epsilon, weight_offset)
    if weight_offset:
        # In 16 bits the sum would lose most of a small weight's digits.
        return apply_rms_norm(inputs, weight.float() + weight_offset, epsilon).to(inputs.dtype)
    # torch has a fused kernel for CUDA. On other devices it composes operators that each save a tensor.
    if inputs.is_cuda and inputs.dtype == weight.dtype:
        with torch.autocast("cuda", enabled=False):
            return functional.rms_norm(inputs, weight.shape, weight, epsilon)
    return _RmsNorm.apply(inputs.reshape(-1, inputs.shape[-1]), weight, epsilon).view(inputs.shape)


class _RmsNormContext(AutogradContext, Protocol):
    uses_cpu_kernel: bool


class _RmsNorm(torch.autograd.Function):
    """With r = 1 / sqrt(mean(x^2) + epsilon), y = w x r and g = w dy:

    dx = r (g - x r^2 mean(g x))      dw = sum(dy x r)
    """

    @staticmethod
    def forward(ctx: _RmsNormContext, inputs: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        ctx.uses_cpu_kernel = can_use_avx512_kernel("cpu.rms_norm", inputs) and weight.dtype == inputs.dtype
        if ctx.uses_cpu_kernel:
            from packtrain.ops.cpu.rowwise import compute_cpu_rms_norm

            out, inverse_rms = compute_cpu_rms_norm(inputs, weight, epsilon)
        else:
            inputs_fp32 = inputs.float()
            mean_square = torch.linalg.vector_norm(inputs_fp32, dim=-1, keepdim=True).square() / inputs_fp32.shape[-1]
            inverse_rms = (mean_square + epsilon).rsqrt()
            output_dtype = torch.promote_types(inputs.dtype, weight.dtype)
            out = (inputs_fp32 * inverse_rms).to(inputs.dtype).to(output_dtype).mul_(weight)
        ctx.save_for_backward(inputs, weight, inverse_rms)
        return out

    @staticmethod
    def backward(ctx: _RmsNormContext, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight, inverse_rms = ctx.saved_tensors
        if ctx.uses_cpu_kernel:
            from packtrain.ops.cpu.rowwise import compute_cpu_rms_norm_gradient

            grad_weight = (grad * inverse_rms).mul_(inputs).sum(0) if ctx.needs_input_grad[1] else None
            return compute_cpu_rms_norm_gradient(inputs, weight, inverse_rms, grad), grad_weight, None
        inputs_fp32 = inputs.float()
        scaled_grad = grad * inverse_rms
        grad_weight = (scaled_grad * inputs_fp32).sum(0) if ctx.needs_input_grad[1] else None
        projection = (scaled_grad.mul_(weight) * inputs_fp32).mean(-1, keepdim=True)
        return scaled_grad.addcmul_(inputs_fp32, projection * -inverse_rms.square()), grad_weight, None
