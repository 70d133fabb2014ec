"""Decides which files packtrain may replace or delete: those that it wrote and that are unchanged.

Ownership is established by checksum. Checkpoints, results, merged models and caches list their files' checksums in a
manifest. A single file has a record in the `.packtrain` directory beside it. Every other file is foreign, and is
renamed to a backup if its path is needed.
"""

import logging
import os
import shutil
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from filelock import FileLock

from packtrain.errors import RunError
from packtrain.storage import atomic_io
from packtrain.storage.checksums import Checksum, compute_checksum

PRIVATE_DIRECTORY = ".packtrain"

log = logging.getLogger(__name__)


def is_unchanged(path: Path, checksum: Checksum) -> bool:
    """Return whether `path` is the regular file that packtrain wrote with this `checksum`."""
    if path.is_symlink() or not path.is_file():
        return False
    file_stat = path.stat()
    if file_stat.st_size != checksum["bytes"]:
        return False
    return file_stat.st_mtime_ns == checksum.get("mtime_ns") or compute_checksum(path)["xxh3"] == checksum["xxh3"]


def is_owned(path: Path) -> bool:
    """Return whether the single file `path` matches its record."""
    return any(is_unchanged(path, checksum) for checksum in _read_record(path))


def has_record(path: Path) -> bool:
    return bool(_read_record(path))


def record_file(path: Path) -> None:
    """Record that packtrain wrote the current content of `path`."""
    _write_record(path, [compute_checksum(path)])


def delete_record(path: Path) -> None:
    _get_private_path(path, "record").unlink(missing_ok=True)


def delete_or_back_up(path: Path, checksum: Checksum | None = None) -> None:
    """Delete `path` if it matches `checksum`, which defaults to its record. Rename anything else to a backup."""
    may_delete = is_unchanged(path, checksum) if checksum else is_owned(path)
    if may_delete:
        path.unlink()
    elif os.path.lexists(path):
        rename_to_backup(path)


def rename_to_backup(path: Path) -> Path:
    """Rename `path` to the first unused NAME.keptN, and return that path."""
    backup_path = path.rename(_find_backup_path(path))
    log.info("Renamed %s to %s.", path, backup_path.name)
    return backup_path


def list_foreign_files(directory: Path, checksums: Mapping[str, Checksum], disposable: Collection[str]) -> list[Path]:
    """Return the files under `directory` that match no entry of `checksums` and are not named in `disposable`."""
    foreign_paths = []
    for path in sorted(directory.rglob("*")):
        name = path.relative_to(directory).as_posix()
        if name in disposable or (path.is_dir() and not path.is_symlink()):
            continue
        if name not in checksums or not is_unchanged(path, checksums[name]):
            foreign_paths.append(path)
    return foreign_paths


def preserve_foreign_files(directory: Path, checksums: Mapping[str, Checksum], disposable: Collection[str]) -> None:
    """Move what `list_foreign_files` returns into a backup of `directory`, so that `directory` can be deleted."""
    backup_directory = _find_backup_path(directory)
    for path in list_foreign_files(directory, checksums, disposable):
        target_path = backup_directory / path.relative_to(directory)
        target_path.parent.mkdir(parents=True, exist_ok=True)
        path.rename(target_path)
        log.info("Moved %s to %s.", path, target_path)


@contextmanager
def replace_path(
    target: Path,
    required_bytes: int = 0,
    *,
    may_delete: Callable[[Path], bool] = is_owned,
    error_type: type[Exception] = OSError,
) -> Iterator[Path]:
    """Yield a temporary path for a file or directory, and then rename that to `target` atomically.

    An existing `target` is deleted if `may_delete` accepts it, and is otherwise renamed to a backup. A file gets a
    record. Raise RunError if fewer than `required_bytes` are free, and in place of an OSError or `error_type`.
    """
    staging_directory = _get_private_path(target, "partial")
    staged_path = staging_directory / target.name
    try:
        staging_directory.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(_get_private_path(target, "lock")):
            try:
                shutil.rmtree(staging_directory, ignore_errors=True)
                _check_free_space(target, required_bytes)
                staging_directory.mkdir()
                yield staged_path
                atomic_io.sync_tree(staged_path)
                _commit_staged_path(staged_path, target, may_delete)
            finally:
                shutil.rmtree(staging_directory, ignore_errors=True)
    except (OSError, error_type) as error:
        raise RunError(f"cannot write {target}: {getattr(error, 'strerror', None) or error}.") from None


def write_text(path: Path, text: str) -> None:
    """Write `text` to `path` through `replace_path`."""
    with replace_path(path) as staged_path:
        staged_path.write_text(text, encoding="utf-8", errors="replace")


def _check_free_space(target: Path, required_bytes: int) -> None:
    free_bytes = atomic_io.get_free_disk_bytes(target.parent)
    if free_bytes < required_bytes:
        raise RunError(
            f"{target} needs {required_bytes / 1e6:,.0f} MB of disk, and {free_bytes / 1e6:,.0f} MB is free."
        )


def _commit_staged_path(staged_path: Path, target: Path, may_delete: Callable[[Path], bool]) -> None:
    """Rename the synced `staged_path` to `target`, after backing up a `target` that `may_delete` rejects."""
    if os.path.lexists(target) and not may_delete(target):
        rename_to_backup(target)
    elif target.is_dir():
        # A rename cannot replace a non-empty directory. The caller deletes this with the staging directory.
        target.rename(staged_path.with_name(f"{target.name}.replaced"))
    if staged_path.is_file():
        # The record accepts both versions, so it is valid if the process is killed before the rename.
        previous_checksums = _read_record(target) if target.exists() else []
        matching_checksums = [checksum for checksum in previous_checksums if is_unchanged(target, checksum)]
        _write_record(target, [compute_checksum(staged_path), *matching_checksums[:1]])
    atomic_io.rename_and_sync(staged_path, target)


def _find_backup_path(path: Path) -> Path:
    candidates = (path.with_name(f"{path.name}.kept{number}") for number in count(1))
    return next(candidate for candidate in candidates if not os.path.lexists(candidate))


def _get_private_path(path: Path, suffix: str) -> Path:
    return path.parent / PRIVATE_DIRECTORY / f"{path.name}.{suffix}"


def _read_record(path: Path) -> list[Checksum]:
    return (atomic_io.read_json(_get_private_path(path, "record")) or {}).get("checksums", [])


def _write_record(path: Path, checksums: list[Checksum]) -> None:
    record_path = _get_private_path(path, "record")
    record_path.parent.mkdir(exist_ok=True)
    atomic_io.write_json_atomic(record_path, {"checksums": checksums})
