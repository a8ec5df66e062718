"""Spreadsheets. Every cell becomes text."""

import re
import warnings
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import chain, islice
from pathlib import Path
from typing import Any

from data_builders.errors import InputError
from data_builders.tables.cells import as_text
from data_builders.tables.headers import HEAD, Line, Rows, filled, find_header, table_rows
from data_builders.tables.options import TableOptions


def workbook_rows(path: Path, options: TableOptions) -> Rows:
    try:
        with ExitStack() as stack:
            is_xlsx = path.suffix.lower() in (".xlsx", ".xlsm")
            sheets = _xlsx_sheets(path, options, stack) if is_xlsx else _other_sheets(path, options, stack)
            title, lines = _choose(sheets, options, path)
            name = f"{path}, sheet {title}" if len(sheets) > 1 else str(path)
            yield from table_rows(lines, name, options)
    except InputError:
        raise
    except Exception as error:  # zip, XML and both readers each have errors of their own
        raise InputError(
            f"{path} cannot be read as a workbook ({error}). Save it again as .xlsx or CSV, without a password."
        ) from error


def _choose(sheets: dict[str, Iterator[Line]], options: TableOptions, path: Path) -> tuple[str, Iterator[Line]]:
    if options.sheet is not None:
        for title, lines in sheets.items():
            if title.strip().casefold() == options.sheet.strip().casefold():
                return title, lines
        raise InputError(f"{path} has no sheet `{options.sheet}`. Set `sheet` to one of: {', '.join(sheets)}.")
    heads = {title: head for title, lines in sheets.items() if (head := list(islice(filled(lines), HEAD)))}
    scores = {title: min(2, find_header(head, options)[1]) for title, head in heads.items()}
    tables = [title for title, score in scores.items() if score == max(scores.values())]
    if len(tables) > 1:
        raise InputError(
            f"{path} has several sheets that could hold the rows. Set `sheet` to one of: {', '.join(tables)}."
        )
    return (tables[0], chain(heads[tables[0]], sheets[tables[0]])) if tables else ("", iter(()))


def _xlsx_sheets(path: Path, options: TableOptions, stack: ExitStack) -> dict[str, Iterator[Line]]:
    """openpyxl is slower than calamine, but it tells 50% from 0.5 and 007 from 7."""
    import openpyxl

    def lines(sheet: Any) -> Iterator[Line]:
        sheet.reset_dimensions()  # some programs record too small a range, which would drop rows
        for number, cells in enumerate(sheet.iter_rows(), 1):
            yield number, [_shown(cell) for cell in cells]

    with warnings.catch_warnings(action="ignore"):  # about styles and extensions that we do not read
        book = openpyxl.load_workbook(path, read_only=True, data_only=True)
    stack.callback(book.close)
    return {sheet.title: lines(sheet) for sheet in book.worksheets if sheet.sheet_state == "visible" or options.sheet}


def _shown(cell: Any) -> str:
    value = cell.value
    if cell.data_type == "e":  # #N/A is a formula's failure, not an answer
        return ""
    if type(value) in (int, float):
        pattern = re.sub(r'"[^"]*"|\\.', "", cell.number_format or "")
        if "%" in pattern:
            return as_text(value * 100.0, "") + "%"
        if re.fullmatch("00+", pattern):
            return as_text(value, "").zfill(len(pattern))
    return value if isinstance(value, str) else as_text(value, "")


def _other_sheets(path: Path, options: TableOptions, stack: ExitStack) -> dict[str, Iterator[Line]]:
    from python_calamine import CalamineWorkbook, SheetVisibleEnum

    def lines(title: str) -> Iterator[Line]:
        for number, cells in enumerate(book.get_sheet_by_name(title).to_python(skip_empty_area=False), 1):
            yield number, [as_text(cell, "") for cell in cells]

    book = CalamineWorkbook.from_path(path)
    stack.callback(book.close)
    shown = [sheet.name for sheet in book.sheets_metadata if sheet.visible == SheetVisibleEnum.Visible or options.sheet]
    return {title: lines(title) for title in shown}
