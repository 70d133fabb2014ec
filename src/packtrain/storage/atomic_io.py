"""Writes files and directories atomically, so that a kill or a power failure leaves the old or the new version.

A write goes to a temporary path, which is synced and renamed to the target. The parent directory is then synced.
`write_atomic` performs the whole sequence. A writer that has work to do between the steps calls `sync_tree` and
`rename_and_sync` itself.
"""

import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from packtrain.errors import UserError

FORMAT_VERSION = 1


def sync_path(path: Path) -> None:
    """Flush the content of the file `path`, or the entries of the directory `path`, to disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sync_tree(path: Path) -> None:
    """Flush `path` and, if it is a directory, everything under it to disk."""
    for entry in (*path.rglob("*"), path):
        sync_path(entry)


def rename_and_sync(source: Path, target: Path) -> None:
    """Rename `source`, whose content is already synced, to `target`, and flush the rename to disk."""
    source.replace(target)
    sync_path(target.parent)


@contextmanager
def write_atomic(target: Path, temporary_path: Path | None = None) -> Iterator[Path]:
    """Yield a temporary path at which to create a file or directory, and then commit it as `target`.

    `temporary_path` defaults to `.NAME.partial` beside `target`, and is deleted on an error. Concurrent writers of one
    `target` must hold a lock or pass distinct temporary paths.
    """
    temporary_path = temporary_path or target.with_name(f".{target.name}.partial")
    try:
        yield temporary_path
        sync_tree(temporary_path)
        rename_and_sync(temporary_path, target)
    finally:
        if temporary_path.is_dir():
            shutil.rmtree(temporary_path, ignore_errors=True)
        else:
            temporary_path.unlink(missing_ok=True)


def format_json(content: Mapping[str, Any]) -> str:
    """Return `content` as JSON with the format version that `read_json` requires."""
    return json.dumps({"format_version": FORMAT_VERSION, **content}, indent=2) + "\n"


def write_json_atomic(path: Path, content: Mapping[str, Any]) -> None:
    """Write `content` to `path` atomically, as versioned JSON."""
    with write_atomic(path) as temporary_path:
        temporary_path.write_text(format_json(content))


def read_json(path: Path) -> dict[str, Any] | None:
    """Return the content of the versioned JSON file `path`, or None if it is missing, malformed or unversioned.

    Raise UserError if its format version is newer than `FORMAT_VERSION`.
    """
    try:
        content = json.loads(path.read_bytes())
        version = int(content.pop("format_version"))
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return None
    check_format_version(version, path)
    return content


def check_format_version(version: int, path: Path) -> None:
    """Raise UserError if `version`, which was read from `path`, is newer than `FORMAT_VERSION`."""
    if version > FORMAT_VERSION:
        raise UserError(f"a newer packtrain wrote this (format {version}). Upgrade to open it.", str(path))


def find_existing_ancestor(directory: Path) -> Path:
    """Return `directory` or its nearest ancestor that exists. A path that cannot be accessed counts as missing."""
    return next(filter(os.path.exists, (directory.absolute(), *directory.absolute().parents)))


def get_free_disk_bytes(directory: Path) -> int:
    """Return the free space of the file system of `directory`, which need not exist yet."""
    return shutil.disk_usage(find_existing_ancestor(directory)).free
