"""Reads Parquet files, Arrow files and `datasets` objects, whose rows all have an Arrow schema."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import IO, TYPE_CHECKING, Any

import numpy as np

from packtrain.data.readers.json import parse_json
from packtrain.data.readers.rows import (
    MAX_ROW_CHARS,
    ROW_TOO_DEEP_MESSAGE,
    ROW_TOO_LARGE_MESSAGE,
    BadRowError,
    ReadOptions,
    Row,
    is_too_deep,
)
from packtrain.errors import UserError, get_first_line

if TYPE_CHECKING:
    import pyarrow as pa
    from datasets import Dataset

# The class names of each ClassLabel column, by index.
ClassNames = dict[str, dict[int, str]]
_Decoder = Callable[[Any], Any]


def read_parquet(stream: IO[bytes], name: str, options: ReadOptions) -> Iterator[Row]:
    from pyarrow import parquet

    with _translate_errors(name):
        file = parquet.ParquetFile(stream, page_checksum_verification=True)
        yield from _read_batches(file.iter_batches(batch_size=256), file.schema_arrow, name, options)


def read_arrow(stream: IO[bytes], name: str, options: ReadOptions) -> Iterator[Row]:
    """Yield the rows of Arrow's IPC stream format, which `datasets` writes, or of its IPC file format."""
    from pyarrow import ipc

    is_file_format = stream.read(6) == b"ARROW1"
    stream.seek(0)
    with _translate_errors(name):
        reader = ipc.open_file(stream) if is_file_format else ipc.open_stream(stream)
        batches = map(reader.get_batch, range(reader.num_record_batches)) if is_file_format else reader
        yield from _read_batches(batches, reader.schema, name, options)
    if not is_file_format and not options.is_legacy and stream.read(1):
        raise UserError("data follows the end of the Arrow stream. Save one stream per file.", name)


@contextmanager
def _translate_errors(name: str) -> Iterator[None]:
    from pyarrow import ArrowException

    try:
        yield
    except ArrowException as error:
        raise UserError(f"cannot read the file: {get_first_line(error)}", name) from None
    except UnicodeError:
        raise UserError("a string column is not valid UTF-8.", name) from None


def _read_batches(
    batches: Iterable["pa.RecordBatch"], schema: "pa.Schema", name: str, options: ReadOptions
) -> Iterator[Row]:
    from pyarrow import JsonType, types

    rows = iter_schema_rows(row for batch in batches for row in batch.to_pylist(maps_as_pydicts="strict"))
    if options.is_legacy:
        return rows
    if duplicate_names := [column for column in schema.names if schema.names.count(column) > 1]:
        raise UserError(f'the schema has "{duplicate_names[0]}" twice. Rename one.', name)
    # `datasets` stores its features in the schema's metadata, which pyarrow keeps when a column is replaced or removed.
    metadata = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    features = metadata.get("info", {}).get("features") or {}
    # A JSON column that another program wrote stays text, so that it can be trained as an output.
    fields = [field for field in schema if field.name in features or not isinstance(field.type, JsonType)]
    if decoder := _build_struct_decoder(fields):
        rows = _decode_rows(rows, decoder)
    integer_features = {field.name: features.get(field.name) for field in schema if types.is_integer(field.type)}
    return decode_class_labels(rows, get_class_names(integer_features), options)


def _decode_rows(rows: Iterable[Row], decoder: _Decoder) -> Iterator[Row]:
    for line, value in rows:
        try:
            yield Row(line, decoder(value) if isinstance(value, dict) else value)
        except BadRowError as error:
            yield Row(line, error)


def _build_decoder(data_type: "pa.DataType") -> _Decoder | None:
    """Return a function that restores a value of the Arrow `data_type`, or None if `to_pylist` already does."""
    from pyarrow import JsonType, types

    if isinstance(data_type, JsonType):
        # `datasets` stores a field of mixed types, such as a message's content, as JSON text.
        return parse_json
    if types.is_float32(data_type):
        # As a double, 0.1 would be written as 0.10000000149011612.
        return lambda value: float(str(np.float32(value)))
    if types.is_struct(data_type):
        return _build_struct_decoder(data_type)
    if types.is_nested(data_type) and hasattr(data_type, "value_type"):
        # Lists of numbers are never trained as text, and embeddings are long.
        decoder = None if types.is_floating(data_type.value_type) else _build_decoder(data_type.value_type)
        if decoder:
            return lambda items: [None if item is None else decoder(item) for item in items]
    return None


def _build_struct_decoder(fields: Iterable["pa.Field"]) -> _Decoder | None:
    decoders = {field.name: decoder for field in fields if (decoder := _build_decoder(field.type))}

    def decode_struct(struct: dict[str, Any]) -> dict[str, Any]:
        return struct | {key: decoder(struct[key]) for key, decoder in decoders.items() if struct.get(key) is not None}

    return decode_struct if decoders else None


def get_class_names(features: Mapping[str, Any]) -> ClassNames:
    """Return the class names in `features`, which is the result of `datasets.Features.to_dict`."""
    return {
        column: dict(enumerate(feature["names"]))
        for column, feature in features.items()
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
    }


def decode_class_labels(rows: Iterable[Row], class_names: ClassNames, options: ReadOptions) -> Iterator[Row]:
    """Replace each class index with its name. The index -1 means that a row has no label, and becomes null."""
    for line, value in rows:
        if class_names and options.decodes_class_labels and isinstance(value, dict):
            value = _decode_class_indices(value, class_names)
        yield Row(line, value)


def _decode_class_indices(row: dict[str, Any], class_names: ClassNames) -> dict[str, Any] | BadRowError:
    for column, names in class_names.items():
        index = row.get(column)
        if index is not None and index >= len(names):
            return BadRowError(f'"{column}" is {index}, but its ClassLabel has only {len(names)} names.')
        row[column] = names.get(row.get(column, -1))
    return row


def iter_schema_rows(rows: Iterable[dict[str, Any]]) -> Iterator[Row]:
    """Yield `rows` with their numbers, after checking their size and depth.

    An Arrow schema gives every nested object the keys of all the others, with null values. Those keys are removed.
    """
    for row_number, row in enumerate(rows, 1):
        if sum(len(value) for value in row.values() if isinstance(value, str)) > MAX_ROW_CHARS:
            yield Row(row_number, BadRowError(ROW_TOO_LARGE_MESSAGE))
        elif any(map(_is_nested, row.values())) and is_too_deep(row):
            yield Row(row_number, BadRowError(ROW_TOO_DEEP_MESSAGE))
        else:
            yield Row(row_number, {key: remove_nulls(value) for key, value in row.items()})


def iter_dataset_rows(dataset: "Dataset") -> Iterator[dict[str, Any]]:
    """Yield the rows of `dataset` as Python objects. Reading batches is faster than indexing each row."""
    for batch in dataset.with_format(None).iter(256):
        yield from (dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True))


def _is_nested(value: object) -> bool:
    return isinstance(value, dict) or (isinstance(value, list) and bool(value) and isinstance(value[0], dict | list))


def remove_nulls(value: Any) -> Any:  # noqa: ANN401
    """Return `value` without the null members of its nested objects, and with NaN replaced by None."""
    if not _is_nested(value):
        # pandas stores a missing number as NaN.
        return None if value != value else value
    if isinstance(value, list):
        return [remove_nulls(item) for item in value]
    return {key: remove_nulls(item) for key, item in value.items() if item is not None}
