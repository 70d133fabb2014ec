"""Fuses the residual addition with the RMS norm that follows it, with one launch for each pass.

With x = residual + update, r = 1 / sqrt(mean(x^2) + epsilon), n = x r, y = (w + offset) n and g = (w + offset) dy:

    dx = r (g - n mean(g n)) + the gradient that reaches x through the residual stream      dw = sum(dy n)
"""

from functools import cache
from typing import NamedTuple, Protocol

import torch
import triton
import triton.language as tl
from torch import Tensor

from packtrain.ops.autograd_context import AutogradContext
from packtrain.ops.triton.launch import allocate_rows, ceil_divide, flatten_rows, launch_kernel, round_to_power_of_two

_TILE_ELEMENTS = 2048
# Each program holds a partial sum of the weight's gradient.
_MAX_ACCUMULATING_PROGRAMS = 512


class NormParams(NamedTuple):
    epsilon: float
    weight_offset: float
    """This is added to the weight. Gemma scales by 1 + weight."""
    output_dtype: torch.dtype
    output_reserved_columns: int = 0
    grad_reserved_columns: int = 0


@triton.jit(do_not_specialize=["row_count"])
def _norm_forward_kernel(
    residual: tl.tensor, update: tl.tensor, weight: tl.tensor, hidden: tl.tensor, output: tl.tensor,
    residual_stride: tl.tensor, output_stride: tl.tensor, row_count: tl.tensor, epsilon: tl.tensor,
    weight_offset: tl.tensor, WIDTH: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    columns = tl.arange(0, BLOCK)[None, :]
    in_range = (rows < row_count) & (columns < WIDTH)
    x = tl.load(residual + rows * residual_stride + columns, in_range, 0.0)
    if update is not None:
        x = (x.to(tl.float32) + tl.load(update + rows * WIDTH + columns, in_range, 0.0).to(tl.float32)).to(x.dtype)
        tl.store(hidden + rows * WIDTH + columns, x, in_range)
    x = x.to(tl.float32)
    inverse_rms = tl.rsqrt(tl.sum(x * x, 1)[:, None] / WIDTH + epsilon)
    scale = tl.load(weight + columns, columns < WIDTH, 0.0).to(tl.float32) + weight_offset
    tl.store(output + rows * output_stride + columns, x * inverse_rms * scale, in_range)


@triton.jit(do_not_specialize=["row_count"])
def _norm_backward_kernel(
    grad_output: tl.tensor, grad_residual: tl.tensor, hidden: tl.tensor, weight: tl.tensor, grad_hidden: tl.tensor,
    weight_partials: tl.tensor, grad_output_stride: tl.tensor, grad_residual_stride: tl.tensor,
    hidden_stride: tl.tensor, grad_hidden_stride: tl.tensor, row_count: tl.tensor, epsilon: tl.tensor,
    weight_offset: tl.tensor, WIDTH: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    columns = tl.arange(0, BLOCK)[None, :]
    scale = tl.load(weight + columns, columns < WIDTH, 0.0).to(tl.float32) + weight_offset
    weight_sums = tl.zeros([BLOCK_ROWS, BLOCK], tl.float32)
    for tile in range(tl.program_id(0), tl.cdiv(row_count, BLOCK_ROWS), tl.num_programs(0)):
        rows = (tile * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]).to(tl.int64)
        in_range = (rows < row_count) & (columns < WIDTH)
        x = tl.load(hidden + rows * hidden_stride + columns, in_range, 0.0).to(tl.float32)
        grad = tl.load(grad_output + rows * grad_output_stride + columns, in_range, 0.0).to(tl.float32)
        residual_grad = 0.0
        if grad_residual is not None:
            residual_grad = tl.load(grad_residual + rows * grad_residual_stride + columns, in_range, 0.0).to(tl.float32)
        inverse_rms = tl.rsqrt(tl.sum(x * x, 1)[:, None] / WIDTH + epsilon)
        normalized = x * inverse_rms
        if weight_partials is not None:
            weight_sums += grad * normalized
        grad *= scale
        grad = inverse_rms * (grad - normalized * (tl.sum(grad * normalized, 1)[:, None] / WIDTH))
        tl.store(grad_hidden + rows * grad_hidden_stride + columns, grad + residual_grad, in_range)
    if weight_partials is not None:
        partials = weight_partials + tl.program_id(0) * WIDTH + columns
        tl.store(partials, tl.sum(weight_sums, 0)[None, :], columns < WIDTH)


@cache
def _choose_tiling(width: int) -> dict[str, int]:
    block = round_to_power_of_two(width)
    block_rows = max(_TILE_ELEMENTS // block, 1)
    return {"WIDTH": width, "BLOCK_ROWS": block_rows, "BLOCK": block, "num_warps": min(block_rows * block // 512, 16)}


def add_and_normalize(
    residual: Tensor, update: Tensor | None, weight: Tensor, params: NormParams
) -> tuple[Tensor, Tensor]:
    """Return `residual + update` and its norm, all [rows, width].

    Even with no `update`, use the first result as the residual stream: its gradient is then added inside the kernel.
    """
    return _AddNorm.apply(residual, update, weight, params)


def apply_triton_rms_norm(inputs: Tensor, weight: Tensor, epsilon: float, weight_offset: float) -> Tensor:
    """Compute `packtrain.ops.rms_norm.apply_rms_norm` with the Triton kernel."""
    params = NormParams(epsilon, weight_offset, inputs.dtype)
    return add_and_normalize(flatten_rows(inputs, inputs.shape[-1]), None, weight, params)[1].view(inputs.shape)


class _AddNormContext(AutogradContext, Protocol):
    params: NormParams


class _AddNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: _AddNormContext, residual: Tensor, update: Tensor | None, weight: Tensor, params: NormParams
    ) -> tuple[Tensor, Tensor]:
        row_count, width = residual.shape
        hidden = residual if update is None else residual.new_empty(row_count, width)
        output = allocate_rows(residual, width, params.output_reserved_columns, params.output_dtype)
        tiling = _choose_tiling(width)
        launch_kernel(
            _norm_forward_kernel, (ceil_divide(row_count, tiling["BLOCK_ROWS"]),),
            residual, None if update is None else update.contiguous(), weight, hidden, output,
            residual.stride(0), output.stride(0), row_count, params.epsilon, params.weight_offset, **tiling,
        )  # fmt: skip
        ctx.save_for_backward(hidden, weight)
        ctx.set_materialize_grads(False)
        ctx.params = params
        return hidden, output

    @staticmethod
    def backward(ctx: _AddNormContext, grad_residual: Tensor | None, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight = ctx.saved_tensors
        row_count, width = hidden.shape
        params = ctx.params
        tiling = _choose_tiling(width)
        program_count = ceil_divide(row_count, tiling["BLOCK_ROWS"])
        partials = None
        if ctx.needs_input_grad[2]:
            program_count = min(program_count, _MAX_ACCUMULATING_PROGRAMS)
            partials = hidden.new_empty(program_count, width, dtype=torch.float32)
        grad_output = flatten_rows(grad_output, width)
        if grad_residual is not None:
            grad_residual = flatten_rows(grad_residual, width)
        grad_hidden = allocate_rows(hidden, width, params.grad_reserved_columns)
        launch_kernel(
            _norm_backward_kernel, (program_count,), grad_output, grad_residual, hidden, weight, grad_hidden, partials,
            grad_output.stride(0), 0 if grad_residual is None else grad_residual.stride(0), hidden.stride(0),
            grad_hidden.stride(0), row_count, params.epsilon, params.weight_offset, **tiling,
        )  # fmt: skip
        grad_update = grad_hidden if ctx.needs_input_grad[1] else None
        grad_weight = None if partials is None else partials.sum(0)
        return grad_hidden, grad_update, grad_weight, None
