"""Defines the partition, which is the common interface of every source of rows."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import islice
from typing import IO

import xxhash

from packtrain.config.schema.data import parse_split
from packtrain.data.readers.rows import Row


@dataclass(frozen=True)
class DataPartition:
    """One file of a dataset, or a whole dataset that is on the hub or in memory."""

    name: str
    digest: str
    """Identifies the content in cache keys. It does not change when a local file is moved."""
    iter_rows: Callable[[], Iterator[Row]]


def compute_stream_digest(stream: IO[bytes], max_bytes: float = float("inf")) -> str:
    """Return the hash of the first `max_bytes` bytes of `stream`, rounded up to a whole MiB."""
    hasher = xxhash.xxh3_128()
    while max_bytes > 0 and (block := stream.read(1 << 20)):
        hasher.update(block)
        max_bytes -= len(block)
    return hasher.hexdigest()


def slice_partitions(partitions: Sequence[DataPartition], split: str) -> list[DataPartition]:
    """Return `partitions` restricted to the slice in `split`, such as `train[:10%]`.

    Rows are numbered across all partitions, and percentages are rounded as `datasets` rounds them.
    """
    _, start_bound, end_bound = parse_split(split)
    if not start_bound and not end_bound:
        return list(partitions)

    @cache
    def count_rows(partition_index: int) -> int:
        return sum(1 for _ in partitions[partition_index].iter_rows())

    def resolve_bound(bound: str) -> int:
        if bound.isdecimal():
            return int(bound)
        row_count = sum(map(count_rows, range(len(partitions))))
        index = round(int(bound[:-1]) * row_count / 100) if bound.endswith("%") else int(bound)
        return max(index + row_count, 0) if bound.startswith("-") else index

    def iter_rows(partition_index: int) -> Iterator[Row]:
        row_offset = sum(map(count_rows, range(partition_index)))
        return islice(
            partitions[partition_index].iter_rows(),
            max(resolve_bound(start_bound or "0") - row_offset, 0),
            max(resolve_bound(end_bound) - row_offset, 0) if end_bound else None,
        )

    return [
        replace(
            partition,
            digest=f"{partition.digest}[{start_bound}:{end_bound}]",
            iter_rows=partial(iter_rows, partition_index),
        )
        for partition_index, partition in enumerate(partitions)
    ]
