"""Truncates or splits tokenized examples to fit `sequence_len`."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from packtrain.branch import count_common_prefix
from packtrain.data.formats.annotations import TokenizedSequence


def filter_trainable_branches(branches: list[TokenizedSequence]) -> list[TokenizedSequence]:
    """Return the branches that have a supervised token. First tokens are never predicted, so this masks them."""
    for branch in branches:
        if branch.ids:
            branch.loss_mask[0] = 0
            if branch.reply_mask:
                branch.reply_mask[0] = 0
    return [branch for branch in branches if 1 in branch.loss_mask]


def compute_chunk_sizes(length: int, max_length: int) -> NDArray[np.int64]:
    """Return the sizes of the chunks of a sequence of `length` tokens: `max_length` each, then the remainder.

    A chunk of one token would have nothing to predict, so it takes one more token from the previous chunk.
    """
    sizes = np.diff(np.arange(0, length, max_length), append=length)
    if len(sizes) > 1 and sizes[-1] == 1:
        sizes[-2:] += (-1, 1)
    return sizes


def split_sequence(sequence: TokenizedSequence, max_length: int) -> list[TokenizedSequence]:
    """Return `sequence` in consecutive chunks of at most `max_length` tokens."""
    ends = np.cumsum(compute_chunk_sizes(len(sequence.ids), max_length)).tolist()
    return filter_trainable_branches(
        [
            TokenizedSequence(sequence.ids[start:end], sequence.loss_mask[start:end])
            for start, end in pairwise([0, *ends])
        ]
    )


def truncate_branches(branches: Sequence[TokenizedSequence], token_budget: int) -> list[TokenizedSequence]:
    """Return the first `branches` whose trie has at most `token_budget` tokens. The last one may be cut short."""
    retained: list[TokenizedSequence] = []
    for ids, loss_mask, reply_mask in branches:
        prefix_length = count_common_prefix(np.array(retained[-1].ids), np.array(ids)) if retained else 0
        end = prefix_length + token_budget
        retained.append(TokenizedSequence(ids[:end], loss_mask[:end], reply_mask and reply_mask[:end]))
        token_budget -= len(retained[-1].ids) - prefix_length
        if not token_budget:
            break
    return filter_trainable_branches(retained)
