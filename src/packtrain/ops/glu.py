"""Computes the gated linear unit of an MLP, `activation(gate) * values`, and its gradients."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from packtrain.ops.dispatch import can_use_avx512_kernel


class _Activation(NamedTuple):
    function: Callable[..., Tensor]
    gradient: Callable[..., Tensor]
    """Maps (output gradient, input) to the input gradient."""
    coefficients: tuple[float, float]
    """The function is x sigmoid(a x + b x^3), for these (a, b)."""


_GELU_COEFFICIENT = 2 * (2 / torch.pi) ** 0.5
# The keys are transformers' activation names.
_ACTIVATIONS = {
    "silu": _Activation(functional.silu, torch.ops.aten.silu_backward, (1, 0)),
    "gelu_pytorch_tanh": _Activation(
        partial(functional.gelu, approximate="tanh"),
        partial(torch.ops.aten.gelu_backward, approximate="tanh"),
        (_GELU_COEFFICIENT, 0.044715 * _GELU_COEFFICIENT),
    ),
}


def get_activation_coefficients(activation: str) -> tuple[float, float]:
    """Return the (a, b) for which `activation` is x sigmoid(a x + b x^3)."""
    return _ACTIVATIONS[activation].coefficients


def compute_glu(values: Tensor, gate: Tensor, activation: str) -> Tensor:
    if can_use_avx512_kernel("cpu.gating", values):
        from packtrain.ops.cpu.rowwise import compute_cpu_glu

        return compute_cpu_glu(values, gate, None, _ACTIVATIONS[activation].coefficients)[0]
    return _ACTIVATIONS[activation].function(gate).mul_(values)


def compute_glu_with_gradients(
    values: Tensor, gate: Tensor, activation: str, grad: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the recomputed output and the gradients of `values` and `gate`.

    `grad`, the gradient of the output, is overwritten.
    """
    function, gradient, coefficients = _ACTIVATIONS[activation]
    if can_use_avx512_kernel("cpu.gating", values):
        from packtrain.ops.cpu.rowwise import compute_cpu_glu

        return compute_cpu_glu(values, gate, grad, coefficients)
    activated_gate = function(gate)
    grad_values = activated_gate * grad
    grad_gate = grad.mul_(values)
    # Computing this in place avoids a fourth [rows, intermediate_size] tensor.
    grad_gate = gradient(grad_gate, gate, grad_input=grad_gate)
    return activated_gate.mul_(values), grad_values, grad_gate
