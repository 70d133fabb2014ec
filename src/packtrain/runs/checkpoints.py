"""Commits, lists, prunes and recovers checkpoints.

A directory is a checkpoint only if it has a manifest. It is written in the staging directory, and renamed to
`checkpoint-STEP` once it is complete.
"""

import os
import re
import shutil
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from packtrain.runs.staging import clear_staging_directory
from packtrain.storage import atomic_io
from packtrain.storage.checksums import Checksum, find_mismatch, sync_and_checksum
from packtrain.storage.ownership import preserve_foreign_files, rename_to_backup
from packtrain.storage.schema import JsonRecord, json_key

MANIFEST_FILE = "packtrain_checkpoint.json"
_CHECKPOINT_NAME_PATTERN = re.compile(r"checkpoint-(\d+)")


@dataclass(frozen=True)
class CheckpointManifest(JsonRecord):
    run_id: Annotated[str, json_key("run_id")]
    step: Annotated[int, json_key("step")]
    identity: Annotated[dict[str, Any], json_key("identity")]
    """The run identity, from `compute_run_identity`."""
    is_resumable: Annotated[bool, json_key("resumable")]
    eval_loss: Annotated[float | None, json_key("eval_loss")]
    progress: Annotated[dict[str, Any], json_key("progress")]
    """The serialized `TrainingProgress`, which has the counters that `TrainerState` lacks."""
    model_files: Annotated[list[str], json_key("model_files")]
    """The files of the model or adapter, excluding the training state."""
    checksums: Annotated[dict[str, Checksum], json_key("files")]


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    manifest: CheckpointManifest

    @classmethod
    def from_directory(cls, path: Path) -> "Checkpoint | None":
        """Return None if `path` has no readable manifest. Raise UserError if the manifest violates its schema."""
        content = atomic_io.read_json(path / MANIFEST_FILE)
        if content is None:
            return None
        return cls(path, CheckpointManifest.from_dict(content, str(path / MANIFEST_FILE)))

    @property
    def step(self) -> int:
        return self.manifest.step

    def find_file_mismatch(self, *, verify_checksums: bool) -> str | None:
        """Describe the first file that differs from the manifest, or return None. Sizes are always compared."""
        return find_mismatch(self.path, self.manifest.checksums, sizes_only=not verify_checksums)

    def find_resume_error(self) -> str | None:
        """Return the reason why training cannot resume from this checkpoint, or None."""
        if not self.manifest.is_resumable:
            return "it holds only the model (save_only_model)"
        return self.find_file_mismatch(verify_checksums=True)


class CheckpointStore:
    """Manages the checkpoints of one run. They are written and deleted inside `staging_directory`."""

    def __init__(self, output_directory: Path, run_id: str, staging_directory: Path) -> None:
        self.output_directory = output_directory
        self.run_id = run_id
        self.staging_directory = staging_directory

    def list_checkpoints(self) -> list[Checkpoint]:
        """Return this run's checkpoints, newest first. Renamed copies and other runs' checkpoints are excluded."""
        return sorted(
            filter(None, map(self._load_run_checkpoint, self.output_directory.glob("checkpoint-*"))),
            key=lambda checkpoint: -checkpoint.step,
        )

    def list_invalid_directories(self) -> list[Path]:
        """Return the directories that are named like a checkpoint but have no manifest."""
        candidate_paths = (
            path for path in self.output_directory.glob("checkpoint-*") if _CHECKPOINT_NAME_PATTERN.fullmatch(path.name)
        )
        return sorted(path for path in candidate_paths if not Checkpoint.from_directory(path))

    def get_staging_path(self, step: int) -> Path:
        return self.staging_directory / f"checkpoint-{step}"

    def commit_checkpoint(
        self,
        step: int,
        *,
        identity: dict[str, Any],
        is_resumable: bool,
        eval_loss: float | None,
        progress: dict[str, Any],
        model_files: list[str],
    ) -> Checkpoint:
        """Sync the staged checkpoint of `step`, write its manifest, and move it to the output directory."""
        staged_path = self.get_staging_path(step)
        manifest = CheckpointManifest(
            run_id=self.run_id,
            step=step,
            identity=identity,
            is_resumable=is_resumable,
            eval_loss=eval_loss,
            progress=progress,
            model_files=model_files,
            checksums=sync_and_checksum(staged_path),
        )
        atomic_io.write_json_atomic(staged_path / MANIFEST_FILE, manifest.to_dict())
        return Checkpoint(self._move_from_staging(staged_path), manifest)

    def recover_staged_checkpoints(self) -> None:
        """Commit each staged checkpoint that has a manifest and all its files, and delete the other staged entries."""
        for staged_path in self.staging_directory.glob("checkpoint-*"):
            checkpoint = self._load_run_checkpoint(staged_path)
            if checkpoint and not checkpoint.find_file_mismatch(verify_checksums=False):
                self._move_from_staging(staged_path)
        self.clear_staging()

    def clear_staging(self) -> None:
        clear_staging_directory(self.staging_directory)

    def prune_checkpoints(self, limit: int, step: int, scheduled_steps: Collection[int] = ()) -> None:
        """Of the checkpoints up to `step`, keep `limit` intact ones, the newest resumable one and the best one.

        The newest has priority, and then those at `scheduled_steps`, so that time-based saves do not evict the
        checkpoints at the ends of epochs. A corrupt checkpoint is deleted only if `limit` intact ones are newer.
        """
        checkpoints = [checkpoint for checkpoint in self.list_checkpoints() if checkpoint.step <= step]
        intact = [checkpoint for checkpoint in checkpoints if not checkpoint.find_file_mismatch(verify_checksums=False)]
        if len(intact) < limit:
            return
        ranked = [intact[0], *sorted(intact[1:], key=lambda checkpoint: checkpoint.step not in scheduled_steps)]
        resumable = [checkpoint for checkpoint in intact if checkpoint.manifest.is_resumable]
        retained = [*ranked[:limit], *resumable[:1], find_best_checkpoint(intact)]
        for checkpoint in checkpoints:
            if checkpoint not in retained and (checkpoint in intact or checkpoint.step < intact[limit - 1].step):
                self.delete_checkpoint(checkpoint)

    def delete_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Delete `checkpoint`. It is renamed first, so a kill leaves no partial checkpoint in the output directory."""
        shutil.rmtree(self._move_to_staging(checkpoint))

    def _move_to_staging(self, checkpoint: Checkpoint) -> Path:
        preserve_foreign_files(checkpoint.path, checkpoint.manifest.checksums, disposable=[MANIFEST_FILE])
        return checkpoint.path.rename(self.staging_directory / f"removed-{checkpoint.path.name}")

    def _move_from_staging(self, staged_path: Path) -> Path:
        """Move `staged_path` to the output directory, and return its new path. A foreign entry there is backed up."""
        target_path = self.output_directory / staged_path.name
        replaced_path = None
        if previous := self._load_run_checkpoint(target_path):
            replaced_path = self._move_to_staging(previous)
        elif os.path.lexists(target_path):
            rename_to_backup(target_path)
        atomic_io.rename_and_sync(staged_path, target_path)
        if replaced_path:
            shutil.rmtree(replaced_path)
        return target_path

    def _load_run_checkpoint(self, path: Path) -> Checkpoint | None:
        """Return the checkpoint at `path` if it belongs to this run and is named for its step, or else None."""
        if not _CHECKPOINT_NAME_PATTERN.fullmatch(path.name) or path.is_symlink():
            return None
        checkpoint = Checkpoint.from_directory(path)
        if checkpoint and checkpoint.manifest.run_id == self.run_id and path.name == f"checkpoint-{checkpoint.step}":
            return checkpoint
        return None


def find_best_checkpoint(checkpoints: Sequence[Checkpoint]) -> Checkpoint | None:
    """Return the checkpoint with the lowest eval loss, or None if none has one. The earliest wins a tie."""
    evaluated = [checkpoint for checkpoint in checkpoints if checkpoint.manifest.eval_loss is not None]
    return min(evaluated, key=lambda checkpoint: (checkpoint.manifest.eval_loss, checkpoint.step), default=None)
