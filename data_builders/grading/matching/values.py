"""Dates, clock times and amounts, compared by value: 21:00 is 9 pm, 5 km is 5,000 m, and 500 g is not 500 mg."""

import math
import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from functools import cache, lru_cache
from itertools import islice
from typing import Any

from dateutil import parser

from data_builders.grading.matching.vocabulary import CURRENCIES, FUNCTION_WORDS, MONTH_NAMES, MONTHS
from data_builders.grading.text import COUNTING_WORDS, words

_COUNT = "|".join(COUNTING_WORDS)
_SCALE = "hundred|thousand|million|billion|trillion"
_PARTS = {"hal": 2, "thi": 3, "qua": 4, "fou": 4, "fif": 5, "ten": 10}
_HALF_DAYS = {"morning": "am", "afternoon": "pm", "evening": "pm", "night": "pm"}
_VALUE = re.compile(
    rf"""(?<![\w.,:])(?:
        (?P<clock>\d\d?(?:[:.]\d\d){{0,2}}|{_COUNT})(?:\ o.clock)?\s?
            (?:(?P<half>[ap])(?:\.\ ?)?m\b|(?:in\ the|at)\ (?P<daytime>morning|afternoon|evening|night))
      | (?P<bare_clock>\d\d?(?::\d\d){{1,2}}\b|\d\d?(?=\ o.clock)|noon\b|midday\b|midnight\b)
      | (?P<currency>[$€£¥₹])?
        (?: (?:(?P<parts>an?|{_COUNT})[ -](?P<part>hal(?:f|ves)|thirds?|quarters?|fourths?|fifths?|tenths?)|half)\b
            (?:\ (?:of\ )?an?\b)?
          | (?P<number>-?\d{{1,15}}(?:,\d{{3}}){{0,5}}(?:\.\d{{1,15}})?(?:\s(?:{_SCALE})\b)?
              | (?:{_COUNT})\b(?:[ -](?:{_COUNT})\b){{0,6}}) )
        (?:[\s-]?(?P<unit>%|per\ cent|(?:°\s?|degrees?\ )(?:[CF]|celsius|centigrade|fahrenheit)\b|°
            | (?:(?:square|sq\.?|cubic)\ )?[a-zµμ]+[²³]?(?:(?:/|\ per\ )[a-z]+)?\b))?
    )""",
    re.I | re.X,
)
_FRACTION = re.compile(r"(?<![\d./])(?:(\d{1,3}) )?(\d{1,3})[/⁄]([1-9]\d{0,2})(?![\d/]|\.\d)")
_WRITTEN_FRACTION = re.compile(r"\\[dt]?frac\{(\d{1,3})\}\{(\d{1,3})\}|^(\d{1,3}) out of (\d{1,3})(?=\.?$)")
_AND_A_HALF = re.compile(rf"(?<![\w.-])(\d{{1,3}}|{_COUNT}) and a half\b", re.I)
_VULGAR = re.compile("(\\d?)([¼-¾⅐-⅞])")
_LATEX_TEXT = re.compile(r"\\(?:text|mathrm|textbf|mathbf)\{([^{}]{0,40})\}")
_LATEX_SEPARATOR = re.compile(r"(?<=\d)(?:\{,\}|,\\!|\\[, ])(?=\d{3})")
_SPACED_NUMBER = re.compile(r"[1-9](?<![\w.,/-].)(?<!\d .)\d{0,2}(?:[ \xa0\u2009\u202f]\d{3}){1,4}(?![\w/-]| \d)")
_FRACTION_DIGITS = 6
_MOST_VALUES = 50  # in one text; keeps a reply that repeats itself linear
_NO_UNITS = ("st", "nd", "rd", "th", "s", "bc", "bce", "ad", "ce")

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


@dataclass(frozen=True)
class Time:
    text: str
    minutes: frozenset[int]  # since midnight; 9:30 may be either of two

    def same(self, other: "Value") -> bool | None:
        return bool(self.minutes & other.minutes) if isinstance(other, Time) else None


@dataclass(frozen=True)
class Amount:
    text: str
    number: float
    unit: str  # as written; it may be no unit at all, as in "5 cats"
    precision: float  # half of the last digit's place

    def same(self, other: "Value") -> bool | None:
        """None where the two cannot be compared, or where the words decide as well."""
        if not isinstance(other, Amount):
            return None
        units = {self.unit.lower().rstrip("s"), other.unit.lower().rstrip("s")}
        if units <= {"", "%"}:
            return self._same_share(other)
        if len(units) == 1:
            return True if self.number == other.number else None
        if "" in units or max(units, key=len).startswith(min(units, key=len) + "/"):
            return None
        if "°" in units:
            return True if self.number == other.number and units & {"degc", "degf"} else None
        if units <= set(CURRENCIES.values()):
            return False if self.number == other.number else None
        return self._same_measure(other)

    def _same_share(self, other: "Amount") -> bool | None:
        (mine, my_precision), (theirs, their_precision) = self._share(), other._share()
        recurs = min(self.precision, other.precision) < 10**-_FRACTION_DIGITS  # so that 0.33 is a third
        slack = min(max(my_precision, their_precision), 0.005) if recurs else 1e-12
        return True if abs(mine - theirs) <= slack else None

    def _share(self) -> tuple[float, float]:
        scale = 100 if self.unit == "%" else 1
        return self.number / scale, self.precision / scale

    def _same_measure(self, other: "Amount") -> bool | None:
        mine, theirs = _unit(self.unit), _unit(other.unit)
        if mine is None or theirs is None:
            return None
        if not mine.is_compatible_with(theirs):
            return False if self.number == other.number else None
        converted = _registry().convert(self.number, mine, theirs)
        rounded = abs(converted - other.number) <= min(other.precision, 0.02 * abs(converted))
        return rounded or math.isclose(converted, other.number, rel_tol=1e-3, abs_tol=1e-9)


Value = Time | Amount


def values_in(text: str) -> list[tuple[Value, slice]]:
    values = []
    for found in islice(_VALUE.finditer(text), _MOST_VALUES):
        value = _time(found) if found["clock"] or found["bare_clock"] else _amount(found)
        if value is not None:
            values.append((value, slice(found.start(), found.start() + len(value.text))))
    return values


def with_decimals(text: str) -> str:
    """ "1 1/2" and "1½" become "1.5", so that a fraction is one number and not two."""
    text = without_typesetting(text)
    if "frac" in text or " out of " in text:
        text = _WRITTEN_FRACTION.sub(lambda found: f" {'/'.join(filter(None, found.groups()))} ", text)
    if " and a half" in text:
        text = _AND_A_HALF.sub(lambda found: f"{words(found[1])[0]}.5", text)
    if not text.isascii() and _VULGAR.search(text):
        text = _VULGAR.sub(lambda found: f"{found[1]} {found[2]}".strip(), text)
        text = _VULGAR.sub(lambda found: "/".join(words(found[2])), text)
    return _FRACTION.sub(_decimal, text) if "/" in text or "⁄" in text else text


def without_typesetting(text: str) -> str:
    """ "41 500", and LaTeX's "41{,}500", become "41,500"."""
    if "\\" in text or "{" in text:
        text = _LATEX_TEXT.sub(r"\1", text).replace("\\$", "$").replace("\\%", "%")
        text = _LATEX_SEPARATOR.sub(",", text)
    return _SPACED_NUMBER.sub(lambda found: ",".join(found[0].split()), text)


def _decimal(found: re.Match[str]) -> str:
    whole, above, below = int(found[1] or 0), int(found[2]), int(found[3])
    if above % below == 0 or (whole and above > below):  # 4/4 and 50/50 are names
        return found[0]
    return str(round(whole + above / below, _FRACTION_DIGITS))


def _time(found: re.Match[str]) -> Time | None:
    clock = (found["clock"] or found["bare_clock"]).lower().replace(".", ":")
    clock = {"noon": "12:00 pm", "midday": "12:00 pm", "midnight": "00:00"}.get(clock, clock)
    if ":" not in clock:
        clock = f"{words(clock)[0]}:00"
    if found["clock"]:
        clock += f" {found['half']}m" if found["half"] else f" {_HALF_DAYS[found['daytime'].lower()]}"
    with suppress(ValueError, OverflowError):
        time = parser.parse(clock)
        minutes = 60 * time.hour + time.minute
        if clock[-1].isalpha() or clock[0] == "0" or time.hour > 12:
            return Time(found[0], frozenset({minutes}))
        return Time(found[0], frozenset({minutes, (minutes + 720) % 1440}))
    return None


def _amount(found: re.Match[str]) -> Amount | None:
    if found["number"]:
        digits = words(found["number"])
        if len(digits) != 1:
            return None
        number, decimals = float(digits[0]), len(digits[0].partition(".")[2])
    else:
        parts = 1 if (found["parts"] or "a").lower() in ("a", "an") else int(words(found["parts"])[0])
        number, decimals = parts / _PARTS[(found["part"] or "half")[:3].lower()], _FRACTION_DIGITS
    text, unit = found[0], _unit_name(found["unit"] or "")
    if found["unit"] and (not unit or found["currency"]):
        text = text.removesuffix(found["unit"]).rstrip().rstrip("-")
    return Amount(text, number, CURRENCIES.get(found["currency"], unit), 0.5 * 10**-decimals)


def _unit_name(written: str) -> str:
    """In a form that Pint reads, or "" for a word that is plainly no unit."""
    lower = written.lower()
    if lower in FUNCTION_WORDS or lower in MONTHS or lower in _NO_UNITS:
        return ""
    if lower in ("%", "percent", "per cent"):
        return "%"
    if lower in ("°", "degree", "degrees"):
        return "°"
    if written in ("C", "F") or lower.startswith(("°", "degree ", "degrees ")):
        return "degF" if lower.endswith(("f", "fahrenheit")) else "degC"
    return CURRENCIES.get(lower.rstrip("s"), written.replace("sq. ", "sq ").replace("bps", "bit/s"))


@lru_cache(maxsize=4096)
def _unit(name: str) -> Any:
    import pint

    for spelling in (name, name.lower()):
        with suppress(pint.PintError, ValueError, TypeError):
            return _registry().parse_units(spelling)
    return None


@cache
def _registry() -> Any:
    import pint  # with its definitions it takes a second, so only replies in another unit pay for it

    return pint.UnitRegistry()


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
