"""Manages a run's output directory: its lock, its run.json, and the checkpoint from which a launch starts."""

import logging
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NoReturn

from filelock import FileLock, Timeout

from packtrain.config.schema.root import Config
from packtrain.errors import UserError
from packtrain.runs.checkpoints import Checkpoint, CheckpointStore
from packtrain.runs.completions import delete_samples
from packtrain.runs.final_model import MODEL_CONFIG_FILES, FinalModel
from packtrain.runs.fingerprint import LENGTH_KEYS, RunIdentity, list_identity_differences, resolve_pinned_keys
from packtrain.runs.integrity import select_weight_checksums
from packtrain.runs.metrics import MetricsLog
from packtrain.runs.staging import create_staging_directory, find_staging_directory, remove_staging_directory
from packtrain.storage import atomic_io, ownership
from packtrain.storage.checksums import find_mismatch

log = logging.getLogger(__name__)


class RunDirectory:
    """The output directory of one launch, which is one invocation of training. A run may take several launches.

    Nothing that a run has stored changes before `start_run`, so a launch that fails earlier loses nothing.
    """

    def __init__(self, config: Config, overwrite: bool) -> None:
        self.config = config
        self.overwrite = overwrite
        self.path = Path(config.output_dir).expanduser()
        self.metrics_log = MetricsLog(self.path)
        self._final_model = FinalModel(self.path)
        self._has_started = False
        self._load_metadata()

    def _load_metadata(self) -> None:
        run_metadata = atomic_io.read_json(self.path / "run.json") or {}
        self.metadata = run_metadata if "run_id" in run_metadata else {}
        if not self.metadata:
            # If run.json was lost, the latest checkpoint has the run's ID and identity.
            checkpoints = [
                checkpoint
                for path in self.path.glob("checkpoint-[0-9]*")
                if (checkpoint := Checkpoint.from_directory(path))
            ]
            if latest_checkpoint := max(checkpoints, key=lambda checkpoint: checkpoint.step, default=None):
                self.metadata = {
                    "run_id": latest_checkpoint.manifest.run_id,
                    "identity": latest_checkpoint.manifest.identity,
                }
        staging_directory = find_staging_directory(self.path, has_run=bool(self.metadata))
        run_id = self.metadata.get("run_id") or uuid.uuid4().hex
        self.checkpoint_store = CheckpointStore(self.path, run_id, staging_directory)

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Lock the directory, and recover what a killed launch had staged. Raise UserError if it is already locked.

        The operating system releases the lock when the process exits, even after a kill.
        """
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            file_lock = FileLock(self.path / ".lock").acquire(timeout=0)
        except Timeout:
            raise UserError("another launch is training in this directory.", str(self.path)) from None
        except OSError as error:
            raise UserError(f"cannot write here: {error.strerror}.", str(self.path)) from None
        with file_lock:
            self._load_metadata()
            create_staging_directory(self.checkpoint_store.staging_directory)
            self.checkpoint_store.recover_staged_checkpoints()
            try:
                yield
            finally:
                remove_staging_directory(self.checkpoint_store.staging_directory)
                if self._has_started:
                    # The disk may be full. Without a record, the file is treated as that of a killed launch.
                    with suppress(OSError):
                        ownership.record_file(self.metrics_log.path)

    def get_pinned_keys(self) -> dict[str, Any]:
        """Return the values that the continued run has resolved for keys that the config leaves unset."""
        if self._has_trained() and not self.overwrite:
            return resolve_pinned_keys(self.config, self.metadata)
        resume_path = self.config.resume_from_checkpoint
        source_metadata = None
        if resume_path:
            source_metadata = atomic_io.read_json(Path(resume_path).expanduser().parent / "run.json")
        return resolve_pinned_keys(self.config, source_metadata or {})

    def get_resumed_identity(self) -> RunIdentity:
        """Return the identity of the run that this launch continues, or an empty one for a new run."""
        if self._has_trained() and not self.overwrite:
            return self.metadata.get("identity", {})
        resume_path = self.config.resume_from_checkpoint
        checkpoint = Checkpoint.from_directory(Path(resume_path).expanduser()) if resume_path else None
        return checkpoint.manifest.identity if checkpoint else {}

    def check_compatibility(self, identity: RunIdentity) -> None:
        """Raise UserError if training the run `identity` here would replace its inputs, or another model or run."""
        self._check_model_paths()
        self._check_data_paths()
        if not self.metadata:
            self._check_foreign_outputs()
        elif not self.overwrite and self._has_trained():
            self._check_same_run(identity)

    def is_finished(self, identity: RunIdentity) -> bool:
        """Return whether the run `identity` has an intact final model here, and this launch has nothing to train."""
        result_manifest = self._final_model.read_manifest()
        if self.overwrite or not result_manifest or list_identity_differences(result_manifest["identity"], identity):
            return False
        if (
            self._has_new_resume_request(identity)
            and self._load_requested_checkpoint(identity).step < result_manifest["step"]
        ):
            return False
        if mismatch := find_mismatch(self.path, select_weight_checksums(result_manifest["files"])):
            log.warning("The final model in %s is damaged: %s.", self.path, mismatch)
        return not mismatch

    def find_resume_checkpoint(self, identity: RunIdentity) -> Checkpoint | None:
        """Return the checkpoint from which the run `identity` resumes, or None if it starts from step 0."""
        if self._has_new_resume_request(identity):
            requested_checkpoint = self._load_requested_checkpoint(identity)
            location = str(requested_checkpoint.path)
            if resume_error := requested_checkpoint.find_resume_error():
                raise UserError(f"cannot resume from this checkpoint: {resume_error}.", location)
            if self.overwrite and requested_checkpoint.path.resolve().parent == self.path.resolve():
                raise UserError(
                    "--overwrite would delete this checkpoint. Omit it, or unset resume_from_checkpoint.", location
                )
            return requested_checkpoint
        if self.overwrite:
            return None

        for path in self.checkpoint_store.list_invalid_directories():
            log.warning("Skipping %s: it has no manifest.", path)
        candidates = self.checkpoint_store.list_checkpoints()
        # The origin is the checkpoint that resume_from_checkpoint named. It may be in another directory.
        origin = self.metadata.get("origin")
        origin_checkpoint = Checkpoint.from_directory(Path(origin["path"])) if origin else None
        if origin_checkpoint and origin_checkpoint not in candidates:
            candidates.append(origin_checkpoint)
        for checkpoint in candidates:
            if list_identity_differences(checkpoint.manifest.identity, identity, LENGTH_KEYS):
                continue
            if not (resume_error := checkpoint.find_resume_error()):
                return checkpoint
            log.warning("Skipping %s: %s.", checkpoint.path, resume_error)
        if candidates or origin:
            log.warning(
                "No checkpoint can be resumed, so the run starts from its first step. "
                "The checkpoints are renamed with the suffix .kept."
            )
        return None

    def start_run(
        self, identity: RunIdentity, start_checkpoint: Checkpoint | None, run_metadata: Mapping[str, Any]
    ) -> None:
        """Prepare the directory for training from `start_checkpoint`, and write `run_metadata` to run.json."""
        is_continued = start_checkpoint is not None and not self.overwrite
        origin = self.metadata.get("origin") if is_continued else None
        tracker_id = self.metadata.get("tracker_id") if is_continued else None
        if start_checkpoint and self._has_new_resume_request(identity):
            self._rewind_to_checkpoint(start_checkpoint, run_metadata["plan"]["total_steps"])
            origin = {"path": str(start_checkpoint.path.resolve()), "named": self.config.resume_from_checkpoint}
        self.metrics_log.claim_file(has_run=bool(self.metadata))
        if self.overwrite:
            self._final_model.delete_files()
            for checkpoint in self.checkpoint_store.list_checkpoints():
                self.checkpoint_store.delete_checkpoint(checkpoint)
        elif not start_checkpoint and (previous_checkpoints := self.checkpoint_store.list_checkpoints()):
            # None of them can be resumed, but their models and metrics are still usable.
            for checkpoint in previous_checkpoints:
                ownership.rename_to_backup(checkpoint.path)
            if self.metrics_log.path.exists():
                ownership.rename_to_backup(self.metrics_log.path)
        self._has_started = True
        if start_checkpoint:
            is_evaluated = start_checkpoint.manifest.eval_loss is not None
            self.metrics_log.truncate_to_step(start_checkpoint.step, is_evaluated)
        else:
            self.metrics_log.truncate_to_step(-1, is_evaluated=False)
            delete_samples(self.path)
        self.metadata = {
            "run_id": self.checkpoint_store.run_id,
            "identity": identity,
            "origin": origin,
            "tracker_id": tracker_id or uuid.uuid4().hex[:12],
        }
        self.update_metadata(run_metadata)

    def publish_result(self, source_checkpoint: Checkpoint, step: int) -> None:
        """Make the model of `source_checkpoint` the final model of this run, which ended at `step`."""
        self._final_model.copy_from_checkpoint(
            source_checkpoint,
            self.checkpoint_store.staging_directory,
            identity=self.metadata["identity"],
            step=step,
            base_model=self.config.base_model,
        )

    def update_metadata(self, entries: Mapping[str, Any]) -> None:
        """Add `entries` to run.json."""
        self.metadata |= entries
        with ownership.replace_path(self.path / "run.json", may_delete=self._is_owned_metadata) as staging_path:
            staging_path.write_text(atomic_io.format_json(self.metadata))

    def _is_owned_metadata(self, path: Path) -> bool:
        if ownership.has_record(path):
            return ownership.is_owned(path)
        # It was written before ownership records existed.
        return (atomic_io.read_json(path) or {}).get("run_id") == self.checkpoint_store.run_id

    def _check_model_paths(self) -> None:
        """Raise UserError if the base model or starting adapter is this directory or one of its checkpoints."""
        checkpoint_paths = [checkpoint.path for checkpoint in self.checkpoint_store.list_checkpoints()]
        run_paths = {path.resolve() for path in (self.path, *checkpoint_paths)}
        input_models = {"base model": self.config.base_model, "starting adapter": self.config.lora_model_dir}
        for description, name in input_models.items():
            if name and Path(name).is_dir() and Path(name).resolve() in run_paths:
                raise UserError(
                    f"the {description} is here, and training would replace it. Choose another output_dir.",
                    str(self.path),
                )

    def _check_data_paths(self) -> None:
        """Raise UserError if the run would write to the path of a data file, which the next launch needs."""
        reserved_paths = {
            (self.path / name).resolve() for name in ("run.json", "report.html", self.metrics_log.path.name)
        }
        for dataset in (*self.config.training_datasets, *self.config.test_datasets):
            data_files = [dataset.data_files] if isinstance(dataset.data_files, str) else dataset.data_files or ()
            nested_paths = [Path(dataset.path, file) for file in data_files]
            for path in (Path(dataset.path), *map(Path, data_files), *nested_paths):
                if path.expanduser().resolve() in reserved_paths:
                    raise UserError("the run writes a file at this path. Choose another output_dir.", str(path))

    def _check_foreign_outputs(self) -> None:
        """Raise UserError if the directory has a model or a run that another program wrote."""
        if any((self.path / name).exists() for name in MODEL_CONFIG_FILES):
            raise UserError(
                "this directory holds a model that packtrain did not train. Choose another output_dir.", str(self.path)
            )
        has_foreign_checkpoint = any(
            (path / "trainer_state.json").exists() for path in self.checkpoint_store.list_invalid_directories()
        )
        if (has_foreign_checkpoint or self.metrics_log.path.exists()) and not self.overwrite:
            self._raise_conflict_error("a run that packtrain cannot continue.")

    def _check_same_run(self, identity: RunIdentity) -> None:
        """Raise UserError if the stored run is not the run `identity`, or may not be resumed."""
        saved_identity = self.metadata["identity"]
        resume_path = self.config.resume_from_checkpoint
        # Only an explicit resume_from_checkpoint may change the length of a run.
        if differences := list_identity_differences(saved_identity, identity, LENGTH_KEYS if resume_path else ()):
            is_length_change = not list_identity_differences(saved_identity, identity, LENGTH_KEYS)
            hint = " To extend it, set resume_from_checkpoint." if is_length_change else ""
            self._raise_conflict_error(f"another run. What differs: {'; '.join(differences)}.{hint}")
        if not resume_path and not self.config.auto_resume_from_checkpoints and not self.is_finished(identity):
            self._raise_conflict_error("this run, and auto_resume_from_checkpoints is false.")

    def _rewind_to_checkpoint(self, start_checkpoint: Checkpoint, total_steps: int) -> None:
        """Rename the checkpoints after `start_checkpoint` to backups, and mark the run as unfinished.

        Raise UserError if `total_steps` would shorten the stored run.
        """
        if self.overwrite:
            return
        previous_total_steps = self.metadata.get("plan", {}).get("total_steps", 0)
        if total_steps < previous_total_steps:
            self._raise_conflict_error(
                f"a run of {previous_total_steps} steps, which this one of {total_steps} would replace."
            )
        for checkpoint in self.checkpoint_store.list_checkpoints():
            if checkpoint.step > start_checkpoint.step:
                ownership.rename_to_backup(checkpoint.path)
        result_manifest = self._final_model.read_manifest()
        if result_manifest and result_manifest["step"] > start_checkpoint.step:
            self._final_model.manifest_path.unlink()

    def _has_trained(self) -> bool:
        return bool(
            self.checkpoint_store.list_checkpoints()
            or self.metrics_log.has_steps()
            or self._final_model.read_manifest()
        )

    def _has_new_resume_request(self, identity: RunIdentity) -> bool:
        """Return whether `resume_from_checkpoint` is set, and no earlier launch of this run has acted on it.

        A repeated command therefore resumes from the newest checkpoint, not from the one that it names.
        """
        resume_path = self.config.resume_from_checkpoint
        if not resume_path:
            return False
        origin = self.metadata.get("origin") or {}
        if self.overwrite or origin.get("named") != resume_path:
            return True
        return bool(list_identity_differences(self.metadata["identity"], identity))

    def _load_requested_checkpoint(self, identity: RunIdentity) -> Checkpoint:
        """Return `resume_from_checkpoint`. Raise UserError if it is not a checkpoint of the run `identity`."""
        path = Path(self.config.resume_from_checkpoint or "").expanduser()
        if not (checkpoint := Checkpoint.from_directory(path)):
            raise UserError("this is not a complete packtrain checkpoint: it has no manifest.", str(path))
        if differences := list_identity_differences(checkpoint.manifest.identity, identity, LENGTH_KEYS):
            raise UserError(
                f"this checkpoint belongs to another run. What differs: {'; '.join(differences)}.", str(path)
            )
        return checkpoint

    def _raise_conflict_error(self, conflict_description: str) -> NoReturn:
        raise UserError(
            f"this directory holds {conflict_description} Choose another output_dir, or pass --overwrite.",
            str(self.path),
        )
