"""Parses a YAML config, and keeps its syntax tree so that errors can give line numbers."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode
from ruamel.yaml.reader import ReaderError

from packtrain.config.schema.base import KeyPath
from packtrain.errors import UserError, get_first_line

MAX_BYTES = 256 * 1024
MAX_DEPTH = 32
_NULL_TAG = "tag:yaml.org,2002:null"


def create_yaml_parser() -> YAML:
    yaml = YAML(typ="safe", pure=True)
    yaml.max_depth = MAX_DEPTH
    return yaml


def read_yaml(path: Path) -> tuple[Mapping[str, Any], Node]:
    """Return the values of the YAML file at `path`, and the root node of its syntax tree."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UserError(f"cannot read the config: {error.strerror}.", str(path)) from None
    if len(content) > MAX_BYTES:
        raise UserError(f"the config exceeds the {MAX_BYTES // 1024} KiB limit. Is this a data file?", str(path))
    try:
        yaml = create_yaml_parser()
        # find_duplicate_keys reports the duplicates whose values differ.
        yaml.allow_duplicate_keys = True
        # Constructing the values modifies the tree, so line numbers come from a second copy.
        document = yaml.compose(content)
        root = create_yaml_parser().compose(content)
        _remove_superseded_nulls(document, set())
        _remove_superseded_nulls(root, set())
        values = yaml.constructor.construct_document(document) if document else None
    except (YAMLError, ValueError, KeyError) as error:
        # ruamel's full messages quote the file, which may contain a secret.
        mark = getattr(error, "problem_mark", None)
        problem = getattr(error, "problem", None) or get_first_line(error)
        if isinstance(error, ReaderError):
            line = content.count(b"\n", 0, error.position) + 1
            raise UserError("the config is not UTF-8 text. Save it as UTF-8.", f"{path}:{line}") from None
        raise UserError(f"not valid YAML: {problem}.", f"{path}:{mark.line + 1}" if mark else str(path)) from None
    if not isinstance(values, dict):
        raise UserError('the config should be a YAML mapping of "key: value" lines.', str(path))
    return values, root


def _remove_superseded_nulls(node: Node | None, visited: set[int]) -> None:
    """Remove each null entry whose key occurs again later in its mapping, because axolotl uses the last entry.

    `visited` holds the ids of the nodes that were already processed, as YAML aliases can form cycles.
    """
    if id(node) in visited or not isinstance(node, MappingNode | SequenceNode):
        return
    visited.add(id(node))
    if isinstance(node, MappingNode):
        last_values = {key.value: value for key, value in node.value if isinstance(key, ScalarNode)}
        node.value = [
            (key, value)
            for key, value in node.value
            if not (isinstance(key, ScalarNode) and value.tag == _NULL_TAG and last_values[key.value] is not value)
        ]
    for entry in node.value:
        _remove_superseded_nulls(entry[1] if isinstance(node, MappingNode) else entry, visited)


def find_duplicate_keys(node: Node | None, visited: set[int]) -> Iterator[tuple[int, str]]:
    """Yield the line number and an error message for each key that a mapping repeats with a different value."""
    if id(node) in visited or not isinstance(node, MappingNode | SequenceNode):
        return
    visited.add(id(node))
    first_values: dict[str, Node] = {}
    for entry in node.value:
        key, value = entry if isinstance(node, MappingNode) else (None, entry)
        if isinstance(key, ScalarNode) and not _is_equivalent_node(first_values.setdefault(key.value, value), value):
            yield key.start_mark.line + 1, f'not valid YAML: found duplicate key "{key.value}".'
        yield from find_duplicate_keys(value, visited)


def _is_equivalent_node(first: Node, second: Node) -> bool:
    """Return whether two nodes are equal scalars or equal collections of scalars, or are both null or false."""
    if not (isinstance(first, ScalarNode) and isinstance(second, ScalarNode)):
        return first is second or (type(first) is type(second) and _list_children(first) == _list_children(second))
    return first.value == second.value or {first.value.lower(), second.value.lower()} <= {"", "~", "null", "false"}


def _list_children(node: Node) -> list[str | Node]:
    """Return the text of each scalar in the collection `node`, and the node of each nested collection."""
    children = [child for pair in node.value for child in pair] if isinstance(node, MappingNode) else node.value
    return [child.value if isinstance(child, ScalarNode) else child for child in children]


def find_line(node: Node | None, path: KeyPath) -> int:
    """Return the 1-based line number of the deepest part of `path` that exists under `node`, or 0 if none does."""
    line = 0
    for part in path:
        if isinstance(node, MappingNode):
            key, node = next((pair for pair in node.value if pair[0].value == str(part)), (None, None))
        elif isinstance(node, SequenceNode) and part in range(len(node.value)):
            key = node = node.value[part]
        else:
            break
        if key:
            line = key.start_mark.line + 1
    return line
