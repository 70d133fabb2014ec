"""Converts a table's records to rows whose field names come from its header."""

from collections.abc import Iterable, Iterator
from itertools import chain, islice

from packtrain.data.readers.header import find_header, is_data_record
from packtrain.data.readers.python_repr import MESSAGE_PREFIXES, decode_messages
from packtrain.data.readers.rows import BadRowError, ReadOptions, Row, UntrainableRowError, normalize_key
from packtrain.errors import UserError

SAMPLE_RECORDS = 100

# A record's line number, and either its cells or the error from parsing them.
NumberedRecord = tuple[int, list[str] | BadRowError]


def build_rows(records: Iterable[NumberedRecord], name: str, options: ReadOptions) -> Iterator[Row]:
    """Yield a row for each record below the header. Records above it are counted as dropped."""
    records = iter(records)
    sample = list(islice(records, SAMPLE_RECORDS))
    header = list(options.column_names)
    header_index = -1
    if not header:
        sample_cells = [cells if isinstance(cells, list) else [] for _, cells in sample]
        if (found_index := find_header(sample_cells, options.configured_names)) is None:
            return
        header_index = found_index
        header = sample_cells[header_index]
        location = f"{name}:{sample[header_index][0]}"
        if not options.is_legacy and is_data_record(header, sample_cells[header_index + 1 :], options.configured_names):
            raise UserError(
                f"the table seems to have no header, as this line looks like data: {str(header)[:120]}. "
                "Add a header, or set column_names. If this is the header, name its columns in a field mapping.",
                location,
            )
        header = _validate_header(header, location)
        for (line, _), cells in zip(sample[:header_index], sample_cells, strict=False):
            if any(map(str.strip, cells)):
                yield Row(line, UntrainableRowError("above the header"))

    column_count = len(header)
    has_unnamed_column = "" in header
    for line, record in chain(sample[header_index + 1 :], records):
        if isinstance(record, BadRowError):
            yield Row(line, record)
        elif not any(map(str.strip, record)):
            continue
        elif record[:column_count] == header:
            yield Row(line, UntrainableRowError("a repeated header"))
        elif len(record) < column_count or any(record[column_count:]):
            yield Row(line, BadRowError(f"the row has {len(record)} cells, but the header has {column_count}."))
        else:
            row = dict(zip(header, record, strict=False))
            if has_unnamed_column:
                del row[""]
            for cell in record:
                if cell.startswith(MESSAGE_PREFIXES) and not options.is_legacy:
                    yield Row(line, decode_messages(row))
                    break
            else:
                yield Row(line, row)


def _validate_header(cells: list[str], location: str) -> list[str]:
    """Return `cells` without the trailing blank ones. Raise UserError if two have the same name."""
    names = [normalize_key(cell) for cell in cells if cell.strip()]
    if duplicate_names := [name for name in names if names.count(name) > 1]:
        raise UserError(f'the header has "{duplicate_names[0]}" twice. Rename one.', location)
    # A trailing delimiter adds no column, so a row with an unquoted delimiter is reported as having too many cells.
    return cells[: max(index + 1 for index, cell in enumerate(cells) if cell.strip())]
