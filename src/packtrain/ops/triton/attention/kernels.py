"""Flash attention over a trie in depth-first order, where query i attends to key j if `j <= i < subtree_ends[j]`.

With S the scaled and capped scores, P = softmax(S), O = P V and delta = sum(dO * O) per query:

    dV = P^T dO      dS = P * (dO V^T - delta) * slope of the cap      dQ = scale dS K      dK = scale dS^T Q

Heads are concatenated in [tokens, heads * HEAD_DIM] rows of any stride. Scores and `logsumexp` are in base 2.
"""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
_PER_PACK_ARGUMENTS = ["token_count", "subtree_ends", "positions"]


@triton.jit
def _locate_tile(
    rows: tl.tensor, row_stride: tl.tensor, head: tl.tensor, token_count: tl.tensor, HEAD_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    columns = tl.arange(0, BLOCK_D)[None, :]
    in_range = rows[:, None] < token_count
    if HEAD_DIM != BLOCK_D:
        in_range &= columns < HEAD_DIM
    return rows[:, None].to(tl.int64) * row_stride + (head * HEAD_DIM + columns), in_range


@triton.jit
def _load_tile(
    base: tl.tensor, rows: tl.tensor, row_stride: tl.tensor, head: tl.tensor, token_count: tl.tensor,
    HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    offsets, in_range = _locate_tile(rows, row_stride, head, token_count, HEAD_DIM, BLOCK_D)
    return tl.load(base + offsets, in_range, 0.0)


@triton.jit
def _store_tile(
    base: tl.tensor, rows: tl.tensor, row_stride: tl.tensor, head: tl.tensor, token_count: tl.tensor, tile: tl.tensor,
    HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    offsets, in_range = _locate_tile(rows, row_stride, head, token_count, HEAD_DIM, BLOCK_D)
    tl.store(base + offsets, tile, in_range)


@triton.jit
def _compute_scores(
    products: tl.tensor, queries: tl.tensor, keys: tl.tensor, subtree_ends: tl.tensor, positions: tl.tensor,
    token_count: tl.tensor, scale: tl.tensor, WINDOW: tl.constexpr, SOFTCAP: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Return the masked scores and the cap's slope. The indices `queries` and `keys` broadcast to `products`."""
    visible = (keys <= queries) & (queries < tl.load(subtree_ends + keys, keys < token_count, 0))
    if WINDOW:
        query_positions = tl.load(positions + queries, queries < token_count, 0)
        visible &= query_positions - WINDOW < tl.load(positions + keys, keys < token_count, 0)
    if SOFTCAP > 0:
        tanh = 2 * tl.sigmoid(products * (2 * scale / SOFTCAP)) - 1
        scores = tanh * (SOFTCAP * LOG2_E)
        slope = 1 - tanh * tanh
    else:
        scores = products * (scale * LOG2_E)
        slope = 1.0
    return tl.where(visible, scores, float("-inf")), slope


@triton.jit(do_not_specialize=[*_PER_PACK_ARGUMENTS, "list_offsets", "key_starts"])
def attention_forward_kernel(
    query: tl.tensor, key: tl.tensor, value: tl.tensor, sinks: tl.tensor, output: tl.tensor, logsumexp: tl.tensor,
    subtree_ends: tl.tensor, positions: tl.tensor, list_offsets: tl.tensor, key_starts: tl.tensor,
    query_stride: tl.tensor, key_stride: tl.tensor, value_stride: tl.tensor, output_stride: tl.tensor,
    token_count: tl.tensor, scale: tl.tensor, GROUP_SIZE: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr,
    WINDOW: tl.constexpr, SOFTCAP: tl.constexpr, BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    head = tl.program_id(0)
    # In a long sample the last blocks have the most keys, so they are scheduled first.
    block = tl.num_programs(1) - 1 - tl.program_id(1)
    rows = block * BLOCK_Q + tl.arange(0, BLOCK_Q)
    q = _load_tile(query, rows, query_stride, head, token_count, HEAD_DIM, BLOCK_D)
    row_max = tl.full([BLOCK_Q], -1e30, tl.float32)
    row_sum = tl.zeros([BLOCK_Q], tl.float32)
    if sinks is not None:
        row_max = row_sum + tl.load(sinks + head).to(tl.float32) * LOG2_E
        row_sum += 1.0
    accumulator = tl.zeros([BLOCK_Q, BLOCK_D], tl.float32)
    for index in range(tl.load(list_offsets + block), tl.load(list_offsets + block + 1)):
        columns = tl.multiple_of(tl.load(key_starts + index), BLOCK_K) + tl.arange(0, BLOCK_K)
        k = _load_tile(key, columns, key_stride, head // GROUP_SIZE, token_count, HEAD_DIM, BLOCK_D)
        v = _load_tile(value, columns, value_stride, head // GROUP_SIZE, token_count, HEAD_DIM, BLOCK_D)
        scores, _ = _compute_scores(
            tl.dot(q, tl.trans(k), input_precision="ieee"), rows[:, None], columns[None, :],
            subtree_ends, positions, token_count, scale, WINDOW, SOFTCAP,
        )  # fmt: skip
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        probabilities = tl.exp2(scores - new_max[:, None])
        rescale = tl.exp2(row_max - new_max)
        row_sum = row_sum * rescale + tl.sum(probabilities, 1)
        accumulator = tl.dot(probabilities.to(v.dtype), v, accumulator * rescale[:, None], input_precision="ieee")
        row_max = new_max
    row_sum = tl.where(rows < token_count, row_sum, 1.0)
    accumulator *= (1 / row_sum)[:, None]
    _store_tile(output, rows, output_stride, head, token_count, accumulator, HEAD_DIM, BLOCK_D)
    tl.store(logsumexp + head * token_count + rows, row_max + tl.log2(row_sum), rows < token_count)


@triton.jit(do_not_specialize=[*_PER_PACK_ARGUMENTS, "list_offsets", "key_starts"])
def attention_query_grad_kernel(
    query: tl.tensor, key: tl.tensor, value: tl.tensor, output: tl.tensor, grad_output: tl.tensor,
    grad_query: tl.tensor, logsumexp: tl.tensor, delta: tl.tensor, subtree_ends: tl.tensor, positions: tl.tensor,
    list_offsets: tl.tensor, key_starts: tl.tensor, query_stride: tl.tensor, key_stride: tl.tensor,
    value_stride: tl.tensor, output_stride: tl.tensor, grad_output_stride: tl.tensor, grad_stride: tl.tensor,
    token_count: tl.tensor, scale: tl.tensor, GROUP_SIZE: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr,
    WINDOW: tl.constexpr, SOFTCAP: tl.constexpr, BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    head = tl.program_id(0)
    block = tl.num_programs(1) - 1 - tl.program_id(1)
    rows = block * BLOCK_Q + tl.arange(0, BLOCK_Q)
    q = _load_tile(query, rows, query_stride, head, token_count, HEAD_DIM, BLOCK_D)
    do = _load_tile(grad_output, rows, grad_output_stride, head, token_count, HEAD_DIM, BLOCK_D)
    o = _load_tile(output, rows, output_stride, head, token_count, HEAD_DIM, BLOCK_D)
    row_delta = tl.sum(do.to(tl.float32) * o.to(tl.float32), 1)
    tl.store(delta + head * token_count + rows, row_delta, rows < token_count)
    row_logsumexp = tl.load(logsumexp + head * token_count + rows, rows < token_count, 0.0)
    dq = tl.zeros([BLOCK_Q, BLOCK_D], tl.float32)
    for index in range(tl.load(list_offsets + block), tl.load(list_offsets + block + 1)):
        columns = tl.multiple_of(tl.load(key_starts + index), BLOCK_K) + tl.arange(0, BLOCK_K)
        k = _load_tile(key, columns, key_stride, head // GROUP_SIZE, token_count, HEAD_DIM, BLOCK_D)
        v = _load_tile(value, columns, value_stride, head // GROUP_SIZE, token_count, HEAD_DIM, BLOCK_D)
        scores, slope = _compute_scores(
            tl.dot(q, tl.trans(k), input_precision="ieee"), rows[:, None], columns[None, :],
            subtree_ends, positions, token_count, scale, WINDOW, SOFTCAP,
        )  # fmt: skip
        grad_probabilities = tl.dot(do, tl.trans(v), input_precision="ieee")
        grad_scores = tl.exp2(scores - row_logsumexp[:, None]) * (grad_probabilities - row_delta[:, None]) * slope
        dq = tl.dot(grad_scores.to(k.dtype), k, dq, input_precision="ieee")
    _store_tile(grad_query, rows, grad_stride, head, token_count, dq * scale, HEAD_DIM, BLOCK_D)


@triton.jit
def _locate_partial(
    partials: tl.tensor, slot: tl.tensor, key_head: tl.tensor, BLOCK_K: tl.constexpr, BLOCK_D: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Point at dK in `partials`, which is [slots, key heads, 2, BLOCK_K, BLOCK_D]. dV follows it."""
    start = (slot.to(tl.int64) * tl.num_programs(0) + key_head) * (2 * BLOCK_K * BLOCK_D)
    return partials + start + tl.arange(0, BLOCK_K)[:, None] * BLOCK_D + tl.arange(0, BLOCK_D)[None, :]


@triton.jit(do_not_specialize=[*_PER_PACK_ARGUMENTS, "tasks"])
def attention_key_value_grad_kernel(
    query: tl.tensor, key: tl.tensor, value: tl.tensor, grad_output: tl.tensor, grad_key: tl.tensor,
    grad_value: tl.tensor, partials: tl.tensor, logsumexp: tl.tensor, delta: tl.tensor, subtree_ends: tl.tensor,
    positions: tl.tensor, tasks: tl.tensor, query_stride: tl.tensor, key_stride: tl.tensor, value_stride: tl.tensor,
    grad_output_stride: tl.tensor, grad_stride: tl.tensor, token_count: tl.tensor, scale: tl.tensor,
    GROUP_SIZE: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr, WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr, BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    key_head = tl.program_id(0)
    task = tasks + 4 * tl.program_id(1)
    columns = tl.multiple_of(tl.load(task), BLOCK_K) + tl.arange(0, BLOCK_K)
    query_start = tl.load(task + 1)
    k = _load_tile(key, columns, key_stride, key_head, token_count, HEAD_DIM, BLOCK_D)
    v = _load_tile(value, columns, value_stride, key_head, token_count, HEAD_DIM, BLOCK_D)
    dk = tl.zeros([BLOCK_K, BLOCK_D], tl.float32)
    dv = tl.zeros([BLOCK_K, BLOCK_D], tl.float32)
    # One flat loop over the query blocks and the group's heads keeps the loads pipelined.
    for index in range(tl.load(task + 2) * GROUP_SIZE):
        head = key_head * GROUP_SIZE + index % GROUP_SIZE
        rows = query_start + index // GROUP_SIZE * BLOCK_Q + tl.arange(0, BLOCK_Q)
        q = _load_tile(query, rows, query_stride, head, token_count, HEAD_DIM, BLOCK_D)
        do = _load_tile(grad_output, rows, grad_output_stride, head, token_count, HEAD_DIM, BLOCK_D)
        row_logsumexp = tl.load(logsumexp + head * token_count + rows, rows < token_count, 0.0)
        row_delta = tl.load(delta + head * token_count + rows, rows < token_count, 0.0)
        scores, slope = _compute_scores(
            tl.dot(k, tl.trans(q), input_precision="ieee"), rows[None, :], columns[:, None],
            subtree_ends, positions, token_count, scale, WINDOW, SOFTCAP,
        )  # fmt: skip
        probabilities = tl.exp2(scores - row_logsumexp[None, :])
        dv = tl.dot(probabilities.to(do.dtype), do, dv, input_precision="ieee")
        grad_probabilities = tl.dot(v, tl.trans(do), input_precision="ieee")
        grad_scores = probabilities * (grad_probabilities - row_delta[None, :]) * slope
        dk = tl.dot(grad_scores.to(q.dtype), q, dk, input_precision="ieee")
    dk *= scale
    slot = tl.load(task + 3)
    if slot < 0:
        _store_tile(grad_key, columns, grad_stride, key_head, token_count, dk, HEAD_DIM, BLOCK_D)
        _store_tile(grad_value, columns, grad_stride, key_head, token_count, dv, HEAD_DIM, BLOCK_D)
    else:
        partial = _locate_partial(partials, slot, key_head, BLOCK_K, BLOCK_D)
        tl.store(partial, dk)
        tl.store(partial + BLOCK_K * BLOCK_D, dv)


@triton.jit(do_not_specialize=["token_count", "splits"])
def attention_sum_partials_kernel(
    partials: tl.tensor, grad_key: tl.tensor, grad_value: tl.tensor, splits: tl.tensor, grad_stride: tl.tensor,
    token_count: tl.tensor, HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    key_head = tl.program_id(0)
    split = splits + 3 * tl.program_id(1)
    is_value = tl.program_id(2)
    total = tl.zeros([BLOCK_K, BLOCK_D], tl.float32)
    for slot in range(tl.load(split + 1), tl.load(split + 2)):
        partial = _locate_partial(partials, tl.cast(slot, tl.int32), key_head, BLOCK_K, BLOCK_D)
        total += tl.load(partial + is_value * BLOCK_K * BLOCK_D)
    columns = tl.load(split) + tl.arange(0, BLOCK_K)
    if is_value:
        _store_tile(grad_value, columns, grad_stride, key_head, token_count, total, HEAD_DIM, BLOCK_D)
    else:
        _store_tile(grad_key, columns, grad_stride, key_head, token_count, total, HEAD_DIM, BLOCK_D)
