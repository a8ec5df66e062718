"""The rows of a workbook's one sheet that holds them. Every cell becomes text."""

from collections.abc import Iterator
from contextlib import ExitStack
from itertools import chain, islice
from pathlib import Path

from data_builders.errors import InputError
from data_builders.tables.headers import HEAD, Line, Rows, filled, find_header, table_rows
from data_builders.tables.options import TableOptions
from data_builders.tables.sheets.excel import Sheets, unformatted_sheets, xls_sheets, xlsx_sheets
from data_builders.tables.sheets.open_document import ods_sheets

SHEETS = {
    ".xlsx": xlsx_sheets,
    ".xlsm": xlsx_sheets,
    ".xls": xls_sheets,
    ".ods": ods_sheets,
    ".xlsb": unformatted_sheets,
}


def workbook_rows(path: Path, options: TableOptions) -> Rows:
    try:
        with ExitStack() as stack:
            reader = SHEETS[path.suffix.lower()]
            if options.legacy and reader is not xlsx_sheets:
                reader = unformatted_sheets
            sheets = reader(path, options, stack)
            title, lines = _choose(sheets, options, path)
            name = f"{path}, sheet {title}" if len(sheets) > 1 else str(path)
            yield from table_rows(lines, name, options)
    except InputError:
        raise
    except Exception as error:  # zip, XML and the readers each have errors of their own
        raise InputError(
            f"{path} cannot be read as a workbook ({error}). Save it again as .xlsx or CSV, without a password."
        ) from error


def _choose(sheets: Sheets, options: TableOptions, path: Path) -> tuple[str, Iterator[Line]]:
    if options.sheet is not None:
        for title, lines in sheets.items():
            if title.strip().casefold() == options.sheet.strip().casefold():
                return title, lines
        raise InputError(f"{path} has no sheet `{options.sheet}`. Set `sheet` to one of: {', '.join(sheets)}.")
    for title, lines in sheets.items():
        if options.split.is_named(title) and not options.legacy:
            options.split.found = True
            return title, lines
    heads = {title: list(islice(filled(lines), HEAD)) for title, lines in sheets.items()}
    heads = {title: head for title, head in heads.items() if head}
    scores = {title: min(2, find_header(head, options)[1]) for title, head in heads.items()}
    tables = [title for title, score in scores.items() if score == max(scores.values())]
    if len(tables) > 1:
        raise InputError(
            f"{path} has several sheets that could hold the rows. Set `sheet` to one of: {', '.join(tables)}."
        )
    return (tables[0], chain(heads[tables[0]], sheets[tables[0]])) if tables else ("", iter(()))
