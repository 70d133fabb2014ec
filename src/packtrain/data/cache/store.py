"""Stores one dataset's tokenized examples as flat little-endian arrays that are written once and memory-mapped."""

import json
from array import array
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import xxhash
from numpy.typing import ArrayLike, NDArray

from packtrain.branch import Branch, count_trie_nodes
from packtrain.data.formats.annotations import TokenizedSequence
from packtrain.storage.checksums import find_mismatch, sync_and_checksum

FORMAT_VERSION = 1
# The same tokens have a different digest when KTO labels them undesirable.
_UNDESIRABLE_DIGEST_SEED = 1

# Each example has one record. The field names are part of the stored format.
#   branch_end  the index after the example's last branch in branch_ends.bin
#   row         the number of the source row in the dataset
#   part, line  the partition index and the line number of the source row
#   digest      a hash of the token IDs, the loss mask and the KTO label
#   size        the number of nodes in the example's trie, which counts a shared prefix once
#   tokens      the total length of its branches
#   supervised  the number of tokens in the loss
#   longest     the length of its longest branch
RECORD_DTYPE = np.dtype(
    [(name, "<i8") for name in ("branch_end", "row", "line", "digest")]
    + [(name, "<i4") for name in ("size", "tokens", "supervised", "longest", "part")]
)
# Each key is the stem of a .bin file. "trained" is the loss mask.
_ARRAY_DTYPES = {
    "tokens": np.dtype("<i4"),
    "trained": np.dtype(bool),
    "branch_ends": np.dtype("<i8"),
    "examples": RECORD_DTYPE,
}
# Only KTO's stores have this array, with a label for each example.
_KTO_LABELS_FILE = "desirable.bin"
# Only a store that supervises prompts has this array, which marks the tokens of the replies.
_REPLY_MASK_FILE = "reply_mask.bin"
FILE_NAMES = ("manifest.json", _KTO_LABELS_FILE, _REPLY_MASK_FILE, *(f"{name}.bin" for name in _ARRAY_DTYPES))


def compute_example_size(branches: Sequence[TokenizedSequence]) -> int:
    """Return the number of tokens that `branches` occupy in a pack, where a shared prefix is counted once."""
    if len(branches) == 1:
        return len(branches[0].ids)
    return count_trie_nodes([np.array(branch.ids, dtype=np.int32) for branch in branches])


class StoreWriter:
    """Writes a store to `directory`. Only the examples added since the last `flush_buffers` are in memory."""

    def __init__(self, directory: Path, has_reply_mask: bool) -> None:
        self.directory = directory
        self.has_reply_mask = has_reply_mask
        self.token_count = self.branch_count = self.max_token_id = 0
        self._desirable_mask = bytearray()
        self._reset_buffers()

    def add_example(
        self,
        branches: Sequence[TokenizedSequence],
        size: int,
        row_number: int,
        partition_index: int,
        line: int,
        is_desirable: bool | None,
    ) -> None:
        """Buffer one example. `size` comes from `compute_example_size`, and `is_desirable` is None except for KTO."""
        token_count = supervised_count = max_length = 0
        digest = _UNDESIRABLE_DIGEST_SEED if is_desirable is False else 0
        if is_desirable is not None:
            self._desirable_mask.append(is_desirable)
        for ids, loss_mask, reply_mask in branches:
            self._tokens += ids
            self._loss_mask += loss_mask
            if self.has_reply_mask:
                self._reply_mask += reply_mask or loss_mask
            token_count += len(ids)
            self._branch_ends.append(self.token_count + token_count)
            supervised_count += loss_mask.count(1)
            max_length = max(max_length, len(ids))
            digest = xxhash.xxh3_64_intdigest(ids.tobytes() + loss_mask, digest)
        self.token_count += token_count
        self.branch_count += len(branches)
        self._records.append(
            (
                self.branch_count,
                row_number,
                line,
                digest >> 1,  # The field is a signed 64-bit integer.
                size,
                token_count,
                supervised_count,
                max_length,
                partition_index,
            )
        )

    def flush_buffers(self) -> None:
        self.max_token_id = int(np.max(self._tokens, initial=self.max_token_id))
        buffers: dict[str, ArrayLike] = {
            "tokens": self._tokens,
            "trained": self._loss_mask,
            "branch_ends": self._branch_ends,
            "examples": self._records,
        }
        for name, dtype in _ARRAY_DTYPES.items():
            with (self.directory / f"{name}.bin").open("ab") as file:
                file.write(np.asarray(buffers[name], dtype=dtype).data)
        if self.has_reply_mask:
            with (self.directory / _REPLY_MASK_FILE).open("ab") as file:
                file.write(self._reply_mask)
        self._reset_buffers()

    def finalize_store(self, metadata: Mapping[str, Any]) -> None:
        """Flush the buffers, then write manifest.json with `metadata` and the size and checksum of each file."""
        self.flush_buffers()
        if self._desirable_mask:
            (self.directory / _KTO_LABELS_FILE).write_bytes(self._desirable_mask)
            metadata = {**metadata, "labelled": True}
        if self.has_reply_mask:
            metadata = {**metadata, "has_reply_mask": True}
        file_sizes = {name: (self.directory / f"{name}.bin").stat().st_size for name in _ARRAY_DTYPES}
        manifest = {
            "format_version": FORMAT_VERSION,
            "bytes": file_sizes,
            "highest_token": self.max_token_id,
            **metadata,
        }
        manifest["checksums"] = sync_and_checksum(self.directory)
        (self.directory / "manifest.json").write_text(json.dumps(manifest, indent=2))

    def _reset_buffers(self) -> None:
        self._tokens = array("i")
        self._loss_mask = bytearray()
        self._reply_mask = bytearray()
        self._branch_ends: list[int] = []
        self._records: list[tuple[int, ...]] = []


class ExampleStore(Protocol):
    """Random access to one dataset's examples. `records` has one entry of RECORD_DTYPE for each."""

    metadata: dict[str, Any]
    records: NDArray[Any]
    desirable_mask: NDArray[np.bool_]

    def get_example(self, index: int) -> list[Branch]: ...


class MemmapStore:
    """Reads the store in `directory`. The constructor raises OSError or ValueError if the store is incomplete."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.metadata = json.loads((directory / "manifest.json").read_text())
        arrays = {
            name: _memmap_array(directory / f"{name}.bin", dtype, self.metadata["bytes"][name])
            for name, dtype in _ARRAY_DTYPES.items()
        }
        self._tokens = arrays["tokens"]
        self._loss_mask = arrays["trained"]
        self._branch_ends = arrays["branch_ends"]
        self.records = arrays["examples"]
        self.desirable_mask = np.zeros(0, bool)
        if self.metadata.get("labelled"):
            self.desirable_mask = _memmap_array(directory / _KTO_LABELS_FILE, np.dtype(bool), len(self.records))
        self._reply_mask = self._loss_mask
        if self.metadata.get("has_reply_mask"):
            self._reply_mask = _memmap_array(directory / _REPLY_MASK_FILE, np.dtype(bool), len(self._loss_mask))

    def get_example(self, index: int) -> list[Branch]:
        ends = self.records["branch_end"]
        first_branch_index = ends[index - 1] if index else 0
        branches = []
        for branch_index in range(first_branch_index, ends[index]):
            token_start = self._branch_ends[branch_index - 1] if branch_index else 0
            token_slice = slice(token_start, self._branch_ends[branch_index])
            branches.append(Branch(self._tokens[token_slice], self._loss_mask[token_slice]))
        return branches

    def get_flat_arrays(self) -> tuple[NDArray[np.int32], NDArray[np.bool_]]:
        """Return the token IDs and the reply mask of all examples, each of shape `[total_tokens]`.

        A store that does not supervise prompts has no separate reply mask, so its loss mask is returned.
        """
        return self._tokens, self._reply_mask

    def is_intact(self) -> bool:
        """Return whether the arrays are unchanged since they were written."""
        if "checksums" in self.metadata:
            return not find_mismatch(self.directory, self.metadata["checksums"])
        return self._has_valid_example_digests()

    def _has_valid_example_digests(self) -> bool:
        """Verify each example against its digest. A store from an earlier release has no file checksums."""
        branch_ends = self._branch_ends.tolist()
        tokens = self._tokens.data
        loss_mask = self._loss_mask.data
        branch_start = token_start = 0
        for index, (branch_end, expected_digest) in enumerate(self.records[["branch_end", "digest"]].tolist()):
            is_undesirable = len(self.desirable_mask) > 0 and not self.desirable_mask[index]
            digest = _UNDESIRABLE_DIGEST_SEED if is_undesirable else 0
            for token_end in branch_ends[branch_start:branch_end]:
                content = tokens[token_start:token_end].tobytes() + loss_mask[token_start:token_end].tobytes()
                digest = xxhash.xxh3_64_intdigest(content, digest)
                token_start = token_end
            if branch_end <= branch_start or digest >> 1 != expected_digest:
                return False
            branch_start = branch_end
        return int(self.records["tokens"].sum()) == token_start == len(tokens)


def _memmap_array(path: Path, dtype: np.dtype[Any], size_bytes: int) -> NDArray[Any]:
    if path.stat().st_size != size_bytes:
        raise ValueError(f"{path} does not have the expected size of {size_bytes} bytes")
    return np.asarray(np.memmap(path, dtype, mode="r")) if size_bytes else np.zeros(0, dtype)
