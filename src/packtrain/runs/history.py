"""Reads the metadata, metrics and samples of a finished or unfinished run, for reporting."""

import json
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property
from pathlib import Path
from typing import Any

from packtrain.config.loading import remove_defaults
from packtrain.errors import UserError
from packtrain.runs.completions import read_samples
from packtrain.runs.integrity import RESULT_FILE
from packtrain.storage import atomic_io


@dataclass(frozen=True)
class RunHistory:
    directory: Path
    metadata: dict[str, Any]
    """The content of run.json."""

    @classmethod
    def from_directory(cls, directory: Path) -> "RunHistory":
        metadata = atomic_io.read_json(directory / "run.json") or {}
        if "config" not in metadata:
            raise UserError("there is no packtrain run here: it has no run.json.", str(directory))
        return cls(directory, metadata)

    @property
    def name(self) -> str:
        return self.directory.resolve().name

    @cached_property
    def log_entries(self) -> list[dict[str, Any]]:
        """The entries of metrics.jsonl. Malformed lines are skipped, as a live run may be writing the last one."""
        entries = []
        with suppress(FileNotFoundError), (self.directory / "metrics.jsonl").open("rb") as file:
            for line in file:
                with suppress(ValueError):
                    entries.append(json.loads(line))
        return entries

    @property
    def data_summary(self) -> dict[str, Any]:
        return self.metadata.get("data") or {"sets": [], "lengths": []}

    @property
    def samples(self) -> dict[str, list[dict[str, str]]]:
        """The sample completions by step."""
        return read_samples(self.directory)

    @cached_property
    def result_manifest(self) -> dict[str, Any] | None:
        """The manifest of the final model, or None if this run has not finished."""
        manifest = atomic_io.read_json(self.directory / RESULT_FILE)
        return manifest if manifest and manifest["identity"] == self.metadata["identity"] else None

    @property
    def non_default_config(self) -> dict[str, Any]:
        """The resolved config, without the keys that are empty or at their defaults."""
        return remove_defaults(self.metadata["config"])

    def get_metric_series(self, key: str) -> list[tuple[int, float]]:
        """Return the (step, value) pairs of the metric `key`."""
        return [(entry["step"], entry[key]) for entry in self.log_entries if entry.get(key) is not None]

    def sum_metric(self, key: str) -> float:
        return sum(value for _, value in self.get_metric_series(key))

    def format_results(self) -> dict[str, str]:
        """Return the rows of the results table by label. A metric is shown as its first and its last value."""
        losses = self.get_metric_series("loss")
        last_step = losses[-1][0] if losses else 0
        results = {"steps": f"{last_step:,} of {self.metadata['plan']['total_steps']:,}"}
        if not self.result_manifest:
            results["steps"] += ", not finished"
        if losses:
            results["training loss"] = f"{losses[0][1]:.4f} → {losses[-1][1]:.4f}"
        saved_step = self.result_manifest["model_step"] if self.result_manifest else last_step
        eval_keys = dict.fromkeys(key for entry in self.log_entries for key in entry if key.startswith("eval_"))
        for key in eval_keys:
            if values := [value for step, value in self.get_metric_series(key) if step <= saved_step]:
                results[key] = f"{values[0]:.4f} → {values[-1]:.4f}"
        if saved_step != last_step:
            results["saved model"] = f"step {saved_step:,}"
        if seconds := self.sum_metric("seconds"):
            token_count = self.sum_metric("tokens")
            results["tokens"] = f"{token_count:,.0f}, of which {self.sum_metric('supervised_tokens'):,.0f} supervised"
            results["training time"] = f"{timedelta(seconds=round(seconds))}, {token_count / seconds:,.0f} tokens/s"
        device_type = self.metadata["device"].partition(":")[0]
        results["hardware"] = f"{self.metadata['world_size']} x {device_type}, {self.metadata['precision']}"
        return results
