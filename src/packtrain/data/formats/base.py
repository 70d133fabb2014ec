"""The interface of a row format, and the names under which formats are stored.

To add a format, give it a `FormatKind`, subclass `RowFormat` in this package, add its `type` to the table in
`registry.py`, and allow that `type` in `config.schema.data.FormatName`.
"""

from abc import ABC, abstractmethod
from enum import StrEnum
from typing import Any

from packtrain.data.formats.annotations import ParsedExample, PreferenceExample
from packtrain.data.readers.rows import RawRow

# The drop reasons that several modules give. They are stored as keys of `DatasetStats.drops_by_reason`.
EMPTY_QUESTION_REASON = "empty question"
EMPTY_ANSWER_REASON = "empty answer"
IDENTICAL_ANSWERS_REASON = "identical answers"
NOTHING_TO_TRAIN_REASON = "nothing to train"


class FormatKind(StrEnum):
    """How a format lays out its prompt, which inference must repeat. The values are stored, so they cannot change."""

    ALPACA = "alpaca"
    ALPACA_CHAT = "alpaca:chat"
    CHAT = "chat_template"
    FIELD_MAPPING = "field mapping"
    INPUT_OUTPUT = "input_output"
    PRETOKENIZED = "pre-tokenised"
    PROMPT_COMPLETION = "prompt_completion"
    RAW_TEXT = "completion"


class PreferenceLayout(StrEnum):
    """Whether a preference row has two answers, or one answer and its label. The values are stored."""

    PAIRS = "pairs"
    LABELED = "labelled"


class RowFormat(ABC):
    """Converts the rows of one dataset to text or token ids in which the trained parts are marked."""

    kind: FormatKind
    preference_layout: PreferenceLayout | None = None
    fields: tuple[str, ...]
    """The fields that the format reads."""
    optional_fields: tuple[str, ...] = ()
    """Further fields that the format reads, which no config key names."""
    expected_fields: tuple[str, ...] = ()
    """The fields that the config names and a row may lack. One that every row lacks is reported as misspelled."""

    @property
    def name(self) -> str:
        """The name that is stored in the data cache and in run.json. `get_format_kind` maps it back to `kind`."""
        return _build_stored_name(self.kind, self.preference_layout)

    @abstractmethod
    def parse_row(self, row: RawRow) -> ParsedExample | PreferenceExample:
        """Return the example in `row`.

        Raise BadRowError if the row is malformed, and UntrainableRowError if it is valid but has nothing to train on.
        """

    def get_notices(self) -> list[str]:
        """Return the lines to add to the data report. This is called after the last row has been parsed."""
        return []

    def get_metadata(self) -> dict[str, Any]:
        """Return the JSON values to store with the examples, such as the chat template for the saved model."""
        return {}


def _build_stored_name(kind: FormatKind, preference_layout: PreferenceLayout | None) -> str:
    return f"{kind}, {preference_layout}" if preference_layout else kind.value


_KIND_BY_NAME = {
    **{_build_stored_name(kind, layout): kind for kind in FormatKind for layout in (None, *PreferenceLayout)},
    "pretrain": FormatKind.RAW_TEXT,
}


def get_format_kind(name: str) -> FormatKind | None:
    """Return the kind for `name`, which is a stored `RowFormat.name` or a dataset's `type`, or None if it has none."""
    return _KIND_BY_NAME.get(name)
