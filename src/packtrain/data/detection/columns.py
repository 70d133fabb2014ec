"""Computes statistics of the values in each column of a dataset."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from packtrain.data.chat.messages import is_chat
from packtrain.data.readers.rows import normalize_key

_MAX_COLUMNS = 1000
_MAX_DISTINCT_VALUES = 1000
_MAX_STORED_CHARS = 100
_MAX_REFERENCE_CHARS = 500
_COMPARED_ROWS = 100
_FIRST_CJK_CHAR = "\u2e80"
# A column is free text if its mean value reaches either length.
_MIN_TEXT_WORDS = 3.5
_MIN_TEXT_CHARS = 40
_NUMBER = re.compile(r"[-+]?\d+([.,]\d+)?")
# Matches a date or time, a URL, an email address, a file name, or a code such as a UUID or TCK-0042.
_REFERENCE = re.compile(
    r"\d{1,4}[-/. ](\d\d?|[A-Za-z]{3,9})[-/. ]\d{1,4}([T ][\d:.]+ ?[\w+:-]*)?|\d\d?:\d\d(:\d\d)?"
    r"|(\w+://|www\.)\S+|\S+@\S+\.\w+|\S+\.(pdf|txt|md|html?|docx?|csv|jsonl?|png|jpe?g)|(?=\S*\d)[\w#:-]+",
    re.ASCII,
)


@dataclass
class ColumnProfile:
    """The statistics of one column. Every count covers only the non-empty values."""

    name: str
    count: int = 0
    char_count: int = 0
    word_count: int = 0
    number_count: int = 0
    reference_count: int = 0
    chat_count: int = 0
    unanswered_chat_count: int = 0
    list_count: int = 0
    object_count: int = 0
    distinct_values: set[str] = field(default_factory=set)
    """At most `_MAX_DISTINCT_VALUES` values, case-folded and truncated."""
    example: str = ""
    embedded_names: set[str] | None = None
    """The columns whose text is a substring of this column's text in each of the first `_COMPARED_ROWS` rows."""

    def add_value(self, value: object) -> None:
        if value in (None, [], {}) or (isinstance(value, str) and not value.strip()):
            return
        self.count += 1
        self.example = self.example or str(value)[:_MAX_STORED_CHARS]
        if isinstance(value, dict):
            self.object_count += 1
            return
        if isinstance(value, list):
            self.list_count += 1
            if _get_message_role(value[0]):
                self.chat_count += 1
                if _get_message_role(value[-1]) in ("user", "human"):
                    self.unanswered_chat_count += 1
            return
        text = str(value).strip()
        self.char_count += len(text)
        if text[0] < _FIRST_CJK_CHAR:
            self.word_count += text.count(" ") + 1
        else:
            # A Chinese or Japanese word has about two characters, and no space follows it.
            self.word_count += max(len(text) // 2, 1)
        if len(self.distinct_values) < _MAX_DISTINCT_VALUES:
            self.distinct_values.add(text[:_MAX_STORED_CHARS].casefold())
        if text[0] == "[" and is_chat(text):
            self.chat_count += 1
        elif _NUMBER.fullmatch(text):
            self.number_count += 1
        elif len(text) <= _MAX_REFERENCE_CHARS and _REFERENCE.fullmatch(text):
            self.reference_count += 1

    @property
    def is_chat(self) -> bool:
        return self.chat_count > self.count / 2

    @property
    def is_nested(self) -> bool:
        return self.list_count + self.object_count + self.chat_count > self.count / 2

    @property
    def is_numeric(self) -> bool:
        return self.number_count == self.count

    @property
    def is_unique(self) -> bool:
        return len(self.distinct_values) == min(self.count, _MAX_DISTINCT_VALUES)

    @property
    def is_reference(self) -> bool:
        """Whether the column contains identifiers, dates or URLs."""
        is_index = self.is_unique and self.is_numeric and all(map(str.isdecimal, self.distinct_values))
        return is_index or self.reference_count >= 0.8 * self.count

    @property
    def is_free_text(self) -> bool:
        is_long = self.word_count >= _MIN_TEXT_WORDS * self.count or self.char_count >= _MIN_TEXT_CHARS * self.count
        return is_long and not self.is_reference and not self.is_nested

    @property
    def is_constant_tag(self) -> bool:
        """Whether every row has the same short value, such as the dataset's name."""
        return self.count > 1 and len(self.distinct_values) == 1 and self.char_count <= _MIN_TEXT_CHARS * self.count


def profile_columns(rows: Iterable[object]) -> list[ColumnProfile]:
    """Return a profile for each field of any row, in order of appearance. Rows that are not objects are skipped."""
    columns: dict[str, ColumnProfile] = {}
    for index, row in enumerate(rows):
        if isinstance(row, dict):
            for name, value in row.items():
                key = normalize_key(name)
                if key not in columns and len(columns) < _MAX_COLUMNS:
                    columns[key] = ColumnProfile(str(name).strip())
                if key in columns:
                    columns[key].add_value(value)
            if index < _COMPARED_ROWS:
                _update_embedded_names(row, columns)
    return list(columns.values())


def _update_embedded_names(row: Mapping[str, object], columns: dict[str, ColumnProfile]) -> None:
    texts = {normalize_key(name): str(value).strip() for name, value in row.items() if isinstance(value, str | int)}
    for key in texts.keys() & columns.keys():
        column = columns[key]
        candidates = texts.keys() - {key} if column.embedded_names is None else column.embedded_names
        column.embedded_names = {
            other for other in candidates if (text := texts.get(other, "")) in texts[key] and text != texts[key]
        }


def _get_message_role(value: object) -> str | None:
    items = value.items() if isinstance(value, dict) else ()
    return next((normalize_key(role) for key, role in items if normalize_key(key) in ("role", "from")), None)
