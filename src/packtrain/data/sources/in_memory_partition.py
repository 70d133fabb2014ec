"""Copies the rows of a list, a DataFrame or a `datasets.Dataset` into a partition."""

import io
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from functools import partial
from typing import Any
from uuid import UUID

import xxhash

from packtrain.data.partitions import DataPartition
from packtrain.data.readers.arrow import (
    ClassNames,
    decode_class_labels,
    get_class_names,
    iter_dataset_rows,
    iter_schema_rows,
    remove_nulls,
)
from packtrain.data.readers.json import read_jsonl
from packtrain.data.readers.python_repr import decode_messages
from packtrain.data.readers.rows import ReadOptions, Row
from packtrain.errors import UserError


@dataclass(frozen=True)
class InMemoryPartition(DataPartition):
    """Rows that were copied before the config was loaded, so the read options are not applied yet."""

    class_names: ClassNames
    is_data_frame: bool

    def apply_options(self, options: ReadOptions) -> DataPartition:
        """Return a partition that decodes class labels and message reprs as `options` specifies."""
        if options.is_legacy or not (self.class_names or self.is_data_frame):
            return self

        def read_rows() -> Iterator[Row]:
            for line, value in decode_class_labels(self.iter_rows(), self.class_names, options):
                # A DataFrame that was loaded from CSV holds messages as their repr.
                yield Row(line, decode_messages(value) if self.is_data_frame and isinstance(value, dict) else value)

        return DataPartition(self.name, json.dumps([self.digest, self.class_names]), read_rows)


def build_in_memory_partition(name: str, data: Any) -> InMemoryPartition:  # noqa: ANN401
    """Serialize `data` as JSONL in memory, so that it gives the same rows as a file would.

    `data` is a list, a DataFrame or a `datasets.Dataset`. It is duck-typed, because both libraries are slow to import.
    """
    class_names: ClassNames = {}
    # Check `columns` first: a DataFrame has an attribute for each column, and one may be named `features`.
    is_data_frame = hasattr(data, "columns")
    rows: Iterable[object]
    if is_data_frame:
        rows = data.to_dict("records")
    elif hasattr(data, "features"):
        class_names = get_class_names(data.features.to_dict() if data.features else {})
        rows = (row.value for row in iter_schema_rows(iter_dataset_rows(data)))
    elif isinstance(data, list | tuple):
        rows = data
    else:
        raise UserError(f"data should be a list, a DataFrame or a Dataset, not {type(data).__name__}.")
    buffer = io.BytesIO()
    for row_number, row in enumerate(rows, 1):
        try:
            line = json.dumps({"text": row} if isinstance(row, str) else row, default=_to_json_value)
        except (TypeError, ValueError, RecursionError) as error:
            raise UserError(f"the row is not JSON-serializable: {error}.", f"{name}:{row_number}") from None
        buffer.write(line.encode() + b"\n")
    content = buffer.getvalue()
    digest = xxhash.xxh3_128_hexdigest(content)
    return InMemoryPartition(name, digest, partial(_read_content, content, name), class_names, is_data_frame)


def _read_content(content: bytes, name: str) -> Iterator[Row]:
    return read_jsonl(io.BytesIO(content), name)


def _to_json_value(value: object) -> object:
    if hasattr(value, "tolist"):
        # A DataFrame that was read from Parquet contains arrays, with the nulls that the schema added.
        return remove_nulls(value.tolist())
    if type(value).__name__ in ("NAType", "NaTType"):
        return None
    if isinstance(value, date | Decimal | UUID):
        return str(value)
    raise TypeError(f"it contains a value of type {type(value).__name__}")
