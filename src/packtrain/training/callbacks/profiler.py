"""Writes a torch profiler trace of `profiler_steps` steps."""

from pathlib import Path
from typing import override

from torch.profiler import profile
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from packtrain.storage.ownership import replace_path


class ProfilerCallback(TrainerCallback):
    def __init__(self, start_step: int, step_count: int, trace_path: Path) -> None:
        # The first step is never profiled, as it includes the first evaluation and kernel compilation.
        self.start_step = max(start_step, 1)
        self.end_step = self.start_step + step_count
        self.trace_path = trace_path
        self.active_profiler: profile | None = None

    @override
    def on_step_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        if self.start_step <= state.global_step < self.end_step and not self.active_profiler:
            self.active_profiler = profile(record_shapes=True)
            self.active_profiler.start()

    @override
    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        profiler = self.active_profiler
        if profiler and state.global_step >= min(self.end_step, state.max_steps):
            self.close()
            with replace_path(self.trace_path) as staging_path:
                profiler.export_chrome_trace(str(staging_path))

    def close(self) -> None:
        """Stop the profiler, if it is running, without writing a trace."""
        profiler = self.active_profiler
        self.active_profiler = None
        if profiler:
            profiler.stop()
