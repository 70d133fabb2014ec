"""Computes SwiGLU and GeGLU with one launch for each of the forward and backward passes.

Both activations are f(g) = g sigmoid(z) with z = a g + b g^3, so f'(g) = sigmoid(z) (1 + g (1 - sigmoid(z)) z').
"""

import triton
import triton.language as tl
from torch import Tensor

from packtrain.ops.triton.launch import ceil_divide, launch_kernel, round_to_power_of_two

_TILE_ELEMENTS = 2048
_MAX_BLOCK = 512


@triton.jit(do_not_specialize=["row_count"])
def _gating_kernel(
    gate: tl.tensor, values: tl.tensor, product: tl.tensor, grad_gate: tl.tensor, grad_values: tl.tensor,
    gate_stride: tl.tensor, values_stride: tl.tensor, product_stride: tl.tensor, grad_stride: tl.tensor,
    row_count: tl.tensor, width: tl.tensor, LINEAR: tl.constexpr, CUBIC: tl.constexpr, BLOCK_ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    column_blocks = tl.cdiv(width, BLOCK)
    rows = (tl.program_id(0) // column_blocks).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    columns = tl.program_id(0) % column_blocks * BLOCK + tl.arange(0, BLOCK)[None, :]
    in_range = (rows < row_count) & (columns < width)
    g = tl.load(gate + rows * gate_stride + columns, in_range, 0.0).to(tl.float32)
    u = tl.load(values + rows * values_stride + columns, in_range, 0.0).to(tl.float32)
    cubic = CUBIC * g * g if CUBIC > 0 else 0.0
    sigmoid = tl.sigmoid(g * (LINEAR + cubic))
    if grad_gate is not None:
        grad = tl.load(product + rows * product_stride + columns, in_range, 0.0).to(tl.float32)
        slope = sigmoid * (1 + g * (1 - sigmoid) * (LINEAR + 3 * cubic))
        tl.store(grad_gate + rows * grad_stride + columns, grad * u * slope, in_range)
        tl.store(grad_values + rows * grad_stride + columns, grad * g * sigmoid, in_range)
    tl.store(product + rows * product_stride + columns, g * sigmoid * u, in_range)


def apply_gate(
    gate: Tensor, values: Tensor, coefficients: tuple[float, float], product: Tensor, grads: Tensor | None = None
) -> None:
    """Write f(gate) * values to `product`, all [rows, width]. `coefficients` is the activation's (a, b).

    With `grads`, [rows, 2 * width], `product` first holds its own gradient, and those of `gate` and `values` are
    written side by side to `grads`.
    """
    row_count, width = gate.shape
    block = min(round_to_power_of_two(width), _MAX_BLOCK)
    block_rows = _TILE_ELEMENTS // block
    grad_gate, grad_values = (None, None) if grads is None else grads.chunk(2, 1)
    launch_kernel(
        _gating_kernel, (ceil_divide(row_count, block_rows) * ceil_divide(width, block),),
        gate, values, product, grad_gate, grad_values, gate.stride(0), values.stride(0), product.stride(0),
        0 if grads is None else grads.stride(0), row_count, width, *coefficients, block_rows, block, num_warps=4,
    )  # fmt: skip
