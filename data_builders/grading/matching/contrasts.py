"""The one word or letter that tells two things apart: hepatitis A and B, the upper and the lower house."""

import re
from string import ascii_lowercase

from data_builders.grading.matching.terms import Alias, stem
from data_builders.grading.matching.vocabulary import CONTRASTS, FUNCTION_WORDS
from data_builders.grading.text import fold

_LABELS = frozenset(ascii_lowercase) | {str(number) for number in range(1, 21)}
_SKIPPED = ("the", "than")
_GIVEN_NAMES = r"\b((?:[A-Z](?:\.\s?|\s|[a-z]+\s)){2,4})"


def is_another(alias: Alias, said: list[str], answer: str) -> bool:
    """The reply has the answer's words, but with the opposite of one, another letter, or other initials."""
    if len(alias.said) < 2:
        return False
    own = [word for word in alias.said if word not in _SKIPPED]
    for place, word in enumerate(own):
        rivals = _LABELS if word == alias.letter else CONTRASTS.get(word)
        if alias.text.startswith("A ") and len(own) == 2 and word == "a":  # an article, or the key of "A minor"
            rivals = frozenset(ascii_lowercase) - {"s", "i"}
        if rivals is None:
            continue
        neighbours = {stem(other) for other in own[max(0, place - 1) : place + 2] if other != word}
        beside = _beside(neighbours, said, answer)
        if stem(word) in beside:
            continue
        if not beside.isdisjoint(set(map(stem, rivals)) - set(map(stem, own))) and not _has_synonym(word, beside):
            return True
    return _other_initials(alias, answer)


def has_letter(alias: Alias, said: list[str], answer: str) -> bool:
    """A label such as the A of "vitamin A" counts beside its word, or as a capital that opens no sentence."""
    if alias.letter in _beside(set(alias.terms) - {alias.letter}, said, answer):
        return True
    capital = alias.letter.upper()
    return said == [alias.letter] or bool(re.search(rf"(?<=[\w,:] ){capital}(?![\w'’])(?! [a-z]{{3}})", answer))


def _beside(anchors: set[str], said: list[str], answer: str) -> set[str]:
    said = [word for word in said if word not in _SKIPPED]
    found = set()
    for place, word in enumerate(said):
        if stem(word) not in anchors:
            continue
        before, after = said[place - 1] if place else "", said[place + 1] if place + 1 < len(said) else ""
        if before not in ("a", "i") or f"{before.upper()} {word}" in answer[1:]:  # otherwise an article or a pronoun
            found.add(stem(before))
        found.add(stem(after))
    return found


def _has_synonym(word: str, beside: set[str]) -> bool:
    """64 CE is 64 AD, even where the reply also has 64 BC."""
    return any(stem(other) in beside for other, rivals in CONTRASTS.items() if rivals == CONTRASTS.get(word))


def _other_initials(alias: Alias, answer: str) -> bool:
    """George W. Bush is not George H. W. Bush. A name with fewer initials at the end is the same person."""
    *given, surname = alias.text.replace(".", ". ").split() or [""]
    if not 2 <= len(given) <= 3 or not all(name.istitle() for name in given) or surname not in answer:
        return False
    if not FUNCTION_WORDS.isdisjoint(fold(name) for name in given if len(name) > 2):
        return False
    wanted = "".join(name[0] for name in given)
    others = []
    for found in re.finditer(_GIVEN_NAMES + re.escape(surname), answer[:1000]):
        names = found[1].replace(".", ". ").split()
        if given[0] in names and (len(given[-1]) == 2 or len(names[-1]) == 2):
            others.append("".join(name[0] for name in names[names.index(given[0]) :]))
    return bool(others) and not any(wanted.startswith(other) or other.startswith(wanted) for other in others)
