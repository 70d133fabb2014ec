"""Selects a dataset's row format from its `type`, or else from its first row."""

import json
from collections.abc import Sequence
from itertools import islice
from typing import Any

from packtrain.config.schema.data import DatasetConfig, FieldMapping
from packtrain.config.schema.root import Config
from packtrain.data.chat.messages import MESSAGE_FIELDS
from packtrain.data.detection.column_roles import build_mapping, infer_roles
from packtrain.data.detection.columns import profile_columns
from packtrain.data.detection.preference_format import choose_preference_format, is_preference_row
from packtrain.data.formats.base import RowFormat
from packtrain.data.formats.chat_variants import detect_assistant_text_format
from packtrain.data.formats.registry import create_format
from packtrain.data.partitions import DataPartition
from packtrain.data.readers.rows import BadRowError, RawRow, has_field, normalize_key
from packtrain.data.tokenization.tokenizer import ModelTokenizer
from packtrain.errors import UserError

_OUTPUT_NAMES = ("output", "response", "answer", "summary", "target", "completion")
_LABEL_NAMES = ("label", "labels", "intent", "sentiment", "class", "emotion")
_CONTEXT_NAMES = ("context", "schema", "passage", "document")
_COMPARED_ROWS = 200
_MAX_TAG_CHARS = 40


class UnknownFormatError(UserError):
    """No built-in format matches the rows, so they need a field mapping."""


def choose_format(
    config: Config, dataset: DatasetConfig, partitions: Sequence[DataPartition], tokenizer: ModelTokenizer
) -> tuple[RowFormat, list[str]]:
    """Return the row format of `dataset`, and the notices to report about that choice."""
    row, location = read_first_row(partitions, config.max_bad_rows)
    if config.rl:
        return choose_preference_format(config, dataset, row, location, tokenizer)
    dataset_type = dataset.type or _detect_or_inherit_type(
        _remove_constant_context(row, partitions), config, dataset, partitions, location
    )
    row_format: RowFormat
    if dataset_type in ("chat_template", "completion", "pretrain") and (
        text_format := detect_assistant_text_format(config, dataset, partitions)
    ):
        row_format = text_format
        dataset_type = "completion"
    else:
        row_format = create_format(dataset_type, config, dataset, tokenizer, row)

    if dataset.type or dataset_type == "input_ids":
        return row_format, []
    type_description = "the training data's" if isinstance(dataset_type, FieldMapping) else dataset_type
    return row_format, [f"no type is set; the rows look like {type_description}"]


def read_first_row(partitions: Sequence[DataPartition], max_bad_rows: int) -> tuple[RawRow, str]:
    """Return the first readable row and its location. At most `max_bad_rows` malformed rows may precede it."""
    bad_row_count = 0
    for partition in partitions:
        for line, value in partition.iter_rows():
            if not isinstance(value, Exception):
                return value, f"{partition.name}:{line}"
            if isinstance(value, BadRowError):
                bad_row_count += 1
                if bad_row_count > max_bad_rows:
                    raise UserError(str(value), f"{partition.name}:{line}")
    raise UserError("there are no rows.", partitions[0].name)


def get_inherited_mapping(config: Config, dataset: DatasetConfig) -> FieldMapping | None:
    """Return the first training dataset's field mapping if `dataset` is a test dataset without a `type`."""
    mapping = config.training_datasets[0].type
    can_inherit = not dataset.type and dataset in config.test_datasets
    return mapping if can_inherit and isinstance(mapping, FieldMapping) else None


def _detect_or_inherit_type(
    row: RawRow, config: Config, dataset: DatasetConfig, partitions: Sequence[DataPartition], location: str
) -> str | FieldMapping:
    """Return the type that `row` matches, or the inherited field mapping if `row` has that mapping's fields.

    A built-in type takes precedence, unless the mapping sets `as_chat`.
    """
    mapping = get_inherited_mapping(config, dataset)
    if not (
        mapping
        and isinstance(row, dict)
        and has_field(row, mapping.field_instruction)
        and has_field(row, mapping.field_output)
    ):
        return _detect_type(row, config, dataset, partitions, location)
    if mapping.as_chat:
        return mapping
    try:
        return _detect_type(row, config, dataset, partitions, location)
    except UnknownFormatError:
        return mapping


def _sample_rows(partitions: Sequence[DataPartition]) -> list[dict[str, Any]]:
    return [value for _, value in islice(partitions[0].iter_rows(), _COMPARED_ROWS) if isinstance(value, dict)]


def _remove_constant_context(row: RawRow, partitions: Sequence[DataPartition]) -> RawRow:
    """Return `row` without any context field that has the same short value in every sampled row.

    Such a value is a tag, such as the dataset's name, and is not part of the prompt.
    """
    if not isinstance(row, dict) or not has_field(row, *_CONTEXT_NAMES):
        return row
    rows = _sample_rows(partitions)
    return {
        key: value
        for key, value in row.items()
        if normalize_key(key) not in _CONTEXT_NAMES
        or len(rows) < 2
        or len(str(value)) > _MAX_TAG_CHARS
        or any(other_row.get(key) != value for other_row in rows)
    }


def _detect_type(
    row: RawRow, config: Config, dataset: DatasetConfig, partitions: Sequence[DataPartition], location: str
) -> str:
    """Return the one built-in `type` that matches `row`. Raise UserError if none or several do."""
    if isinstance(row, list):
        return "chat_template"
    if not isinstance(row, dict):
        raise UserError('a row should be an object with fields, such as {"text": ...}.', location)
    if has_field(row, "input_ids"):
        return "input_ids"
    if dataset.field or dataset.text_column or dataset.field_messages:
        return "chat_template" if dataset.field_messages else "completion"
    if is_preference_row(row):
        raise UserError("the rows look like preference data. Set rl, or type to train on them without it.", location)
    is_match_by_type = {
        "chat_template": has_field(row, *MESSAGE_FIELDS),
        "input_output": has_field(row, "segments"),
        "alpaca": has_field(row, "instruction") and has_field(row, "output", "response"),
        "prompt_completion": has_field(row, "prompt") and has_field(row, "completion"),
        "completion": has_field(row, "text"),
    }
    matches = [name for name, is_match in is_match_by_type.items() if is_match]
    # A conflicting field is part of the task, but the matching format would ignore it.
    label_names = () if config.has_legacy_rows else _LABEL_NAMES
    conflicting_fields = {"alpaca": _CONTEXT_NAMES, "completion": _OUTPUT_NAMES + label_names}
    if len(matches) == 1 and not has_field(row, *conflicting_fields.get(matches[0], ())):
        return matches[0]
    if len(matches) > 1:
        options = "\n".join(f"    type: {name}" for name in matches)
        raise UserError(f"the rows match several formats. Set one of these on the dataset:\n{options}", location)

    field_list = ", ".join(map(str, row))[:200]
    hint = _suggest_mapping(_sample_rows(partitions) or [row])
    if matches:
        hint += f"\nTo ignore the other fields, set type: {matches[0]}."
    raise UnknownFormatError(f"no format has the fields {field_list}. {hint}", location)


def _suggest_mapping(rows: Sequence[dict[str, Any]]) -> str:
    """Return a hint that contains the YAML of the most likely field mapping for `rows`."""
    alternatives, _ = infer_roles(profile_columns(rows), {})
    assignment = alternatives[0] if alternatives else {"field_instruction": "FIELD", "field_output": "FIELD"}
    if "field" in assignment:
        return f"For raw text, set:\n    type: completion\n    field: {json.dumps(assignment['field'][:60])}"
    mapping = build_mapping(assignment, as_chat=False)
    entries = "".join(f"\n      {key}: {json.dumps(value[:60])}" for key, value in mapping.items())
    return f"Set a field mapping that names the prompt and the output, such as:\n    type:{entries}"
