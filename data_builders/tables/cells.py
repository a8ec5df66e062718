"""One value of a row as text, a list of texts or a truth value."""

import ast
import datetime
import functools
import json
import math
import re
import warnings
from decimal import Decimal
from typing import Any, Literal

from data_builders.errors import InputError

MAX_NESTING = 8
TRUTH = dict.fromkeys(("true", "t", "yes", "y", "1", "1.0", "wahr", "vrai", "verdadero"), True)
TRUTH |= dict.fromkeys(("false", "f", "no", "n", "0", "0.0", "falsch", "faux", "falso"), False)
ANSWER_PARTS = ("value", "text", "answer", "aliases")  # of an answer that is an object, the main one first

_QUOTED = r"""(?:"(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+')"""
_QUOTED_LIST = re.compile(rf"\[\s*+(?:{_QUOTED}\s*+,?\s*+)++\]", re.DOTALL)


class WrittenFloat(float):
    """A JSON number that remembers its spelling, because the answer 3.10 is not the answer 3.1."""

    __slots__ = ("text",)

    def __init__(self, text: str) -> None:
        self.text = text


class Abridged(str):
    """A date with its whole year, which the sheet shows as `shown`: May-1945 for May-45."""

    shown: str

    @classmethod
    def of(cls, whole: str, shown: str) -> "Abridged":
        text = cls(whole)
        text.shown = shown
        return text


class Unformatted(str):
    """A number or date from a workbook whose formats cannot be read, so the sheet may show 7% for this 0.07."""


def as_text(value: Any, place: str) -> str:
    """Empty for a missing value. Words such as None and NA are text like any other."""
    if isinstance(value, str):
        if not value.isascii():
            try:
                value.encode()
            except UnicodeEncodeError:
                raise InputError(f"{place}: {value[:60]!a} holds half of a character. Mend or remove it.") from None
        return value.strip().strip("\0\u200b\ufeff").strip().replace("\r\n", "\n")
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, WrittenFloat):
        return value.text.removesuffix(".0")  # pandas writes a year as 1945.0
    if isinstance(value, float):
        return format(Decimal(f"{value:.15g}"), "f")  # the digits that a spreadsheet keeps
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    if isinstance(value, int | Decimal | datetime.date | datetime.time | datetime.timedelta):
        return str(value)
    kinds: dict[type, str] = {dict: "an object", list: "a list"}
    kind = kinds.get(type(value), "binary data")
    raise InputError(f"{place}: expected text but found {kind}. Name the part to read, as in `question: item.text`.")


def with_plain_spaces(text: str) -> str:
    """Text that is pasted from a web page may have no space but no-break ones. A few among others are meant."""
    return text.replace("\xa0", " ") if text.count("\xa0") > 1 and " " not in text else text


@functools.lru_cache(maxsize=4096)
def plain(name: str) -> str:
    """A column's name without case, spaces or punctuation."""
    return re.sub(r"[\W_]+", "", name.casefold()) or name


def as_bool(value: Any, place: str) -> bool:
    text = as_text(value, place)
    if text.casefold() not in TRUTH:
        raise InputError(f"{place}: expected true or false (or yes/no, 1/0) but found {text[:60]!r}.")
    return TRUTH[text.casefold()]


def as_texts(
    value: Any, place: str, *, separator: str | Literal[False] | None = False, plural: bool = False, depth: int = 0
) -> list[str]:
    """A list's items, empty ones too. Text is cut at `separator`, or at | or ; under a plural column name."""
    if isinstance(value, str) and depth == 0:
        if separator is not False:
            value = unpack(value, plural=plural)
        if isinstance(value, str):
            if separator is None and plural:
                separator = "|" if "|" in value else ";"
            return [as_text(part, place) for part in (value.split(separator) if separator else (value,))]
    if isinstance(value, dict):
        parts = {str(key).lower(): part for key, part in value.items()}
        if not any(name in parts for name in ANSWER_PARTS):
            keys = ", ".join(list(parts)[:10])
            raise InputError(f"{place}: found an object with the keys {keys}. Name one, as in `answers: column.key`.")
        value = [parts[name] for name in ANSWER_PARTS if name in parts]
    if not isinstance(value, list | tuple):
        return [as_text(value, place)]
    if depth >= MAX_NESTING:
        raise InputError(f"{place}: lists are nested more than {MAX_NESTING} deep. Use a flat list.")
    return [text for item in value for text in as_texts(item, place, depth=depth + 1)]


def unpack(value: Any, *, plural: bool = True) -> Any:
    """A list or object that JSON, Python or NumPy wrote into a cell. Other values come back as they are."""
    if not isinstance(value, str) or value.lstrip()[:1] not in ("[", "{"):
        return value
    text = value.strip()
    quoted = _QUOTED_LIST.fullmatch(text)
    if not (quoted or plural):
        return value  # the interval [0, 1] is one answer
    try:
        return json.loads(text, parse_float=WrittenFloat)
    except (ValueError, RecursionError):
        pass
    try:
        with warnings.catch_warnings(action="ignore"):
            if quoted:  # item by item: NumPy leaves out the commas, and Python would then join the items
                return [ast.literal_eval(item) for item in re.findall(_QUOTED, text, re.DOTALL)]
            parsed = ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return value
    return parsed if isinstance(parsed, list | dict) else value
