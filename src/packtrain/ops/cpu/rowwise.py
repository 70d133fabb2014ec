"""Computes the GLU, RMS norm and RoPE of fp32 rows, each in one kernel."""

import math
from collections.abc import Iterator

from torch import Tensor

from packtrain.ops.cpu.launch import ensure_contiguous_rows, require_shape, run_tasks
from packtrain.ops.cpu.simd import VECTOR_WIDTH, emit_exp, emit_fma
from packtrain.ops.cpu.tracing import (
    FLOAT,
    Array,
    Value,
    Variable,
    broadcast_float,
    call_intrinsic,
    emit_range,
    emit_task_range,
    reduce_lanes,
    select_value,
)

_ROWS_PER_TASK = 16
_LANES = 2 * VECTOR_WIDTH


def _count_tasks(rows: Tensor) -> int:
    return -(-len(rows) // _ROWS_PER_TASK)


def _iter_task_rows(task: Value, array: Array) -> Iterator[Value]:
    return emit_task_range(task, _ROWS_PER_TASK, array.shape[0])


def _iter_vectors(*rows: Array) -> Iterator[tuple[Value, Value, list[Value]]]:
    """Yield each vector's start column, the number of remaining columns, and that vector from each of `rows`."""
    for column in emit_range(0, rows[0].shape[0], _LANES):
        remaining = rows[0].shape[0] - column
        yield column, remaining, [row.get_view(column).load_vector(_LANES, remaining) for row in rows]


def compute_cpu_glu(
    values: Tensor, gate: Tensor, grad: Tensor | None, coefficients: tuple[float, float]
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the output and the gradients of `values` and `gate`, all [rows, width].

    The output gradient `grad` may be overwritten. If it is None, only the first result is meaningful.
    """
    require_shape(gate, *values.shape)
    out = values.new_empty(values.shape)
    is_backward = grad is not None
    grads = (out, out) if grad is None else (ensure_contiguous_rows(grad), values.new_empty(values.shape))
    run_tasks(
        _glu_kernel,
        _count_tasks(out),
        out,
        *grads,
        ensure_contiguous_rows(values),
        ensure_contiguous_rows(gate),
        coefficients=coefficients,
        backward=is_backward,
    )
    return out, *grads


def _glu_kernel(
    task: Value,
    out: Array,
    grads: Array,
    grad_gate: Array,
    values: Array,
    gates: Array,
    *,
    coefficients: tuple[float, float],
    backward: bool,
) -> None:
    linear, cubic = coefficients
    for row in _iter_task_rows(task, out):
        for column, remaining, (value, gate) in _iter_vectors(values.get_subarray(row), gates.get_subarray(row)):
            logit = gate * emit_fma(gate * gate, cubic, linear) if cubic else gate * linear
            decay = emit_exp(call_intrinsic("copysign", logit, -1))
            abs_sigmoid = 1 / (1 + decay)
            sigmoid = select_value(logit > 0, abs_sigmoid, decay * abs_sigmoid)
            out.get_view(row, column).store_masked(gate * sigmoid * value, remaining)
            if backward:
                grad = grads.get_view(row, column).load_vector(_LANES, remaining)
                logit_slope = emit_fma(gate * gate, 3 * cubic, linear)
                slope = emit_fma(decay * abs_sigmoid * abs_sigmoid * gate, logit_slope if cubic else linear, sigmoid)
                grad_gate.get_view(row, column).store_masked(grad * value * slope, remaining)
                grads.get_view(row, column).store_masked(grad * gate * sigmoid, remaining)


def compute_cpu_rms_norm(inputs: Tensor, weight: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    """Return the normalized `inputs`, [rows, width], and each row's inverse RMS, [rows, 1]."""
    require_shape(weight, inputs.shape[1])
    out = inputs.new_empty(inputs.shape)
    inverse_rms = inputs.new_full((len(inputs), 1), epsilon)
    run_tasks(
        _rms_norm_forward_kernel,
        _count_tasks(out),
        out,
        inverse_rms,
        ensure_contiguous_rows(inputs),
        ensure_contiguous_rows(weight),
    )
    return out, inverse_rms


def compute_cpu_rms_norm_gradient(inputs: Tensor, weight: Tensor, inverse_rms: Tensor, grad: Tensor) -> Tensor:
    require_shape(weight, inputs.shape[1])
    out = inputs.new_empty(inputs.shape)
    run_tasks(
        _rms_norm_backward_kernel,
        _count_tasks(out),
        out,
        inverse_rms,
        ensure_contiguous_rows(inputs),
        ensure_contiguous_rows(weight),
        ensure_contiguous_rows(grad),
    )
    return out


def _compute_mean_product(*rows: Array) -> Value:
    total = Variable(broadcast_float(0, _LANES))
    for _, _, vectors in _iter_vectors(*rows):
        total.value += math.prod(vectors)
    return reduce_lanes("fadd", total.value) / rows[0].shape[0].convert_type("sitofp", FLOAT)


def _rms_norm_forward_kernel(task: Value, out: Array, inverse_rms: Array, inputs: Array, weight: Array) -> None:
    """Write `out` and `inverse_rms`. On entry, `inverse_rms` is filled with epsilon."""
    for row in _iter_task_rows(task, out):
        mean_square = _compute_mean_product(inputs.get_subarray(row), inputs.get_subarray(row))
        factor = 1 / call_intrinsic("sqrt", mean_square + inverse_rms.load_scalar(row))
        inverse_rms.get_view(row).store_value(factor)
        for column, remaining, (value, scale) in _iter_vectors(inputs.get_subarray(row), weight):
            out.get_view(row, column).store_masked(value * factor * scale, remaining)


def _rms_norm_backward_kernel(
    task: Value, out: Array, inverse_rms: Array, inputs: Array, weight: Array, grads: Array
) -> None:
    for row in _iter_task_rows(task, out):
        operands = (inputs.get_subarray(row), weight, grads.get_subarray(row))
        factor = inverse_rms.load_scalar(row)
        projection = _compute_mean_product(*operands) * factor * factor
        for column, remaining, (value, scale, grad) in _iter_vectors(*operands):
            out.get_view(row, column).store_masked((scale * grad - value * projection) * factor, remaining)


def apply_cpu_rope(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Return `heads`, [rows, heads, head_dim], rotated by `cos` and `sin`, [rows, head_dim]."""
    for table in cos, sin:
        require_shape(table, len(heads), heads.shape[2])
    out = heads.new_empty(heads.shape)
    run_tasks(
        _rope_kernel,
        _count_tasks(out),
        out,
        ensure_contiguous_rows(heads),
        ensure_contiguous_rows(cos),
        ensure_contiguous_rows(sin),
    )
    return out


def _rope_kernel(task: Value, out: Array, heads: Array, cos: Array, sin: Array) -> None:
    half = out.shape[2] // 2

    def load_halves(array: Array, column: Value) -> list[Value]:
        return [array.get_view(offset).load_vector(_LANES, half - column) for offset in (column, column + half)]

    for row in _iter_task_rows(task, out):
        for head in emit_range(0, out.shape[1]):
            for column in emit_range(0, half, _LANES):
                head_row = heads.get_subarray(row).get_subarray(head)
                cos_row = cos.get_subarray(row)
                sin_row = sin.get_subarray(row)
                x1, x2 = load_halves(head_row, column)
                c1, c2 = load_halves(cos_row, column)
                s1, s2 = load_halves(sin_row, column)
                out.get_view(row, head, column).store_masked(x1 * c1 - x2 * s1, half - column)
                out.get_view(row, head, column + half).store_masked(x2 * c2 + x1 * s2, half - column)
