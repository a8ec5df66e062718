"""The sheets of an OpenDocument workbook, which stores each cell's shown text beside its value."""

import datetime
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from data_builders.tables.cells import as_text
from data_builders.tables.headers import Line
from data_builders.tables.options import TableOptions
from data_builders.tables.sheets.shown import Merged, filled_down, without_locale

MAX_ROWS, MAX_COLUMNS = 1_048_576, 16_384  # of a sheet; a file may ask for any number of repeats


def ods_sheets(path: Path, options: TableOptions, stack: ExitStack) -> dict[str, Iterator[Line]]:
    content = _content(path)
    hidden = {
        style.get("style:name")
        for style in content.iter("style:style")
        if any(properties.get("table:display") == "false" for properties in style)
    }
    return {
        table.get("table:name", ""): _lines(table, options)
        for table in content.iter("table:table")
        if table.get("table:style-name") not in hidden or options.sheet
    }


def _content(path: Path) -> Element:
    """Names keep the prefixes that the standard gives them."""
    builder, parser = TreeBuilder(), expat.ParserCreate()
    parser.StartElementHandler = builder.start
    parser.EndElementHandler = builder.end
    parser.CharacterDataHandler = builder.data
    with zipfile.ZipFile(path) as archive, archive.open("content.xml") as file:
        parser.ParseFile(file)
    return builder.close()


def _lines(table: Element, options: TableOptions) -> Iterator[Line]:
    lines: list[Line] = []
    merged: Merged = {}
    number = 1
    for row in table.iter("table:table-row"):
        cells: list[str] = []
        for cell in row:
            span = int(cell.get("table:number-rows-spanned", 1))
            if span > 1:
                merged.setdefault(number, []).append((len(cells), number + span - 1))
            text = _cell_text(cell, options) if cell.tag == "table:table-cell" else ""
            cells += [text] * min(int(cell.get("table:number-columns-repeated", 1)), MAX_COLUMNS - len(cells))
        while cells and not cells[-1]:
            cells.pop()
        repeats = int(row.get("table:number-rows-repeated", 1))
        if cells:
            lines += [(repeat, list(cells)) for repeat in range(number, min(number + repeats, MAX_ROWS + 1))]
        number += repeats
    yield from filled_down(lines, merged)


def _cell_text(cell: Element, options: TableOptions) -> str:
    if cell.get("calcext:value-type") == "error":
        return ""
    shown = as_text("\n".join(_text(child) for child in cell if child.tag == "text:p"), "")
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


def _text(element: Element) -> str:
    if element.tag == "text:s":
        return " " * min(int(element.get("text:c", 1)), MAX_COLUMNS)
    own = {"text:tab": "\t", "text:line-break": "\n"}.get(element.tag, element.text or "")
    return own + "".join(_text(child) + (child.tail or "") for child in element)
