"""Keeps stores under `dataset_prepared_path`, each in a directory named by a hash of its inputs."""

import json
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path

import xxhash
from filelock import FileLock

from packtrain.data.cache.store import FILE_NAMES, FORMAT_VERSION, MemmapStore
from packtrain.errors import UserError
from packtrain.storage.atomic_io import write_atomic
from packtrain.storage.ownership import preserve_foreign_files


def load_or_build_store(
    cache_root: str, key_inputs: Mapping[str, object], build_store: Callable[[Path], None]
) -> MemmapStore:
    """Return the store for `key_inputs`, and call `build_store` first if it is missing or corrupt.

    The store is built in a temporary directory and then renamed, so a killed process leaves no partial store under the
    final name. One process builds while the others wait on a file lock, which the operating system releases if that
    process dies.
    """
    directory = _get_directory(cache_root, key_inputs)
    temporary_directory = directory.with_suffix(".partial")
    if store := _open_intact_store(directory):
        return store
    try:
        directory.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(directory.with_suffix(".lock")):
            if store := _open_intact_store(directory):
                return store
            for stale_directory in (directory, temporary_directory):
                preserve_foreign_files(stale_directory, {}, disposable=FILE_NAMES)
                shutil.rmtree(stale_directory, ignore_errors=True)
            with write_atomic(directory, temporary_directory):
                temporary_directory.mkdir()
                build_store(temporary_directory)
    except OSError as error:
        raise UserError(f"cannot write the cache in {cache_root}: {error.strerror}.", "dataset_prepared_path") from None
    return MemmapStore(directory)


def find_store(cache_root: str, key_inputs: Mapping[str, object]) -> MemmapStore | None:
    """Return the store for `key_inputs` if it is cached and intact. Nothing is built or removed."""
    return _open_intact_store(_get_directory(cache_root, key_inputs))


def _get_directory(cache_root: str, key_inputs: Mapping[str, object]) -> Path:
    key = xxhash.xxh3_128_hexdigest(json.dumps([FORMAT_VERSION, key_inputs], sort_keys=True, default=str).encode())
    return Path(cache_root).expanduser() / key


def _open_intact_store(directory: Path) -> MemmapStore | None:
    try:
        store = MemmapStore(directory)
        return store if store.is_intact() else None
    except (OSError, ValueError, KeyError, TypeError, IndexError):
        return None
