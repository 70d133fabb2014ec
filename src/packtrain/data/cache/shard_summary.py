"""Computes the digest and the token ID range of a shard, and caches them so that a large shard is read once."""

import os
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash
from filelock import FileLock
from numpy.typing import NDArray

from packtrain.errors import UserError
from packtrain.storage import atomic_io

_BLOCK_TOKENS = 1 << 18
_MIN_CACHED_BYTES = 16 << 20


class ShardSummary(NamedTuple):
    digest: int
    min_token: int
    max_token: int


def summarize_tokens(tokens: NDArray[np.integer], seed: int) -> ShardSummary:
    """Read `tokens` once, in blocks that stay in the processor's cache. `seed` is the hash's seed."""
    digest = xxhash.xxh3_64(seed=seed)
    min_token = max_token = int(tokens[0])
    for start in range(0, len(tokens), _BLOCK_TOKENS):
        block = tokens[start : start + _BLOCK_TOKENS]
        digest.update(block.data)
        min_token = min(min_token, int(block.min()))
        max_token = max(max_token, int(block.max()))
    return ShardSummary(digest.intdigest(), min_token, max_token)


def load_summary(cache_directory: str, path: str, tokens: NDArray[np.integer]) -> ShardSummary:
    """Return the summary of `tokens`, the content of the file `path`.

    A large file's summary is kept in `cache_directory` until its size, mtime or ctime changes. Every write changes the
    ctime, even if the mtime is restored. Of several ranks, one reads the file while the others wait on the lock.
    """
    if tokens.nbytes < _MIN_CACHED_BYTES:
        return summarize_tokens(tokens, len(tokens))
    name = xxhash.xxh3_128_hexdigest(os.fsencode(os.path.realpath(path)))
    record_path = Path(cache_directory).expanduser() / "shards" / f"{name}.json"
    file_stat = Path(path).stat()
    file_state = [file_stat.st_size, file_stat.st_mtime_ns, file_stat.st_ctime_ns]
    if summary := _read_summary(record_path, file_state):
        return summary
    try:
        record_path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(record_path.with_suffix(".lock")):
            if not (summary := _read_summary(record_path, file_state)):
                summary = summarize_tokens(tokens, len(tokens))
                atomic_io.write_json_atomic(record_path, {"file_state": file_state, "summary": summary})
    except OSError as error:
        message = f"cannot write the cache in {cache_directory}: {error.strerror}."
        raise UserError(message, "dataset_prepared_path") from None
    return summary


def _read_summary(record_path: Path, file_state: list[int]) -> ShardSummary | None:
    record = atomic_io.read_json(record_path) or {}
    return ShardSummary(*record["summary"]) if record.get("file_state") == file_state else None
