"""Manages the staging directory, in which a run writes incomplete checkpoints and deletes old ones."""

import re
import shutil
from contextlib import suppress
from pathlib import Path

from packtrain.storage.ownership import PRIVATE_DIRECTORY

_MARKER_FILE = ".packtrain-staging"
_ENTRY_NAME_PATTERN = re.compile(r"(removed-)?checkpoint-\d+|result|received")


def find_staging_directory(output_directory: Path, has_run: bool) -> Path:
    """Return `.staging` unless that path is foreign. `has_run` says whether `output_directory` holds a run."""
    path = output_directory / ".staging"
    fallback_path = output_directory / PRIVATE_DIRECTORY / "staging"
    if path.is_symlink() or path.is_file():
        return fallback_path
    names = [entry.name for entry in path.glob("*")]
    # A run from before ownership records has no private directory, and wrote no marker.
    is_unmarked_run = has_run and not fallback_path.parent.exists() and all(map(_ENTRY_NAME_PATTERN.fullmatch, names))
    return path if not names or _MARKER_FILE in names or is_unmarked_run else fallback_path


def create_staging_directory(path: Path) -> None:
    path.mkdir(parents=True, exist_ok=True)
    (path / _MARKER_FILE).touch()


def clear_staging_directory(path: Path) -> None:
    """Delete what a run has staged in `path`."""
    for entry in list(path.glob("*")):
        if _ENTRY_NAME_PATTERN.fullmatch(entry.name):
            shutil.rmtree(entry, ignore_errors=True)


def remove_staging_directory(path: Path) -> None:
    """Delete `path`, unless a foreign file has been added to it."""
    clear_staging_directory(path)
    with suppress(OSError):
        (path / _MARKER_FILE).unlink()
        path.rmdir()
