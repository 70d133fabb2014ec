"""Packs examples into nearly full rows, in an order that stays close to a uniform shuffle."""

from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np
from numpy.typing import ArrayLike, NDArray

from packtrain.packing.prefix_groups import PrefixGroups

# The number of upcoming examples from which the remainder of a row is filled.
LOOKAHEAD_SIZE = 200
_BLOCK_SIZE = 1 << 16


class MultipackBatchSampler:
    """Yields rows, which are lists of example indices whose sizes sum to at most `sequence_len`.

    A row takes examples in shuffled order until it is nearly full. The remainder is filled with the best-fitting subset
    of the next `LOOKAHEAD_SIZE` examples, preferring earlier ones. Every row starts with the earliest remaining
    example, so long examples are not deferred to the end of the epoch.
    """

    def __init__(
        self,
        sizes: ArrayLike,
        sequence_len: int,
        seed: int = 0,
        epoch: int = 0,
        prefix_groups: PrefixGroups | None = None,
    ) -> None:
        self.sizes = np.asarray(sizes)
        if not 0 < self.sizes.min() <= self.sizes.max() <= sequence_len:
            raise ValueError(
                f"sizes must be between 1 and {sequence_len=}, but range from {self.sizes.min()} to {self.sizes.max()}"
            )
        self.sequence_len = sequence_len
        self.seed = seed
        self.epoch = epoch
        self.prefix_groups = prefix_groups

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __iter__(self) -> Iterator[list[int]]:
        shuffled_examples = self._iter_shuffled()
        # A remainder of about two examples gives the subset sum enough combinations to fill the row exactly.
        reserved_tokens = 2 * float(self.sizes.mean())
        candidates = list(islice(shuffled_examples, LOOKAHEAD_SIZE))
        while candidates:
            row: list[int] = []
            free_tokens = self.sequence_len
            while candidates and (not row or free_tokens - candidates[0][1] >= reserved_tokens):
                index, size = candidates.pop(0)
                row.append(index)
                free_tokens -= size
                candidates.extend(islice(shuffled_examples, 1))
            row.extend(candidates.pop(position)[0] for position in _find_best_subset(candidates, free_tokens))
            candidates.extend(islice(shuffled_examples, LOOKAHEAD_SIZE - len(candidates)))
            yield row

    def compute_epoch_order(self) -> NDArray[np.int64]:
        """Return this epoch's permutation of the example indices, before packing."""
        order = np.random.default_rng([self.seed, self.epoch]).permutation(len(self.sizes))
        return self.prefix_groups.order_examples(order, self.sizes, self.sequence_len) if self.prefix_groups else order

    def _iter_shuffled(self) -> Iterator[tuple[int, int]]:
        """Yield (index, size) pairs. They are converted to Python integers in blocks, to bound the memory usage."""
        order = self.compute_epoch_order()
        for start in range(0, len(order), _BLOCK_SIZE):
            block = order[start : start + _BLOCK_SIZE]
            yield from zip(block.tolist(), self.sizes[block].tolist(), strict=True)


def _find_best_subset(candidates: Sequence[tuple[int, int]], free_tokens: int) -> list[int]:
    """Return the descending indices of the subset of `candidates` with the largest total size up to `free_tokens`."""
    # Bit n of `remainder_bits` is set when some subset of the examples seen so far leaves n tokens free.
    remainder_bits = 1 << free_tokens
    remainder_history = []
    for _, size in candidates:
        if remainder_bits & 1:
            break
        remainder_history.append(remainder_bits)
        remainder_bits |= remainder_bits >> size
    remainder = (remainder_bits & -remainder_bits).bit_length() - 1
    indices = []
    for index in range(len(remainder_history) - 1, -1, -1):
        if not remainder_history[index] >> remainder & 1:
            indices.append(index)
            remainder += candidates[index][1]
    return indices
