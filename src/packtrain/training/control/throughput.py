"""Measures the duration and FLOP utilization of each step, excluding set-up, evaluation and saving."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import override

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from packtrain.batching.batch import StepBatch
from packtrain.config.normalize import RunSpec
from packtrain.model.statistics import FlopCounter
from packtrain.packing.statistics import count_attended_keys
from packtrain.runtime.benchmark import measure_peak_flops
from packtrain.runtime.device import DTYPES
from packtrain.runtime.distributed import DistributedContext
from packtrain.training.progress import TrainingProgress


def count_local_work(batch: StepBatch) -> tuple[int, int]:
    """Return the computed tokens and the attended keys of this rank's packs, excluding filler packs."""
    packs = [pack for pack in batch.packs if len(pack.targets)]
    return sum(len(pack.tokens) for pack in packs), sum(map(count_attended_keys, packs))


class ThroughputMeter(TrainerCallback):
    """Adds `seconds` and `flop_utilisation` to `progress` at the end of each step."""

    def __init__(
        self, spec: RunSpec, flop_counter: FlopCounter, progress: TrainingProgress, dist_context: DistributedContext
    ) -> None:
        self.flop_counter = flop_counter
        self.progress = progress
        (self._peak_flops,) = dist_context.all_reduce_sum(measure_peak_flops(spec.device, DTYPES[spec.precision]))
        self._step_flops = 0.0
        self._step_start_time = time.perf_counter()

    def restart_timer(self) -> None:
        self._step_start_time = time.perf_counter()

    @contextmanager
    def pause_timer(self) -> Iterator[None]:
        """Exclude the time spent in the context from the current step."""
        pause_start_time = time.perf_counter()
        yield
        self._step_start_time += time.perf_counter() - pause_start_time

    def record_work(self, computed_tokens: float, supervised_tokens: float, attended_keys: float) -> None:
        """Set the FLOPs of the current step from its counts over all ranks."""
        self._step_flops = self.flop_counter.count_training_flops(computed_tokens, supervised_tokens, attended_keys)

    @override
    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        end_time = time.perf_counter()
        seconds = end_time - self._step_start_time
        self._step_start_time = end_time
        self.progress.add_totals({"seconds": seconds})
        self.progress.add_metric_sums({"flop_utilisation": (self._step_flops / self._peak_flops, seconds)})
