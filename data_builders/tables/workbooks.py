"""The rows of a workbook's sheet, with each cell as the text that the sheet shows or stores."""

import datetime
import io
import logging
import re
import warnings
import zipfile
from collections.abc import Container, Iterable, Iterator
from contextlib import ExitStack
from itertools import chain, islice
from pathlib import Path
from typing import Any
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from data_builders.errors import InputError
from data_builders.tables.cells import Abridged, Unformatted, as_text
from data_builders.tables.limits import ALLOWED_TEXT, CELL, MAX_CELL, MB, Expansion, check_archive
from data_builders.tables.number_formats import format_moment, format_number
from data_builders.tables.rows import HEAD, GridRow, Rows, TableOptions, filled, find_header, table_rows

log = logging.getLogger(__name__)

Merged = dict[int, list[tuple[int, int]]]  # a merged range's first row -> its first column (from 0) and its last row

_DATE_IN_FIGURES = re.compile(r"\d+(?:[-/]|\. ?)\d+(?:[-/]|\. ?)\d+\.?")
_SEPARATORS = re.compile(r"[,.'’\s]")

Sheets = dict[str, Iterator[GridRow]]

MAX_ROWS, MAX_COLUMNS = 1_048_576, 16_384  # of a sheet; a file may ask for any number of repeats


def stored_text(value: Any, code: str) -> str:
    """With every digit. Only a percent sign and leading zeros are taken from the number format."""
    if type(value) in (int, float):
        pattern = re.sub(r'"[^"]*"|\\.', "", code)
        if "%" in pattern:
            return as_text(value * 100.0, "") + "%"
        if re.fullmatch("00+", pattern):
            return as_text(value, "").zfill(len(pattern))
    return value if isinstance(value, str) else as_text(value, "")


def shown_text(value: Any, code: str) -> str:
    if code.lower() in ("general", "@", ""):
        return stored_text(value, "")
    if type(value) in (int, float):
        return without_locale(value, format_number(value, code))
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta):
        shown = without_locale(value, format_moment(value, code))
        whole = without_locale(value, format_moment(value, code, whole_years=True))
        return shown if shown == whole else Abridged.of(whole, shown)
    return stored_text(value, "")


def without_locale(value: Any, shown: str) -> str:
    """05/08/45 and 1.234 mean different things in different countries, so the stored value is given for them."""
    stored = as_text(value, "")
    if isinstance(value, datetime.date) and (date := _DATE_IN_FIGURES.match(shown)):
        return stored if shown[date.end() :].strip() else stored[:10]
    if _SEPARATORS.sub("", shown) == _SEPARATORS.sub("", stored):
        return stored
    return shown or stored


def filled_down(lines: Iterable[GridRow], merged: Merged) -> Iterator[GridRow]:
    """A merged cell's value stands in each row that it spans, unless that row has nothing of its own."""
    spanning: list[tuple[int, int, str]] = []
    for number, cells in lines:
        spanning = [(column, last, text) for column, last, text in spanning if number <= last]
        if spanning and any(map(str.strip, cells)):
            for column, _, text in spanning:
                cells += [""] * (column + 1 - len(cells))
                cells[column] = text
        for column, last in merged.get(number, ()):
            if column < len(cells) and cells[column]:
                spanning.append((column, last, cells[column]))
        yield number, cells


def _as_shown(lines: Iterable[GridRow], merged: Merged, hidden: Container[int], path: Path) -> Iterator[GridRow]:
    """Within the limits, and without the rows that are hidden."""
    expansion, left_out = Expansion(path, ALLOWED_TEXT), []
    for number, cells in filled_down(lines, merged):
        expansion.add(CELL * (1 + len(cells)) + sum(map(len, cells)))
        if max(map(len, cells), default=0) > MAX_CELL:
            raise InputError(f"{path}, row {number}: a cell is over the limit of {MAX_CELL:,} characters. Shorten it.")
        if number not in hidden:
            yield number, cells
        elif any(cells):
            left_out.append(str(number))
    if left_out:
        log.warning("%s: left out the rows that are hidden or filtered out: %.200s.", path, ", ".join(left_out))


def xlsx_sheets(path: Path, options: TableOptions, stack: ExitStack) -> Sheets:
    """openpyxl is slower than calamine, but it gives each cell's number format."""
    import openpyxl

    text = stored_text if options.as_stored else shown_text

    def cell_text(cell: Any) -> str:
        if cell.value is None or cell.data_type == "e":  # #N/A is a formula's failure, not an answer
            return ""
        return cell.value if isinstance(cell.value, str) else text(cell.value, cell.number_format or "")

    def lines(sheet: Any) -> Iterator[GridRow]:
        sheet.reset_dimensions()  # some programs record too small a range, which would drop rows
        rows = ((number, list(map(cell_text, cells))) for number, cells in enumerate(sheet.iter_rows(), 1))
        yield from _as_shown(rows, *_xlsx_merged_and_hidden(sheet, path), path)

    check_archive(path, 2000 * MB)
    with warnings.catch_warnings(action="ignore"):  # about styles and extensions that we do not read
        book = openpyxl.load_workbook(path, read_only=True, data_only=True)
    stack.callback(book.close)
    return {sheet.title: lines(sheet) for sheet in book.worksheets if sheet.sheet_state == "visible" or options.sheet}


def _xlsx_merged_and_hidden(sheet: Any, path: Path) -> tuple[Merged, set[int]]:
    """The merged cells and the hidden rows, which openpyxl's streaming reader passes over."""
    from openpyxl.utils import range_boundaries

    merged: Merged = {}
    hidden, number = set(), 0
    with sheet._get_source() as source:
        for _, element in ElementTree.iterparse(source):
            if element.tag.endswith("}row"):
                number = int(element.get("r", number + 1))
                if number > MAX_ROWS:
                    raise InputError(f"{path} is over the limit of {MAX_ROWS:,} rows in a sheet. Save it as CSV.")
                if element.get("hidden") in ("1", "true"):
                    hidden.add(number)
            elif element.tag.endswith("}mergeCell"):
                column, first, _, last = range_boundaries(element.attrib["ref"])
                if column and first:  # a range may also be whole rows or columns
                    merged.setdefault(first, []).append((column - 1, last))
            element.clear()
    return merged, hidden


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

    def lines(sheet: Any) -> Iterator[GridRow]:
        merged: Merged = {}
        for above, last, column, _ in sheet.merged_cells:
            merged.setdefault(above + 1, []).append((column, last))
        rows = ((number, list(map(cell_text, cells))) for number, cells in enumerate(sheet.get_rows(), 1))
        hidden = {index + 1 for index, row in sheet.rowinfo_map.items() if row.hidden}
        yield from _as_shown(rows, merged, hidden, path)

    log_file = io.StringIO()  # or it warns on standard output
    book = xlrd.open_workbook(path, formatting_info=True, ragged_rows=True, logfile=log_file)
    return {sheet.name: lines(sheet) for sheet in book.sheets() if not sheet.visibility or options.sheet}


def _moment(days: float, code: str, *, from_1904: bool) -> Any:
    from openpyxl.styles.numbers import is_timedelta_format
    from openpyxl.utils.datetime import MAC_EPOCH, WINDOWS_EPOCH, from_excel

    return from_excel(days, MAC_EPOCH if from_1904 else WINDOWS_EPOCH, timedelta=is_timedelta_format(code))


def xlsb_sheets(path: Path, options: TableOptions, stack: ExitStack) -> Sheets:
    """calamine gives only the stored values, and no other library reads this format."""
    from python_calamine import CalamineWorkbook, SheetVisibleEnum

    def cell_text(cell: Any) -> str:
        text = as_text(cell, "")
        return text if isinstance(cell, str | bool) or options.as_stored else Unformatted(text)

    def lines(title: str) -> Iterator[GridRow]:
        sheet = book.get_sheet_by_name(title, load_merged_cells=True)
        merged: Merged = {}
        for (above, column), (last, _) in sheet.merged_cell_ranges:
            merged.setdefault(above + 1, []).append((column, last + 1))
        grid = sheet.to_python(skip_empty_area=False)
        yield from _as_shown(enumerate((list(map(cell_text, cells)) for cells in grid), 1), merged, (), path)

    check_archive(path, 200 * MB)
    book = CalamineWorkbook.from_path(path)
    stack.callback(book.close)
    shown = [sheet.name for sheet in book.sheets_metadata if sheet.visible == SheetVisibleEnum.Visible or options.sheet]
    return {title: lines(title) for title in shown}


def ods_sheets(path: Path, options: TableOptions, stack: ExitStack) -> dict[str, Iterator[GridRow]]:
    check_archive(path, 200 * MB)  # it is held in memory whole
    content = _ods_content(path)
    hidden = {
        style.get("style:name")
        for style in content.iter("style:style")
        if any(properties.get("table:display") == "false" for properties in style)
    }
    return {
        table.get("table:name", ""): _ods_lines(table, options, path)
        for table in content.iter("table:table")
        if table.get("table:style-name") not in hidden or options.sheet
    }


def _ods_content(path: Path) -> Element:
    """Names keep the prefixes that the standard gives them."""
    builder, parser = TreeBuilder(), expat.ParserCreate()
    parser.EntityDeclHandler = _refuse_entities
    parser.StartElementHandler = builder.start
    parser.EndElementHandler = builder.end
    parser.CharacterDataHandler = builder.data
    with zipfile.ZipFile(path) as archive, archive.open("content.xml") as file:
        parser.ParseFile(file)
    return builder.close()


def _refuse_entities(*declaration: object) -> None:
    raise ValueError("it declares XML entities, which can expand without limit")


def _ods_lines(table: Element, options: TableOptions, path: Path) -> Iterator[GridRow]:
    lines: list[GridRow] = []
    merged: Merged = {}
    hidden: set[int] = set()
    number, expansion = 1, Expansion(path)
    for row in table.iter("table:table-row"):
        cells: list[str] = []
        column = 0
        for cell in row:
            span = int(cell.get("table:number-rows-spanned", 1))
            if span > 1:
                merged.setdefault(number, []).append((column, number + span - 1))
            text = _ods_cell_text(cell, options) if cell.tag == "table:table-cell" else ""
            width = min(int(cell.get("table:number-columns-repeated", 1)), MAX_COLUMNS - column)
            if text:
                cells += [""] * (column - len(cells)) + [text] * width
            column += width
        repeats = int(row.get("table:number-rows-repeated", 1))
        if cells:
            expansion.add(repeats * (CELL * len(cells) + sum(map(len, cells))))
            lines += [(repeat, list(cells)) for repeat in range(number, number + repeats)]
            if row.get("table:visibility") in ("collapse", "filter"):
                hidden.update(range(number, number + repeats))
        number += repeats
    yield from _as_shown(lines, merged, hidden, path)


def _ods_cell_text(cell: Element, options: TableOptions) -> str:
    if cell.get("calcext:value-type") == "error":
        return ""
    shown = as_text("\n".join(_ods_text(child) for child in cell if child.tag == "text:p"), "")
    kind = cell.get("office:value-type")
    if kind in ("float", "percentage", "currency"):
        number = float(cell.attrib["office:value"])
        return as_text(number, "") if options.as_stored else without_locale(number, shown)
    if kind == "date":
        moment = datetime.datetime.fromisoformat(cell.attrib["office:date-value"])
        return as_text(moment, "") if options.as_stored else without_locale(moment, shown)
    if kind == "boolean":
        return str(cell.get("office:boolean-value") == "true")
    return shown or as_text(cell.get("office:string-value"), "")


def _ods_text(element: Element) -> str:
    if element.tag == "text:s":
        return " " * min(int(element.get("text:c", 1)), MAX_COLUMNS)
    own = {"text:tab": "\t", "text:line-break": "\n"}.get(element.tag, element.text or "")
    return own + "".join(_ods_text(child) + (child.tail or "") for child in element)


SHEETS = {
    ".xlsx": xlsx_sheets,
    ".xlsm": xlsx_sheets,
    ".xls": xls_sheets,
    ".ods": ods_sheets,
    ".xlsb": xlsb_sheets,
}


def workbook_rows(path: Path, options: TableOptions) -> Rows:
    try:
        with ExitStack() as stack:
            sheets = SHEETS[path.suffix.lower()](path, options, stack)
            title, lines = _choose(sheets, options, path)
            name = f"{path}, sheet {title}" if len(sheets) > 1 else str(path)
            yield from table_rows(lines, name, options)
    except InputError:
        raise
    except Exception as error:  # zip, XML and the readers each have errors of their own
        raise InputError(
            f"{path} cannot be read as a workbook ({error}). Save it again as .xlsx or CSV, without a password."
        ) from error


def _choose(sheets: Sheets, options: TableOptions, path: Path) -> tuple[str, Iterator[GridRow]]:
    if options.sheet is not None:
        for title, lines in sheets.items():
            if title.strip().casefold() == options.sheet.strip().casefold():
                return title, lines
        raise InputError(f"{path} has no sheet `{options.sheet}`. Set `sheet` to one of: {', '.join(sheets)}.")
    for title, lines in sheets.items():
        if options.split.is_named(title):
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
