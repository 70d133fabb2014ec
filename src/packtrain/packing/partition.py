"""Partitions one step's examples into packs, keeping common prefixes together and balancing the ranks' costs."""

import heapq
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from packtrain.branch import Example, Tokens, count_common_prefix
from packtrain.packing.trie import PackLayout

# Attention gathers every segment's full path. A gathered key and value take about 1/16 of a computed token's memory,
# and count that much towards the pack's limit when many short segments share a long prefix.
KEYS_PER_TOKEN = 16
# Attending to this many keys costs about as much as the rest of a token's work.
KEYS_PER_TOKEN_COST = 8192
# An example stays with its predecessor if their common prefix saves this fraction of its cost.
_MIN_SHARING_FRACTION = 0.25
# Ranks are considered balanced within this fraction of their cost.
_BALANCE_TOLERANCE = 0.005
# The fixed cost of a forward and backward pass, in tokens.
_PACK_OVERHEAD_TOKENS = 64


@dataclass(frozen=True)
class PartitionConfig:
    layout: PackLayout
    pack_tokens: int
    world_size: int = 1
    optimal_pack_tokens: int | None = None
    """The size above which the device slows down. A pack exceeds it only if prefix sharing outweighs the slowdown."""

    def compute_cost(self, token_counts: NDArray[np.int64]) -> NDArray[np.int64]:
        """Return the cost, in tokens, of a pack of each size in `token_counts`."""
        costs = _PACK_OVERHEAD_TOKENS + token_counts
        if self.optimal_pack_tokens:
            # With this quadratic penalty, the cost per token is minimal at `optimal_pack_tokens`.
            costs += _PACK_OVERHEAD_TOKENS * token_counts**2 // self.optimal_pack_tokens**2
        return costs


@dataclass(frozen=True, eq=False)
class _PartitionCost:
    """The amount that each example of a sorted list adds to a range of consecutive examples."""

    standalone: NDArray[np.int64]
    """[examples] The amount if the example is the first of its range."""
    incremental: NDArray[np.int64]
    """[examples] The amount if it follows its predecessor, and so reuses their common prefix."""

    @cached_property
    def _prefix_sums(self) -> list[int]:
        return np.cumsum(self.incremental).tolist()

    def compute_range_cost(self, start: int, end: int) -> int:
        if start >= end:
            return 0
        return int(self.standalone[start]) + self._prefix_sums[end - 1] - self._prefix_sums[start]

    def find_optimal_partition(self, partition_config: PartitionConfig) -> list[tuple[int, int]]:
        """Return the (start, end) ranges within `pack_tokens` of minimum total cost, by dynamic programming."""
        example_count = len(self.standalone)
        prefix_sums = np.cumsum(self.incremental)
        min_costs = np.zeros(example_count + 1, dtype=np.int64)
        ends = [example_count] * example_count
        for start in reversed(range(example_count)):
            max_end = self.find_range_end(start, partition_config.pack_tokens)
            pack_sizes = self.standalone[start] + prefix_sums[start:max_end] - prefix_sums[start]
            candidate_costs = partition_config.compute_cost(pack_sizes) + min_costs[start + 1 : max_end + 1]
            # Searching in reverse breaks ties in favor of the longest pack.
            ends[start] = max_end - int(candidate_costs[::-1].argmin())
            min_costs[start] = candidate_costs.min()
        bounds = [0]
        while bounds[-1] < example_count:
            bounds.append(ends[bounds[-1]])
        return list(pairwise(bounds))

    def find_range_end(self, start: int, limit: int) -> int:
        """Return the end of the longest range from `start` within `limit`. The range has at least one example."""
        return bisect_right(
            self._prefix_sums, self._prefix_sums[start] + limit - int(self.standalone[start]), start + 1
        )


def partition_examples(examples: Sequence[Example], partition_config: PartitionConfig) -> list[list[list[Example]]]:
    """Return each rank's packs, as lists of examples."""
    return [
        [[examples[index] for index in pack] for pack in packs]
        for packs in partition_indices(examples, partition_config)
    ]


def partition_indices(examples: Sequence[Example], partition_config: PartitionConfig) -> list[list[list[int]]]:
    """Return each rank's packs, as indices into `examples`. All ranks get equally many, so some may be empty."""
    layout = partition_config.layout
    inputs = [sorted(map(layout.get_input_ids, example), key=np.ndarray.tobytes) for example in examples]
    order, _ = layout.order_sequences([branches[0] for branches in inputs])
    sorted_inputs = [inputs[index] for index in order]

    rank_packs = []
    for rank_indices in _assign_to_ranks(sorted_inputs, partition_config):
        sizes = _compute_sizes_and_costs([sorted_inputs[position] for position in rank_indices], partition_config)[0]
        # The largest pack runs first, so that the others can reuse the memory that it frees.
        bounds = sorted(
            sizes.find_optimal_partition(partition_config), key=lambda bound: -sizes.compute_range_cost(*bound)
        )
        rank_packs.append([[order[position] for position in rank_indices[start:end]] for start, end in bounds])
    max_pack_count = max(map(len, rank_packs))
    return [packs + [[] for _ in range(max_pack_count - len(packs))] for packs in rank_packs]


def _assign_to_ranks(sorted_inputs: Sequence[Sequence[Tokens]], partition_config: PartitionConfig) -> list[list[int]]:
    """Return each rank's indices into `sorted_inputs`, minimizing the maximum cost of a rank by bisection."""
    if partition_config.world_size == 1:
        return [list(range(len(sorted_inputs)))]
    sizes, costs = _compute_sizes_and_costs(sorted_inputs, partition_config)
    # Every rank computes a prefix that all examples share, so that prefix is no reason to keep examples together.
    savings = (costs.standalone - costs.incremental)[1:]
    common_saving = savings.min() if len(savings) else 0
    costs = _PartitionCost(np.maximum(costs.standalone - common_saving, 1), costs.incremental)
    is_range_start = costs.incremental > (1 - _MIN_SHARING_FRACTION) * costs.standalone
    starts = [0, *np.flatnonzero(is_range_start[1:]) + 1]
    ranges = sorted(
        (-int(costs.standalone[start]), start, end) for start, end in pairwise([*starts, len(sorted_inputs)])
    )

    def assign_within_limit(limit: int) -> tuple[list[int], list[list[int]]] | None:
        """Return the ranks' costs and indices, or None if a rank's cost would exceed `limit`.

        The ranges that are most expensive to split go first. Each gives up to one pack to the least loaded rank.
        """
        pending_ranges = list(ranges)
        rank_heap = [(0, rank) for rank in range(partition_config.world_size)]
        assignments: list[list[int]] = [[] for _ in rank_heap]
        while pending_ranges:
            _, start, end = heapq.heappop(pending_ranges)
            rank_cost, rank = rank_heap[0]
            split_index = min(
                end,
                sizes.find_range_end(start, partition_config.pack_tokens),
                costs.find_range_end(start, limit - rank_cost),
            )
            rank_cost += costs.compute_range_cost(start, split_index)
            if rank_cost > limit:
                return None
            heapq.heapreplace(rank_heap, (rank_cost, rank))
            assignments[rank] += range(start, split_index)
            if split_index < end:
                heapq.heappush(pending_ranges, (-int(costs.standalone[split_index]), split_index, end))
        return [rank_cost for rank_cost, _ in rank_heap], assignments

    rank_costs, assignments = assign_within_limit(int(costs.standalone.sum() + costs.incremental.sum())) or ([], [])
    lower_bound = sum(rank_costs) // len(rank_costs)
    while max(rank_costs) - lower_bound > max(lower_bound * _BALANCE_TOLERANCE, 1):
        limit = (lower_bound + max(rank_costs)) // 2
        if result := assign_within_limit(limit):
            rank_costs, assignments = result
        else:
            lower_bound = limit
    return [sorted(indices) for indices in assignments]


def _compute_sizes_and_costs(
    examples: Sequence[Sequence[Tokens]], partition_config: PartitionConfig
) -> tuple[_PartitionCost, _PartitionCost]:
    """Return the sizes in tokens and the compute costs of the sorted `examples`.

    Only adjacent branches are compared, so the sizes are upper bounds for the trie that is built.
    """
    if not examples:
        empty = np.zeros(0, dtype=np.int64)
        return _PartitionCost(empty, empty), _PartitionCost(empty, empty)
    branches = [branch for example in examples for branch in example]
    lengths = np.array([len(branch) for branch in branches])
    if partition_config.layout.share_prefixes:
        shared_lengths = np.array([0, *(count_common_prefix(*pair) for pair in pairwise(branches))])
    else:
        shared_lengths = np.zeros_like(lengths)
    starts = np.cumsum([0, *map(len, examples[:-1])])
    standalone_shared_lengths = shared_lengths.copy()
    standalone_shared_lengths[starts] = 0

    def compute_sizes(shared_lengths: NDArray[np.int64]) -> NDArray[np.int64]:
        return np.add.reduceat(np.maximum(lengths - shared_lengths, lengths // KEYS_PER_TOKEN), starts)

    def compute_costs(shared_lengths: NDArray[np.int64]) -> NDArray[np.int64]:
        mean_key_counts = (lengths + shared_lengths) // 2
        return np.add.reduceat((lengths - shared_lengths) * (KEYS_PER_TOKEN_COST + mean_key_counts), starts)

    sizes = _PartitionCost(compute_sizes(standalone_shared_lengths), compute_sizes(shared_lengths))
    costs = _PartitionCost(compute_costs(standalone_shared_lengths), compute_costs(shared_lengths))
    return sizes, costs
