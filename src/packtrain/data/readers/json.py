"""Reads JSON and JSONL one row at a time, without imposing a common schema on the rows."""

import json
import re
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, islice
from typing import IO, Any

from packtrain.data.readers.field_names import FieldRole, get_role
from packtrain.data.readers.python_repr import parse_repr
from packtrain.data.readers.rows import (
    BYTE_ORDER_MARK,
    MAX_DEPTH,
    MAX_ROW_CHARS,
    ROW_TOO_DEEP_MESSAGE,
    ROW_TOO_LARGE_MESSAGE,
    BadRowError,
    RawRow,
    ReadOptions,
    Row,
    describe_decoding_error,
    describe_type,
    find_decoding_error,
    is_too_deep,
    normalize_key,
    open_text,
    read_lines,
)
from packtrain.data.sources.split_names import infer_split_labels, normalize_split
from packtrain.errors import UserError

_BLOCK_CHARS = 1 << 20
_DEFAULT_OPTIONS = ReadOptions()
_WHITESPACE_PATTERN = re.compile(r"\s*")
# pandas and Python write a missing value as NaN.
_DECODER = json.JSONDecoder(parse_constant=lambda name: None if name == "NaN" else float(name))


def parse_json(text: str) -> Any:  # noqa: ANN401
    """Return the JSON value in `text`. Raise BadRowError if it is invalid or nested too deeply."""
    try:
        value = _DECODER.decode(text)
    except ValueError as error:
        raise BadRowError(_describe_syntax_error(error)) from None
    except RecursionError:
        raise BadRowError(ROW_TOO_DEEP_MESSAGE) from None
    return _validate_depth(value, text)


def parse_list(raw_value: object, name: str) -> list[Any]:
    """Return the field `name` as a list. Tables and many datasets store a list as JSON text or as a Python repr."""
    try:
        value = _parse_json_or_repr(raw_value) if isinstance(raw_value, str) else raw_value
    except BadRowError as error:
        raise BadRowError(f'"{name}" is text, and {error}') from None
    if not isinstance(value, list):
        raise BadRowError(f'"{name}" is {describe_type(value)}, but should be a list.')
    return value


def _parse_json_or_repr(text: str) -> object:
    try:
        return parse_json(text)
    except BadRowError:
        if not text.startswith("[") or "'" not in text:
            raise
    return parse_repr(text)


def read_jsonl(stream: IO[bytes], name: str, options: ReadOptions = _DEFAULT_OPTIONS) -> Iterator[Row]:
    """Yield a row per line. If the first row is indented over several lines, read the file as `read_json` does."""
    lines = read_lines(stream, name, options, check_decoding=False)
    first_lines = list(islice(lines, 2))
    lines = chain(first_lines, lines)
    if _is_pretty_printed(first_lines):
        yield from _read_values(_JSONCursor(lambda: "".join(islice(lines, 1000)), name, options))
        return
    for line_number, line in enumerate(lines, 1):
        if find_decoding_error(line, options) is not None:
            yield Row(line_number, BadRowError(describe_decoding_error(options)))
        elif not line.isspace():
            try:
                yield Row(line_number, parse_json(line))
            except BadRowError as error:
                hint = " A .jsonl file has one row per line; rename this file to .json." if line.strip() in "[{" else ""
                yield Row(line_number, BadRowError(f"{error}{hint}"))


def _is_pretty_printed(first_lines: list[str]) -> bool:
    if len(first_lines) < 2:
        return False
    first, second = first_lines
    return first.strip() in ("[", "{") or (first.rstrip().endswith(("[", "{", ",")) and second.startswith((" ", "\t")))


def read_json(stream: IO[bytes], name: str, options: ReadOptions = _DEFAULT_OPTIONS) -> Iterator[Row]:
    """Yield the rows of a JSON list, of a sequence of objects, or of one object that wraps a list."""
    return _read_values(_JSONCursor(partial(open_text(stream, options).read, _BLOCK_CHARS), name, options))


def _read_values(cursor: "_JSONCursor") -> Iterator[Row]:
    cursor.consume_char(BYTE_ORDER_MARK)
    if cursor.peek_char() == "[":
        yield from cursor.read_list()
        if cursor.peek_char():
            raise cursor.build_error("text follows the list of rows. If each line is a row, name the file .jsonl.")
        return
    if cursor.peek_char() == "{":
        yield from _read_first_object(cursor)
    while cursor.peek_char():
        yield cursor.read_row()


def _read_first_object(cursor: "_JSONCursor") -> list[Row]:
    """Return the object as one row, or the rows that it wraps, as in {"data": [...]}.

    Its lists are parsed an item at a time, so the limit on a row's size does not apply to a wrapper.
    """
    line = cursor.line
    start_offset = cursor.offset
    members: dict[str, Any] = {}
    row_lists: dict[str, list[Row]] = {}
    cursor.consume_char("{")
    while not cursor.consume_char("}"):
        key = cursor.read_row().value
        if not isinstance(key, str) or not cursor.consume_char(":"):
            raise cursor.build_error('not valid JSON: expected a quoted key and ":".')
        if cursor.peek_char() == "[":
            row_lists[key] = list(cursor.read_list())
            members[key] = [row.value for row in row_lists[key]]
        else:
            members[key] = cursor.read_row().value
        if not cursor.consume_char(",") and cursor.peek_char() != "}":
            raise cursor.build_error('not valid JSON: expected "," or "}" after a value.')
    char_count = cursor.offset - start_offset
    if not cursor.peek_char() and (key := _find_wrapped_rows(members, cursor)) is not None:
        return row_lists[key]
    if char_count > MAX_ROW_CHARS:
        raise UserError(ROW_TOO_LARGE_MESSAGE, f"{cursor.name}:{line}")
    items = chain(members.values(), *(members[key] for key in row_lists))
    if any(isinstance(item, BadRowError) for item in items) or is_too_deep(members):
        return [Row(line, BadRowError(ROW_TOO_DEEP_MESSAGE))]
    return [Row(line, members)]


def _find_wrapped_rows(members: dict[str, Any], cursor: "_JSONCursor") -> str | None:
    """Return the key of the list of rows, or None if the object is itself a row."""
    keys = [key for key, value in members.items() if _is_row_list(key, value)]
    row_roles = (FieldRole.SYSTEM, FieldRole.PROMPT, FieldRole.OUTPUT, FieldRole.STRUCTURE)
    if any(normalize_key(key) in cursor.options.configured_names for key in members) or any(
        get_role(key) in row_roles for key in members if key not in keys
    ):
        return None
    labels = infer_split_labels(keys)
    if len(keys) > 1 and len(labels) == len(keys):
        split = normalize_split(cursor.options.split)
        keys = [key for key in keys if labels[key].split == split] or keys
    if len(keys) > 1:
        key_list = ", ".join(keys)[:200]
        raise UserError(f"the object has several lists of rows: {key_list}. Save one list per file.", cursor.name)
    return keys[0] if keys else None


def _is_row_list(key: str, value: object) -> bool:
    """Return whether the member `key` of a top-level object is a list of rows and not a field of one row."""
    if not isinstance(value, list) or not value or normalize_key(key) in ("segments", "tools", "history"):
        return False
    if isinstance(first := value[0], list):
        return bool(first) and isinstance(first[0], dict)
    if not isinstance(first, dict):
        return False
    if get_role(key) is FieldRole.STRUCTURE:
        # The items are messages, unless each of them has its own list of messages.
        return any(get_role(name) is FieldRole.STRUCTURE for name in first)
    return not ({"role", "content"} <= first.keys() or {"from", "value"} <= first.keys())


class _JSONCursor:
    """Parses JSON values from a stream, with one block of it in memory at a time."""

    def __init__(self, read_block: Callable[[], str], name: str, options: ReadOptions) -> None:
        self.read_block = read_block
        self.name = name
        self.options = options
        self.buffer = ""
        self.position = 0
        self.line = 1
        self.discarded_char_count = 0

    @property
    def offset(self) -> int:
        """The number of characters consumed from the stream."""
        return self.discarded_char_count + self.position

    def read_list(self) -> Iterator[Row]:
        self.consume_char("[")
        while not self.consume_char("]"):
            yield self.read_row()
            if not self.consume_char(",") and self.peek_char() != "]":
                raise self.build_error('not valid JSON: expected "," or "]" after a row.')

    def peek_char(self) -> str:
        """Skip whitespace and return the next character, or "" at the end of the stream."""
        while True:
            self._advance_position(_WHITESPACE_PATTERN.match(self.buffer, self.position).end())  # type: ignore[union-attr]
            if self.position < len(self.buffer) or not self._fill_buffer():
                return self.buffer[self.position : self.position + 1]

    def consume_char(self, character: str) -> bool:
        """Advance past `character` if it is next, and return whether it was."""
        if self.peek_char() != character:
            return False
        self.position += 1
        return True

    def read_row(self) -> Row:
        """Parse the next JSON value, and read further blocks until it is complete."""
        self.peek_char()
        while True:
            try:
                value, end = _DECODER.raw_decode(self.buffer, self.position)
                # A number at the end of the buffer can continue in the next block.
                if not isinstance(value, int | float) or end < len(self.buffer) - 2 or not self._fill_buffer():
                    break
            except RecursionError:
                raise self.build_error(ROW_TOO_DEEP_MESSAGE) from None
            except ValueError as error:
                error_position = getattr(error, "pos", self.position)
                # The value can continue in the next block only if a string is open or the error is at the buffer's end.
                is_truncated = "Unterminated" in str(error) or error_position >= len(self.buffer) - 16
                if is_truncated and len(self.buffer) - self.position > MAX_ROW_CHARS:
                    raise self.build_error(ROW_TOO_LARGE_MESSAGE) from None
                if not is_truncated or not self._fill_buffer():
                    self._advance_position(error_position)
                    raise self.build_error(_describe_syntax_error(error)) from None
        line = self.line
        source_text = self.buffer[self.position : end]
        self._advance_position(end)
        try:
            return Row(line, _validate_depth(value, source_text))
        except BadRowError as error:
            return Row(line, error)

    def build_error(self, message: str) -> UserError:
        return UserError(message, f"{self.name}:{self.line}")

    def _advance_position(self, position: int) -> None:
        self.line += self.buffer.count("\n", self.position, position)
        self.position = position

    def _fill_buffer(self) -> bool:
        """Discard the consumed text and append the next block. Return False at the end of the stream."""
        block = self.read_block()
        if block:
            self.discarded_char_count += self.position
            self.buffer = self.buffer[self.position :] + block
            self.position = 0
            if (index := find_decoding_error(self.buffer, self.options)) is not None:
                self._advance_position(index)
                raise self.build_error(describe_decoding_error(self.options))
        return bool(block)


def _validate_depth(value: RawRow, source_text: str) -> RawRow:
    if source_text.count("[") + source_text.count("{") > MAX_DEPTH and is_too_deep(value):
        raise BadRowError(ROW_TOO_DEEP_MESSAGE)
    return value


def _describe_syntax_error(error: ValueError) -> str:
    if isinstance(error, json.JSONDecodeError):
        reason = error.msg.removesuffix(" at").removesuffix(" starting").lower()
        return f"not valid JSON: {reason} at column {error.colno}, near {error.doc[error.pos :][:12]!a}."
    return "not valid JSON: a number has too many digits."
