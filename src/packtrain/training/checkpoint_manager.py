"""Checks, commits and prunes the checkpoints that Trainer writes to the staging directory, and publishes the result."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from packtrain.config.normalize import RunSpec
from packtrain.errors import RunError, UserError
from packtrain.model.statistics import ParameterStats
from packtrain.packing.schedule import BatchSchedule
from packtrain.planning.sizes import estimate_checkpoint_bytes, estimate_disk_bytes, list_save_steps
from packtrain.runs.checkpoints import Checkpoint, find_best_checkpoint
from packtrain.runs.directory import RunDirectory
from packtrain.runs.reporting import hub
from packtrain.runtime.distributed import DistributedContext
from packtrain.storage.atomic_io import get_free_disk_bytes
from packtrain.storage.checksums import sum_bytes
from packtrain.training.progress import TrainingProgress
from packtrain.training.strategies import DistributedStrategy

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PendingCheckpoint:
    """A checkpoint that has passed the checks of `begin_checkpoint` and is not yet committed."""

    step: int
    is_resumable: bool
    eval_loss: float | None

    @property
    def name(self) -> str:
        return f"checkpoint-{self.step}"


class CheckpointManager:
    def __init__(
        self,
        spec: RunSpec,
        schedule: BatchSchedule,
        run_directory: RunDirectory,
        start_checkpoint: Checkpoint | None,
        progress: TrainingProgress,
        parameter_stats: ParameterStats,
        strategy: DistributedStrategy,
        dist_context: DistributedContext,
    ) -> None:
        """`start_checkpoint` is the checkpoint that the run resumes from, if any."""
        self.spec = spec
        self.config = spec.config
        self.run_directory = run_directory
        self.checkpoint_store = run_directory.checkpoint_store
        self.start_checkpoint = start_checkpoint
        self.latest_checkpoint = start_checkpoint
        self.progress = progress
        self.strategy = strategy
        self.dist_context = dist_context
        self._scheduled_steps = schedule.get_trigger_steps(self.config.save_steps, self.config.saves_per_epoch)
        self._save_steps = list_save_steps(self.config, schedule)
        self._last_save_time = time.monotonic()
        self._parameter_stats = parameter_stats
        self._model_bytes, self._optimizer_bytes = estimate_checkpoint_bytes(spec, parameter_stats)
        self._keeps_final_checkpoint = self.config.saves_per_epoch != 0

    @property
    def is_final_checkpoint_resumable(self) -> bool:
        return self._keeps_final_checkpoint and not self.config.save_only_model

    def get_minutes_since_save(self) -> float:
        return (time.monotonic() - self._last_save_time) / 60

    def describe_latest_checkpoint(self) -> str:
        if self.latest_checkpoint:
            return f"The newest checkpoint is {self.latest_checkpoint.path}."
        return "No checkpoint was saved before that."

    def check_disk_space(self) -> None:
        """Raise UserError unless the disk can hold the retained checkpoints, a staged one and the final model."""
        start_step = self.start_checkpoint.step if self.start_checkpoint else 0
        save_count = sum(step > start_step for step in self._save_steps)
        overwrite = self.run_directory.overwrite
        stored_checkpoints = self.checkpoint_store.list_checkpoints()
        # A resumed run prunes its stored checkpoints, and --overwrite deletes them. Otherwise they are only renamed.
        reclaimable_checkpoints = stored_checkpoints if self.start_checkpoint or overwrite else []
        reclaimable_bytes = sum(
            sum_bytes(checkpoint.manifest.checksums.values()) for checkpoint in reclaimable_checkpoints
        )
        estimate_bytes = partial(estimate_disk_bytes, self.spec, self._parameter_stats)
        if overwrite:
            required_bytes = estimate_bytes(save_count) - reclaimable_bytes
        else:
            # A stored checkpoint is pruned only after the next one has been written.
            required_bytes = max(
                estimate_bytes(save_count + len(reclaimable_checkpoints)) - reclaimable_bytes,
                estimate_bytes(min(save_count, 1)),
            )
        if shortage := self._describe_disk_shortage(required_bytes):
            hint = "Free disk space, lower save_total_limit, or choose another output_dir."
            raise UserError(
                f"the checkpoints and the final model need {shortage}. {hint}", str(self.run_directory.path)
            )

    def begin_checkpoint(self, step: int, *, resumable: bool) -> PendingCheckpoint | None:
        """Return the checkpoint to write for `step`, or None if `step` is 0 or an equivalent checkpoint exists.

        Raise RunError if the weights are not finite or the disk is too full. Every rank must call this.
        """
        if not step:
            return None
        eval_loss = self.progress.eval_loss if self.progress.last_eval_step == step else None
        if self.latest_checkpoint and self.latest_checkpoint.step == step:
            manifest = self.latest_checkpoint.manifest
            # A resumable checkpoint is never replaced with one that holds only the model.
            resumable = resumable or manifest.is_resumable
            if manifest.eval_loss == eval_loss and manifest.is_resumable == resumable:
                return None
        if not self.strategy.has_finite_weights():
            raise RunError(
                f"the weights after step {step} are not finite, and were not saved. {self.describe_latest_checkpoint()}"
            )
        pending_checkpoint = PendingCheckpoint(step, resumable, eval_loss)
        required_bytes = self._model_bytes + (self._optimizer_bytes if resumable else 0)
        self.dist_context.run_on_rank_zero(partial(self._require_disk_space, pending_checkpoint.name, required_bytes))
        return pending_checkpoint

    def commit_checkpoint(
        self, pending_checkpoint: PendingCheckpoint, model_files: list[str], write_state: Callable[[Path], None]
    ) -> None:
        """Commit the staged `pending_checkpoint`, prune older checkpoints, and push it to the hub if configured.

        Every rank must call this after writing its files. Rank 0 first passes the staged directory to `write_state`.
        """
        step = pending_checkpoint.step

        def commit_staged_files() -> Checkpoint:
            with self.handle_write_errors(pending_checkpoint.name):
                self.run_directory.metrics_log.sync_file()
                write_state(self.checkpoint_store.get_staging_path(step))
                return self.checkpoint_store.commit_checkpoint(
                    step,
                    identity=self.run_directory.metadata["identity"],
                    is_resumable=pending_checkpoint.is_resumable,
                    eval_loss=pending_checkpoint.eval_loss,
                    progress=self.progress.to_dict(),
                    model_files=model_files,
                )

        self.latest_checkpoint = self.dist_context.run_on_rank_zero(commit_staged_files)
        self._last_save_time = time.monotonic()
        if self.dist_context.is_rank_zero:
            self._prune_checkpoints(step)
        self.dist_context.run_on_rank_zero(partial(hub.push_checkpoint, self.config, self.latest_checkpoint))

    def publish_final_model(self, step: int) -> None:
        """Publish the model of the saved last `step`, or of the best checkpoint. Every rank must call this."""
        self.dist_context.run_on_rank_zero(partial(self._publish_final_model, step))

    @contextmanager
    def handle_write_errors(self, description: str) -> Iterator[None]:
        """Raise a failure to write `description` as RunError, and clear the staging directory.

        This catches every exception, as torch, safetensors and tokenizers each have their own type for a failed write.
        """
        try:
            yield
        except UserError:
            raise
        except Exception as error:
            self.checkpoint_store.clear_staging()
            raise RunError(
                f"cannot save {description} in {self.run_directory.path}: {_describe_write_error(error)}. "
                f"{self.describe_latest_checkpoint()}"
            ) from error

    def _publish_final_model(self, step: int) -> None:
        assert self.latest_checkpoint
        best_checkpoint = self._find_best_checkpoint(step) if self.config.should_load_best_model else None
        source_checkpoint = best_checkpoint or self.latest_checkpoint
        is_latest = source_checkpoint is self.latest_checkpoint
        if not is_latest and (mismatch := source_checkpoint.find_file_mismatch(verify_checksums=True)):
            raise RunError(
                f"the best checkpoint, {source_checkpoint.path}, is damaged: {mismatch}. Remove it and launch again."
            )
        self._require_disk_space("the final model", self._model_bytes)
        with self.handle_write_errors("the final model"):
            self.run_directory.publish_result(source_checkpoint, step)
        if not self._keeps_final_checkpoint and not self.latest_checkpoint.manifest.is_resumable:
            self.checkpoint_store.delete_checkpoint(self.latest_checkpoint)
        self._prune_checkpoints(step)
        self.checkpoint_store.clear_staging()
        if best_checkpoint:
            log.info("Saved step %d, the best by eval loss, to %s", best_checkpoint.step, self.run_directory.path)
        else:
            log.info("Saved to %s", self.run_directory.path)

    def _find_best_checkpoint(self, last_step: int) -> Checkpoint | None:
        """Return the checkpoint with the lowest eval loss among those up to `last_step` with intact file sizes."""
        candidates = [
            checkpoint
            for checkpoint in (*self.checkpoint_store.list_checkpoints(), self.start_checkpoint)
            if checkpoint and checkpoint.step <= last_step and not checkpoint.find_file_mismatch(verify_checksums=False)
        ]
        return find_best_checkpoint(candidates)

    def _prune_checkpoints(self, step: int) -> None:
        self.checkpoint_store.prune_checkpoints(self.config.save_total_limit, step, self._scheduled_steps)

    def _require_disk_space(self, description: str, required_bytes: int) -> None:
        if shortage := self._describe_disk_shortage(required_bytes):
            raise RunError(
                f"{description} needs {shortage}. Free disk space and launch again. {self.describe_latest_checkpoint()}"
            )

    def _describe_disk_shortage(self, required_bytes: int) -> str | None:
        free_bytes = get_free_disk_bytes(self.run_directory.path)
        if free_bytes >= required_bytes:
            return None
        return f"{required_bytes / 1e6:,.1f} MB of disk, and {free_bytes / 1e6:,.1f} MB is free"


def _describe_write_error(error: BaseException) -> str:
    message = getattr(error, "strerror", None) or str(error).partition("\n")[0]
    # torch.save reports a failed write without its errno, and the message depends on torch's version.
    is_write_failure = any(marker in message for marker in ("iostream error", "unexpected pos", "PytorchStreamWriter"))
    return "the write failed; is the disk full?" if is_write_failure else message
