"""Writes and deletes a run's final model, whose files are at the top level of the output directory."""

import shutil
from pathlib import Path
from typing import Any

from packtrain.runs.checkpoints import Checkpoint
from packtrain.runs.fingerprint import RunIdentity
from packtrain.runs.integrity import MERGE_FILE, RESULT_FILE, select_weight_checksums
from packtrain.storage import atomic_io, ownership

MERGED_DIRECTORY = "merged"
GGUF_DIRECTORY = "gguf"
# transformers and peft cannot load a model without one of these, so they are written last and deleted first.
MODEL_CONFIG_FILES = ("config.json", "adapter_config.json")


class FinalModel:
    """The final model of the run in `output_directory`. Its manifest marks the run as finished."""

    def __init__(self, output_directory: Path) -> None:
        self.output_directory = output_directory
        self.manifest_path = output_directory / RESULT_FILE

    def read_manifest(self) -> dict[str, Any] | None:
        return atomic_io.read_json(self.manifest_path)

    def copy_from_checkpoint(
        self, checkpoint: Checkpoint, staging_directory: Path, *, identity: RunIdentity, step: int, base_model: str
    ) -> None:
        """Replace the final model with that of `checkpoint`. A kill leaves a complete model, or none that loads.

        `identity` and `step` describe the finished run. `base_model` is never moved, even if it is an earlier merge.
        """
        file_names = sorted(checkpoint.manifest.model_files, key=lambda name: name in MODEL_CONFIG_FILES)
        staging_path = staging_directory / "result"
        staging_path.mkdir(parents=True)
        for name in file_names:
            (staging_path / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(checkpoint.path / name, staging_path / name)
        atomic_io.sync_tree(staging_path)
        self.delete_files()
        self._back_up_exports(base_model)

        checksums = {name: checkpoint.manifest.checksums[name] for name in file_names}
        always_replaced_names = {*MODEL_CONFIG_FILES, *select_weight_checksums(checksums)}
        foreign_names = []
        for name, checksum in checksums.items():
            target_path = self.output_directory / name
            target_path.parent.mkdir(exist_ok=True)
            # An identical file is the user's, such as a chat template, or remains from an interrupted copy.
            if name not in always_replaced_names and ownership.is_unchanged(target_path, checksum):
                foreign_names.append(name)
            else:
                ownership.delete_or_back_up(target_path, checksum)
                atomic_io.rename_and_sync(staging_path / name, target_path)
        manifest = {
            "identity": identity,
            "step": step,
            "model_step": checkpoint.step,
            "files": checksums,
            "foreign_files": foreign_names,
        }
        atomic_io.write_json_atomic(self.manifest_path, manifest)

    def delete_files(self) -> None:
        """Delete the final model and its manifest. Files that the user has edited are renamed to backups."""
        if not (manifest := self.read_manifest()):
            ownership.delete_or_back_up(self.manifest_path)
            return
        for name in sorted(manifest["files"], key=lambda name: name not in MODEL_CONFIG_FILES):
            path = self.output_directory / name
            is_inside_output = path.parent.resolve().is_relative_to(self.output_directory.resolve())
            if is_inside_output and name not in manifest.get("foreign_files", ()):
                ownership.delete_or_back_up(path, manifest["files"][name])
        self.manifest_path.unlink()

    def _back_up_exports(self, base_model: str) -> None:
        """Rename the merge and the exports of the previous final model, so they are not mistaken for the new one's."""
        for directory_name, pattern in ((MERGED_DIRECTORY, MERGE_FILE), (GGUF_DIRECTORY, "model-*.gguf")):
            directory = self.output_directory / directory_name
            if any(directory.glob(pattern)) and directory.resolve() != Path(base_model).resolve():
                ownership.rename_to_backup(directory)
