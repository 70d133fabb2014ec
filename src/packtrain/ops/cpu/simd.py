"""Emits the vector arithmetic that the CPU kernels share."""

import math
from collections.abc import Callable, Sequence

from packtrain.ops.cpu.jit import CPU_CAPABILITY
from packtrain.ops.cpu.tracing import (
    FLOAT,
    INT,
    Array,
    Operand,
    Value,
    Variable,
    call_intrinsic,
    emit_range,
    select_value,
    shuffle_lanes,
)

# The number of floats in a vector register and in a cache line.
VECTOR_WIDTH = 16 if CPU_CAPABILITY == "AVX512" else 8
CACHE_LINE_FLOATS = 16


def emit_fma(left: Operand, right: Operand, addend: Operand) -> Value:
    return call_intrinsic("fmuladd", left, right, addend)


def multiply_tile(
    load_left: Callable[[int, Value], Value],
    load_right: Callable[[Value], Value],
    depth: Operand,
    initial_values: Sequence[Value],
) -> list[Value]:
    """Return, for each row, `initial_values[row]` plus the sum of `load_left(row, term) * load_right(term)`.

    `term` runs over `range(depth)`, and the accumulators stay in registers.
    """
    accumulators = [Variable(initial_value) for initial_value in initial_values]
    for term in emit_range(0, depth):
        right_vector = load_right(term)
        for row, accumulator in enumerate(accumulators):
            accumulator.value = emit_fma(load_left(row, term), right_vector, accumulator.value)
    return [accumulator.value for accumulator in accumulators]


def transpose_tile(target: Array, source: Array) -> None:
    """Write the transpose of the VECTOR_WIDTH x VECTOR_WIDTH tile at `source` to `target`, which may be `source`.

    Each round interleaves the first half of the rows with the second half.
    """
    rows = [source.get_view(row).load_vector(VECTOR_WIDTH) for row in range(VECTOR_WIDTH)]
    half = VECTOR_WIDTH // 2
    permutations = [
        [start + lane // 2 + lane % 2 * VECTOR_WIDTH for lane in range(VECTOR_WIDTH)] for start in (0, half)
    ]
    for _ in range(half.bit_length()):
        rows = [
            shuffle_lanes(rows[row], rows[row + half], permutation)
            for row in range(half)
            for permutation in permutations
        ]
    for row, vector in enumerate(rows):
        target.get_view(row).store_value(vector)


def emit_exp(value: Value) -> Value:
    """Emit exp(`value`) for values up to about 0. The result is exactly 0 below -40, which avoids slow subnormals."""
    # Adding 1.5 * 2**23 rounds to an integer, and leaves that integer in the low mantissa bits.
    shifted = emit_fma(value, math.log2(math.e), 1.5 * 2**23)
    exponent = shifted - 1.5 * 2**23
    # ln 2 is split into two constants. The larger has so few significant bits that its product is exact.
    remainder = emit_fma(exponent, 2.12194440e-4, emit_fma(exponent, -0.693359375, value))
    series: Operand = 1 / math.factorial(7)
    for power in reversed(range(7)):
        series = emit_fma(series, remainder, 1 / math.factorial(power))
    scale = ((shifted.convert_type("bitcast", INT) + 127) << 23).convert_type("bitcast", FLOAT)
    return select_value(value < -40, 0, series * scale)
