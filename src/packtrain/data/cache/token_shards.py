"""Reads `.npy` files of token IDs in place, as examples of up to `sequence_len` tokens."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from packtrain.branch import Branch
from packtrain.data.cache.shard_summary import ShardSummary, load_summary, summarize_tokens
from packtrain.data.cache.store import RECORD_DTYPE
from packtrain.data.sources.files import DataFile
from packtrain.data.tokenization.statistics import DatasetStats
from packtrain.data.tokenization.truncation import compute_chunk_sizes
from packtrain.errors import UserError

# This many tokens are read to detect the dtype of a headerless shard, and from each end by `_summarize_ends`.
_SAMPLE_TOKENS = 1 << 16
# No vocabulary is this large, while two 16-bit IDs read as one 32-bit ID nearly always are.
_MAX_VOCAB_SIZE = 1 << 21
_THREAD_COUNT = 4


class ShardStore:
    """An `ExampleStore` over memory-mapped token shards. Every token but the first of an example is supervised."""

    def __init__(self, files: list[DataFile], sequence_len: int, cache_directory: str, is_legacy: bool) -> None:
        """Open `files`. With `is_legacy`, only the ends of each shard are hashed, as in data recipe 2."""
        self._shards = [_open_shard(file) for file in files]
        if is_legacy:
            summaries = list(map(_summarize_ends, self._shards))
        else:
            with ThreadPoolExecutor(_THREAD_COUNT) as pool:
                paths = [file.path for file in files]
                summaries = list(pool.map(partial(load_summary, cache_directory), paths, self._shards))
        record_arrays = []
        for shard_index, (shard, summary) in enumerate(zip(self._shards, summaries, strict=True)):
            if summary.min_token < 0:
                raise UserError(
                    f"the shard contains the negative token ID {summary.min_token}.", files[shard_index].name
                )
            sizes = compute_chunk_sizes(len(shard), sequence_len)
            records = np.zeros(len(sizes), RECORD_DTYPE)
            records["size"] = records["tokens"] = records["longest"] = sizes
            records["supervised"] = sizes - 1
            records["part"] = shard_index
            # A shard has no lines, so `line` is the one-based index of the chunk's first token.
            records["line"] = np.cumsum(sizes) - sizes + 1
            records["digest"] = records["line"] + (summary.digest >> 2)
            record_arrays.append(records)
        self.records = np.concatenate(record_arrays)
        self.records["row"] = np.arange(1, len(self.records) + 1)
        self.desirable_mask = np.zeros(0, bool)
        stats = DatasetStats("token shards", read_count=len(self.records), retained_count=len(self.records))
        max_token_id = max(summary.max_token for summary in summaries)
        self.metadata: dict[str, Any] = {"account": stats.to_dict(), "highest_token": max_token_id}

    def get_example(self, index: int) -> list[Branch]:
        record = self.records[index]
        ids = self._shards[record["part"]][record["line"] - 1 :][: record["size"]]
        return [Branch(np.asarray(ids, dtype=np.int32), np.arange(len(ids)) > 0)]


def _summarize_ends(shard: NDArray[np.integer]) -> ShardSummary:
    return summarize_tokens(
        np.concatenate([shard[:_SAMPLE_TOKENS], shard[-_SAMPLE_TOKENS:]]).astype(np.int64), seed=len(shard)
    )


def _open_shard(file: DataFile) -> NDArray[np.integer]:
    """Memory-map `file` as an array of shape `[token_count]`. A file without a header holds uint16 or uint32."""
    if file.suffix != ".npy" or file.is_remote or file.compression:
        raise UserError("every file of a dataset with token shards must be a local, uncompressed .npy file.", file.name)
    with file.open_stream() as stream:
        has_header = stream.read(6) == b"\x93NUMPY"
    try:
        tokens = np.load(file.path, mmap_mode="r") if has_header else np.memmap(file.path, "<u2", mode="r")
    except ValueError as error:
        raise UserError(f"not an array of token IDs: {error}.", file.name) from None
    if not has_header and len(tokens) % 2 == 0 and tokens.view("<u4")[:_SAMPLE_TOKENS].max() < _MAX_VOCAB_SIZE:
        tokens = tokens.view("<u4")
    if tokens.dtype.kind not in "iu" or tokens.ndim != 1 or len(tokens) < 2:
        raise UserError(
            f"expected a 1-D array of at least 2 integers, but got {tokens.dtype} of shape {tokens.shape}.", file.name
        )
    return tokens
