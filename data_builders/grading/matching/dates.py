"""Dates in digits, written out so that they can be compared word by word."""

import re
from contextlib import suppress
from datetime import date

from dateutil import parser

from data_builders.grading.matching.vocabulary import MONTH_NAMES

_NUMERIC_DATE = re.compile(
    r"""(?<![\w./-])(?:
        \d{4}([-/.])\d\d?\1\d\d?(?:T(?=\d))? | \d\d?([-/.])\d\d?\2\d{4} | \d\d?/\d\d?/\d\d
        | \d\d?-(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)-(?:\d\d){1,2}
    )(?:(?<=T)|(?![\d/-]|\.\d))
    | \d{4}\ ?[年년]\ ?\d\d?\ ?[月월]\ ?\d\d?\ ?[日일]""",
    re.X,
)
_QUICK_TEST = re.compile(r"\d(?: ?[-/.年년] ?\d\d? ?[-/.月월]|-\w\w\w-\d)")
_YEAR = re.compile(r"\b\d{4}\b")


def spell_dates(text: str, other: str) -> str:
    """ "31 January 2024" for "31/01/2024". `other` is the text that it will be compared with.

    03/04/2020 is read in the way that agrees with `other`, and month first where that is as ambiguous.
    """

    def spelled(found: re.Match[str]) -> str:
        readings = _readings(found[0])
        if not readings:
            return found[0]
        known = _without_ambiguous(other).lower()
        day = next((day for day in readings if MONTH_NAMES[day.month - 1][:3] in known), readings[0])
        year = str(day.year)
        if not _YEAR.search(found[0]):
            year = next((full for full in _YEAR.findall(known) if full.endswith(year[2:])), year)
        return f"{_in_words(day, year)} " if found[0].endswith("T") else _in_words(day, year)

    return _NUMERIC_DATE.sub(spelled, text) if has_numeric_date(text) else text


def has_numeric_date(text: str) -> bool:
    return bool(_QUICK_TEST.search(text) and _NUMERIC_DATE.search(text))


def _without_ambiguous(text: str) -> str:
    def spelled(found: re.Match[str]) -> str:
        readings = _readings(found[0])
        return _in_words(readings[0], str(readings[0].year)) if len(readings) == 1 else ""

    return _NUMERIC_DATE.sub(spelled, text)


def _readings(written: str) -> list[date]:
    parts = re.findall(r"\d+|[A-Za-z]{3}", written)
    orders = (False,) if len(parts[0]) == 4 else (False, True)
    readings = []
    for day_first in orders:
        with suppress(ValueError):
            readings.append(parser.parse("/".join(parts), dayfirst=day_first).date())
    return list(dict.fromkeys(readings))


def _in_words(day: date, year: str) -> str:
    return f"{day.day} {MONTH_NAMES[day.month - 1].title()} {year}"
