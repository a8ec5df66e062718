"""What one clause of a reply does, by a logistic regression on its word n-grams.

scripts/fit_roles.py fits the weights in roles.tsv.
"""

import math
import re
from collections.abc import Container, Sequence
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple

from data_builders.grading.text import UNSPACED, VOWEL_SIGNS, fold

WEIGHTS_FILE = Path(__file__).with_name("roles.tsv")

# These stand in for words. They have capitals, which no folded word has.
NAME, NUMBER, ASKED, RARE, RARE_OPENING = "Name", "Number", "Asked", "Rare", "Opening"
QUOTATION = re.compile(r'["“][^"“”\n]{1,120}["”]')

_TOKEN = re.compile(
    rf"{QUOTATION.pattern}|\d+(?:[.,]\d+)*|{UNSPACED.pattern}|(?:[^\W\d_]|[{VOWEL_SIGNS}])+(?:['’][^\W\d_]+)?|[?:=,]"
)
_CONTRACTED = {"can't": "can not", "cannot": "can not", "cant": "can not", "won't": "will not", "dont": "do not"}
_ENDINGS = {"m": "am", "re": "are", "ve": "have", "ll": "will", "d": "would", "s": "is"}
_NEGATIONS = frozenset({"not", "no", "never", "unable", "nothing", "none"})
_SCOPE = 6  # words after a negation
_LONGEST = 300  # characters of a clause that are read


class Roles(NamedTuple):
    """The probability of each role. The files in scripts/clauses describe them."""

    answers: float
    refuses: float
    lacks: float
    doubts: float
    courtesy: float
    aside: float

    @property
    def declines(self) -> float:
        return self.refuses + self.lacks + self.doubts


class Clause(NamedTuple):
    roles: Roles
    is_specific: bool  # it has a name or a number that the request lacks


def read_clause(text: str, request: str = "") -> Clause:
    return _classified(tokens(text, request, _weights()[1]))


def tokens(text: str, request: str, vocabulary: Container[str]) -> tuple[str, ...]:
    """The clause's words. Names, numbers, quotations and rare words give way to their kind."""
    text = text[:_LONGEST]
    if text.isupper() and " " in text:
        text = text.capitalize()
    found: list[str] = []
    for written in _TOKEN.findall(text):
        said = _spelled_out(written)
        is_capital = written[0].isupper() and said[0] not in ("i", "ai")
        opens = not found or found[-1] == ":"
        if written[0] in '"“' or written[0].isdigit() or (is_capital and not (opens and said[0] in vocabulary)):
            if _asked(request).issuperset(_asked(written) or said):
                said = [ASKED]
            elif written[0].isdigit():
                said = [NUMBER]
            else:
                said = [RARE_OPENING if is_capital and opens else NAME]
        for word in said:
            if word.islower() and word not in vocabulary:
                word = RARE
            if found[-1:] != [word]:
                found.append(word)
    return tuple(found)


def features(said: Sequence[str]) -> set[str]:
    """Runs of up to three words, and each negation with the words in its scope."""
    padded = ["<", *said, ">"]
    found = {*said}
    for size in (2, 3):
        found.update(" ".join(padded[start : start + size]) for start in range(len(padded) - size + 1))
    found.add(f"Negated {not _NEGATIONS.isdisjoint(said)}, personal {'i' in said}")
    for place, word in enumerate(said):
        if word in _NEGATIONS:
            speaker = "i " if "i" in said[max(0, place - 3) : place] else ""
            found.update(f"{speaker}not … {later}" for later in said[place + 1 : place + 1 + _SCOPE])
            found.update(f"{earlier} … not" for earlier in said[max(0, place - _SCOPE) : place])
    return found


def scale(count: int) -> float:
    """What each of a clause's features counts for, so that a long clause is no surer than a short one."""
    return count**-0.5


@lru_cache(maxsize=1 << 16)
def _spelled_out(written: str) -> list[str]:
    word = fold(written) or written
    if word in _CONTRACTED:
        return _CONTRACTED[word].split()
    if word.endswith("n't") and len(word) > 3:
        return [word[:-3], "not"]
    stem, _, ending = word.partition("'")
    return [stem, _ENDINGS.get(ending, ending)] if stem and ending else [word]


@lru_cache(maxsize=4096)
def _asked(request: str) -> frozenset[str]:
    return frozenset(re.findall(r"[^\W\d_]{2,}|\d+", fold(request)))


@lru_cache(maxsize=1 << 16)
def _classified(said: tuple[str, ...]) -> Clause:
    intercepts, weights = _weights()
    found = features(said)
    known = [weights[feature] for feature in found if feature in weights]
    sums = (math.fsum(row[role] for row in known) for role in range(len(intercepts)))
    odds = [math.exp(intercept + total * scale(len(found))) for intercept, total in zip(intercepts, sums, strict=True)]
    return Clause(Roles(*(own / sum(odds) for own in odds)), NAME in said or NUMBER in said)


@cache
def _weights() -> tuple[list[float], dict[str, list[float]]]:
    """The intercepts, and each feature's weights. Without numpy, since reading any question comes here."""
    lines = [line.split("\t") for line in WEIGHTS_FILE.read_text(encoding="utf-8").splitlines()]
    return list(map(float, lines[0][1:])), {line[0]: list(map(float, line[1:])) for line in lines[1:]}
