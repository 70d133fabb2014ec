"""Opens a local or remote data file, computes its digest and selects its reader."""

import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import PurePosixPath
from typing import IO, Any

from fsspec import AbstractFileSystem
from fsspec.implementations.local import LocalFileSystem
from fsspec.utils import infer_compression

from packtrain.config.schema.data import DatasetConfig
from packtrain.data.partitions import DataPartition, compute_stream_digest
from packtrain.data.readers.arrow import read_arrow, read_parquet
from packtrain.data.readers.csv import read_csv
from packtrain.data.readers.excel import read_excel
from packtrain.data.readers.json import read_json, read_jsonl
from packtrain.data.readers.rows import ReadOptions, Row, describe_decoding_error
from packtrain.data.readers.text import read_text
from packtrain.errors import UserError

SUFFIX_BY_BUILDER = {"json": ".jsonl", "csv": ".csv", "parquet": ".parquet", "arrow": ".arrow", "text": ".txt"}
_Reader = Callable[[IO[bytes], str, ReadOptions], Iterator[Row]]
_READERS: dict[str, _Reader] = {
    ".json": read_json,
    ".jsonl": read_jsonl,
    ".ndjson": read_jsonl,
    ".csv": read_csv,
    ".tsv": read_csv,
    ".xlsx": read_excel,
    ".parquet": read_parquet,
    ".arrow": read_arrow,
    ".txt": read_text,
}
READABLE_SUFFIXES = tuple(_READERS)
# Token shards have no reader, because they are memory-mapped.
SUPPORTED_SUFFIXES = (*READABLE_SUFFIXES, ".npy")


@dataclass(frozen=True)
class DataFile:
    """A file on any fsspec filesystem, or one member of a zip archive."""

    filesystem: AbstractFileSystem
    path: str
    name: str
    """The name for messages, with secrets redacted."""
    archive_member: str | None = None
    """The path of the member, if `path` is a zip archive."""

    @property
    def suffix(self) -> str:
        """The lower-case file extension, ignoring a compression extension and a URL's query string."""
        if self.archive_member and (suffix := PurePosixPath(self.archive_member.lower()).suffix):
            return suffix
        path = PurePosixPath(self.path.lower().partition("?")[0] if self.is_remote else self.path.lower())
        return (path.with_suffix("") if self.compression else path).suffix

    @property
    def compression(self) -> str | None:
        return infer_compression(self.path.partition("?")[0])

    @property
    def is_remote(self) -> bool:
        return not isinstance(self.filesystem, LocalFileSystem)

    @contextmanager
    def open_stream(self, compression: str | None = None) -> Iterator[IO[bytes]]:
        with (
            translate_read_errors(self.name),
            self.filesystem.open(self.path, "rb", compression=compression) as stream,
        ):
            yield stream

    @contextmanager
    def open_decompressed(self) -> Iterator[IO[bytes]]:
        if self.archive_member:
            with (
                self.open_stream() as stream,
                zipfile.ZipFile(stream) as archive,
                archive.open(self.archive_member) as member,
            ):
                yield member
        else:
            with self.open_stream(self.compression) as stream:
                yield stream

    @cached_property
    def info(self) -> dict[str, Any]:
        with translate_read_errors(self.name):
            return self.filesystem.info(self.path)

    def compute_digest(self, max_bytes: float = float("inf")) -> str:
        """Return a string that changes when the file's content does.

        A checksum from the server is used if there is one, which avoids a download. Otherwise the first `max_bytes`
        bytes are hashed, and the modification time stands in for the rest.
        """
        info = self.info
        if checksum := next((info[key] for key in ("ETag", "etag", "md5Hash", "blob_id") if info.get(key)), None):
            return f"{info['size']}:{checksum}:{self.name}"
        with self.open_decompressed() if self.archive_member else self.open_stream() as stream:
            digest = f"{info['size']}:{compute_stream_digest(stream, max_bytes)}"
        return digest if (info["size"] or 0) <= max_bytes else f"{digest}:{info.get('mtime')}"


@contextmanager
def translate_read_errors(name: str) -> Iterator[None]:
    """Raise any error from reading the file `name` as a UserError."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        # Each fsspec protocol and each compression format raises its own exception types.
        if isinstance(error, FileNotFoundError):
            cause = "it does not exist or is not accessible"
        else:
            cause = getattr(error, "strerror", None) or str(error)
        raise UserError(f"cannot read the file: {cause}.", name) from None


def get_reader_suffix(file: DataFile, dataset: DatasetConfig) -> str:
    """Return the suffix that selects the reader of `file`: its own, unless `dataset` states another type."""
    configured_suffix = SUFFIX_BY_BUILDER.get(dataset.ds_type or dataset.path)
    suffix = file.suffix if file.suffix in _READERS else None
    # The type json also covers .json files, and the type csv also covers workbooks.
    if configured_suffix and (configured_suffix, suffix) not in ((".jsonl", ".json"), (".csv", ".xlsx")):
        return configured_suffix
    if not suffix:
        raise UserError(
            f"unknown file type. Use one of the extensions {', '.join(SUPPORTED_SUFFIXES)}, or set ds_type.", file.name
        )
    return suffix


def build_file_partitions(
    files: list[DataFile], dataset: DatasetConfig, options: ReadOptions, required_bytes: float
) -> list[DataPartition]:
    """Return a partition for each of `files`. The digests hash only the first `required_bytes` bytes in total."""
    partitions = []
    for file in files:
        suffix = get_reader_suffix(file, dataset)
        if options.sample_by and suffix != ".txt":
            raise UserError("sample_by applies only to text files.", file.name)
        digest = suffix + file.compute_digest(required_bytes) + build_options_digest(options, suffix)
        partitions.append(DataPartition(file.name, digest, partial(_read_rows, file, _READERS[suffix], options)))
        required_bytes -= file.info["size"] or 0
    return partitions


def build_options_digest(options: ReadOptions, suffix: str = "") -> str:
    """Return the part of a partition's digest that depends on `options`. No option changes how valid JSONL is read."""
    if options.is_legacy or _READERS.get(suffix) is read_jsonl:
        return ""
    return f":{options.split if suffix == '.json' else ''}:{options.has_ds_type}"


def _read_rows(file: DataFile, reader: _Reader, options: ReadOptions) -> Iterator[Row]:
    with file.open_decompressed() as stream:
        try:
            yield from reader(stream, file.name, options)
        except UnicodeError:
            raise UserError(describe_decoding_error(options), file.name) from None
