"""Shows a run's progress as a bar on a terminal, and as log lines otherwise."""

import logging
import math
import sys
import time
from collections.abc import Mapping
from datetime import timedelta
from typing import Any, override

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from packtrain.utils.logging import escape_control_characters

LOG_INTERVAL_SECONDS = 10
_DISPLAYED_METRIC_SUFFIXES = ("_loss", "eval_rewards/accuracies")

log = logging.getLogger(__name__)


class ProgressBarCallback(TrainerCallback):
    def __init__(self) -> None:
        columns = BarColumn(bar_width=24), MofNCompleteColumn(), TextColumn("{task.description}")
        # The bar uses standard output, because `accelerate launch` turns standard error into a pipe.
        self.progress_bar = Progress(*columns, console=Console(), disable=not sys.stdout.isatty(), refresh_per_second=2)
        self.task_id = self.progress_bar.add_task("")
        self.token_count = 0.0
        self.step_seconds = 0.0
        self.last_log_time = -math.inf
        self.start_step = 0
        self.start_time: float | None = None

    @override
    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        self.start_step = state.global_step
        self.progress_bar.update(self.task_id, total=state.max_steps, completed=state.global_step)
        self.progress_bar.start()

    @override
    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        self.progress_bar.update(self.task_id, completed=state.global_step)

    @override
    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        logs = kwargs["logs"]
        if "eval_loss" in logs:
            self._show_evaluation(state, logs)
        if "loss" in logs:
            self._show_step(state, logs)

    def close(self) -> None:
        if not self.progress_bar.disable:
            self.progress_bar.stop()

    def _show_evaluation(self, state: TrainerState, logs: Mapping[str, float]) -> None:
        fields = [f"step {state.global_step}/{state.max_steps}"]
        fields += [
            f"{escape_control_characters(key)} {value:.4f}"
            for key, value in logs.items()
            if key.endswith(_DISPLAYED_METRIC_SUFFIXES)
        ]
        write_line = log.info if self.progress_bar.disable else self.progress_bar.console.out
        write_line("  ".join(fields))

    def _show_step(self, state: TrainerState, logs: Mapping[str, float]) -> None:
        step = state.global_step
        now = time.monotonic()
        self.token_count += logs["tokens"]
        self.step_seconds += logs["seconds"]
        if self.start_time is None:
            # The set-up before the first step does not recur, so the ETA excludes it.
            self.start_time = now - logs["seconds"]
        seconds_per_step = (now - self.start_time) / (step - self.start_step)
        remaining_time = timedelta(seconds=round(seconds_per_step * (state.max_steps - step)))

        fields = [f"loss {logs['loss']:.4f}"]
        if "rewards/accuracies" in logs:
            fields.append(f"accuracy {logs['rewards/accuracies']:.2f}")
        fields += [f"{self.token_count / self.step_seconds:,.0f} tokens/s", f"ETA {remaining_time}"]
        status = "  ".join(fields)
        self.progress_bar.update(self.task_id, description=status)
        if self.progress_bar.disable and (now - self.last_log_time >= LOG_INTERVAL_SECONDS or step == state.max_steps):
            self.last_log_time = now
            log.info("step %d/%d  %s", step, state.max_steps, status)
