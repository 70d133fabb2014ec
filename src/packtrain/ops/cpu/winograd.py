"""Multiplies fp32 matrices with Winograd's 1968 inner product, which uses an AMD Zen's adders and multipliers together.

A plain product keeps two multiply-add units busy and two adders idle. For a row a and a column b,

    a0 b0 + a1 b1 = (a0 + b1) (a1 + b0) - a0 a1 - b0 b1

where the last two terms are summed once per row and once per column, instead of once per pair. Computing two of every
three terms that way, and the third directly, occupies all four units and yields three terms for two multiplications.

A sum such as a0 + b1 would lose the smaller operand's precision, so rows and columns are first scaled to unit norm. The
error is then about that of a plain product, or about ten times more in a row whose two outliers are an a0 and its a1.
No row depends on another, and a row of zeros gives zeros.
"""

from collections.abc import Callable
from itertools import product

import torch
from llvmlite import ir
from torch import Tensor

from packtrain.ops.cpu.launch import ensure_contiguous_rows, require_shape, run_tasks
from packtrain.ops.cpu.simd import CACHE_LINE_FLOATS, VECTOR_WIDTH, emit_fma, multiply_tile, transpose_tile
from packtrain.ops.cpu.tracing import (
    FLOAT,
    INT,
    POINTER,
    Array,
    Value,
    Variable,
    broadcast_float,
    call_intrinsic,
    current_builder,
    emit_if,
    emit_range,
    emit_task_range,
    get_lane_indices,
    reduce_lanes,
    select_value,
)

# The shape of an output tile. With its operands, it occupies all 32 AVX-512 registers.
_TILE_ROWS = 6
_TILE_COLUMNS = 3 * VECTOR_WIDTH
_VECTOR_OFFSETS = range(0, _TILE_COLUMNS, VECTOR_WIDTH)
# A chunk has three registers of terms. Terms i, i + VECTOR_WIDTH and i + 2 * VECTOR_WIDTH form a triple.
_CHUNK_DEPTH = 3 * VECTOR_WIDTH
# A panel of columns with this depth fits in a core's L2 cache. Deeper products are computed in several passes.
_MAX_DEPTH = 2304
_TILES_PER_TASK = 8

Tile = list[list[Variable]]


def compute_winograd_product(
    left: Tensor, right: Tensor, low_rank: tuple[Tensor, Tensor, Tensor | None] | None = None
) -> tuple[Tensor, Tensor]:
    """Return `left @ right + lora_hidden @ up` and `lora_hidden = source @ down`.

    `left` is [m, k], `right` is [k, n], and `low_rank` is (source [m, k], down [k, rank], up [rank, n]).
    """
    row_count, depth = left.shape
    column_count = right.shape[1]
    is_transposed = right.stride(1) != 1
    require_shape(right, depth, column_count)
    if low_rank:
        rank = low_rank[1].shape[1]
        for tensor, shape in zip(low_rank, [(row_count, depth), (depth, rank), (rank, column_count)], strict=True):
            if tensor is not None:
                require_shape(tensor, *shape)
    left = ensure_contiguous_rows(left)
    right = ensure_contiguous_rows(right.T if is_transposed else right)
    out = left.new_empty(row_count, column_count)
    empty = left.new_empty(0, 0)
    source, down, up = (
        empty if operand is None else ensure_contiguous_rows(operand) for operand in low_rank or [None] * 3
    )
    tile_count = -(-row_count // _TILE_ROWS)
    panel_count = -(-column_count // _TILE_COLUMNS)
    lora_hidden = left.new_empty(row_count, down.shape[1])
    pass_count = -(-depth // _MAX_DEPTH)
    chunk_count = -(-depth // (_CHUNK_DEPTH * pass_count))
    packed = left.new_empty(tile_count, chunk_count, _TILE_ROWS * _CHUNK_DEPTH)
    row_stats = left.new_empty(tile_count * _TILE_ROWS, 2)
    split_count = min(-(-2 * torch.get_num_threads() // panel_count), tile_count)
    for start in range(0, depth, chunk_count * _CHUNK_DEPTH):
        run_tasks(
            _pack_rows, -(-tile_count // _TILES_PER_TASK), left, start, packed, row_stats, source, down, lora_hidden
        )
        run_tasks(
            _multiply_panel,
            panel_count * split_count,
            out,
            packed,
            row_stats,
            right,
            is_transposed,
            start,
            lora_hidden,
            up,
            split_count,
        )
        # Only the first pass computes the low-rank term.
        down = up = empty
    return out, lora_hidden


def _normalize_vectors(
    triple_count: Value,
    load_term: Callable[[Value, int], Value],
    get_target: Callable[[Value, int], Array],
    along_lanes: bool,
) -> list[Value]:
    """Scale `triple_count` triples of vectors to unit norm, and store them at `get_target`.

    Return the original norm, and the sum of the products of each scaled triple's first two terms. With `along_lanes`,
    all lanes belong to one row and the results are scalars. Otherwise each lane is a separate column.
    """

    def reduce_total(vector: Value, operation: str = "fadd") -> Value:
        return reduce_lanes(operation, vector) if along_lanes else vector

    squares = Variable(broadcast_float(0, VECTOR_WIDTH))
    cross_sum = Variable(broadcast_float(0, VECTOR_WIDTH))
    # Non-negative floats have the same order as their bit patterns.
    max_bits = Variable(broadcast_float(0, VECTOR_WIDTH).convert_type("bitcast", INT))
    for triple in emit_range(0, triple_count):
        first, second, third = terms = [load_term(triple, index) for index in range(3)]
        squares.value += emit_fma(first, first, emit_fma(second, second, third * third))
        for term in terms:
            max_bits.value = call_intrinsic("smax", max_bits.value, term.convert_type("bitcast", INT) & 0x7FFFFFFF)
    # The maximum replaces the norm if the squares would leave fp32's range, as in the gradient of a zero embedding.
    max_magnitude = reduce_total(max_bits.value, "smax").convert_type("bitcast", FLOAT)
    norm = select_value(
        (max_magnitude > 1e-15) & (max_magnitude < 1e15),
        call_intrinsic("sqrt", reduce_total(squares.value)),
        max_magnitude,
    )
    factor = broadcast_float(select_value(norm > 1e-37, 1 / norm, 0), VECTOR_WIDTH)
    for triple in emit_range(0, triple_count):
        # Every second a1 and b1 is negated. Otherwise all-positive terms would grow the sums that must cancel.
        is_odd = (get_lane_indices(VECTOR_WIDTH) if along_lanes else triple) & 1
        signed_factor = select_value(is_odd > 0, -1 * factor, factor)
        scaled = [load_term(triple, index) * (signed_factor if index == 1 else factor) for index in range(3)]
        cross_sum.value = emit_fma(scaled[0], scaled[1], cross_sum.value)
        for index in range(3):
            get_target(triple, index).store_value(scaled[index])
    return [norm, reduce_total(cross_sum.value)]


def _get_tile_rows(tile: Value, row_count: Value) -> list[Value]:
    """Return the row indices of `tile`. Indices past `row_count` are clamped to the last row."""
    return [call_intrinsic("smin", tile * _TILE_ROWS + row, row_count - 1) for row in range(_TILE_ROWS)]


def _pack_rows(
    task: Value,
    left: Array,
    start: Value,
    packed: Array,
    row_stats: Array,
    source: Array,
    down: Array,
    lora_hidden: Array,
) -> None:
    """Normalize tiles of rows into `packed`, and compute their `lora_hidden` while they are in the cache."""

    def pack_row(tile: Value, row: Value) -> None:
        terms = left.get_subarray(call_intrinsic("smin", tile * _TILE_ROWS + row, left.shape[0] - 1))

        def load_term(chunk: Value, third: int) -> Value:
            offset = start + chunk * _CHUNK_DEPTH + third * VECTOR_WIDTH
            return terms.get_view(offset).load_vector(VECTOR_WIDTH, valid_count=terms.shape[0] - offset)

        stats = _normalize_vectors(
            packed.shape[1],
            load_term,
            lambda chunk, third: packed.get_view(tile, chunk, row * _CHUNK_DEPTH + third * VECTOR_WIDTH),
            True,
        )
        for column, stat in enumerate(stats):
            row_stats.get_view(tile * _TILE_ROWS + row, column).store_value(stat)

    def project_down(tile: Value, column: Value) -> None:
        rows = _get_tile_rows(tile, left.shape[0])
        valid_count = down.shape[1] - column

        def load_down_row(term: Value) -> Value:
            left.get_view((tile + 1) * _TILE_ROWS, term * _TILE_ROWS).prefetch_line()
            return down.get_view(term, column).load_vector(VECTOR_WIDTH, valid_count)

        zeros = [broadcast_float(0, VECTOR_WIDTH)] * _TILE_ROWS
        sums = multiply_tile(lambda row, term: source.load_scalar(rows[row], term), load_down_row, down.shape[0], zeros)
        for row, total in zip(rows, sums, strict=True):
            lora_hidden.get_view(row, column).store_masked(total, valid_count)

    for tile in emit_task_range(task, _TILES_PER_TASK, packed.shape[0]):
        for row in emit_range(0, _TILE_ROWS):
            pack_row(tile, row)
        for column in emit_range(0, down.shape[1], VECTOR_WIDTH):
            project_down(tile, column)


def _copy_square(target: Array, source: Array, row: Value, column: Value, is_transposed: Value) -> None:
    """Copy a VECTOR_WIDTH x VECTOR_WIDTH tile of `source` to `target`, with zeros beyond the bounds of `source`."""
    prefetch_offset = select_value(is_transposed, 3 * CACHE_LINE_FLOATS, 2 * CACHE_LINE_FLOATS * source.strides[0])
    for row_offset in emit_range(0, VECTOR_WIDTH):
        valid_count = select_value(row + row_offset < source.shape[0], source.shape[1] - column, 0)
        source.get_view(row + row_offset, column + prefetch_offset).prefetch_line()
        target.get_view(row_offset).store_value(
            source.get_view(row + row_offset, column).load_vector(VECTOR_WIDTH, valid_count)
        )
    with emit_if(is_transposed):
        transpose_tile(target, target)


def _pack_panel(
    right: Array, is_transposed: Value, start: Value, first_column: Value, chunk_count: Value
) -> tuple[Array, Array]:
    """Return the normalized columns from `first_column` on, [triples, 3, columns], and their stats, [2, columns]."""
    panel = Array.allocate_local(_MAX_DEPTH // 3, 3, _TILE_COLUMNS)
    column_stats = Array.allocate_local(2, _TILE_COLUMNS)
    for term in emit_range(0, chunk_count * _CHUNK_DEPTH, VECTOR_WIDTH):
        for column in emit_range(0, _TILE_COLUMNS, VECTOR_WIDTH):
            target = panel.get_view(term // _CHUNK_DEPTH * VECTOR_WIDTH, term % _CHUNK_DEPTH // VECTOR_WIDTH, column)
            origin = start + term, first_column + column
            _copy_square(
                target,
                right,
                select_value(is_transposed, *origin[::-1]),
                select_value(is_transposed, *origin),
                is_transposed,
            )

    def normalize_columns(columns: Array, column: Value) -> None:
        stats = _normalize_vectors(
            chunk_count * VECTOR_WIDTH,
            lambda *index: columns.get_view(*index).load_vector(VECTOR_WIDTH),
            columns.get_view,
            False,
        )
        for row, stat in enumerate(stats):
            column_stats.get_view(row, column).store_value(stat)

    for column in emit_range(0, _TILE_COLUMNS, VECTOR_WIDTH):
        normalize_columns(panel.get_view(0, 0, column), column)
    return panel, column_stats


def _load_broadcast(source: Array, offset: int) -> Value:
    """Load one float into every lane. On Zen, the instruction that LLVM would select stalls the adders."""
    if VECTOR_WIDTH != 16:
        return broadcast_float(source.load_scalar(0, offset), VECTOR_WIDTH)
    signature = ir.FunctionType(ir.VectorType(FLOAT, VECTOR_WIDTH), [POINTER])
    return Value(
        current_builder.get().asm(signature, f"vpbroadcastd {4 * offset}($1), $0", "=v,r", [source.pointer], True)
    )


def _accumulate_tile(rows: Array, panel: Array) -> Tile:
    """Return one output tile before correction and rescaling. This loop takes most of a training step's time."""
    sums = [[Variable(broadcast_float(0, VECTOR_WIDTH)) for _ in _VECTOR_OFFSETS] for _ in range(_TILE_ROWS)]
    for chunk in emit_range(0, rows.shape[0]):
        for lane in emit_range(0, VECTOR_WIDTH):
            for offset in range(0, 3 * _TILE_ROWS, CACHE_LINE_FLOATS):
                rows.get_view(chunk + 2, lane * 3 * _TILE_ROWS + offset).prefetch_line()
            terms = rows.get_view(chunk, lane)
            triple = panel.get_subarray(chunk * VECTOR_WIDTH + lane)
            b0, b1, b2 = (
                [triple.get_view(third, offset).load_vector(VECTOR_WIDTH) for offset in _VECTOR_OFFSETS]
                for third in range(3)
            )
            for row, totals in enumerate(sums):
                a0, a1, a2 = (_load_broadcast(terms, row * _CHUNK_DEPTH + third * VECTOR_WIDTH) for third in range(3))
                for index, total in enumerate(totals):
                    total.value = emit_fma(a0 + b1[index], a1 + b0[index], emit_fma(a2, b2[index], total.value))
    return sums


def _multiply_panel(
    task: Value,
    out: Array,
    packed: Array,
    row_stats: Array,
    right: Array,
    is_transposed: Value,
    start: Value,
    lora_hidden: Array,
    up: Array,
    split_count: Value,
) -> None:
    """Compute every `split_count`-th row tile of one panel of columns. If `start` is positive, add to `out`."""
    first_column = task // split_count * _TILE_COLUMNS
    panel, column_stats = _pack_panel(right, is_transposed > 0, start, first_column, packed.shape[1])
    columns = [(first_column + offset, out.shape[1] - first_column - offset) for offset in _VECTOR_OFFSETS]

    for tile in emit_range(task % split_count, packed.shape[0], split_count):
        rows = _get_tile_rows(tile, out.shape[0])
        for row, offset in product(rows, range(0, _TILE_COLUMNS, CACHE_LINE_FLOATS)):
            out.get_view(row, first_column + offset).prefetch_line()
        sums = _accumulate_tile(packed.get_subarray(tile), panel)
        for index, (column, valid_count) in enumerate(columns):
            norm, cross_sum = (
                column_stats.get_view(stat_index, index * VECTOR_WIDTH).load_vector(VECTOR_WIDTH)
                for stat_index in range(2)
            )
            for row, totals in zip(rows, sums, strict=True):
                scaled = (totals[index].value - cross_sum - row_stats.load_scalar(row, 1)) * norm
                previous = out.get_view(row, column).load_vector(VECTOR_WIDTH, select_value(start > 0, valid_count, 0))
                totals[index].value = emit_fma(scaled, row_stats.load_scalar(row, 0), previous)
        for term in emit_range(0, up.shape[0]):
            up_vectors = [
                up.get_view(term, column).load_vector(VECTOR_WIDTH, valid_count) for column, valid_count in columns
            ]
            for row, totals in zip(rows, sums, strict=True):
                for up_vector, total in zip(up_vectors, totals, strict=True):
                    total.value = emit_fma(lora_hidden.load_scalar(row, term), up_vector, total.value)
        for row, totals in zip(rows, sums, strict=True):
            for (column, valid_count), total in zip(columns, totals, strict=True):
                out.get_view(row, column).store_masked(total.value, valid_count)
