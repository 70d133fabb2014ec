"""Chooses the format keys of a starter config from all rows of its data, or lists the flags to choose from."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from packtrain.data.chat.messages import MESSAGE_FIELDS
from packtrain.data.detection.column_roles import COLUMN_KEYS, ColumnAssignment, build_mapping, infer_roles
from packtrain.data.detection.columns import ColumnProfile, profile_columns
from packtrain.data.detection.preference_format import has_preference_pair
from packtrain.data.detection.row_format import read_first_row
from packtrain.data.partitions import DataPartition
from packtrain.data.readers.field_names import ANSWER_ROLES, FieldRole, get_role
from packtrain.data.readers.rows import RawRow, normalize_key
from packtrain.errors import UserError

_MAX_LISTED_COLUMNS = 30


class StarterKeys(NamedTuple):
    """Config keys, grouped by level: the top level, the dataset entry and its field mapping."""

    config: dict[str, Any]
    dataset: dict[str, Any]
    mapping: dict[str, Any]


def choose_format_keys(
    partitions: Sequence[DataPartition], explicit_keys: StarterKeys, has_template: bool
) -> StarterKeys:
    """Return `explicit_keys` with the keys that select the rows' format. With `has_template`, prompts become chats."""
    row, _ = read_first_row(partitions, explicit_keys.config.get("max_bad_rows", 0))
    ignored_names = set(map(normalize_key, explicit_keys.dataset.get("ignored_fields", ())))
    columns = {
        normalize_key(column.name): column
        for column in profile_columns(_iter_row_values(partitions))
        if normalize_key(column.name) not in ignored_names
    }
    location = partitions[0].name if len(partitions) == 1 else explicit_keys.dataset["path"]
    for key, name in (explicit_keys.dataset | explicit_keys.mapping).items():
        is_column_key = key.startswith(("field", "text_column")) and key != "field_thinking"
        if columns and is_column_key and normalize_key(name) not in columns:
            raise UserError(f'--{key} is "{name}", but the columns are:\n{_format_columns(columns)}', location)

    if "type" in explicit_keys.dataset or explicit_keys.dataset.keys() & {"field", "text_column", "field_messages"}:
        name = "chat_template" if "field_messages" in explicit_keys.dataset else "completion"
        return explicit_keys._replace(dataset={"type": name} | explicit_keys.dataset)
    objective = explicit_keys.config.get("rl")
    if not objective and "field_output" not in explicit_keys.mapping:
        objective = _infer_objective(row, columns, explicit_keys, location)
    if objective:
        dataset = explicit_keys.dataset if explicit_keys.mapping else explicit_keys.dataset | {"type": "chat_template"}
        return StarterKeys(explicit_keys.config | {"rl": objective}, dataset, explicit_keys.mapping)
    if not explicit_keys.mapping.keys() & {"field_instruction", "field_output"}:
        keys = _infer_structured_format(columns, location) if isinstance(row, dict) else {"type": "chat_template"}
        if keys is not None:
            if explicit_keys.mapping:
                raise UserError(
                    f"--{next(iter(explicit_keys.mapping))} applies to a field mapping, not to these rows.", location
                )
            return explicit_keys._replace(dataset=explicit_keys.dataset | keys)
    return _choose_mapping(columns, explicit_keys, has_template, location)


def _iter_row_values(partitions: Sequence[DataPartition]) -> Iterator[object]:
    return (value for partition in partitions for _, value in partition.iter_rows())


def _infer_objective(
    row: RawRow, columns: Mapping[str, ColumnProfile], explicit_keys: StarterKeys, location: str
) -> str | None:
    """Return "dpo" for preference pairs, "kto" for completions with a boolean label, and otherwise None.

    Raise UserError if a binary label could be either a KTO label or unrelated metadata.
    """
    if (isinstance(row, dict) and has_preference_pair(row)) or "field_chosen" in explicit_keys.dataset:
        return "dpo"
    label = columns.get("label") or columns.get("kto_tag")
    answer_names = columns.keys() & {"completion", "output", "response", "completion_ids", *MESSAGE_FIELDS}
    if not (label and label.count) or label.is_nested:
        return None
    is_boolean = label.distinct_values <= {"true", "false"}
    if answer_names and is_boolean:
        return "kto"
    outputs = [name for name, column in columns.items() if column.count and get_role(name) in ANSWER_ROLES]
    if (answer_names or outputs) and (is_boolean or label.distinct_values <= {"0", "1", "0.0", "1.0"}):
        answer = columns[min(answer_names or outputs)]
        name = shlex.quote(answer.name)
        kto_flags = "--rl kto" if answer_names or len(outputs) == 1 else f"--rl kto --field_completion {name}"
        supervised_flag = f"--field_messages {name}" if answer.is_chat else f"--field_output {name}"
        raise UserError(
            f'"{label.name}" may be a KTO label of desirable answers. Nothing was written. Add one of:\n'
            f"  {kto_flags}\n  {supervised_flag}",
            location,
        )
    return None


def _infer_structured_format(columns: Mapping[str, ColumnProfile], location: str) -> dict[str, str] | None:
    """Return the dataset keys for tokens, segments or messages, or None if the columns hold none of them."""
    if "input_ids" in columns:
        return {}
    if "segments" in columns:
        return {"type": "input_output"}
    if {"prompt", "completion"} <= columns.keys() and columns["prompt"].is_chat:
        return {"type": "prompt_completion"}
    chat_columns = [
        column
        for name, column in columns.items()
        if (column.is_chat and get_role(name) is not FieldRole.HISTORY) or (name in MESSAGE_FIELDS and column.is_nested)
    ]
    if not chat_columns:
        return None
    output_columns = [column for name, column in columns.items() if column.count and get_role(name) is FieldRole.OUTPUT]
    if output_columns and len(chat_columns) == 1 and chat_columns[0].unanswered_chat_count > chat_columns[0].count / 2:
        raise UserError(
            f'"{chat_columns[0].name}" ends with a question, and "{output_columns[0].name}" would not be '
            "trained as its answer. "
            f"Append it to the messages, or pass --field_messages {shlex.quote(chat_columns[0].name)} to leave it out.",
            location,
        )
    if len(chat_columns) == 1 and normalize_key(chat_columns[0].name) in MESSAGE_FIELDS:
        return {"type": "chat_template"}
    if len(chat_columns) == 1 and not output_columns:
        return {"type": "chat_template", "field_messages": chat_columns[0].name}
    raise _build_ambiguity_error(columns, [{"field_messages": column.name} for column in chat_columns], location)


def _choose_mapping(
    columns: Mapping[str, ColumnProfile], explicit_keys: StarterKeys, has_template: bool, location: str
) -> StarterKeys:
    """Return `explicit_keys` with the `type` or the field mapping that reads the prompt and output columns."""
    explicit_assignment = {key: explicit_keys.mapping[key] for key in COLUMN_KEYS if key in explicit_keys.mapping}
    if "field_system" in explicit_keys.dataset:
        explicit_assignment["field_system"] = explicit_keys.dataset["field_system"]
    alternatives, is_certain = infer_roles(list(columns.values()), explicit_assignment)
    if not is_certain:
        raise _build_ambiguity_error(columns, alternatives, location)
    (assignment,) = alternatives
    if "field" in assignment:
        if explicit_keys.mapping:
            raise UserError(
                f"--{next(iter(explicit_keys.mapping))} needs a prompt and an output, but this is raw text.", location
            )
        keys = {} if assignment["field"] == "text" else assignment
        return explicit_keys._replace(dataset=explicit_keys.dataset | {"type": "completion"} | keys)
    if normalize_key(assignment["field_instruction"]) == normalize_key(assignment["field_output"]):
        name = shlex.quote(assignment["field_output"])
        raise UserError(f"{name} cannot be both the prompt and the output. For raw text, use --field {name}.", location)

    names = {key: normalize_key(name) for key, name in assignment.items()}
    has_history = any(column.count and get_role(name) is FieldRole.HISTORY for name, column in columns.items())
    if (
        not explicit_keys.mapping
        and not has_history
        and names == {"field_instruction": "prompt", "field_output": "completion"}
    ):
        return explicit_keys._replace(dataset=explicit_keys.dataset | {"type": "prompt_completion"})
    is_alpaca = all(name in (key.removeprefix("field_"), "response") for key, name in names.items())
    if is_alpaca and not explicit_keys.mapping and not has_template:
        return explicit_keys._replace(dataset=explicit_keys.dataset | {"type": "alpaca"})
    mapping = build_mapping(assignment, as_chat=explicit_keys.mapping.get("as_chat", has_template))
    if "format" in explicit_keys.mapping:
        mapping.pop("no_input_format", None)
    if explicit_keys.mapping.get("system_prompt") and not mapping.get("as_chat"):
        mapping.setdefault("system_format", "{system}\n\n")
    dataset = {key: value for key, value in explicit_keys.dataset.items() if key != "field_system"}
    return StarterKeys(explicit_keys.config, dataset, mapping | explicit_keys.mapping)


def _build_ambiguity_error(
    columns: Mapping[str, ColumnProfile], alternatives: list[ColumnAssignment], location: str
) -> UserError:
    flags = [
        " ".join(f"--{key} {shlex.quote(name)}" for key, name in assignment.items())
        + ("    (raw text, with no prompt)" if "field" in assignment else "")
        for assignment in alternatives
    ]
    lines = [
        "cannot tell which columns to train on, so nothing was written. The columns are:",
        _format_columns(columns),
        "Run init again with the flags that match this data, such as:",
        *(f"  {line}" for line in flags or ["--field_instruction COLUMN --field_output COLUMN"]),
    ]
    text_columns = [column for column in columns.values() if column.count and column.is_free_text]
    if len(text_columns) > 2:
        lines.append("For preference pairs, add --field_chosen COLUMN --field_rejected COLUMN.")
    if len(columns) > 3 or any(column.is_nested for column in columns.values()):
        lines.append("Each flag takes one column of text. Join several columns, a list or an object into text first.")
    if not any(map(get_role, columns)):
        lines.append("If these names are really the first row of data, add --column_names '[prompt, output]'.")
    return UserError("\n".join(lines), location)


def _format_columns(columns: Mapping[str, ColumnProfile]) -> str:
    listed_columns = list(columns.values())[:_MAX_LISTED_COLUMNS]
    return "\n".join(
        f"  {column.name[:60]!r}: " + (f"such as {column.example[:50]!r}" if column.count else "empty")
        for column in listed_columns
    )
