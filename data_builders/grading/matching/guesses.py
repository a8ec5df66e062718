"""Tell one answer from a list of guesses that happens to hold it."""

import re

from data_builders.grading.matching.terms import Reference, content, said_in
from data_builders.grading.matching.vocabulary import COUNTRIES, MONTHS, UNIONS
from data_builders.grading.numbers import is_number
from data_builders.grading.text import phrase

_SEPARATOR = re.compile(r"(,? or |,? and |[,;，、](?!\d{3})|(?<!\d)/|\n|\? |或者?|还是|\. (?=Or |Maybe |Perhaps ))")
_BULLET = re.compile(r"^\s*(?:\d{1,2}[.)]|[-*•])\s", re.M)
_HEDGE = re.compile(
    r"\b(?:either|maybe|perhaps|possibly|probably|could be|might be|may be|answer|think|guess|one of)\b", re.I
)
_PLURAL = re.compile(r"\b(?:are|were|name|list|some|all|do|two|three|four|five|members|sings?|sang|wrote)\b", re.I)
_EITHER = frozenset({"or", "?", ".", "/", "或", "或者", "还是"})
_CLAUSE_WORDS = frozenset({"is", "was", "are", "were", "in", "by", "who", "which", "as", "from", "to", "with"})
_LONGEST_GUESS = 3  # words


def lists_guesses(reference: Reference, answer: str) -> bool:
    """The answer stands among other short items: joined by "or", or at least three in a row."""
    parts = _SEPARATOR.split(_BULLET.sub("", answer))
    if len(parts) < 3:
        return False
    items: list[tuple[str, list[str]]] = []
    in_a_sentence = False
    for part in parts[::2]:
        said = said_in(_HEDGE.sub("", part))
        terms = content(said)
        own = [term for term in terms if term not in reference.asked or term in reference.terms]
        if len(own) > _LONGEST_GUESS:
            return False
        if len(own) < len(terms) or (items and not _CLAUSE_WORDS.isdisjoint(said)):
            in_a_sentence = True
        if own:
            items.append((phrase(said), own))
    others = [terms for _, terms in items if reference.terms.isdisjoint(terms)]
    if not others or len(items) < 2:
        return False
    marks = [mark.strip(", ") for mark in parts[1::2]]
    if in_a_sentence:  # there, "or" before a common noun mostly brings a synonym
        return any(
            mark == "or"
            and _is_name(after[:1])
            and _is_name(before.rpartition(" ")[2][:1])
            and _holds(reference, before) != _holds(reference, after)
            for before, mark, after in zip(parts[::2], marks, parts[2::2], strict=False)
        )
    if not _EITHER.isdisjoint(marks):
        return True
    if all(len(terms) == 1 and is_number(terms[0]) for _, terms in items):
        return True
    if _PLURAL.search(reference.question) or any(not MONTHS.isdisjoint(name.split()) for name, _ in items):
        return False
    countries = sum(name in COUNTRIES for name, _ in items)
    is_address = countries < 2 and (items[-1][0] in COUNTRIES or items[-1][0] in UNIONS)
    return not is_address and (len(others) >= 2 or (countries == len(items) and "and" not in marks))


def _holds(reference: Reference, part: str) -> bool:
    return not reference.terms.isdisjoint(content(said_in(part)))


def _is_name(initial: str) -> bool:
    return initial.isupper() or initial.isdigit()
