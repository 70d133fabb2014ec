"""Finds the examples that share a prompt, so that no evaluation prompt is trained on."""

from collections.abc import Sequence

import numpy as np
import xxhash
from numpy.typing import NDArray

from packtrain.branch import Indices
from packtrain.data.cache.store import MemmapStore
from packtrain.data.dataset import CachedDataset, TokenizedDataset

# An opening turn is generic if it starts over half of the examples, or over this fraction and this count of them.
_GENERIC_FRACTION = 0.1
_GENERIC_COUNT = 20
_SCAN_BLOCK_TOKENS = 1 << 24


def compute_prompt_keys(
    train: TokenizedDataset, other_splits: Sequence[TokenizedDataset], multi_turn: bool
) -> list[Indices]:
    """Return one key per example of `train`, then of each of `other_splits`. Equal prompts give equal keys.

    The prompt is the tokens before the first supervised one. With `multi_turn`, a generic opening such as a greeting is
    extended by the following unsupervised turns. An example with no prompt has its digest as its key. So does every
    example if `train` has a single prompt, because its task is then unconditional generation.
    """
    splits = [train, *other_splits]
    datasets_by_id = {
        id(cached_dataset): cached_dataset for split in splits for cached_dataset in split.cached_datasets
    }
    cached_datasets = list(datasets_by_id.values())
    all_examples = TokenizedDataset(cached_datasets)
    dataset_indices = all_examples.dataset_indices
    first_example_indices = np.searchsorted(dataset_indices, range(len(cached_datasets)))
    dataset_offsets = dict(zip(datasets_by_id, first_example_indices, strict=True))
    prompt_turns = [_PromptTurns(cached_dataset) for cached_dataset in cached_datasets]
    turn_counts = np.concatenate([dataset_turns.turn_counts for dataset_turns in prompt_turns])
    digests = all_examples.get_column("digest")
    keys = np.where(turn_counts > 0, 0, digests)
    generic_threshold = min(len(keys) / 2, max(_GENERIC_FRACTION * len(keys), _GENERIC_COUNT))

    # Each iteration hashes one more turn into the keys of the examples whose prompt is still generic.
    pending_indices = np.flatnonzero(turn_counts > 0)
    turn_index = 0
    while len(pending_indices):
        for dataset_index, cached_dataset in enumerate(cached_datasets):
            indices = pending_indices[dataset_indices[pending_indices] == dataset_index]
            local_indices = indices - dataset_offsets[id(cached_dataset)]
            keys[indices] = prompt_turns[dataset_index].hash_turn(local_indices, turn_index, keys[indices])
        if not multi_turn:
            break
        turn_index += 1
        _, group_indices, group_sizes = np.unique(keys[pending_indices], return_inverse=True, return_counts=True)
        is_generic = group_sizes[group_indices] > generic_threshold
        has_next_turn = turn_counts[pending_indices] > turn_index
        pending_indices = pending_indices[is_generic & has_next_turn]

    def get_global_indices(split: TokenizedDataset) -> Indices:
        ranges = [
            dataset_offsets[id(cached_dataset)] + np.arange(len(cached_dataset.store.records))
            for cached_dataset in split.cached_datasets
        ]
        return np.concatenate(ranges)[split.example_indices]

    split_indices = list(map(get_global_indices, splits))
    has_single_training_prompt = np.ptp(keys[split_indices[0]]) == 0
    if has_single_training_prompt:
        keys = digests
    return [keys[indices] for indices in split_indices]


class _PromptTurns:
    """The unsupervised token spans that precede each supervised span of a dataset's examples."""

    def __init__(self, cached_dataset: CachedDataset) -> None:
        records = cached_dataset.store.records
        store = cached_dataset.prompt_store or cached_dataset.store
        self.turn_counts = np.zeros(len(records), dtype=np.int64)
        if not isinstance(store, MemmapStore) or not len(store.records):
            return
        self.tokens, reply_mask = store.get_flat_arrays()
        self.boundaries = _find_boundaries(reply_mask)
        ends = np.cumsum(store.records["tokens"], dtype=np.int64)
        starts = ends - store.records["tokens"]
        # `prompt_store` may lack some rows. All examples of a row use the prompt of its first example.
        record_indices = np.searchsorted(store.records["row"], records["row"]).clip(max=len(ends) - 1)
        self.starts = starts[record_indices]
        ends = ends[record_indices]
        self.first_boundary_indices = np.searchsorted(self.boundaries, self.starts, side="right")
        # A branch's first token is never supervised, so that token alone does not count as a prompt.
        has_prompt = self.boundaries[self.first_boundary_indices] > self.starts + 1
        has_prompt &= store.records["row"][record_indices] == records["row"]
        boundary_counts = np.searchsorted(self.boundaries, ends) - self.first_boundary_indices
        self.turn_counts[has_prompt] = (boundary_counts[has_prompt] + 1) // 2

    def hash_turn(self, indices: Indices, turn_index: int, seeds: Indices) -> list[int]:
        """Hash span number `turn_index` of the examples at `indices`, each with its entry of `seeds`."""
        if not len(indices):
            return []
        boundary_indices = self.first_boundary_indices[indices] + 2 * turn_index
        starts = self.boundaries[boundary_indices - 1] if turn_index else self.starts[indices]
        spans = zip(starts.tolist(), self.boundaries[boundary_indices].tolist(), seeds.tolist(), strict=True)
        tokens = self.tokens.data
        return [xxhash.xxh3_64_intdigest(tokens[start:end], seed) >> 1 for start, end, seed in spans]


def _find_boundaries(loss_mask: NDArray[np.bool_]) -> Indices:
    """Return the indices at which `loss_mask` changes. It is scanned in blocks to bound memory use."""
    blocks = (
        np.flatnonzero(np.diff(loss_mask[start : start + _SCAN_BLOCK_TOKENS + 1])) + start + 1
        for start in range(0, len(loss_mask), _SCAN_BLOCK_TOKENS)
    )
    return np.concatenate(list(blocks))
