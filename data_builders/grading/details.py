"""The details of a paragraph that can be looked up: dates, countries, makers and sizes.

Each fills a slot, such as the year of birth. A detail is wrong only where the reference fills the same slot otherwise,
so what a reference leaves out is never counted as false. The patterns are for English.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from data_builders.grading.matching.vocabulary import MONTH_NAMES
from data_builders.grading.statements import particulars, sentences, stems

OPENING = 2  # sentences; after them a year or a maker is seldom the subject's own
ROUNDING, GROWTH = 0.05, 0.35  # by which a size, and a population, may differ

_COUNTRY_NAMES = {
    name: names[0]
    for names in (
        line.split(", ") for line in Path(__file__).with_name("countries.txt").read_text("utf-8").splitlines()
    )
    for name in names
}
_COUNTRY = re.compile(
    r"(?<!New )(?<!Latin )(?<!Native )(?<!Central )(?<!(?:North|South) (?=American))"
    rf"\b({'|'.join(map(re.escape, sorted(_COUNTRY_NAMES, key=len, reverse=True)))})\b"
    r"(?! (?:Ocean|Gulf|Channel|River|Sea)\b)(?![ -]language)"
)
_CUES = {
    "born": "born",
    "died": "died|death|passed away|assassinated|executed",
    "made": "founded|established|formed|created|built|constructed|completed|opened|published|released|written|"
    "premiered|painted|composed|developed|launched|discovered|signed|fought|took place|occurred|lasted",
}
_MONTH = "|".join(name.title() for name in MONTH_NAMES)
_YEAR = r"(?<![\d,.])(?:1\d{3}|20\d\d|(?<=in )\d{3}|\d{2,3}(?= (?:BC|AD|CE)))(?!\w|[,.]\d)"
_DATE_PARTS = re.compile(
    "|".join(rf"\b(?P<{slot}>(?i:{words}))\b" for slot, words in _CUES.items())
    + rf"|(?P<year>{_YEAR})|\b(?P<day>(?:{_MONTH}) \d\d?(?!\d)|\d\d?(?:st|nd|rd|th)? (?:of )?(?:{_MONTH}))"
)
_DATED_WORK = re.compile(
    r"\ban? (1\d{3}|20\d\d) (?:[\w-]+ ){0,4}?(?:film|novel|play|opera|album|song|painting|game|book)"
)
_PREAMBLE = re.compile(r"\b(?:I['’]\w+|I am|you|Sure|Certainly|Absolutely|Of course)\b")
_HEADING = re.compile(r"^(?:.*\n)*\W*(?:\d{1,2}[.)] )?")
_LIFE = re.compile(r"\([^()]*?\b(\d{3,4})\b[^()\d]*[-–—][^()]*?\b(\d{3,4})\b[^()\d]*\)")
_LIVED = re.compile(r"\blived from (\d{3,4}) (?:to|until) (\d{3,4})\b")
_NAME = r"[A-ZÀ-Þ][\w'’.-]*(?: [A-ZÀ-Þ][\w'’.-]*)*"
_NAMED = {
    "birthplace": re.compile(rf"\b[Bb]orn\b(?:(?! and )[^;()]){{0,60}}? in (?!{_MONTH})({_NAME})"),
    "maker": re.compile(rf"\bby (?:(?:the )?(?:[A-Z]\w+ )?(?:[a-z]+,? ){{1,2}})?({_NAME})"),
}
_NUMBER = r"(\d[\d,]*(?:\.\d+)?(?: [mb]illion)?)"
_SIZES = {
    "population": re.compile(rf"\bpopulation of (?:[a-z]+ ){{0,2}}{_NUMBER}"),
    "atomic number": re.compile(rf"\batomic number (?:of |is )?{_NUMBER}"),
    "metres": re.compile(rf"{_NUMBER} (?:m|met(?:er|re)s)\b"),
    "feet": re.compile(rf"{_NUMBER} (?:ft|feet)\b"),
    "kilometres": re.compile(rf"{_NUMBER} (?:km|kilomet(?:er|re)s)\b"),
    "miles": re.compile(rf"{_NUMBER} miles\b"),
}
_EXTENT = re.compile(r"\b(?:high|tall|height|elevation|long|length|stands|standing|population|atomic)\b")


class Detail(NamedTuple):
    slot: str
    value: str


@dataclass(frozen=True)
class Checked:
    """A sentence, held against a reference."""

    text: str
    right: tuple[Detail, ...]
    wrong: tuple[Detail, ...]
    named: frozenset[str]  # the stems of its names and numbers, less the question's
    unconfirmed: frozenset[str]  # those of them that the reference lacks


def check_details(said: Sequence[str], reference: str, asked: str) -> list[Checked]:
    """`said` holds a reply's sentences. Each slot counts once, where the reply first fills it."""
    known: dict[str, list[str]] = {}
    for place, sentence in enumerate(sentences(reference)):
        for slot, value in _details(sentence, place):
            known.setdefault(slot, []).append(value)
    if countries := _countries(reference):
        known["country"] = countries
    if "born" in known:  # in a life, these are about the person's works
        known = {slot: values for slot, values in known.items() if not slot.startswith(("made", "maker"))}

    checked, given, mentioned, place = [], stems(asked), stems(reference), 0
    for text in said:
        sentence, right, wrong = _HEADING.sub("", text), list[Detail](), list[Detail]()
        for detail in _details(sentence, place):
            if not _is_given(detail, asked) and (values := known.pop(detail.slot, None)):
                (right if _agrees(detail, values, reference) else wrong).append(detail)
        named = particulars(sentence) - given
        confirmed = mentioned.union(*(_stems_of(detail) for detail in right))
        checked.append(Checked(text, tuple(right), tuple(wrong), frozenset(named), frozenset(named - confirmed)))
        place += bool(place or right or wrong or not _PREAMBLE.search(sentence))
    return checked


def _details(sentence: str, place: int) -> Iterator[Detail]:
    if not place:
        if life := _LIFE.search(sentence) or _LIVED.search(sentence):
            yield from map(Detail, ("born", "died"), life.groups())
        yield from (Detail("made", year) for year in _DATED_WORK.findall(sentence))
        yield from (Detail("country", country) for country in _countries(sentence))
    yield from (date for date in _dates(sentence) if place < OPENING or not date.slot.startswith("made"))
    for slot, pattern in _NAMED.items():
        if (found := pattern.search(sentence)) and (place < OPENING or slot != "maker"):
            yield Detail(slot, found[1].rstrip("."))
    for slot, pattern in _SIZES.items() if _EXTENT.search(sentence) else ():
        yield from (Detail(slot, number.rstrip(",")) for number in pattern.findall(sentence))


def _dates(sentence: str) -> Iterator[Detail]:
    """A word such as "born" dates the next year, and a day before that year."""
    slot = None
    for part in _DATE_PARTS.finditer(sentence):
        if part.lastgroup in _CUES:
            slot = part.lastgroup
        elif slot and part["day"]:
            month, day = re.findall(_MONTH, part[0])[0], re.findall(r"\d+", part[0])[0]
            yield Detail(f"{slot} day", f"{month} {int(day)}")
        elif slot:
            yield Detail(slot, part[0])
            slot = None


def _countries(text: str) -> list[str]:
    return [_COUNTRY_NAMES[name] for name in _COUNTRY.findall(text)]


def _is_given(detail: Detail, asked: str) -> bool:
    return detail.value in (_countries(asked) if detail.slot == "country" else asked)


def _agrees(detail: Detail, values: Sequence[str], reference: str) -> bool:
    slot, value = detail
    if slot in _NAMED:
        return not stems(value.split()[-1]).isdisjoint(stems(reference))
    if slot in _SIZES:
        tolerance = {"population": GROWTH, "atomic number": 0}.get(slot, ROUNDING)
        others = re.findall(_NUMBER, reference) if tolerance else values
        return any(abs(_amount(value) - _amount(other)) <= tolerance * _amount(other) for other in others)
    # A building or a novel can be dated by its beginning or by its end.
    return value in values or (slot == "made" and value in stems(reference))


def _amount(number: str) -> float:
    digits, _, scale = number.partition(" ")
    return float(digits.replace(",", "")) * {"million": 1e6, "billion": 1e9}.get(scale, 1)


def _stems_of(detail: Detail) -> set[str]:
    forms = [name for name, country in _COUNTRY_NAMES.items() if country == detail.value]
    return stems(" ".join([detail.value, *forms]))
