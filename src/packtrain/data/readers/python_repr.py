"""Parses the Python repr that `DataFrame.to_csv` and `Dataset.to_csv` write for a nested value."""

import ast
import re
from typing import Any

from packtrain.data.readers.rows import BadRowError, is_too_deep

MESSAGE_PREFIXES = ("[{'", "{'")
_ROLE_KEY_PATTERN = re.compile(r"'(role|from)': ")
# Matches a string literal, or the whitespace with which numpy separates the items of an array.
_STRING_OR_SEPARATOR_PATTERN = re.compile(r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")|(?<=[}\])])\s+(?=[{\[]|array\()""")


def parse_repr(text: str) -> object:
    """Return the lists, dicts and scalars that `text` describes. Nothing is executed."""
    source = _STRING_OR_SEPARATOR_PATTERN.sub(lambda match: match[1] or ",", text.strip())
    try:
        value = _convert_node(ast.parse(source, mode="eval").body)
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        raise BadRowError("not a complete Python literal. Save the data as JSONL.") from None
    if is_too_deep(value):
        raise BadRowError("a Python literal that is nested too deeply.")
    return value


def decode_messages(row: dict[str, Any]) -> dict[str, Any] | BadRowError:
    """Return `row` with the repr of each message or message list parsed, or the error for one that is malformed."""
    decoded = dict(row)
    for name, cell in row.items():
        if isinstance(cell, str) and cell.startswith(MESSAGE_PREFIXES) and _ROLE_KEY_PATTERN.search(cell):
            try:
                value = parse_repr(cell)
            except BadRowError as error:
                return BadRowError(f'"{name}" contains messages, but is {error}')
            if all(map(_is_message, value if isinstance(value, list) else [value])):
                decoded[name] = value
    return decoded


def _is_message(value: object) -> bool:
    if not isinstance(value, dict):
        return False
    return {"from", "value"} <= value.keys() or ("role" in value and bool({"content", "tool_calls"} & value.keys()))


def _convert_node(node: ast.expr) -> object:
    match node:
        case ast.List(elts=items) | ast.Tuple(elts=items):
            return [_convert_node(item) for item in items]
        case ast.Dict(keys=keys, values=values):
            return {ast.literal_eval(key or ""): _convert_node(value) for key, value in zip(keys, values, strict=True)}
        case ast.Call(func=ast.Name(id="array"), args=[items]):
            return _convert_node(items)
        case ast.Name(id="nan"):
            return None
    value = ast.literal_eval(node)
    # numpy abbreviates a long array with an ellipsis.
    if not isinstance(value, str | int | float | None):
        raise ValueError(value)
    return value
