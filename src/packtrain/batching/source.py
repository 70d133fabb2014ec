"""The interface through which the trainer gets its batches, and the checkpoint file that stores a source's state."""

from collections.abc import Generator, Mapping
from pathlib import Path
from typing import Protocol

import torch

from packtrain.batching.batch import StepBatch
from packtrain.storage.atomic_io import FORMAT_VERSION, check_format_version

BATCH_SOURCE_FILE = "packtrain_batch_source.pt"


class BatchSource(Protocol):
    """Supplies one batch per optimizer step."""

    @property
    def max_pack_tokens(self) -> int:
        """An upper bound on the tokens in any pack, for the memory planner."""

    def iter_batches(self, start_step: int) -> Generator[StepBatch]:
        """Yield the batches from step `start_step` on.

        The trainer requests a batch on every rank after the previous step's update, evaluation and checkpoint, so a
        source may compute it from the current weights.
        """

    def state_dict(self) -> Mapping[str, object]:
        """Return what is needed, besides the step index, to continue after the batches yielded so far.

        The values are tensors and built-in types, equal on all ranks. The trainer keeps the result until the next step
        has finished, so later batches must not mutate it.
        """

    def load_state_dict(self, state_dict: Mapping[str, object]) -> None:
        """Restore a result of `state_dict`. The trainer calls this before `iter_batches` when it resumes a run."""


def save_source_state(state_dict: Mapping[str, object], checkpoint_directory: Path) -> None:
    """Write `state_dict` into `checkpoint_directory`. An empty state needs no file."""
    if state_dict:
        torch.save(
            {"format_version": FORMAT_VERSION, "state": dict(state_dict)}, checkpoint_directory / BATCH_SOURCE_FILE
        )


def load_source_state(checkpoint_directory: Path) -> Mapping[str, object]:
    """Return the state that `save_source_state` wrote, or an empty one if `checkpoint_directory` has none."""
    path = checkpoint_directory / BATCH_SOURCE_FILE
    if not path.exists():
        return {}
    content = torch.load(path, map_location="cpu", weights_only=True)
    check_format_version(content["format_version"], path)
    return content["state"]
