"""Presents a selection of cached examples as one sequence, for the planner and the data loader."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, SupportsIndex

import numpy as np
from numpy.typing import NDArray

from packtrain.branch import Branch, Example, Indices
from packtrain.data.cache.store import ExampleStore
from packtrain.data.tokenization.statistics import DatasetStats


@dataclass(frozen=True)
class CachedDataset:
    """One dataset's store, and the names of its partitions, which are not cached because files can move."""

    name: str
    label: str
    """A short name that is unique among the run's training datasets, or among its evaluation datasets."""
    store: ExampleStore
    partition_names: tuple[str, ...]
    prompt_store: ExampleStore | None = None
    """The same rows with only their replies supervised, if `store` supervises prompts and has no reply mask."""

    @cached_property
    def stats(self) -> DatasetStats:
        return DatasetStats.from_dict(self.store.metadata["account"], f"the cached manifest.json of {self.name}")


class KTOPairing(NamedTuple):
    """Assigns each example the completion of another, which KTO's estimate of the KL term needs."""

    example_indices: Indices
    """The example that supplies each completion, indexed like `TokenizedDataset.example_indices`."""
    sequence_len: int


class TokenizedDataset(Sequence[Example]):
    """A sequence of examples from `cached_datasets`.

    `example_indices` indexes the concatenation of those datasets and may repeat an example. It defaults to all of them.
    """

    def __init__(
        self,
        cached_datasets: Sequence[CachedDataset],
        example_indices: Indices | None = None,
        kto_pairing: KTOPairing | None = None,
    ) -> None:
        self.cached_datasets = cached_datasets
        self.kto_pairing = kto_pairing
        example_counts = [len(cached_dataset.store.records) for cached_dataset in cached_datasets]
        self._dataset_offsets = np.cumsum([0, *example_counts])
        self.example_indices = np.arange(self._dataset_offsets[-1]) if example_indices is None else example_indices

    def __len__(self) -> int:
        return len(self.example_indices)

    def __getitem__(self, index: SupportsIndex) -> Example:  # type: ignore[override]
        cached_dataset, local_index = self._locate_example(self.example_indices[index])
        return cached_dataset.store.get_example(local_index)

    def select_examples(self, indices: Indices | NDArray[np.bool_]) -> "TokenizedDataset":
        """Return the examples at `indices`, which is an index array or a boolean mask."""
        kto_pairing = self.kto_pairing
        if kto_pairing:
            kto_pairing = kto_pairing._replace(example_indices=kto_pairing.example_indices[indices])
        return TokenizedDataset(self.cached_datasets, self.example_indices[indices], kto_pairing)

    def build_mismatched_example(self, index: int) -> Example:
        """Return the prompt of example `index` with the completion of its pair, truncated to `sequence_len`."""
        assert self.kto_pairing
        cached_dataset, local_index = self._locate_example(self.kto_pairing.example_indices[index])
        (branch,) = self[index]
        (paired_branch,) = cached_dataset.store.get_example(local_index)
        prompt_length = int(branch.loss_mask.argmax())
        completion_start = int(paired_branch.loss_mask.argmax())
        completion_slice = slice(completion_start, completion_start + self.kto_pairing.sequence_len - prompt_length)
        ids = np.concatenate([branch.ids[:prompt_length], paired_branch.ids[completion_slice]])
        loss_mask = np.concatenate([branch.loss_mask[:prompt_length], paired_branch.loss_mask[completion_slice]])
        return [Branch(ids, loss_mask)]

    def get_example_with_mismatch(self, index: int) -> Example:
        return [*self[index], *self.build_mismatched_example(index)]

    def get_source_location(self, index: int) -> str:
        """Return the location of the row that example `index` came from, as `file:line`."""
        cached_dataset, local_index = self._locate_example(self.example_indices[index])
        record = cached_dataset.store.records[local_index]
        return f"{cached_dataset.partition_names[record['part']]}:{record['line']}"

    def get_column(self, name: str) -> Indices:
        """Return the field `name` of RECORD_DTYPE for every example, with shape `[len(self)]`."""
        columns = [cached_dataset.store.records[name] for cached_dataset in self.cached_datasets]
        return np.concatenate([np.zeros(0, np.int64), *columns], dtype=np.int64)[self.example_indices]

    @property
    def dataset_indices(self) -> Indices:
        """The index in `cached_datasets` of each example."""
        return np.searchsorted(self._dataset_offsets, self.example_indices, side="right") - 1

    @cached_property
    def sizes(self) -> Indices:
        """The number of tokens that each example occupies in a pack, where a shared prefix is counted once."""
        return self.get_column("size")

    @cached_property
    def token_counts(self) -> Indices:
        return self.get_column("tokens")

    @cached_property
    def supervised_counts(self) -> Indices:
        return self.get_column("supervised")

    @cached_property
    def desirable_mask(self) -> NDArray[np.bool_]:
        """The KTO label of each example."""
        masks = [cached_dataset.store.desirable_mask for cached_dataset in self.cached_datasets]
        return np.concatenate(masks)[self.example_indices]

    def _locate_example(self, global_index: int) -> tuple[CachedDataset, int]:
        dataset_index = int(self._dataset_offsets.searchsorted(global_index, side="right")) - 1
        return self.cached_datasets[dataset_index], global_index - self._dataset_offsets[dataset_index]
