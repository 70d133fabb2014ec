"""Finds a table's header among its first records."""

import re
from collections.abc import Collection, Sequence

from packtrain.data.readers.field_names import is_known_name
from packtrain.data.readers.rows import normalize_key

_MAX_PREAMBLE_RECORDS = 20
_MAX_NAME_CHARS = 48
_MAX_NAME_WORDS = 5
# Matches a number, a date, a URL, structured text or a sentence.
_DATA_VALUE_PATTERN = re.compile(r"^[\W\d]+$|\d{4}\W\d\d\W\d\d|://|^[\[{]|\n|[?!\uff1f\uff01\u3002]$|\s\S+\s\S+\.$")

Record = Sequence[str]


def find_header(records: Sequence[Record], configured_names: Collection[str]) -> int | None:
    """Return the index of the header in `records`, or None if every record is blank.

    The default is the first record that has a value in every used column, so a title or a row of group names above it
    is skipped. A later record is chosen only if it has more of `configured_names`, has more well-known names, or
    follows a blank record.
    """
    nonempty_indices = [index for index, record in enumerate(records) if _get_nonempty_cells(record)]
    if not nonempty_indices:
        return None
    column_counts = [0] * max(map(len, records))
    for index in nonempty_indices:
        for column, cell in enumerate(records[index]):
            if cell.strip():
                column_counts[column] += 1
    # A column is used if most records fill it. Column 0 is exempt, because pandas gives its index column no name.
    used_columns = [
        column for column, count in enumerate(column_counts) if column and 2 * count > len(nonempty_indices)
    ]
    candidate_indices = nonempty_indices[:_MAX_PREAMBLE_RECORDS]
    complete_indices = [
        index for index in candidate_indices if all(_get_cell(records[index], column) for column in used_columns)
    ]
    first_index = (complete_indices or candidate_indices)[0]

    best_index = max(
        [first_index, *candidate_indices], key=lambda index: count_configured_names(records[index], configured_names)
    )
    if count_configured_names(records[best_index], configured_names):
        return best_index
    first_is_name_record = is_name_record(records[first_index])
    first_known_count = count_known_names(records[first_index])
    for index in candidate_indices:
        record = records[index]
        known_count = count_known_names(record)
        if known_count <= first_known_count:
            continue
        if known_count == len(_get_nonempty_cells(record)) and (
            index in complete_indices or known_count > 1 or not first_is_name_record
        ):
            return index
        if known_count > 1 and not first_known_count and is_name_record(record):
            return index
    # A title that contains a comma splits into cells, but has a space after the comma.
    following_records = records[first_index + 1 : first_index + 3]
    first_is_title = has_padding(records[first_index]) and not any(map(has_padding, following_records))
    if not first_is_name_record or first_is_title:
        # Find the first record that follows a blank record.
        second_block_index = next(
            (index for index in candidate_indices if index > first_index and index - 1 not in nonempty_indices), None
        )
        if (
            second_block_index in complete_indices
            and second_block_index + 1 in nonempty_indices
            and is_name_record(records[second_block_index])
        ):
            return second_block_index
    return first_index


def is_data_record(header: Record, records: Sequence[Record], configured_names: Collection[str]) -> bool:
    """Return whether `header` is data like the `records` below it, which means that the table has no header."""
    if count_configured_names(header, configured_names):
        return False
    rows = [record for record in records if record != header]
    repeated_cells = [
        cell
        for column, cell in enumerate(header)
        if cell.strip() and any(_get_cell(row, column) == cell.strip() for row in rows)
    ]
    if is_name_record(header):
        return bool(repeated_cells) and count_known_names(header) == count_known_names(repeated_cells)
    return count_known_names(header) - count_known_names(repeated_cells) < 2


def is_name_record(record: Record) -> bool:
    """Return whether every cell could be a column's name."""
    return all(
        len(cell) <= _MAX_NAME_CHARS and len(cell.split()) <= _MAX_NAME_WORDS and not _DATA_VALUE_PATTERN.search(cell)
        for cell in _get_nonempty_cells(record)
    )


def has_padding(record: Record) -> bool:
    """Return whether a space follows each delimiter."""
    return len(record) > 1 and all(cell.startswith(" ") for cell in record[1:])


def count_known_names(record: Record) -> int:
    return sum(len(cell) <= _MAX_NAME_CHARS and is_known_name(cell) for cell in record)


def count_configured_names(record: Record, configured_names: Collection[str]) -> int:
    return sum(normalize_key(cell) in configured_names for cell in record)


def _get_nonempty_cells(record: Record) -> list[str]:
    return [cell.strip() for cell in record if cell.strip()]


def _get_cell(record: Record, column: int) -> str:
    return record[column].strip() if column < len(record) else ""
