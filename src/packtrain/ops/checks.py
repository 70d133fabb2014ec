"""Validates the kernels that the probe's forward and backward passes do not run: dropout and the AdamW update."""

from collections.abc import Callable
from functools import wraps

import numpy as np
import torch
from torch import Tensor

from packtrain.errors import format_exception
from packtrain.ops.dispatch import enable_kernels
from packtrain.ops.linear import LoraWeights, apply_linear
from packtrain.ops.rounding import round_stochastically

_DROPOUT = 0.25
_ROW_COUNT = 160
_WIDTH = 48


def _report_errors[**P](check: Callable[P, str | None]) -> Callable[P, str | None]:
    """Make `check` preserve the CPU's RNG state, and return any exception as its failure reason."""

    @wraps(check)
    def run_check(*args: P.args, **kwargs: P.kwargs) -> str | None:
        try:
            with torch.random.fork_rng(devices=[]):
                return check(*args, **kwargs)
        except Exception as error:
            # A compiler and its toolchain can raise any exception type.
            return f"the probe raised {format_exception(error)}"

    return run_check


@_report_errors
def check_dropout(kernel: str, device: torch.device, dtype: torch.dtype) -> str | None:
    """Compare LoRA with `kernel`'s dropout to plain autograd with the same mask. Return the failure reason, if any."""
    enable_kernels(["triton.linear", kernel] if kernel.startswith("triton") else [kernel])
    generator = torch.Generator().manual_seed(0)
    shapes = (_ROW_COUNT, _WIDTH), (16, _WIDTH), (_WIDTH, 16), (_ROW_COUNT, _WIDTH)
    *inputs, grad = (torch.randn(shape, generator=generator).to(device, dtype).requires_grad_() for shape in shapes)
    identity = torch.eye(_WIDTH, device=device, dtype=dtype)

    def apply_adapter(x: Tensor, down: Tensor, up: Tensor) -> Tensor:
        torch.default_generator.manual_seed(0)
        return apply_linear(x, torch.zeros_like(identity), None, LoraWeights(down, up, 2.0, _DROPOUT))

    mask = apply_adapter(torch.ones_like(inputs[0]), identity, identity) != 0
    keep_rate = float(mask.float().mean())
    if abs(keep_rate - (1 - _DROPOUT)) > 0.03:
        return f"its mask kept {keep_rate:.0%} of the values at a dropout probability of {_DROPOUT}"
    x, down, up = inputs
    actual_output = apply_adapter(*inputs)
    expected_output = (x * mask) @ down.T @ up.T * (2 / (1 - _DROPOUT))
    actual = [actual_output, *torch.autograd.grad(actual_output, inputs, grad)]
    expected = [expected_output, *torch.autograd.grad(expected_output, inputs, grad)]
    return _describe_mismatch(actual, expected, max(4 * torch.finfo(dtype).eps, 4e-3))


@_report_errors
def check_adamw(device: torch.device) -> str | None:
    """Compare one fused update to torch's fp32 AdamW with stochastic rounding. Return the failure reason, if any."""
    from packtrain.ops.triton.adamw import step_adamw

    values = torch.randn(4, 40_000, generator=torch.Generator().manual_seed(0)).to(device, torch.bfloat16)
    values[3].abs_()
    weight, grad, first_moment, second_moment = values.float()
    weight.grad = grad
    optimizer = torch.optim.AdamW([weight], lr=0.5, betas=(0.8, 0.7), weight_decay=0.2)
    optimizer.state[weight] = {"step": torch.tensor(2.0), "exp_avg": first_moment, "exp_avg_sq": second_moment}
    optimizer.step()
    noise_offsets = [7, 30_000, 60_000]
    expected = list(map(round_stochastically, (weight, first_moment, second_moment), noise_offsets))
    step_adamw([values.unbind()], np.array([3.0]), np.array([noise_offsets]), optimizer.param_groups[0])
    # With the same noise, only a few elements round the other way.
    return _describe_mismatch([values[0], values[2], values[3]], expected, 5e-4)


def _describe_mismatch(actual: list[Tensor], expected: list[Tensor], tolerance: float) -> str | None:
    for actual_tensor, expected_tensor in zip(actual, expected, strict=True):
        reference = expected_tensor.detach().float()
        relative_error = float((actual_tensor.detach().float() - reference).norm() / reference.norm())
        # The negated comparison also rejects NaN.
        if not relative_error <= tolerance:
            return f"its relative error against PyTorch is {relative_error:.2g}, above the tolerance of {tolerance:.2g}"
    return None
