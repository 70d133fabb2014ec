"""Builds a pack: the token trie that one forward pass computes for a list of examples."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from packtrain.branch import Branch, Example, Indices, Tokens, compute_trie_order
from packtrain.segments import SegmentMetadata


@dataclass(frozen=True)
class PackLayout:
    """Which redundant tokens a pack omits: repeated prefixes, and trailing tokens that no loss depends on."""

    share_prefixes: bool = True
    trim_tails: bool = True

    def get_input_ids(self, branch: Branch) -> Tokens:
        """Return the tokens to compute. No loss depends on the output at or after the last supervised token."""
        return branch.ids[: np.flatnonzero(branch.loss_mask)[-1]] if self.trim_tails else branch.ids

    def order_sequences(self, sequences: Sequence[Tokens]) -> tuple[list[int], list[int]]:
        """Return an order for `sequences`, and the length of the prefix that each reuses from its predecessor."""
        if self.share_prefixes:
            return compute_trie_order(sequences)
        return list(range(len(sequences))), [0] * len(sequences)


@dataclass(frozen=True, eq=False)
class Pack(SegmentMetadata[Indices]):
    """The token trie that one forward pass computes, with its supervised targets, as host arrays."""

    tokens: Indices
    """[nodes] The token ID of each node."""
    source_nodes: Indices
    """[targets] The node that predicts each supervised token. A branching node is the source of several."""
    targets: Indices
    """[targets] The supervised tokens, branch by branch in the examples' order."""
    branch_indices: Indices
    """[targets] The branch of each target. Branches are numbered consecutively across the examples."""
    branch_counts: tuple[int, ...]
    """The number of branches of each example."""

    def pad_to_length(self, node_count: int) -> "Pack":
        """Return this pack with a padding segment, which no target depends on, so that it has `node_count` nodes."""
        padding = np.zeros(node_count - len(self.tokens), dtype=np.int64)
        if not len(padding):
            return self
        return replace(
            self,
            tokens=_concatenate_indices([self.tokens, padding]),
            positions=_concatenate_indices([self.positions, padding]),
            segment_lengths=(*self.segment_lengths, len(padding)),
            path_lengths=(*self.path_lengths, len(padding)),
            sample_lengths=(*self.sample_lengths, len(padding)),
            paths=_concatenate_indices([self.paths, np.arange(len(self.tokens), node_count)]),
            subtree_ends=_concatenate_indices([self.subtree_ends, padding + node_count]),
        )


def build_pack(examples: Sequence[Example], layout: PackLayout) -> Pack:
    """Return the pack for `examples`.

    With no examples, it has one token and no targets, so that an idle rank still takes part in every collective.
    """
    branches = [branch for example in examples for branch in example]
    inputs = [layout.get_input_ids(branch) for branch in branches] or [np.zeros(1, dtype=np.int32)]

    segments = []
    positions = []
    paths = []
    sample_lengths = []
    branch_paths: dict[int, Indices] = {}
    path = np.zeros(0, dtype=np.int64)
    node_count = 0
    for index, shared_length in zip(*layout.order_sequences(inputs), strict=True):
        new_tokens = inputs[index][shared_length:]
        new_nodes = np.arange(node_count, node_count + len(new_tokens))
        path = np.concatenate([path[:shared_length], new_nodes])
        branch_paths[index] = path
        if len(new_tokens):
            segments.append(new_tokens)
            positions.append(np.arange(shared_length, len(path)))
            paths.append(path)
            sample_lengths.append(len(branches[index].ids) if branches else 1)
            node_count += len(new_tokens)

    subtree_ends = np.zeros(node_count, dtype=np.int64)
    for path in paths:
        subtree_ends[path] = path[-1] + 1
    target_positions = [np.flatnonzero(branch.loss_mask) for branch in branches]
    return Pack(
        tokens=_concatenate_indices(segments),
        positions=_concatenate_indices(positions),
        segment_lengths=tuple(map(len, segments)),
        path_lengths=tuple(map(len, paths)),
        sample_lengths=tuple(sample_lengths),
        paths=_concatenate_indices(paths),
        subtree_ends=subtree_ends,
        source_nodes=_concatenate_indices(
            [branch_paths[index][indices - 1] for index, indices in enumerate(target_positions)]
        ),
        targets=_concatenate_indices(
            [branch.ids[indices] for branch, indices in zip(branches, target_positions, strict=True)]
        ),
        branch_indices=_concatenate_indices(
            [np.full(len(indices), index) for index, indices in enumerate(target_positions)]
        ),
        branch_counts=tuple(map(len, examples)),
    )


def _concatenate_indices(arrays: Sequence[NDArray[np.integer]]) -> Indices:
    return np.concatenate([np.zeros(0, dtype=np.int64), *arrays])
