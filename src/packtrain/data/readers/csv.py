"""Reads CSV and TSV. Cells are not converted to numbers."""

import csv
import re
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import IO

from packtrain.data.readers.header import (
    count_configured_names,
    count_known_names,
    find_header,
    has_padding,
    is_name_record,
)
from packtrain.data.readers.rows import MAX_ROW_CHARS, BadRowError, ReadOptions, Row, read_lines
from packtrain.data.readers.table import SAMPLE_RECORDS, NumberedRecord, build_rows
from packtrain.errors import UserError
from packtrain.utils.environment import increase_csv_field_limit

DELIMITERS = ",;\t|"
_QUOTING_SAMPLE_CHARS = 4 * 2**20
_LEADING_QUOTE = re.compile(r'(?<![^\t]) ?"')
_ESCAPED_CELL = re.compile(r'"[^"]*(""[^"]*)+"')


def read_csv(stream: IO[bytes], name: str, options: ReadOptions) -> Iterator[Row]:
    """Yield the rows of a delimited file. The delimiter is detected from its first SAMPLE_RECORDS lines."""
    increase_csv_field_limit(MAX_ROW_CHARS)
    lines = read_lines(stream, name, options)
    sample = list(islice(lines, SAMPLE_RECORDS))
    # `max` returns the first delimiter on a tie, which happens in a table with one column.
    delimiters = "\t" + DELIMITERS if ".tsv" in name.lower() else DELIMITERS
    delimiter = max(delimiters, key=lambda delimiter: _score_delimiter(sample, delimiter, options))
    header, _ = _parse_sample(sample, delimiter, options)
    is_padded = has_padding(header)
    if delimiter == "\t":
        return build_rows(_parse_tab_separated(chain(sample, lines), name, is_padded), name, options)
    return build_rows(_parse_quoted(chain(sample, lines), name, delimiter, is_padded), name, options)


def _parse_sample(lines: list[str], delimiter: str, options: ReadOptions) -> tuple[list[str], list[list[str]]]:
    """Parse `lines` with `delimiter`, and return the header and the non-empty records from the header onwards."""
    records: list[list[str]] = []
    with suppress(csv.Error):
        records.extend(csv.reader(lines, delimiter=delimiter))
    if options.column_names:
        return list(options.column_names), [record for record in records if record]
    index = find_header(records, options.configured_names)
    return ([], []) if index is None else (records[index], [record for record in records[index:] if record])


def _score_delimiter(lines: list[str], delimiter: str, options: ReadOptions) -> tuple[int, int, bool, float]:
    """Return a sort key that is highest for the delimiter that gives recognized names and equal record lengths."""
    header, records = _parse_sample(lines, delimiter, options)
    has_columns = len(header) > 1
    consistency = sum(len(record) == len(header) for record in records) / max(len(records), 1)
    names = [cell.strip(' "') for cell in header]
    return (
        count_configured_names(names, options.configured_names),
        count_known_names(names),
        has_columns and consistency > 0.5 and is_name_record(names),
        consistency if has_columns else 0,
    )


def _parse_quoted(
    lines: Iterable[str], name: str, delimiter: str, is_padded: bool, first_line: int = 1
) -> Iterator[NumberedRecord]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=is_padded, strict=True)
    line = first_line
    try:
        for cells in reader:
            if delimiter == "\t" and any("\t" in cell and "\n" in cell for cell in cells):
                yield line, BadRowError("a cell contains tabs and line breaks. Check it for an unmatched quote.")
            else:
                yield line, cells
            line = first_line + reader.line_num
    except csv.Error as error:
        raise UserError(
            f"not valid CSV: {error}. Check for an unmatched or unescaped quote.", f"{name}:{line}"
        ) from None


def _parse_tab_separated(lines: Iterator[str], name: str, is_padded: bool) -> Iterator[NumberedRecord]:
    """Yield the records of a TSV file, whether or not it quotes its cells.

    Spreadsheets quote TSV cells as in CSV. Most other programs do not, and then a quote is ordinary text. A sample that
    starts at the first cell with a leading quote decides which applies.
    """
    for first_line_number, line in enumerate(lines, 1):
        if '"' in line and _LEADING_QUOTE.search(line):
            break
        yield first_line_number, _split_at_tabs(line, is_padded)
    else:
        return
    sample = [line]
    sample_chars = 0
    while sample_chars < _QUOTING_SAMPLE_CHARS and (line := next(lines, "")):
        sample.append(line)
        sample_chars += len(line)
    if _has_valid_quoting(sample, is_complete=not line):
        yield from _parse_quoted(chain(sample, lines), name, "\t", is_padded, first_line_number)
        return
    for line_number, line in enumerate(chain(sample, lines), first_line_number):
        cells = _split_at_tabs(line, is_padded)
        if '""' in line and any(map(_ESCAPED_CELL.fullmatch, cells)):
            yield (
                line_number,
                BadRowError("this row quotes a cell as CSV does, but another row has an unmatched quote."),
            )
        else:
            yield line_number, cells


def _split_at_tabs(line: str, is_padded: bool) -> list[str]:
    cells = line.removesuffix("\n").split("\t")
    return [cell.lstrip(" ") for cell in cells] if is_padded else cells


def _has_valid_quoting(lines: list[str], is_complete: bool) -> bool:
    reader = csv.reader(lines, delimiter="\t", strict=True)
    try:
        deque(reader, maxlen=0)
    except csv.Error:
        # A sample that is not the whole file can end inside a quoted cell.
        return not is_complete and reader.line_num == len(lines)
    return True
