"""Appends the logged training and evaluation metrics to metrics.jsonl."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, override

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from packtrain.runs.metrics import MetricsLog


def is_metrics_entry(logs: Mapping[str, float]) -> bool:
    """Return whether `logs` comes from a step or an evaluation, rather than from Trainer's final summary."""
    return "loss" in logs or "eval_loss" in logs


class MetricsFileCallback(TrainerCallback):
    def __init__(
        self, metrics_log: MetricsLog, handle_write_errors: Callable[[str], AbstractContextManager[None]]
    ) -> None:
        self.metrics_log = metrics_log
        self.handle_write_errors = handle_write_errors

    @override
    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        logs = kwargs["logs"]
        if is_metrics_entry(logs):
            with self.handle_write_errors("metrics.jsonl"):
                self.metrics_log.append_entry({"step": state.global_step, "epoch": state.epoch, **logs})
