"""Reads plain text, with one row per line, paragraph or file."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, groupby, islice
from typing import IO

from packtrain.data.partitions import DataPartition
from packtrain.data.readers.csv import DELIMITERS
from packtrain.data.readers.header import count_known_names
from packtrain.data.readers.json import parse_json
from packtrain.data.readers.rows import MAX_ROW_CHARS, ROW_TOO_LARGE_MESSAGE, BadRowError, ReadOptions, Row, read_lines
from packtrain.errors import UserError

_SAMPLE_LINES = 50
_MIN_PARAGRAPH_COUNT = 3
_MAX_MEAN_PARAGRAPH_LINES = 100
# Matches prefixes such as "Q:", "### Human:" and "<user>:".
_SPEAKER_LABEL = re.compile(r"\W{0,4}([^\W\d]{1,20})\d*\W{0,2}[:\uff1a]")


def read_text(stream: IO[bytes], name: str, options: ReadOptions) -> Iterator[Row]:
    """Yield a row for each `options.sample_by`. Without `ds_type: text`, a table or JSONL file is an error."""
    lines = read_lines(stream, name, options)
    sample = list(islice(lines, _SAMPLE_LINES))
    if not options.has_ds_type and not options.is_legacy:
        _reject_structured_text([line for line in sample if not line.isspace()], name)
    numbered_lines = enumerate(chain(sample, lines), 1)
    if options.sample_by == "document":
        yield from _join_lines(numbered_lines, name)
    elif options.sample_by == "paragraph":
        for _, paragraph in groupby(numbered_lines, key=lambda item: item[1].isspace()):
            yield from _join_lines(paragraph, name)
    else:
        for line_number, line in numbered_lines:
            if not line.isspace():
                yield Row(line_number, {"text": line.removesuffix("\n")})


def _join_lines(numbered_lines: Iterable[tuple[int, str]], name: str) -> Iterator[Row]:
    """Yield `numbered_lines` as one row, unless all are blank."""
    lines = []
    first_number = char_count = 0
    for number, line in numbered_lines:
        first_number = first_number or number
        char_count += len(line)
        if char_count > MAX_ROW_CHARS:
            raise UserError(f"{ROW_TOO_LARGE_MESSAGE} Or set sample_by: line.", f"{name}:{first_number}")
        lines.append(line)
    text = "".join(lines)
    if text.strip():
        yield Row(first_number, {"text": text.removesuffix("\n")})


def infer_sample_by(partitions: Iterable[DataPartition]) -> str:
    """Return the `sample_by` that keeps related lines in one row. `partitions` are text files with a row per line."""
    line_count = paragraph_count = continuation_count = previous_number = 0
    speaker_counts: Counter[str] = Counter()
    for line_number, value in chain.from_iterable(partition.iter_rows() for partition in partitions):
        # The line number restarts in each file, which counts neither as a paragraph nor as a continuation.
        if not line_count or line_number > previous_number + 1:
            paragraph_count += 1
        elif line_number == previous_number + 1:
            continuation_count += 1
        line_count += 1
        previous_number = line_number
        if isinstance(value, dict) and (match := _SPEAKER_LABEL.match(value["text"])):
            speaker_counts[match[1]] += 1
    has_paragraphs = (
        paragraph_count >= _MIN_PARAGRAPH_COUNT and line_count <= _MAX_MEAN_PARAGRAPH_LINES * paragraph_count
    )
    if has_paragraphs and 2 * continuation_count >= paragraph_count:
        return "paragraph"
    # A file is a dialogue if at least two speakers each have a quarter of its lines.
    frequent_speaker_count = sum(count > 1 and 4 * count >= line_count for count in speaker_counts.values())
    return "document" if frequent_speaker_count > 1 else "line"


def _reject_structured_text(lines: list[str], name: str) -> None:
    """Raise UserError if `lines`, the first non-blank lines of the file `name`, are JSONL or a table."""
    if not lines:
        return
    hint = "to read its fields, or ds_type: text to train on each line as it is."
    if _is_json_object(lines[0]):
        raise UserError(f"the lines are JSON objects. Set ds_type: json {hint}", name)
    has_header = any(_is_header(lines[0].split(delimiter)) for delimiter in DELIMITERS)
    tabbed_line_count = sum("\t" in line.strip() for line in lines)
    if has_header or tabbed_line_count > max(0.75 * len(lines), 1):
        table_type = "tab-separated" if "\t" in lines[0] or not has_header else "delimited"
        raise UserError(f"the file is a {table_type} table. Set ds_type: csv {hint}", name)


def _is_header(cells: list[str]) -> bool:
    known_count = count_known_names(cells)
    return known_count > 1 and known_count >= len(cells) / 2


def _is_json_object(line: str) -> bool:
    try:
        return isinstance(parse_json(line), dict)
    except BadRowError:
        return False
