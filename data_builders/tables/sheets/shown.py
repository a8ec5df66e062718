"""The text of a sheet's cells: as the sheet shows them, or as it stores them."""

import datetime
import re
from collections.abc import Iterable, Iterator
from typing import Any

from data_builders.tables.cells import Abridged, as_text
from data_builders.tables.headers import Line
from data_builders.tables.sheets.number_formats import format_moment, format_number

Merged = dict[int, list[tuple[int, int]]]  # a merged range's first row -> its first column (from 0) and its last row

_DATE_IN_FIGURES = re.compile(r"\d+(?:[-/]|\. ?)\d+(?:[-/]|\. ?)\d+\.?")
_SEPARATORS = re.compile(r"[,.'’\s]")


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


def filled_down(lines: Iterable[Line], merged: Merged) -> Iterator[Line]:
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
