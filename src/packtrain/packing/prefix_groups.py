"""Implements `group_by_prefix`, which orders examples so that those with a long common prefix are adjacent."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from packtrain.branch import Example, Indices

# Prefixes are compared at multiples of this many tokens.
_HASH_STRIDE = 16


@dataclass(frozen=True, eq=False)
class PrefixGroups:
    group_ids: Indices
    """[examples] The group of each example. A group's examples have a common prefix."""
    prefix_lengths: Indices
    """[examples] The length of that prefix."""

    def order_examples(self, shuffled_indices: Indices, sizes: Indices, sequence_len: int) -> Indices:
        """Return `shuffled_indices` reordered into randomly ordered chunks, each from one group.

        A chunk's trie has about `sequence_len` tokens, because a larger chunk would save no more.
        """
        grouped_indices = shuffled_indices[np.argsort(self.group_ids[shuffled_indices], kind="stable")]
        group_ids = self.group_ids[grouped_indices]
        prefix_lengths = self.prefix_lengths[grouped_indices]
        group_starts = np.flatnonzero(np.diff(group_ids, prepend=-1))
        group_sizes = np.diff(group_starts, append=len(grouped_indices))
        suffix_lengths = sizes[grouped_indices] - prefix_lengths
        cumulative_lengths = np.cumsum(suffix_lengths)
        preceding_lengths = (cumulative_lengths - suffix_lengths)[group_starts]
        group_offsets = cumulative_lengths - np.repeat(preceding_lengths, group_sizes)
        chunk_indices = np.maximum(group_offsets - 1, 0) // np.maximum(sequence_len - prefix_lengths, 1)
        chunk_ids = np.cumsum((np.diff(group_ids, prepend=-1) != 0) | (np.diff(chunk_indices, prepend=0) != 0))
        chunk_permutation = np.random.default_rng(shuffled_indices[:8]).permutation(chunk_ids[-1] + 1)
        return grouped_indices[np.argsort(chunk_permutation[chunk_ids], kind="stable")]


def find_prefix_groups(examples: Sequence[Example], sequence_len: int) -> PrefixGroups:
    """Assign each example to the prefix that saves it the most tokens if all examples with that prefix share it."""
    hash_coefficients = np.random.default_rng(0).integers(1 << 63, size=sequence_len, dtype=np.uint64)
    hashes = []
    for example in examples:
        ids = example[0].ids.astype(np.uint64) + 1
        # The first hash is of the first token alone, so that every example has one.
        hashes.append(np.cumsum(ids * hash_coefficients[: len(ids)])[::_HASH_STRIDE].copy())
    hash_counts = np.array([len(example_hashes) for example_hashes in hashes])
    starts = np.cumsum(hash_counts) - hash_counts
    example_indices = np.repeat(np.arange(len(hash_counts)), hash_counts)
    _, prefix_ids, prefix_counts = np.unique(np.concatenate(hashes), return_inverse=True, return_counts=True)
    prefix_lengths = (np.arange(len(example_indices)) - starts[example_indices]) * _HASH_STRIDE
    savings = prefix_lengths * (1 - 1 / prefix_counts[prefix_ids])
    best_indices = np.lexsort((-savings, example_indices))[starts]
    # An example with no saving forms a group of its own.
    singleton_ids = len(prefix_counts) + example_indices[best_indices]
    group_ids = np.where(savings[best_indices] > 0, prefix_ids[best_indices], singleton_ids)
    return PrefixGroups(group_ids, prefix_lengths[best_indices])
