"""Builds a run's batch schedule, which assigns examples to steps. It is deterministic and identical on every rank."""

import math
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice

import numpy as np

from packtrain.branch import Indices
from packtrain.packing.prefix_groups import PrefixGroups
from packtrain.packing.sampler import MultipackBatchSampler


@dataclass(frozen=True, eq=False)
class BatchSchedule:
    example_order: Indices
    """Example indices in training order, over all epochs."""
    step_bounds: Indices
    """Step k, counted from 0, is `example_order[step_bounds[k]:step_bounds[k + 1]]`."""
    epoch_bounds: tuple[int, ...]
    """Epoch e has the steps `range(epoch_bounds[e], epoch_bounds[e + 1])`. The last epoch may be incomplete."""
    examples_per_epoch: int
    row_count: int
    packing_efficiency: float

    @property
    def total_steps(self) -> int:
        return len(self.step_bounds) - 1

    def get_step_indices(self, step_index: int) -> Indices:
        return self.example_order[self.step_bounds[step_index] : self.step_bounds[step_index + 1]]

    def compute_epoch_progress(self, step_count: int) -> float:
        return int(self.step_bounds[step_count]) / self.examples_per_epoch

    def sum_over_examples(self, example_counts: Indices) -> int:
        """Return the sum of `example_counts`, [examples], over every occurrence of an example in the run."""
        return int(np.bincount(self.example_order, minlength=self.examples_per_epoch) @ example_counts)

    def get_trigger_steps(self, frequency: float | None, per_epoch: int | None) -> frozenset[int]:
        """Return the steps, counted from 1, after which a periodic action such as saving is due.

        `frequency` is a number of steps or a fraction of the run. Without it, each epoch has `per_epoch` evenly spaced
        triggers (one if None), the last of which is at its end.
        """
        if frequency:
            interval = math.ceil(frequency * self.total_steps if frequency < 1 else frequency)
            return frozenset(range(interval, self.total_steps + 1, interval))
        trigger_count = 1 if per_epoch is None else min(per_epoch, self.total_steps)
        return frozenset(
            start + math.ceil((end - start) * trigger_index / trigger_count)
            for start, end in zip(self.epoch_bounds, self.epoch_bounds[1:], strict=False)
            for trigger_index in range(1, trigger_count + 1)
        )


def build_schedule(
    sizes: Indices,
    *,
    sequence_len: int,
    rows_per_step: int,
    sample_packing: bool,
    seed: int,
    num_epochs: float = 1,
    max_steps: int | None = None,
    max_tokens: int | None = None,
    token_counts: Indices | None = None,
    prefix_groups: PrefixGroups | None = None,
) -> BatchSchedule:
    """Schedule `max_steps` steps, or else `max_tokens` of the examples' `token_counts`, or else `num_epochs` epochs.

    `sizes`, [examples], is the length that each example occupies in a row. No step spans two epochs, so an epoch's last
    step may be short.
    """

    def iter_epoch_steps(epoch: int) -> Iterator[list[list[int]]]:
        sampler = MultipackBatchSampler(sizes, sequence_len, seed, epoch, prefix_groups)
        rows = iter(sampler) if sample_packing else ([index] for index in sampler.compute_epoch_order())
        return iter(lambda: list(islice(rows, rows_per_step)), [])

    order = array("q")
    step_bounds = array("q", [0])
    epoch_bounds = [0]
    row_count = 0
    example_tokens = sizes if token_counts is None else token_counts
    planned_tokens = 0

    def is_finished() -> bool:
        if max_steps:
            return len(step_bounds) > max_steps
        if max_tokens:
            return planned_tokens >= max_tokens
        return len(order) >= max(round(num_epochs * len(sizes)), 1)

    while not is_finished():
        for step in iter_epoch_steps(len(epoch_bounds) - 1):
            order.extend(chain.from_iterable(step))
            if max_tokens:
                planned_tokens += int(example_tokens[order[step_bounds[-1] :]].sum())
            step_bounds.append(len(order))
            row_count += len(step)
            if is_finished():
                break
        epoch_bounds.append(len(step_bounds) - 1)

    indices = np.frombuffer(order, dtype=np.int64)
    return BatchSchedule(
        example_order=indices,
        step_bounds=np.frombuffer(step_bounds, dtype=np.int64),
        epoch_bounds=tuple(epoch_bounds),
        examples_per_epoch=len(sizes),
        row_count=row_count,
        packing_efficiency=int(sizes[indices].sum()) / (row_count * sequence_len),
    )
