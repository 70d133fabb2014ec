"""Computes a linear layer, with an optional GLU on its input and an optional LoRA, as one autograd function."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from packtrain.ops.autograd_context import AutogradContext
from packtrain.ops.dispatch import is_kernel_enabled
from packtrain.ops.glu import compute_glu, compute_glu_with_gradients
from packtrain.ops.matmul import LowRankUpdate, apply_weight, get_compute_dtype, multiply_matrices
from packtrain.ops.quantization import Dequantizer


class LoraWeights(NamedTuple):
    down: Tensor
    """[rank, in_features] The weight of peft's `lora_A`."""
    up: Tensor
    """[out_features, rank] The weight of peft's `lora_B`."""
    scale: float
    dropout: float


class Projection(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    lora: LoraWeights | None
    dequantizer: Dequantizer | None

    @property
    def shape(self) -> tuple[int, ...]:
        """The logical (out_features, in_features), even if the weight is quantized."""
        return self.dequantizer.shape if self.dequantizer else self.weight.shape


class GateInput(NamedTuple):
    values: Tensor
    activation: str


def apply_linear(
    inputs: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    lora: LoraWeights | None = None,
    dequantizer: Dequantizer | None = None,
    gate: GateInput | None = None,
) -> Tensor:
    """Return `x @ weight.T + bias + scale * dropout(x) @ down.T @ up.T`, [..., out_features].

    x is `inputs`, [..., in_features], multiplied by the activated `gate` if there is one. `dequantizer` converts a
    quantized `weight` to [out_features, in_features] floats. It runs once in each pass, and its result is not saved.
    """
    dtype = get_compute_dtype(inputs)
    in_features = inputs.shape[-1]
    down, up, scale, dropout = lora if lora is not None else (None, None, 0.0, 0.0)
    gate_rows = None
    activation = ""
    if gate is not None:
        gate_rows = gate.values.reshape(-1, in_features).to(dtype)
        activation = gate.activation
    rows = inputs.reshape(-1, in_features).to(dtype)
    if is_kernel_enabled("triton.linear") and (not dropout or is_kernel_enabled("triton.dropout")):
        from packtrain.ops.triton.linear import apply_triton_linear

        outputs = apply_triton_linear(rows, Projection(weight, bias, lora, dequantizer), gate_rows, activation)
    else:
        outputs = _Linear.apply(rows, gate_rows, weight, bias, down, up, scale, dropout, dequantizer, activation)
    return outputs.view(*inputs.shape[:-1], -1)


def _get_dense_weight(weight: Tensor, dequantizer: Dequantizer | None, dtype: torch.dtype) -> Tensor:
    return (dequantizer(weight) if dequantizer else weight).to(dtype)


def _sample_dropout_mask(inputs: Tensor, dropout: float) -> Tensor:
    """Return a boolean mask for `inputs`, or the two seeds from which the CPU kernel generates one."""
    if inputs.is_cpu and is_kernel_enabled("cpu.dropout"):
        return torch.randint(1 << 32, (2,))
    return torch.empty_like(inputs, dtype=torch.bool).bernoulli_(1 - dropout)


def _apply_dropout_mask(values: Tensor, mask: Tensor | None, dropout: float) -> Tensor:
    if mask is None:
        return values
    if mask.dtype == torch.bool:
        return values * mask
    from packtrain.ops.cpu.dropout import apply_dropout

    return apply_dropout(values, mask, dropout)


class _LinearContext(AutogradContext, Protocol):
    scale: float
    dropout: float
    dequantizer: Dequantizer | None
    activation: str


class _Linear(torch.autograd.Function):
    """With m the dropout mask, s = scale / (1 - dropout), h = s (m * x) A^T and y = x W^T + b + h B^T:

    dB = dy^T h      dh = s dy B      dA = dh^T (m * x)      dx = dy W + m * (dh A)      dW = dy^T x

    Only x, m and the low-rank h are saved, and the adapter's terms are added to y and dx in place. With a gate,
    x = f(g) * u is recomputed from g and u, which halves the saved activations of a gated MLP. Autograd casts each
    gradient to its parameter's dtype.
    """

    @staticmethod
    def forward(
        ctx: _LinearContext,
        raw_inputs: Tensor,
        gate: Tensor | None,
        weight: Tensor,
        bias: Tensor | None,
        down: Tensor | None,
        up: Tensor | None,
        scale: float,
        dropout: float,
        dequantizer: Dequantizer | None,
        activation: str,
    ) -> Tensor:
        dtype = raw_inputs.dtype
        inputs = raw_inputs if gate is None else compute_glu(raw_inputs, gate, activation)
        mask = adapter = None
        if down is not None and up is not None:
            if dropout:
                mask = _sample_dropout_mask(inputs, dropout)
                scale = scale / (1 - dropout)
            adapter = LowRankUpdate(
                _apply_dropout_mask(inputs, mask, dropout), (down * scale).to(dtype).T, up.to(dtype).T
            )
        outputs, lora_hidden = apply_weight(inputs, _get_dense_weight(weight, dequantizer, dtype).T, adapter)
        if bias is not None:
            outputs += bias
        needs_inputs = lora_hidden is not None or gate is not None or weight.requires_grad
        ctx.save_for_backward(raw_inputs if needs_inputs else None, gate, weight, down, up, lora_hidden, mask)
        ctx.scale = scale
        ctx.dropout = dropout
        ctx.dequantizer = dequantizer
        ctx.activation = activation
        return outputs

    @staticmethod
    def backward(ctx: _LinearContext, grad: Tensor) -> tuple[Tensor | None, ...]:
        raw_inputs, gate, weight, down, up, lora_hidden, mask = ctx.saved_tensors
        needs_input_grad, needs_gate_grad, needs_weight_grad, needs_bias_grad = ctx.needs_input_grad[:4]
        dtype = grad.dtype
        grad = grad.contiguous()
        inputs = raw_inputs
        grad_inputs = grad_gate = grad_lora_hidden = grad_down = grad_up = adapter = None
        if lora_hidden is not None:
            adapter = LowRankUpdate(grad, (up * ctx.scale).to(dtype), down.to(dtype) if mask is None else None)

        if needs_input_grad or needs_gate_grad:
            grad_inputs, grad_lora_hidden = apply_weight(
                grad, _get_dense_weight(weight, ctx.dequantizer, dtype), adapter
            )
            if mask is not None and grad_lora_hidden is not None:
                grad_inputs += _apply_dropout_mask(
                    multiply_matrices(grad_lora_hidden, down.to(dtype)), mask, ctx.dropout
                )
            if gate is not None:
                inputs, grad_inputs, grad_gate = compute_glu_with_gradients(
                    raw_inputs, gate, ctx.activation, grad_inputs
                )
        else:
            grad_lora_hidden = multiply_matrices(grad, adapter.down) if adapter else None
            inputs = raw_inputs if gate is None else compute_glu(raw_inputs, gate, ctx.activation)

        grad_weight = multiply_matrices(grad.T, inputs) if needs_weight_grad else None
        grad_bias = grad.sum(0) if needs_bias_grad else None
        if grad_lora_hidden is not None:
            grad_up = multiply_matrices(lora_hidden.T, grad).T
            grad_down = multiply_matrices(grad_lora_hidden.T, _apply_dropout_mask(inputs, mask, ctx.dropout))
        return grad_inputs, grad_gate, grad_weight, grad_bias, grad_down, grad_up, None, None, None, None
