"""Computes, on the host, which tiles of a trie's attention mask contain a visible key."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

# A key block's queries are split so that no task has more than about 1 / _TASKS_PER_HEAD of one head's work.
_TASKS_PER_HEAD = 64
_MIN_TASK_QUERIES = 256


class KeyLists(NamedTuple):
    """Query block b reads the key blocks that start at `key_starts[offsets[b]:offsets[b + 1]]`."""

    offsets: NDArray[np.int64]
    key_starts: NDArray[np.int64]


class KeyTasks(NamedTuple):
    """The tasks of the key and value gradient kernel.

    Every query of a pack attends to a prefix that all samples share, so one program for that key block would take far
    longer than the rest of the kernel. Such a block is split into several tasks, whose partial sums are added in a
    fixed order.
    """

    tasks: NDArray[np.int64]
    """[tasks, 4] The first key, the first query, the number of query blocks, and the partial sum's slot or -1."""
    splits: NDArray[np.int64]
    """[split key blocks, 3] The first key, and the start and the end of its slots."""
    slot_count: int


def list_key_blocks(
    subtree_ends: NDArray[np.int64], positions: NDArray[np.int64], window: int | None, query_block: int, key_block: int
) -> KeyLists:
    """Return the key blocks that each query block attends to. `query_block` and `key_block` are the tile sizes."""
    query_blocks, key_starts = _find_visible_tiles(subtree_ends, positions, window, query_block, key_block)
    counts = np.bincount(query_blocks)
    return KeyLists(np.concatenate([[0], counts.cumsum()]), key_starts[np.argsort(query_blocks, kind="stable")])


def list_key_tasks(
    subtree_ends: NDArray[np.int64], positions: NDArray[np.int64], window: int | None, query_block: int, key_block: int
) -> KeyTasks:
    """Return the tasks that cover each key block's queries, with the longest task first."""
    query_blocks, tile_keys = _find_visible_tiles(subtree_ends, positions, window, query_block, key_block)
    key_starts = np.arange(0, len(subtree_ends), key_block)
    last_blocks = query_blocks[np.searchsorted(tile_keys, key_starts, side="right") - 1]
    query_counts = (last_blocks + 1) * query_block - key_starts
    block_counts = -(-query_counts // query_block)

    max_task_blocks = max(int(block_counts.sum()) // _TASKS_PER_HEAD, _MIN_TASK_QUERIES // query_block)
    task_counts = -(-block_counts // max_task_blocks)
    key_block_indices, task_indices = _expand_counts(task_counts)
    sizes = np.minimum(block_counts[key_block_indices] - task_indices * max_task_blocks, max_task_blocks)
    is_partial = task_counts[key_block_indices] > 1
    slots = np.where(is_partial, is_partial.cumsum() - 1, -1)
    task_key_starts = key_starts[key_block_indices]
    task_query_starts = task_key_starts + task_indices * max_task_blocks * query_block
    tasks = np.stack([task_key_starts, task_query_starts, sizes, slots], 1)

    is_split = task_counts > 1
    slot_ends = task_counts[is_split].cumsum()
    splits = np.stack([key_starts[is_split], slot_ends - task_counts[is_split], slot_ends], 1)
    return KeyTasks(tasks[np.argsort(-sizes, kind="stable")], splits, int(is_partial.sum()))


def _find_visible_tiles(
    subtree_ends: NDArray[np.int64], positions: NDArray[np.int64], window: int | None, query_block: int, key_block: int
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return each tile's query block and first key, ordered by key and then by query."""
    key_starts = np.arange(0, len(subtree_ends), key_block)
    first_blocks = key_starts // query_block
    end_blocks = -(-np.maximum.reduceat(subtree_ends, key_starts) // query_block)
    key_blocks, block_offsets = _expand_counts(end_blocks - first_blocks)
    query_blocks = first_blocks[key_blocks] + block_offsets
    if window:
        min_query_positions = np.minimum.reduceat(positions, np.arange(0, len(positions), query_block))
        max_key_positions = np.maximum.reduceat(positions, key_starts)
        in_window = min_query_positions[query_blocks] - max_key_positions[key_blocks] < window
        query_blocks = query_blocks[in_window]
        key_blocks = key_blocks[in_window]
    return query_blocks, key_starts[key_blocks]


def _expand_counts(counts: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return every pair (index, number) with `number < counts[index]`, as two arrays."""
    indices = np.repeat(np.arange(len(counts)), counts)
    return indices, np.arange(len(indices)) - (counts.cumsum() - counts)[indices]
