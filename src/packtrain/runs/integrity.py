"""Verifies a model directory's weights against the manifest that packtrain wrote with them."""

from collections.abc import Mapping
from pathlib import Path

from packtrain.errors import UserError
from packtrain.runs.checkpoints import MANIFEST_FILE
from packtrain.storage import atomic_io
from packtrain.storage.checksums import Checksum, find_mismatch

RESULT_FILE = "packtrain_result.json"
MERGE_FILE = "packtrain_merge.json"
_CHECKSUM_KEYS = {MANIFEST_FILE: "files", RESULT_FILE: "files", MERGE_FILE: "checksums"}


def select_weight_checksums(checksums: Mapping[str, Checksum]) -> dict[str, Checksum]:
    """Return the entries of the weight files. Users may edit a model's other files."""
    return {name: checksum for name, checksum in checksums.items() if name.endswith(".safetensors")}


def verify_weights(*model_paths: str | Path | None) -> dict[Path, Checksum]:
    """Raise UserError if one of `model_paths` is a directory whose weights differ from its manifest.

    Return the checksums of the files that were verified, so that the caller need not read them again.
    """
    verified: dict[Path, Checksum] = {}
    for model_path in filter(None, model_paths):
        directory = Path(model_path).expanduser()
        for manifest_name, key in _CHECKSUM_KEYS.items():
            checksums = select_weight_checksums((atomic_io.read_json(directory / manifest_name) or {}).get(key, {}))
            if mismatch := find_mismatch(directory, checksums):
                raise UserError(
                    f"the weights are damaged: {mismatch}. Restore the file, or run the command that wrote it again. "
                    f"If the change is intended, delete {manifest_name}.",
                    str(directory),
                )
            verified |= {directory / name: checksum for name, checksum in checksums.items()}
    return verified
