"""Defines the raw row that readers yield, the limits on its size, and access to its fields."""

import io
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import IO, Any, NamedTuple

from packtrain.errors import UserError

MAX_ROW_CHARS = 16 * 2**20
MAX_DEPTH = 64
ROW_TOO_LARGE_MESSAGE = f"the row is larger than {MAX_ROW_CHARS // 2**20} MiB. Split it into several rows."
ROW_TOO_DEEP_MESSAGE = f"the row is nested more than {MAX_DEPTH} levels deep."
BYTE_ORDER_MARK = "\ufeff"

_SURROGATE_ESCAPE_PATTERN = re.compile("[\udc80-\udcff]")

# A row as a reader yields it, before a format has validated it. Most rows are objects, and a list is a conversation.
# JSON also allows a scalar, which every format rejects.
type RawRow = dict[str, Any] | list[Any] | str | float | None


class BadRowError(Exception):
    """A row is malformed. The caller that knows its location reports it, or counts it against `max_bad_rows`."""


class UntrainableRowError(Exception):
    """A well-formed row has nothing to train on. It is dropped, and the message is the recorded reason."""


class Row(NamedTuple):
    """A raw row and its location in a partition."""

    line: int
    """The line at which the row starts, or the row's number in a file that has no lines."""
    value: RawRow | BadRowError | UntrainableRowError
    """The row, or the error if the reader has already found it to be malformed or untrainable."""


class InvalidCell(str):
    """A spreadsheet's error value, such as #N/A. It makes a row bad only if a format reads it."""


@dataclass(frozen=True)
class ReadOptions:
    """The config values that affect how files are selected and read."""

    split: str = "train"
    """The name of the split, without its slice."""
    encoding: str | None = None
    column_names: tuple[str, ...] = ()
    sheet_name: str | None = None
    sample_by: str | None = None
    has_ds_type: bool = False
    configured_names: frozenset[str] = frozenset()
    """The field names that the config mentions, normalized by `normalize_key`."""
    decodes_class_labels: bool = True
    is_legacy: bool = False
    """Whether to select files and read cells as data recipe 2 did, so that a run started with it keeps its data."""


def open_text(stream: IO[bytes], options: ReadOptions) -> IO[str]:
    """Decode `stream`. Invalid bytes become surrogates, so that `find_decoding_error` can locate them."""
    return io.TextIOWrapper(stream, encoding=options.encoding or "utf-8-sig", errors="surrogateescape")


def describe_decoding_error(options: ReadOptions) -> str:
    return (
        f"the file is not {options.encoding or 'UTF-8'} text. "
        "Set the dataset key encoding to the file's encoding, such as cp1252 or utf-16, or save the file as UTF-8."
    )


def find_decoding_error(text: str, options: ReadOptions) -> int | None:
    """Return the index of the first character that shows `text` to be in another encoding, if there is one."""
    if not text.isascii() and (match := _SURROGATE_ESCAPE_PATTERN.search(text)):
        return match.start()
    # UTF-16 without a byte-order mark decodes as UTF-8, with a NUL beside each ASCII character.
    if "\0" in text and text.count("\0") > len(text) / 4 and not options.is_legacy:
        return text.index("\0")
    return None


def read_lines(stream: IO[bytes], name: str, options: ReadOptions, check_decoding: bool = True) -> Iterator[str]:
    """Yield the decoded lines of the file `name`.

    Raise UserError if a line exceeds MAX_ROW_CHARS or, with `check_decoding`, is in another encoding.
    """
    text_stream = open_text(stream, options)
    for line_number, line in enumerate(iter(partial(text_stream.readline, MAX_ROW_CHARS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARS:
            raise UserError(ROW_TOO_LARGE_MESSAGE, f"{name}:{line_number}")
        if check_decoding and find_decoding_error(line, options) is not None:
            raise UserError(describe_decoding_error(options), f"{name}:{line_number}")
        yield line.removeprefix(BYTE_ORDER_MARK) if line_number == 1 and options.encoding else line


def is_too_deep(value: object) -> bool:
    """Return whether `value` nests dicts and lists more than MAX_DEPTH levels deep."""
    level = [value]
    for _ in range(MAX_DEPTH):
        children = (
            node.values() if isinstance(node, dict) else node for node in level if isinstance(node, dict | list)
        )
        level = [child for group in children for child in group if isinstance(child, dict | list)]
        if not level:
            return False
    return True


def get_field(row: object, name: str) -> Any:  # noqa: ANN401
    """Return the value of the field `name` in `row`, or None. Case and surrounding whitespace need not match."""
    if not isinstance(row, dict):
        raise BadRowError(f"the row is {describe_type(row)}, not an object with fields.")
    if name in row:
        return row[name]
    key = _find_matching_key(tuple(row), name)
    return None if key is None else row[key]


@lru_cache(maxsize=256)
def _find_matching_key(keys: tuple[str, ...], name: str) -> str | None:
    matches = [key for key in keys if normalize_key(key) == normalize_key(name)]
    if len(matches) > 1:
        raise BadRowError(f'both "{matches[0]}" and "{matches[1]}" could be the field "{name}". Rename one.')
    return matches[0] if matches else None


def get_text_field(row: object, *names: str, required: bool = False) -> str:
    """Return the first non-null field among `names` as text, or "" if there is none.

    With `required`, raise BadRowError if `row` has none of the fields, not even as null.
    """
    for name in names:
        if (value := get_field(row, name)) is not None:
            return to_text(value, name)
    if required and isinstance(row, dict) and not has_field(row, *names):
        raise BadRowError(f'no field "{names[0]}". The row has: {", ".join(map(str, row)) or "nothing"}.')
    return ""


def has_field(row: Mapping[Any, Any], *names: str) -> bool:
    return not {normalize_key(key) for key in row}.isdisjoint(map(normalize_key, names))


def to_text(value: object, name: str) -> str:
    """Return the scalar `value` of the field `name` as text. Raise BadRowError for any other value."""
    if type(value) is str:
        return value
    if isinstance(value, InvalidCell):
        raise BadRowError(f'"{name}" is the spreadsheet error {value}.')
    if isinstance(value, dict | list | bytes):
        raise BadRowError(f'"{name}" is {describe_type(value)}, but should be text.')
    return str(value).lower() if isinstance(value, bool) else str(value)


def normalize_key(name: object) -> str:
    return str(name).strip().casefold()


def describe_type(value: object) -> str:
    """Return the JSON type of `value` as a phrase for error messages."""
    type_names = {
        dict: "an object",
        list: "a list",
        str: "text",
        bytes: "binary",
        bool: "true or false",
        type(None): "null",
    }
    return type_names.get(type(value), "a number")
