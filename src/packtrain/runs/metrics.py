"""Appends to a run's metrics.jsonl, and truncates it when the run resumes."""

import json
import math
import mmap
import os
import shutil
from collections.abc import Mapping
from pathlib import Path

from packtrain.storage import atomic_io, ownership


class MetricsLog:
    """The metrics.jsonl of one run, which has one JSON object per logged step or evaluation."""

    def __init__(self, output_directory: Path) -> None:
        self.path = output_directory / "metrics.jsonl"

    def claim_file(self, has_run: bool) -> None:
        """Back up a foreign or edited file before a launch truncates it. `has_run` says whether a run is here.

        The file has a record only between launches, so that of a killed run has none.
        """
        if self.path.exists() and not has_run:
            ownership.rename_to_backup(self.path)
        elif self.path.exists() and ownership.has_record(self.path) and not ownership.is_owned(self.path):
            shutil.copyfile(ownership.rename_to_backup(self.path), self.path)
        ownership.delete_record(self.path)

    def append_entry(self, entry: Mapping[str, float]) -> None:
        """Append `entry` as one line. Non-finite values are written as null, since JSON cannot represent them."""
        line = json.dumps({key: value if math.isfinite(value) else None for key, value in entry.items()})
        with self.path.open("a") as file:
            file.write(line + "\n")

    def sync_file(self) -> None:
        if self.path.exists():
            atomic_io.sync_path(self.path)

    def has_steps(self) -> bool:
        """Return whether a training step has been logged."""
        if not self.path.exists():
            return False
        with self.path.open("rb") as file:
            return any(b'"loss"' in line for line in file)

    def truncate_to_step(self, step: int, is_evaluated: bool) -> None:
        """Delete the lines that a run resumed from `step` will write again. The file is scanned from its end.

        `is_evaluated` says whether the checkpoint includes the evaluation at `step`, whose line is then kept.
        """
        if not self.path.exists() or not self.path.stat().st_size:
            return
        with self.path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            end = content.rfind(b"\n") + 1
            while end:
                start = content.rfind(b"\n", 0, end - 1) + 1
                if _is_before_resume(content[start:end], step, is_evaluated):
                    break
                end = start
        os.truncate(self.path, end)


def _is_before_resume(raw_line: bytes, step: int, is_evaluated: bool) -> bool:
    try:
        entry = json.loads(raw_line)
        return entry["step"] < step or (entry["step"] == step and (is_evaluated or "eval_loss" not in entry))
    except (ValueError, KeyError, TypeError):
        # A power failure can leave a line of zeros, and an edit can add any line.
        return False
