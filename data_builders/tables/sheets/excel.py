"""The sheets of Excel's workbooks. Each reader gives the lines of every sheet by its title, read on demand."""

import io
import warnings
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from data_builders.tables.cells import Unformatted, as_text
from data_builders.tables.headers import Line
from data_builders.tables.options import TableOptions
from data_builders.tables.sheets.shown import Merged, filled_down, shown_text, stored_text

Sheets = dict[str, Iterator[Line]]


def xlsx_sheets(path: Path, options: TableOptions, stack: ExitStack) -> Sheets:
    """openpyxl is slower than calamine, but it gives each cell's number format."""
    import openpyxl

    text = stored_text if options.as_stored else shown_text

    def cell_text(cell: Any) -> str:
        if cell.value is None or cell.data_type == "e":  # #N/A is a formula's failure, not an answer
            return ""
        return cell.value if isinstance(cell.value, str) else text(cell.value, cell.number_format or "")

    def lines(sheet: Any) -> Iterator[Line]:
        sheet.reset_dimensions()  # some programs record too small a range, which would drop rows
        rows = ((number, list(map(cell_text, cells))) for number, cells in enumerate(sheet.iter_rows(), 1))
        yield from filled_down(rows, {} if options.legacy else _xlsx_merged(sheet))

    with warnings.catch_warnings(action="ignore"):  # about styles and extensions that we do not read
        book = openpyxl.load_workbook(path, read_only=True, data_only=True)
    stack.callback(book.close)
    return {sheet.title: lines(sheet) for sheet in book.worksheets if sheet.sheet_state == "visible" or options.sheet}


def _xlsx_merged(sheet: Any) -> Merged:
    """They are listed after the rows, and openpyxl's streaming reader passes over them."""
    from openpyxl.utils import range_boundaries

    merged: Merged = {}
    with sheet._get_source() as source:
        for _, element in ElementTree.iterparse(source):
            if element.tag.endswith("}mergeCell"):
                column, first, _, last = range_boundaries(element.attrib["ref"])
                if column and first:  # a range may also be whole rows or columns
                    merged.setdefault(first, []).append((column - 1, last))
            element.clear()
    return merged


def xls_sheets(path: Path, options: TableOptions, stack: ExitStack) -> Sheets:
    import xlrd

    text = stored_text if options.as_stored else shown_text

    def cell_text(cell: Any) -> str:
        if cell.ctype == xlrd.XL_CELL_TEXT:
            return as_text(cell.value, "")
        if cell.ctype == xlrd.XL_CELL_BOOLEAN:
            return str(bool(cell.value))
        if cell.ctype not in (xlrd.XL_CELL_NUMBER, xlrd.XL_CELL_DATE):
            return ""
        code = book.format_map[book.xf_list[cell.xf_index].format_key].format_str or ""
        is_date = cell.ctype == xlrd.XL_CELL_DATE
        return text(_moment(cell.value, code, from_1904=bool(book.datemode)) if is_date else cell.value, code)

    def lines(sheet: Any) -> Iterator[Line]:
        merged: Merged = {}
        for above, last, column, _ in sheet.merged_cells:
            merged.setdefault(above + 1, []).append((column, last))
        rows = ((number, list(map(cell_text, cells))) for number, cells in enumerate(sheet.get_rows(), 1))
        yield from filled_down(rows, merged)

    book = xlrd.open_workbook(path, formatting_info=True, logfile=io.StringIO())  # or it warns on standard output
    return {sheet.name: lines(sheet) for sheet in book.sheets() if not sheet.visibility or options.sheet}


def _moment(days: float, code: str, *, from_1904: bool) -> Any:
    from openpyxl.styles.numbers import is_timedelta_format
    from openpyxl.utils.datetime import MAC_EPOCH, WINDOWS_EPOCH, from_excel

    return from_excel(days, MAC_EPOCH if from_1904 else WINDOWS_EPOCH, timedelta=is_timedelta_format(code))


def unformatted_sheets(path: Path, options: TableOptions, stack: ExitStack) -> Sheets:
    """calamine reads every format, but only the stored values."""
    from python_calamine import CalamineWorkbook, SheetVisibleEnum

    def cell_text(cell: Any) -> str:
        text = as_text(cell, "")
        return text if isinstance(cell, str | bool) or options.as_stored else Unformatted(text)

    def lines(title: str) -> Iterator[Line]:
        sheet = book.get_sheet_by_name(title, load_merged_cells=not options.legacy)
        merged: Merged = {}
        for (above, column), (last, _) in [] if options.legacy else sheet.merged_cell_ranges:
            merged.setdefault(above + 1, []).append((column, last + 1))
        grid = sheet.to_python(skip_empty_area=False)
        yield from filled_down(enumerate((list(map(cell_text, cells)) for cells in grid), 1), merged)

    book = CalamineWorkbook.from_path(path)
    stack.callback(book.close)
    shown = [sheet.name for sheet in book.sheets_metadata if sheet.visible == SheetVisibleEnum.Visible or options.sheet]
    return {title: lines(title) for title in shown}
