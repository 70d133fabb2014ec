"""Defines branches, which the data layer produces and the packer consumes, and finds their common prefixes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Tokens = NDArray[np.int32]
Indices = NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class Branch:
    """One token sequence. `loss_mask[i]` is true if `ids[i]` is a supervised target, so `loss_mask[0]` is false."""

    ids: Tokens
    loss_mask: NDArray[np.bool_]


# An example's branches always share a row, a step and a pack. A supervised example usually has one branch.
Example = Sequence[Branch]


def count_common_prefix(first: Tokens, second: Tokens) -> int:
    """Return the number of leading tokens that `first` and `second` have in common."""
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


def compute_trie_order(sequences: Sequence[Tokens]) -> tuple[list[int], list[int]]:
    """Return an order in which common prefixes are adjacent, and the length that each shares with its predecessor."""
    order = sorted(range(len(sequences)), key=lambda index: sequences[index].tobytes())
    shared_lengths = [
        count_common_prefix(sequences[order[position - 1]], sequences[index]) if position else 0
        for position, index in enumerate(order)
    ]
    return order, shared_lengths


def count_trie_nodes(sequences: Sequence[Tokens]) -> int:
    """Return the number of tokens in `sequences` when each common prefix is counted once."""
    return sum(map(len, sequences)) - sum(compute_trie_order(sequences)[1])
