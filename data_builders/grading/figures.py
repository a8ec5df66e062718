"""Checks on a claim that a small entailment model gets wrong: which number goes with what, and what was asked."""

import re
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from data_builders.grading.matching.vocabulary import AUXILIARIES, FUNCTION_WORDS, NEGATIONS, STANCES
from data_builders.grading.statements import split_claims
from data_builders.grading.text import fold

_FIGURE = re.compile(r"(?<![\w.])([$€£¥₹]?)(\d+(?:[.,:-]\d+){0,5})(?:(?: to | bis | à |–)[$€£]?(\d+(?:[.,]\d+)?))?")
_JOINT = re.compile(r"[,;]|\b(?:and|or|but|if|when|after|und|oder|et|ou)\b")
_WORD = re.compile(r"[^\W\d_]+|%")
_EXCEPTIONS = frozenset({"except", "excluding", "without", "unless", "no"})
_HEDGES = frozenset({"about", "just", "only", "up", "around"})


class Figure(NamedTuple):
    """A number or a range, with the words of its part of the sentence."""

    value: str
    currency: str
    following: str  # the next word, which is mostly its unit
    context: frozenset[str]
    sentence: str


def misplaces_a_number(text: str, claim: str) -> bool:
    """The claim takes one of the text's numbers, and says of it what the text says of another."""
    known = [figure for sentence in split_claims(text) for figure in _figures(sentence)]
    for figure in _figures(claim):
        own = [other for other in known if other.value == figure.value]
        rivals = [other for other in known if other.value != figure.value and any(_alike(other, one) for one in own)]
        own_words = frozenset().union(*(one.context for one in own))
        for rival in rivals:
            if figure.following and figure.following == rival.following and figure.following not in own_words:
                return True
            if figure.context & (rival.context - own_words) and not figure.context & (own_words - rival.context):
                return True
    return False


def only_reorders(text: str, claim: str) -> bool:
    """The claim has a sentence's words and its several numbers, each before the same word, in another order."""

    def parts(sentence: str) -> tuple[list[str], set[tuple[str, str]]]:
        return sorted(_WORD.findall(fold(sentence))), {(each.value, each.following) for each in _figures(sentence)}

    def order(sentence: str) -> list[str]:
        return [figure.value for figure in _figures(sentence)]

    return any(parts(each) == parts(claim) and order(each) != order(claim) for each in split_claims(text))


def short_answer_holds(text: str, claim: str, asked: str) -> bool | None:
    """For a yes, a no, or a claim with no words beyond the question's and the answering clause's. Otherwise None."""
    said = _WORD.findall(fold(claim))
    if _stance(text) is not None and _stance(claim) is not None:
        if _stance(text) != _stance(claim):
            return False
        if not _terms(claim) - _terms(f"{said[0]} {asked}") and not _figures(claim) and not _is_negated(claim):
            return True
    sentence, wanted = _answering_part(text, asked)
    figures, terms = _figures(claim), _terms(claim)
    if _is_negated(claim):
        return None
    if wanted is None or not figures:
        is_quoted = len(said) <= 6 and fold(claim).strip(".! ") in fold(sentence) and not _is_negated(sentence)
        return True if is_quoted and terms - _terms(asked) else None
    if len(figures) == 1 and terms <= wanted.context | _terms(asked):
        if figures[0].value == wanted.value:
            return True if terms <= {wanted.following} or not _is_negated(sentence) else None
        if terms <= {wanted.following} and _alike(figures[0], wanted):
            return False
    return None


def answers_the_question(text: str, claim: str, asked: str) -> bool:
    """A claim that holds is also to the point: it has the yes or no, the number, or most of the words asked for."""
    if _stance(text) is not None and _stance(claim) is not None:
        return True
    sentence, wanted = _answering_part(text, asked)
    if wanted is not None and any(figure.value == wanted.value for figure in _figures(claim)):
        return True
    news = _terms(_JOINT.split(sentence, maxsplit=1)[0]) - _terms(asked) or _terms(sentence) - _terms(asked)
    return bool(news) and 2 * len(news & _terms(claim)) >= len(news)


def adds_little(text: str, claim: str, asked: str) -> bool:
    """The claim gives the number asked for, with at most one word that neither the text nor the question has."""
    wanted = _answering_part(text, asked)[1]
    if wanted is None or _is_negated(claim) or [figure.value for figure in _figures(claim)] != [wanted.value]:
        return False
    keeps_unit = wanted.currency or not wanted.following or wanted.following in _terms(claim)
    return bool(keeps_unit) and len(_terms(claim) - _terms(f"{text} {asked}")) <= 1


def changed_word(text: str, claim: str) -> str | None:
    """The text's sentence that the claim copies but for one word."""
    said = _WORD.findall(fold(claim))
    for sentence in split_claims(text):
        written = _WORD.findall(fold(sentence))
        if len(written) == len(said) > 4:
            changes = [(old, new) for old, new in zip(written, said, strict=True) if old[:4] != new[:4]]
            if len(changes) == 1 and not FUNCTION_WORDS.issuperset(changes[0]):
                return sentence
    return None


def differs_in_negation(sentence: str, claim: str) -> bool:
    return _is_negated(sentence) != _is_negated(claim)


@lru_cache(maxsize=4096)
def _answering_part(text: str, asked: str) -> tuple[str, Figure | None]:
    """The first sentence and its first number, unless the question names what only a later one is about."""
    sentences = split_claims(text) or [text]
    topic = _terms(asked)
    sentence = sentences[0]
    if not topic & _terms(sentence):
        sentence = max(sentences, key=lambda each: len(topic & _terms(each)) > 1)
    figures = _figures(sentence)
    return sentence, max(figures, key=lambda figure: len(topic & figure.context)) if figures else None


@lru_cache(maxsize=4096)
def _figures(sentence: str) -> tuple[Figure, ...]:
    text = fold(sentence)
    found = list(_FIGURE.finditer(text))[:20]
    cuts = [0]
    for first, second in pairwise(found):
        joint = _JOINT.search(text, first.end(), second.start())
        cuts.append(joint.start() if joint else second.start())
    figures = []
    for number, (start, end) in zip(found, pairwise([*cuts, len(text)]), strict=False):
        value = "-".join(part.replace(",", "").removesuffix(".00") for part in number.group(2, 3) if part)
        after = [word for word in _WORD.findall(text[number.end() : end]) if word not in FUNCTION_WORDS]
        following = _stem(after[0]) if after else ""
        figures.append(Figure(value, number[1], following, _terms(text[start:end]), sentence))
    return tuple(figures)


def _alike(one: Figure, other: Figure) -> bool:
    """Whether one could be mistaken for the other: two prices, two lengths of time, two numbers in a sentence."""
    if one.currency or other.currency:
        return one.currency == other.currency
    return one.sentence == other.sentence or one.following == other.following


def _terms(text: str) -> frozenset[str]:
    said = _WORD.findall(fold(text))
    skipped = FUNCTION_WORDS | AUXILIARIES | _HEDGES
    return frozenset(_stem(word) for word in said if word not in skipped and (len(word) > 1 or word == "%"))


def _stem(word: str) -> str:
    return word if word in _EXCEPTIONS else word.removesuffix("s")[:4]


def _is_negated(text: str) -> bool:
    said = _WORD.findall(fold(text).replace("'", ""))
    return not NEGATIONS.isdisjoint(said) or not _EXCEPTIONS.isdisjoint(said[1:])


def _stance(text: str) -> bool | None:
    """The yes or no that the text opens with."""
    return STANCES.get(re.split(r"[,.!:;—]", fold(text), maxsplit=1)[0].strip())
