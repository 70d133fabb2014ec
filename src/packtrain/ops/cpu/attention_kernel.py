"""Defines the CPU kernel for flash attention over a trie, in both passes.

A lane is one query with one of the heads that share a key head, and a block has BLOCK_LANES lanes. Scores are stored as
[keys, lanes], so the softmax is elementwise vector arithmetic over the rows. A block reads its visible key ranges in
place, without gathering them. With P the probabilities and d = sum(dO * O) for each lane:

    dV += P dO      dS = P * (V dO^T - d)      dQ += dS^T K      dK += dS Q
"""

from collections.abc import Iterator
from functools import partial

from packtrain.ops.cpu.simd import VECTOR_WIDTH, emit_exp, multiply_tile, transpose_tile
from packtrain.ops.cpu.tracing import (
    INT,
    Array,
    Operand,
    Value,
    Variable,
    broadcast_float,
    call_intrinsic,
    emit_if,
    emit_range,
    emit_while,
    reduce_lanes,
    select_value,
)

# A product's tile is TILE_ROWS x BLOCK_LANES floats, which occupies half of the vector registers.
TILE_ROWS = 4
BLOCK_LANES = 64 if VECTOR_WIDTH == 16 else 16
_MAX_KEY_RANGE = 64
_MASKED_SCORE = -1e30
NO_SINK = _MASKED_SCORE / 2


class _QueryBlock:
    """The BLOCK_LANES lanes from `first_lane` on, for one key head. Padding lanes repeat the last active lane."""

    def __init__(
        self,
        first_lane: Value,
        head: Value,
        group_size: Value,
        output_indices: Array,
        subtree_ends: Array,
        positions: Array,
    ) -> None:
        self.subtree_ends = subtree_ends
        self.positions = positions
        self.active_lanes = call_intrinsic("smin", output_indices.shape[0] * group_size - first_lane, BLOCK_LANES)
        self.nodes, self.heads, self.query_positions = (
            Array.allocate_local(BLOCK_LANES, element_type=INT) for _ in range(3)
        )
        self.min_position = Variable(subtree_ends.shape[0])
        for lane in emit_range(0, BLOCK_LANES):
            flat_index = first_lane + call_intrinsic("smin", lane, self.active_lanes - 1)
            node = output_indices.load_scalar(flat_index // group_size)
            self.nodes.get_view(lane).store_value(node)
            self.heads.get_view(lane).store_value(head * group_size + flat_index % group_size)
            self.query_positions.get_view(lane).store_value(positions.load_scalar(node))
            self.min_position.value = call_intrinsic("smin", self.min_position.value, positions.load_scalar(node))

    def get_row(self, source: Array, lane: Value) -> Array:
        """Return the row of `source`, [nodes, heads, width], that belongs to `lane`."""
        return source.get_subarray(self.nodes.load_scalar(lane)).get_subarray(self.heads.load_scalar(lane))

    def load_rows(self, source: Array, width: int, active_lanes: Operand, scale: Operand = 1) -> tuple[Array, Array]:
        """Return the block's rows of `source` times `scale`, as [lanes, width] and as [width, lanes].

        Lanes from `active_lanes` on are zero.
        """
        rows = Array.allocate_local(BLOCK_LANES, width)
        columns = Array.allocate_local(width, BLOCK_LANES)
        for lane in emit_range(0, BLOCK_LANES):
            for column in emit_range(0, width, VECTOR_WIDTH):
                valid_count = select_value(lane < active_lanes, source.shape[2] - column, 0)
                rows.get_view(lane, column).store_value(
                    self.get_row(source, lane).get_view(column).load_vector(VECTOR_WIDTH, valid_count) * scale
                )
        for lane in emit_range(0, BLOCK_LANES, VECTOR_WIDTH):
            for column in emit_range(0, width, VECTOR_WIDTH):
                transpose_tile(columns.get_view(column, lane), rows.get_view(lane, column))
        return rows, columns

    def iter_key_ranges(self, window: Value) -> Iterator[tuple[Value, Value]]:
        """Yield the start and length of each range of key tiles that may be visible to some lane."""
        first_node = self.nodes.load_scalar(0)
        last_node = self.nodes.load_scalar(BLOCK_LANES - 1)

        def should_extend(start: Value) -> Value:
            tile = end.value
            subtree_ends, positions = (
                array.get_view(tile).load_vector(TILE_ROWS, last_node + 1 - tile)
                for array in (self.subtree_ends, self.positions)
            )
            may_be_visible = (subtree_ends > first_node) & (positions > self.min_position.value - window)
            return reduce_lanes("or", may_be_visible) & (tile - start < _MAX_KEY_RANGE)

        end = Variable(0)
        for _ in emit_while(lambda: end.value <= last_node):
            start = end.value
            for _ in emit_while(partial(should_extend, start)):
                end.value += TILE_ROWS
            with emit_if(end.value > start):
                yield start, end.value - start
            end.value = call_intrinsic("smax", end.value, start + TILE_ROWS)

    def mask_scores(self, scores: Value, key: Value, window: Value) -> Value:
        nodes = self.nodes.load_vector(BLOCK_LANES)
        query_positions = self.query_positions.load_vector(BLOCK_LANES)
        # The last tile may reach past the last key.
        clamped_key = call_intrinsic("smin", key, self.subtree_ends.shape[0] - 1)
        is_visible = (
            (nodes >= key)
            & (nodes < self.subtree_ends.load_scalar(clamped_key))
            & (query_positions - self.positions.load_scalar(clamped_key) < window)
        )
        return select_value(is_visible, scores, _MASKED_SCORE)


def _multiply_key_tile(keys: Array, start: Value, columns: Array, depth: Value) -> list[Value]:
    """Return `keys[start : start + TILE_ROWS, :depth] @ columns[:depth]`, as one vector of lanes per key."""
    return multiply_tile(
        lambda row, term: keys.load_scalar(start + row, term),
        lambda term: columns.get_view(term).load_vector(BLOCK_LANES),
        depth,
        [broadcast_float(0, BLOCK_LANES)] * TILE_ROWS,
    )


def _add_product(
    out: Array, left: Array, right: Array, row_count: Operand, depth: Operand, rescale: Array | None = None
) -> None:
    """Set `out[:row_count] = out[:row_count] * rescale + left[:row_count, :depth] @ right[:depth]`."""

    def add_tile(first_row: Value, column: Value) -> None:
        targets = [out.get_view(first_row + row, column) for row in range(TILE_ROWS)]
        initial_values = [
            target.load_vector(BLOCK_LANES) * (rescale.load_scalar(first_row + row) if rescale else 1)
            for row, target in enumerate(targets)
        ]
        sums = multiply_tile(
            lambda row, term: left.load_scalar(first_row + row, term),
            lambda term: right.get_view(term, column).load_vector(BLOCK_LANES),
            depth,
            initial_values,
        )
        for target, total in zip(targets, sums, strict=True):
            target.store_value(total)

    for column in emit_range(0, out.shape[1], BLOCK_LANES):
        for first_row in emit_range(0, row_count, TILE_ROWS):
            add_tile(first_row, column)


def _apply_softcap(scores: Value, softcap: Value) -> tuple[Value, Value]:
    """Return `softcap * tanh(scores / softcap)` and its derivative."""
    decay = emit_exp(call_intrinsic("fabs", scores) * (-2 / softcap))
    tanh = (1 - decay) / (1 + decay)
    return call_intrinsic("copysign", tanh * softcap, scores), 1 - tanh * tanh


def attention_kernel(
    task: Value,
    output_indices: Array,
    subtree_ends: Array,
    positions: Array,
    query: Array,
    grad_out: Array,
    result: Array,
    stats: Array,
    key: Array,
    value: Array,
    grad_key: Array,
    grad_value: Array,
    score_params: Array,
    window: Value,
    split_count: Value,
    *,
    width: int,
    backward: bool,
    capped: bool,
) -> None:
    """Process every `split_count`-th query block of one key head. Each task accumulates its own key gradients.

    output_indices            The nodes to compute.
    subtree_ends, positions   [nodes] The trie's mask.
    query, grad_out, result   [nodes, heads, head_dim] `result` receives O in the forward pass and dQ in the backward.
    stats                     [nodes, heads, 2] In the forward pass, each softmax's maximum and sum, which are the
                              sink's on entry. In the backward pass, the logsumexp and d.
    key, value                [key heads, keys, width], padded to full tiles.
    grad_key, grad_value      [tasks, keys, width], padded to full tiles.
    score_params              The scale and the soft cap.
    """
    head = task // split_count
    group_size = query.shape[1] // key.shape[0]
    scale = score_params.load_scalar(0)
    keys = key.get_subarray(head)
    values = value.get_subarray(head)
    probabilities = Array.allocate_local(_MAX_KEY_RANGE, BLOCK_LANES)
    grad_scores = Array.allocate_local(_MAX_KEY_RANGE, BLOCK_LANES)
    accumulator = Array.allocate_local(BLOCK_LANES, width)
    row_max, row_sum, rescale = (Array.allocate_local(BLOCK_LANES) for _ in range(3))

    for first_lane in emit_range(
        task % split_count * BLOCK_LANES, output_indices.shape[0] * group_size, split_count * BLOCK_LANES
    ):
        block = _QueryBlock(first_lane, head, group_size, output_indices, subtree_ends, positions)
        for lane in emit_range(0, BLOCK_LANES):
            row_max.get_view(lane).store_value(block.get_row(stats, lane).load_scalar(0))
            row_sum.get_view(lane).store_value(
                select_value(lane < block.active_lanes, block.get_row(stats, lane).load_scalar(1), 0)
            )
            accumulator.get_view(lane).store_value(broadcast_float(0, width))
        # In the backward pass a padding lane has a zero dO, but needs its true scores so that exp does not overflow.
        queries, query_columns = block.load_rows(query, width, BLOCK_LANES, scale)
        if backward:
            grads, grad_columns = block.load_rows(grad_out, width, block.active_lanes)

        for start, count in block.iter_key_ranges(window):
            for first_row in emit_range(0, count, TILE_ROWS):
                score_tile = _multiply_key_tile(keys, start + first_row, query_columns, query.shape[2])
                for offset, vector in enumerate(score_tile):
                    probabilities.get_view(first_row + offset).store_value(vector)
                if backward:
                    grad_tile = _multiply_key_tile(values, start + first_row, grad_columns, grad_out.shape[2])
                    for offset, vector in enumerate(grad_tile):
                        grad_scores.get_view(first_row + offset).store_value(vector)
            new_max = Variable(row_max.load_vector(BLOCK_LANES))
            for row in emit_range(0, count):
                scores = probabilities.get_view(row).load_vector(BLOCK_LANES)
                slope = broadcast_float(1, BLOCK_LANES)
                if capped:
                    scores, slope = _apply_softcap(scores, score_params.load_scalar(1))
                scores = block.mask_scores(scores, start + row, window)
                if backward:
                    probability = emit_exp(scores - row_max.load_vector(BLOCK_LANES))
                    probabilities.get_view(row).store_value(probability)
                    grad_scores.get_view(row).store_value(
                        (grad_scores.get_view(row).load_vector(BLOCK_LANES) - row_sum.load_vector(BLOCK_LANES))
                        * probability
                        * slope
                    )
                else:
                    probabilities.get_view(row).store_value(scores)
                    new_max.value = select_value(scores > new_max.value, scores, new_max.value)
            if backward:
                _add_product(grad_value.get_subarray(task).get_view(start), probabilities, grads, count, BLOCK_LANES)
                _add_product(grad_key.get_subarray(task).get_view(start), grad_scores, queries, count, BLOCK_LANES)
                _add_product(accumulator, grad_scores.to_transposed(), keys.get_view(start), BLOCK_LANES, count)
            else:
                _update_softmax(probabilities, count, new_max.value, row_max, row_sum, rescale)
                _add_product(
                    accumulator, probabilities.to_transposed(), values.get_view(start), BLOCK_LANES, count, rescale
                )

        for lane in emit_range(0, block.active_lanes):
            factor = scale if backward else 1 / row_sum.load_scalar(lane)
            for column in emit_range(0, width, VECTOR_WIDTH):
                target = block.get_row(result, lane).get_view(column)
                target.store_masked(
                    accumulator.get_view(lane, column).load_vector(VECTOR_WIDTH) * factor, result.shape[2] - column
                )
            if not backward:
                block.get_row(stats, lane).get_view(0).store_value(row_max.load_scalar(lane))
                block.get_row(stats, lane).get_view(1).store_value(row_sum.load_scalar(lane))


def _update_softmax(
    scores: Array, count: Value, new_max: Value, row_max: Array, row_sum: Array, rescale: Array
) -> None:
    """Replace `scores` by exp(scores - `new_max`), and update `row_max` and `row_sum`.

    `rescale` receives the factor for sums that were accumulated under the previous maximum.
    """
    rescale.store_value(emit_exp(row_max.load_vector(BLOCK_LANES) - new_max))
    row_max.store_value(new_max)
    new_sum = Variable(row_sum.load_vector(BLOCK_LANES) * rescale.load_vector(BLOCK_LANES))
    for row in emit_range(0, count):
        probability = emit_exp(scores.get_view(row).load_vector(BLOCK_LANES) - new_max)
        scores.get_view(row).store_value(probability)
        new_sum.value += probability
    row_sum.store_value(new_sum.value)
