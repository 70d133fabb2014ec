"""The batch of one optimizer step, and the collator that packs examples into it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from threading import Event

import numpy as np

from packtrain.branch import Example, Indices
from packtrain.data.dataset import TokenizedDataset
from packtrain.packing.partition import PartitionConfig, partition_indices
from packtrain.packing.trie import Pack, build_pack


@dataclass(frozen=True)
class StepBatch:
    """One step's examples. `packs` and `pack_example_indices` are local to this rank; the rest covers all ranks."""

    index: int
    """The step's index, counted from 0."""
    dataset: TokenizedDataset
    example_indices: Indices
    """[examples] The index in `dataset` that each example comes from."""
    packs: list[Pack]
    pack_example_indices: list[list[int]]
    """For each pack, the indices of its examples within the batch."""
    token_count: int
    supervised_token_count: int
    collator: "StepCollator"
    launch_event: Event = field(default_factory=Event)
    """Set once the device has work queued. Building the next batch earlier would delay the kernel launches."""

    @property
    def example_count(self) -> int:
        return len(self.example_indices)

    def replace_examples(self, examples: Sequence[Example]) -> "StepBatch":
        """Return a batch for the same step and `example_indices` that packs `examples` instead."""
        return self.collator.build_batch(self.index, self.dataset, self.example_indices, examples)


@dataclass(frozen=True)
class StepCollator:
    """Partitions a step's examples over the ranks and builds the packs of `rank`."""

    partition_config: PartitionConfig
    rank: int

    def build_batch(
        self, step_index: int, dataset: TokenizedDataset, example_indices: Indices, examples: Sequence[Example]
    ) -> StepBatch:
        """Pack `examples`, which come from `dataset` at `example_indices`. Every rank must pass the same arguments."""
        pack_example_indices = partition_indices(examples, self.partition_config)[self.rank]
        packs = [
            build_pack([examples[index] for index in indices], self.partition_config.layout)
            for indices in pack_example_indices
        ]
        loss_masks = [branch.loss_mask for example in examples for branch in example]
        return StepBatch(
            index=step_index,
            dataset=dataset,
            example_indices=example_indices,
            packs=packs,
            pack_example_indices=pack_example_indices,
            token_count=sum(map(len, loss_masks)),
            supervised_token_count=int(sum(map(np.count_nonzero, loss_masks))),
            collator=self,
        )
