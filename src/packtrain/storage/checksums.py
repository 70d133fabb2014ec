"""Computes and verifies the checksums that manifests and ownership records store."""

import hashlib
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NotRequired, TypedDict

import xxhash

from packtrain.storage.atomic_io import sync_path

_THREAD_COUNT = 4
_LARGE_FILE_BYTES = 64 << 20


class Checksum(TypedDict):
    """The size and hash of a file. The field names are stored as JSON keys."""

    bytes: int
    xxh3: str
    mtime_ns: NotRequired[int]
    """This is recorded only for a large file, so that its ownership can be checked without reading it."""


def compute_checksum(path: Path) -> Checksum:
    file_stat = path.stat()
    with path.open("rb") as file:
        checksum: Checksum = {"bytes": file_stat.st_size, "xxh3": hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()}
    if file_stat.st_size >= _LARGE_FILE_BYTES:
        checksum["mtime_ns"] = file_stat.st_mtime_ns
    return checksum


def compute_checksums(directory: Path, file_names: Iterable[str]) -> dict[str, Checksum]:
    """Return the checksum of each of the files `file_names`, which are relative to `directory`."""
    with ThreadPoolExecutor(_THREAD_COUNT) as pool:
        futures = {name: pool.submit(compute_checksum, directory / name) for name in file_names}
    return {name: future.result() for name, future in futures.items()}


def sync_and_checksum(directory: Path) -> dict[str, Checksum]:
    """Flush every file under `directory` to disk, and return the checksums by relative path."""
    paths = sorted(directory.rglob("*"))
    # The flushes overlap with the checksum computation.
    with ThreadPoolExecutor(_THREAD_COUNT) as pool:
        flushes = pool.map(sync_path, paths)
        file_names = [path.relative_to(directory).as_posix() for path in paths if path.is_file()]
        checksums = compute_checksums(directory, file_names)
        list(flushes)
    return checksums


def find_mismatch(directory: Path, expected: Mapping[str, Checksum], *, sizes_only: bool = False) -> str | None:
    """Describe the first file in `directory` that differs from `expected`, or return None."""
    for name, checksum in expected.items():
        if not (directory / name).is_file():
            return f"{name} is missing"
        if (size := (directory / name).stat().st_size) != checksum["bytes"]:
            return f"{name} has {size:,} bytes, not {checksum['bytes']:,}"
    if sizes_only:
        return None
    actual = compute_checksums(directory, expected)
    for name, checksum in expected.items():
        if actual[name]["xxh3"] != checksum["xxh3"]:
            return f"{name} is corrupt"
    return None


def sum_bytes(checksums: Iterable[Checksum]) -> int:
    return sum(checksum["bytes"] for checksum in checksums)
