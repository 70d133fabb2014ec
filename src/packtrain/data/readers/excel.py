"""Reads one worksheet of an Excel workbook."""

from collections.abc import Iterator
from typing import IO, TYPE_CHECKING, Any

from packtrain.data.readers.rows import InvalidCell, ReadOptions, Row
from packtrain.data.readers.table import build_rows
from packtrain.errors import UserError, get_first_line

if TYPE_CHECKING:
    from python_calamine import CalamineSheet, CalamineWorkbook


def read_excel(stream: IO[bytes], name: str, options: ReadOptions) -> Iterator[Row]:
    """Read the sheet `options.sheet_name`, or else the only visible sheet that has cells."""
    from python_calamine import CalamineError, CalamineWorkbook, CellError

    try:
        with CalamineWorkbook.from_filelike(stream) as workbook:
            sheet = _select_sheet(workbook, name, options.sheet_name)
            values: list[list[Any]] = sheet.to_python(preserve_errors=True)
    except CalamineError as error:
        raise UserError(f"cannot read the workbook: {get_first_line(error)}", name) from None
    row_offset, column_offset = sheet.start or (0, 0)
    records = [
        [InvalidCell(value.value) if isinstance(value, CellError) else _format_cell(value) for value in row]
        for row in values
    ]
    # A cell that is merged over several rows is stored only in the first, and applies to each.
    for (first_row, column), (last_row, _) in sheet.merged_cell_ranges:
        first_index = first_row - row_offset
        column_index = column - column_offset
        if 0 <= first_index < len(records) and 0 <= column_index < sheet.width:
            for record in records[first_index + 1 : last_row - row_offset + 1]:
                record[column_index] = records[first_index][column_index]
    return build_rows(enumerate(records, row_offset + 1), name, options)


def _select_sheet(workbook: "CalamineWorkbook", name: str, sheet_name: str | None) -> "CalamineSheet":
    from python_calamine import SheetTypeEnum, SheetVisibleEnum

    if sheet_name:
        if sheet_name not in workbook.sheet_names:
            raise UserError(
                f'sheet_name is "{sheet_name}", but the sheets are: {", ".join(workbook.sheet_names)}.', name
            )
        return workbook.get_sheet_by_name(sheet_name)
    visible_sheets = (
        workbook.get_sheet_by_name(metadata.name)
        for metadata in workbook.sheets_metadata
        if metadata.typ == SheetTypeEnum.WorkSheet and metadata.visible == SheetVisibleEnum.Visible
    )
    sheets = [sheet for sheet in visible_sheets if sheet.height]
    if not sheets:
        raise UserError("there are no rows.", name)
    if len(sheets) > 1:
        sheet_list = ", ".join(sheet.name for sheet in sheets)
        raise UserError(f"the workbook has several sheets. Set sheet_name to one of: {sheet_list}.", name)
    return sheets[0]


def _format_cell(value: object) -> str:
    if isinstance(value, bool):
        return str(value).upper()
    # Excel stores every number as a double, and shows 15 significant digits.
    return f"{value:.15g}" if isinstance(value, float) else str(value)
