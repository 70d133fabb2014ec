"""Builds the batches of a fixed schedule, one step ahead of their consumer."""

from collections.abc import Callable, Generator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from packtrain.batching.batch import StepBatch, StepCollator
from packtrain.branch import Example
from packtrain.config.normalize import RunSpec
from packtrain.data.dataset import TokenizedDataset
from packtrain.model.packed.causal_lm import ForwardConfig
from packtrain.packing.partition import PartitionConfig
from packtrain.packing.schedule import BatchSchedule
from packtrain.planning.schedule import build_evaluation_schedule

_LAUNCH_TIMEOUT_SECONDS = 0.5


@dataclass(frozen=True)
class StepLoader:
    """The `BatchSource` that follows `schedule`. A batch depends only on its step index, so there is no state."""

    schedule: BatchSchedule
    dataset: TokenizedDataset
    collator: StepCollator
    get_example: Callable[[TokenizedDataset, int], Example] = TokenizedDataset.__getitem__
    """Returns the branches to pack for an index in `dataset`."""

    @property
    def partition_config(self) -> PartitionConfig:
        return self.collator.partition_config

    @cached_property
    def max_step_tokens(self) -> int:
        """The token count of the largest step, over all ranks and before examples share prefixes."""
        scheduled_sizes = self.dataset.sizes[self.schedule.example_order]
        return int(np.add.reduceat(scheduled_sizes, self.schedule.step_bounds[:-1]).max())

    @cached_property
    def max_pack_tokens(self) -> int:
        """An upper bound on the tokens in any pack.

        A pack always holds at least one example. Without prefix sharing, an example is as long as all its branches.
        """
        share_prefixes = self.partition_config.layout.share_prefixes
        example_sizes = self.dataset.sizes if share_prefixes else self.dataset.token_counts
        return max(min(self.partition_config.pack_tokens, self.max_step_tokens), int(example_sizes.max()))

    def iter_batches(self, start_step: int = 0) -> Generator[StepBatch]:
        """Yield the batches from step `start_step` on, while a thread builds the next one."""
        with ThreadPoolExecutor(1) as executor:
            future = executor.submit(self.build_batch, start_step)
            for next_index in range(start_step + 1, self.schedule.total_steps + 1):
                batch = future.result()
                if next_index < self.schedule.total_steps:
                    future = executor.submit(self._prefetch_batch, batch, next_index)
                try:
                    yield batch
                finally:
                    batch.launch_event.set()

    def state_dict(self) -> Mapping[str, object]:
        return {}

    def load_state_dict(self, state_dict: Mapping[str, object]) -> None:
        pass

    def build_batch(self, step_index: int) -> StepBatch:
        example_indices = self.schedule.get_step_indices(step_index)
        examples = [self.get_example(self.dataset, example_index) for example_index in example_indices]
        return self.collator.build_batch(step_index, self.dataset, example_indices, examples)

    def _prefetch_batch(self, previous_batch: StepBatch, step_index: int) -> StepBatch:
        # The timeout keeps a generator that is never closed from blocking the interpreter's exit.
        previous_batch.launch_event.wait(_LAUNCH_TIMEOUT_SECONDS)
        return self.build_batch(step_index)


def build_step_loader(
    spec: RunSpec, forward_config: ForwardConfig, schedule: BatchSchedule, dataset: TokenizedDataset, pack_tokens: int
) -> StepLoader:
    """Return a loader whose packs suit `forward_config` and hold up to `pack_tokens` tokens."""
    # A pack always holds at least one example, so a limit of one token gives stock attention one example per pack.
    token_limit = 1 if forward_config.attention == "stock" else pack_tokens
    partition_config = PartitionConfig(
        forward_config.layout, token_limit, spec.topology.world_size, spec.optimal_pack_tokens
    )
    return StepLoader(schedule, dataset, StepCollator(partition_config, spec.topology.rank))


def build_eval_loader(spec: RunSpec, forward_config: ForwardConfig, dataset: TokenizedDataset) -> StepLoader:
    """Return a loader that makes one pass over `dataset`, with the pack size for passes without gradients."""
    schedule = build_evaluation_schedule(spec, dataset)
    return build_step_loader(spec, forward_config, schedule, dataset, spec.eval_pack_tokens)
