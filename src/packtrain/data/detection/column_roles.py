"""Infers which columns are the prompt and the output, or lists the alternatives if that is ambiguous."""

from collections.abc import Mapping, Sequence
from itertools import permutations
from typing import Any, NamedTuple

from packtrain.data.detection.columns import ColumnProfile
from packtrain.data.formats.row_fields import HISTORY_FIELDS
from packtrain.data.readers.field_names import FieldRole, get_role
from packtrain.data.readers.rows import normalize_key

# Maps a config key, such as field_output, to a column name. The key `field` selects raw text.
ColumnAssignment = dict[str, str]

COLUMN_KEYS = ("field_system", "field_instruction", "field_input", "field_output")
# These fields need no assignment, because a format either reads them by default or rejects the row.
_IMPLICIT_FIELDS = (*HISTORY_FIELDS, "tools")
_MAX_ALTERNATIVES = 6
_MAX_PERMUTED_COLUMNS = 50
# A longer text beside a category is more likely a document of a corpus than an item to classify.
_MAX_CLASSIFIED_CHARS = 1000


class RoleInference(NamedTuple):
    alternatives: list[ColumnAssignment]
    """The possible assignments, in descending order of likelihood."""
    is_certain: bool


def infer_roles(columns: Sequence[ColumnProfile], explicit_assignment: Mapping[str, str]) -> RoleInference:
    """Assign `columns` to the keys that `explicit_assignment` leaves unset.

    The result is certain only if the columns' names determine it, and no column that could change a row's meaning is
    left unread.
    """
    classifier = _ColumnClassifier(columns, explicit_assignment)
    assignment = dict(explicit_assignment)
    if (
        "field_system" not in explicit_assignment
        and len(system_columns := classifier.find_columns(FieldRole.SYSTEM)) == 1
    ):
        classifier.assign_column(assignment, "field_system", system_columns)
    if "field_instruction" in explicit_assignment and "field_output" in explicit_assignment:
        # `input` is the default of field_input.
        input_columns = [column for column in classifier.unassigned if _has_name(column, "input")]
        classifier.assign_column(assignment, "field_input", input_columns)
        return RoleInference([assignment], is_certain=True)
    if not assignment and (text_column := classifier.find_raw_text()):
        return RoleInference([{"field": text_column.name}], is_certain=True)

    outputs = classifier.find_outputs()
    prompts = classifier.find_prompts()
    classifier.assign_column(assignment, "field_output", outputs)
    classifier.assign_column(assignment, "field_instruction", prompts)
    # If one of the two is known and a single column remains, that column is the other.
    remaining = [column for column in classifier.unassigned if not classifier.has_speaker_names(column)]
    if len(remaining) == 1 and classifier.roles[remaining[0].name] is None and remaining[0].is_free_text:
        if "field_output" in assignment:
            classifier.assign_column(assignment, "field_instruction", remaining)
        elif "field_instruction" in explicit_assignment or (
            len(prompts) == 1 and classifier.roles[prompts[0].name] is not FieldRole.CONTENT
        ):
            classifier.assign_column(assignment, "field_output", remaining)
    if "field_instruction" in assignment and "field_output" in assignment:
        classifier.assign_column(assignment, "field_input", classifier.find_contexts())
        unused_columns = [column for column in classifier.unassigned if classifier.can_change_meaning(column)]
        alternatives_with_input = [
            assignment | {"field_input": column.name}
            for column in unused_columns
            if "field_input" not in assignment and not column.is_nested and column.is_free_text
        ]
        alternatives = [assignment, *alternatives_with_input][:_MAX_ALTERNATIVES]
        return RoleInference(alternatives, is_certain=not unused_columns)
    return RoleInference(classifier.list_alternatives(assignment, prompts, outputs), is_certain=False)


def build_mapping(assignment: ColumnAssignment, as_chat: bool) -> dict[str, Any]:
    """Return the keys of a field mapping for `assignment`, with a prompt format."""
    mapping: dict[str, Any] = {key: assignment[key] for key in COLUMN_KEYS if key in assignment}
    suffix = "" if as_chat else "\n"
    if context_name := assignment.get("field_input"):
        # Alpaca's input follows its instruction. A document or schema comes first, as a prefix to share.
        follows_instruction = normalize_key(context_name) == "input" or get_role(context_name) is FieldRole.OPTION
        mapping["format"] = ("{instruction}\n\n{input}" if follows_instruction else "{input}\n\n{instruction}") + suffix
        mapping["no_input_format"] = "{instruction}" + suffix
    elif not as_chat:
        mapping["format"] = "{instruction}\n"
    if as_chat:
        mapping["as_chat"] = True
    elif "field_system" in assignment:
        mapping["system_format"] = "{system}\n\n"
    return mapping


def _has_name(column: ColumnProfile, *names: str) -> bool:
    return normalize_key(column.name) in names


class _ColumnClassifier:
    """Holds the role of each column, and the non-empty columns that are not yet assigned to a key."""

    def __init__(self, columns: Sequence[ColumnProfile], explicit_assignment: Mapping[str, str]) -> None:
        names = {normalize_key(column.name) for column in columns}
        self.roles = {column.name: _get_column_role(column, names) for column in columns}
        for column in columns:
            embedded = [other for other in columns if normalize_key(other.name) in (column.embedded_names or ())]
            roles = {get_role(other.name) for other in embedded if other.count}
            has_prompt = roles & {FieldRole.PROMPT, FieldRole.CONTENT, FieldRole.USER}
            has_output = roles & {FieldRole.OUTPUT, FieldRole.ASSISTANT, FieldRole.LABEL}
            if has_prompt and has_output:
                # The column is the whole example, already rendered. As a prompt or a context it would leak the output.
                self.roles[column.name] = FieldRole.METADATA if _has_name(column, "text") else None
        assigned_names = set(map(normalize_key, explicit_assignment.values()))
        self.has_empty_output = any(
            not column.count and self.roles[column.name] is FieldRole.OUTPUT for column in columns
        )
        self.unassigned = [
            column
            for column in columns
            if column.count
            and normalize_key(column.name) not in (*assigned_names, *_IMPLICIT_FIELDS)
            and self.roles[column.name] is not FieldRole.METADATA
        ]
        self.has_free_text = any(column.count and column.is_free_text for column in columns)
        self.empty_columns = [column for column in columns if not column.count]

    def find_columns(self, *roles: FieldRole) -> list[ColumnProfile]:
        return [column for column in self.unassigned if self.roles[column.name] in roles]

    def assign_column(self, assignment: ColumnAssignment, key: str, candidates: Sequence[ColumnProfile]) -> None:
        """Set `key` if it is unset and there is exactly one candidate."""
        if key not in assignment and len(candidates) == 1 and not candidates[0].is_nested:
            assignment[key] = candidates[0].name
            self.unassigned.remove(candidates[0])

    def find_raw_text(self) -> ColumnProfile | None:
        """Return the only column with content, unless its name or an empty column implies a missing counterpart."""
        columns = [column for column in self.unassigned if not _has_name(column, "title")] or self.unassigned
        if (
            len(columns) != 1
            or columns[0].is_nested
            or (len(self.unassigned) > 1 and not _has_name(columns[0], "text"))
        ):
            return None
        role = self.roles[columns[0].name]
        if any(self.roles[column.name] is not FieldRole.METADATA for column in self.empty_columns):
            return columns[0] if _has_name(columns[0], "text") and not self.has_empty_output else None
        if role is None or len(self.roles) == 1:
            return columns[0] if columns[0].is_free_text or role is FieldRole.CONTENT else None
        return columns[0] if role in (FieldRole.CONTENT, FieldRole.CONTEXT) else None

    def find_outputs(self) -> list[ColumnProfile]:
        """Return the candidates for field_output: outputs, or else assistant replies, labels or categories."""
        outputs = self.find_columns(FieldRole.OUTPUT) or [
            column for column in self.find_columns(FieldRole.ASSISTANT) if not self.has_speaker_names(column)
        ]
        if outputs or self.has_empty_output:
            return outputs
        labels = self.find_columns(FieldRole.LABEL)
        # Of a pair such as label and label_text, the one with the class names is preferred.
        if len(labels) == 2 and all(normalize_key(column.name).startswith("label") for column in labels):
            labels = [column for column in labels if not column.is_numeric] or labels
        if labels or any(column.char_count > _MAX_CLASSIFIED_CHARS * column.count for column in self.unassigned):
            return labels
        return [column for column in self.find_columns(FieldRole.CATEGORY) if not column.is_constant_tag]

    def find_prompts(self) -> list[ColumnProfile]:
        """Return the candidates for field_instruction, from the most specific role that has any."""
        speakers = [column for column in self.find_columns(FieldRole.USER) if not self.has_speaker_names(column)]
        return (
            self.find_columns(FieldRole.PROMPT)
            or speakers
            or self.find_columns(FieldRole.CONTENT)
            or self.find_contexts()
        )

    def find_contexts(self) -> list[ColumnProfile]:
        return [
            column
            for column in self.find_columns(FieldRole.CONTEXT, FieldRole.CONTENT)
            if not self._is_context_tag(column)
        ]

    def can_change_meaning(self, column: ColumnProfile) -> bool:
        """Return whether leaving `column` unused could change what a row means."""
        role = self.roles[column.name]
        if role in (FieldRole.LABEL, FieldRole.CATEGORY, FieldRole.NOTE) or self._is_context_tag(column):
            return False
        if role in (None, FieldRole.USER, FieldRole.ASSISTANT):
            return column.is_free_text or column.list_count > 0 or _has_name(column, "a", "b")
        return True

    def list_alternatives(
        self, assignment: ColumnAssignment, prompts: Sequence[ColumnProfile], outputs: Sequence[ColumnProfile]
    ) -> list[ColumnAssignment]:
        """Return the likely ways to complete `assignment`, preferring the columns in `prompts` and `outputs`."""
        scalar_columns = [column for column in self.unassigned if not column.is_nested]
        candidates = {"field_instruction": prompts, "field_output": outputs}
        keys = [key for key in candidates if key not in assignment]

        def rank_choice(choice: tuple[ColumnProfile, ...]) -> tuple[int, bool]:
            named_count = sum(column in candidates[key] for key, column in zip(keys, choice, strict=True))
            return -named_count, not choice[0].is_free_text

        choices = sorted(permutations(scalar_columns[:_MAX_PERMUTED_COLUMNS], len(keys)), key=rank_choice)[
            :_MAX_ALTERNATIVES
        ]
        alternatives = [
            assignment | {key: column.name for key, column in zip(keys, choice, strict=True)} for choice in choices
        ]
        if "field_output" in assignment:
            return alternatives or [{"field": assignment["field_output"]}]
        # The last alternative is raw text, from the prompt or else from the longest column.
        if "field_instruction" in assignment:
            alternatives.append({"field": assignment["field_instruction"]})
        elif scalar_columns:
            alternatives.append({"field": max(scalar_columns, key=lambda column: column.char_count).name})
        return alternatives

    def _is_context_tag(self, column: ColumnProfile) -> bool:
        return self.roles[column.name] is FieldRole.CONTEXT and column.is_constant_tag

    def has_speaker_names(self, column: ColumnProfile) -> bool:
        """Return whether a column such as `customer` contains the names of speakers and not their messages."""
        if self.roles[column.name] not in (FieldRole.USER, FieldRole.ASSISTANT) or column.is_free_text:
            return False
        if _has_name(column, "customer", "client", "patient", "agent", "doctor") and not self.has_free_text:
            return True
        has_other_text = any(other.is_free_text for other in self.unassigned if self.roles[other.name] is None)
        return has_other_text or bool(self.find_columns(FieldRole.PROMPT, FieldRole.CONTENT))


def _get_column_role(column: ColumnProfile, names: set[str]) -> FieldRole | None:
    """Return the role that the column's name gives it, unless its values contradict that."""
    role = get_role(column.name)
    if {"q", "a"} <= names and "b" not in names and _has_name(column, "q", "a"):
        return FieldRole.PROMPT if _has_name(column, "q") else FieldRole.OUTPUT
    if not column.count:
        return FieldRole.METADATA if role is FieldRole.SOURCE else role
    if role is FieldRole.SOURCE or _has_name(column, "src"):
        has_target = not names.isdisjoint(("target", "tgt"))
        has_prompt = any(get_role(name) in (FieldRole.PROMPT, FieldRole.CONTENT) for name in names - {"src"})
        if has_target and not has_prompt and not column.is_reference and (column.is_free_text or column.is_unique):
            return FieldRole.CONTENT
        if has_target and column.is_free_text:
            return None
        role = FieldRole.METADATA
    if role is FieldRole.METADATA and column.is_free_text and not _has_name(column, "meta", "metadata"):
        return FieldRole.NOTE
    if (
        role in (None, FieldRole.USER, FieldRole.ASSISTANT, FieldRole.CONTENT, FieldRole.CONTEXT)
        and column.is_reference
    ):
        # An input or a reply can be a number. Any other column of unique numbers is an index.
        is_turn = _has_name(column, "input", "text") or (role is FieldRole.ASSISTANT and column.is_numeric)
        return role if is_turn else FieldRole.METADATA
    return role
