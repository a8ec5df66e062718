"""Questions and reference answers prepared for matching, once for all of a question's replies."""

import re
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import pairwise

from data_builders.grading.matching.vocabulary import DISPENSABLE, FUNCTION_WORDS, NEGATIONS, SPELLINGS
from data_builders.grading.numbers import is_number
from data_builders.grading.text import phrase, words

_BRACKETED = re.compile(r"\s\([^()]*\)")
_DESCRIBED_NAME = re.compile(
    r"(?:[Tt]he |[A-Z][a-z]+(?:ish|an|ese|ch) ){1,2}(?:[a-z]+ )?([a-z]{4,}) ((?:[A-Z][\w.]+ ?){1,3})(?:\(.*\))?"
)
_OPENING_NAME = re.compile(r"(?:In |At )?((?:[A-Z]\w{3,} ?){1,3})(?:, (?:as|because|although|but) |\. [A-Z]| - )")
_SHORT_RANGE = re.compile(r"\b(1\d|20)(\d\d)\s?[-–/]\s?(\d\d)\b(?![-/]\d)")
_ISO_DATE = re.compile(r"\b(\d{4})-(0[1-9]|1[0-2])-([0-3]\d)\b")
# Pasted web text glues footnote marks to years: "May 5, 20181."
_FOOTNOTED_YEAR = re.compile(r"((?:[a-z] \d\d?,| in|[a-z]ber|uary) (?:1[5-9]|20)\d\d)[1-9]{1,2}(?=\.(?!\d)|$)")
_MONTHS = "jan feb march apr may jun jul aug sep oct nov dec".split()  # noqa: SIM905
_ENDINGS = (("ies", "y"), ("ing", ""), ("ed", ""), ("es", ""), ("ss", "ss"), ("s", ""))


@lru_cache(maxsize=1 << 17)
def stem(word: str) -> str:
    """One form for a word's plural, tense and British spelling. It need not be a word."""
    word = SPELLINGS.get(word, word)
    if len(word) < 4 or not word.isascii() or is_number(word):
        return word
    for ending, replacement in _ENDINGS:
        if word.endswith(ending) and len(word) - len(ending) >= (3 if ending[-1] == "s" else 4):
            word = word[: -len(ending)] + replacement
            break
    if len(word) > 4:
        word = re.sub(r"(?<=[tb])re?$", "er", word).replace("our", "or").replace("iz", "is").replace("ae", "e")
        word = re.sub(r"([^s])\1$", r"\1", word)
    return word.removesuffix("e") if len(word) > 4 or word[-2:] in ("se", "xe") else word


def said_in(text: str) -> list[str]:
    """The text's words, with dates and ranges of years written out."""
    if "-" in text or "–" in text or "/" in text:
        text = _ISO_DATE.sub(lambda date: f"{int(date[3])} {_MONTHS[int(date[2]) - 1]} {date[1]}", text)
        text = _SHORT_RANGE.sub(r"\1\2 \1\3", text)
    if len(text) > 15:
        text = _FOOTNOTED_YEAR.sub(r"\1", text)
    return words(text)


def content(said: list[str]) -> list[str]:
    return [stem(word) for word in said if word not in FUNCTION_WORDS]


@dataclass(slots=True)
class Alias:
    text: str
    said: list[str]
    terms: list[str]  # stems, without function words


def _forms(alias: str) -> list[str]:
    """The alias, and its core where it explains itself: "Mercury (planet)", "Ada, who ...", "the poet Ada"."""
    forms = [alias]
    if "(" in alias or ", wh" in alias:
        forms.append(_BRACKETED.sub("", alias).partition(", wh")[0])
    if (
        alias.count(" ") >= 2
        and (described := _DESCRIBED_NAME.fullmatch(alias[:200]))
        and described[1] not in FUNCTION_WORDS
    ):
        forms.append(described[2])
    if alias.count(" ") >= 10 and (opening := _OPENING_NAME.match(alias)):
        forms.append(opening[1])
    if " or " in alias and all(" " in side for side in alias.split(" or ")) and not alias[0].isupper():
        forms += alias.split(" or ")
    return forms


class Reference:
    """Each part is worked out on first use, as most short replies are settled without it."""

    def __init__(self, question: str, answers: tuple[str, ...]) -> None:
        self.question = question
        self.aliases: list[Alias] = []
        self.phrases: set[str] = set()
        for text in answers:
            for form in _forms(text):
                said = said_in(form)
                if (whole := phrase(said) or form.strip()) not in self.phrases:
                    self.phrases.add(whole)
                    needed = [word for word in said if word not in DISPENSABLE]
                    self.aliases.append(Alias(form.strip(), said, content(needed) or content(said)))
        self.terms = {term for alias in self.aliases for term in alias.terms}
        self.long_terms: dict[str, list[str]] = {}  # by their first two letters
        for term in sorted(self.terms):
            if len(term) >= 6:
                self.long_terms.setdefault(term[:2], []).append(term)
        self.joined = {"".join(alias.terms) for alias in self.aliases} - {""}

    @cached_property
    def asked_words(self) -> list[str]:
        return said_in(self.question)

    @cached_property
    def asked(self) -> frozenset[str]:
        return frozenset(content(self.asked_words))

    @cached_property
    def asked_pairs(self) -> frozenset[tuple[str, str]]:
        terms = content(self.asked_words)
        return frozenset(pairwise(terms))

    @cached_property
    def is_negated(self) -> bool:
        return not NEGATIONS.isdisjoint(self.asked_words)

    @cached_property
    def alternatives(self) -> frozenset[str]:
        """The words on either side of "or": the options in "Is it Jupiter or Saturn?"."""
        said = [word for word in self.asked_words if word == "or" or word not in FUNCTION_WORDS]
        around = (said[max(0, n - 1) : n + 2] for n, word in enumerate(said) if word == "or")
        return frozenset(term for three in around for term in content(three))


reference_for = lru_cache(maxsize=2048)(Reference)
