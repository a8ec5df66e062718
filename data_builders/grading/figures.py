"""Checks on a claim that a small entailment model gets wrong: which number goes with what, and what was asked."""

import re
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from data_builders.grading.matching.terms import bare_stance
from data_builders.grading.matching.values import Amount, values_in
from data_builders.grading.matching.vocabulary import AUXILIARIES, FUNCTION_WORDS, NEGATIONS
from data_builders.grading.statements import split_claims
from data_builders.grading.text import COUNTING_WORDS, fold, words

_FIGURE = re.compile(r"(?<![\w.])([$€£¥₹]?)(\d+(?:[.,:-]\d+){0,5})(?:(?: to | bis | à |–)[$€£]?(\d+(?:[.,]\d+)?))?")
_COUNT = "|".join(COUNTING_WORDS)
# "One" is mostly a pronoun.
_NUMBER_IN_WORDS = re.compile(rf"\b(?!one\b(?! (?:year|month|week|day|hour)))(?:{_COUNT})(?:[ -](?:{_COUNT}))*\b")
_JOINT = re.compile(r"[,;]|\b(?:and|or|but|if|when|after|und|oder|et|ou)\b")
_WORD = re.compile(r"[^\W\d_]+|%")
_OPENING_END = re.compile(r"[,.!:;—]")
_BETWEEN = re.compile(r"\bbetween (\S+\d|\d) and (?=\W?\d)")
_EXCEPTIONS = frozenset({"except", "excluding", "without", "unless", "no"})
_HEDGES = frozenset({"about", "just", "only", "up", "around"})


class Figure(NamedTuple):
    """A number or a range, with the words of its part of the sentence."""

    value: str
    currency: str
    following: str  # the next word, which is mostly its unit
    context: frozenset[str]
    clause: frozenset[str]  # wider, where the clause holds a second number
    sentence: str


def misplaces_a_number(text: str, claim: str) -> bool:
    """The claim takes one of the text's numbers, and says of it what the text says of something else."""
    sentences = split_claims(text)
    known = [figure for sentence in sentences for figure in _figures(sentence)]
    for figure in _figures(claim):
        own = [other for other in known if other.value == figure.value]
        rivals = [other for other in known if other.value != figure.value and any(_alike(other, one) for one in own)]
        beside = frozenset().union(*(one.context for one in own))
        if figure.following and figure.following not in beside and figure.following in [r.following for r in rivals]:
            return True
        own_words = frozenset().union(*(one.clause for one in own))
        elsewhere = [rival.context for rival in rivals]
        if own and figure.currency:  # "Bikes ship free" is a price too
            elsewhere += [_terms(each) for each in sentences if "free" in _terms(each) and not _figures(each)]
        if any(
            figure.context & (other - own_words) and not figure.context & (own_words - other) for other in elsewhere
        ):
            return True
    return False


def changes_a_unit(text: str, claim: str) -> bool:
    """45 km for 45 miles. 41 pounds for 41 lb is no change."""
    known = [value for value, _ in values_in(text) if isinstance(value, Amount)]
    for value, _ in values_in(claim):
        outcomes = [other.same(value) for other in known if isinstance(value, Amount) and other.number == value.number]
        if outcomes and all(outcome is False for outcome in outcomes):
            return True
    return False


def drops_only_the_subject(text: str, claim: str) -> bool:
    """The claim is most of the first sentence, word for word to its end."""
    sentence, quoted = fold("".join(split_claims(text)[:1])).rstrip(".!"), fold(claim).rstrip(".!")
    subject = sentence.removesuffix(quoted)
    return subject.endswith(" ") and len(subject) < len(quoted) and "," not in subject and not _is_negated(subject)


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
        rest = "".join(_OPENING_END.split(claim, maxsplit=1)[1:]).replace("n't", " not").replace("ca not", "can not")
        is_consistent = not (_stance(text) and _is_negated(rest))
        if _terms(rest) <= _terms(f"not {asked}") and not _figures(claim) and is_consistent:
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
    """A claim that holds is also to the point: it has the yes or no, number, name or words asked for."""
    if _stance(text) is not None and _stance(claim) is not None:
        return True
    if _stance(text) is not None and _is_negated(claim) != _stance(text) and _terms(claim) & _terms(asked):
        return True  # "They never expire" is the no
    sentence, wanted = _answering_part(text, asked)
    if wanted is not None:  # of "$19 a month or $199 a year", either will do
        prices = {each.value for each in _figures(sentence) if wanted.currency and each.currency and " or " in sentence}
        if any(figure.value in {wanted.value, *prices} for figure in _figures(claim)):
            return True
    if "who" in fold(asked).split():
        names = [terms for word in sentence.split() if word.istitle() and (terms := _terms(word) - _terms(asked))]
        if names and names[0] <= _terms(claim):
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
            if len(changes) == 1 and not FUNCTION_WORDS.issuperset(changes[0]) and changes[0][1] not in ("it", "they"):
                return sentence
    return None


def is_yes_or_no(text: str) -> bool:
    return _stance(text) is not None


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
    text = _folded(sentence)
    found = list(_FIGURE.finditer(text))[:20]
    cuts, joints = [0], [0, len(text)]
    for first, second in pairwise(found):
        joint = _JOINT.search(text, first.end(), second.start())
        cuts.append(joint.start() if joint else second.start())
        joints += [joint.start()] if joint else []
    figures = []
    for number, (start, end) in zip(found, pairwise([*cuts, len(text)]), strict=False):
        value = "-".join(part.replace(",", "").removesuffix(".00") for part in number.group(2, 3) if part)
        after = [word for word in _WORD.findall(text[number.end() : end]) if word not in FUNCTION_WORDS]
        following = _stem(after[0]) if after else ""
        clause = text[max(at for at in joints if at <= start) : min(at for at in joints if at >= end)]
        figures.append(Figure(value, number[1], following, _terms(text[start:end]), _terms(clause), sentence))
    return tuple(figures)


def _alike(one: Figure, other: Figure) -> bool:
    """Whether one could be mistaken for the other: two prices, two lengths of time, two numbers in a sentence."""
    if one.currency or other.currency:
        return one.currency == other.currency
    return one.sentence == other.sentence or one.following == other.following


def _terms(text: str) -> frozenset[str]:
    said = _WORD.findall(_folded(text))
    skipped = FUNCTION_WORDS | AUXILIARIES | _HEDGES
    return frozenset(_stem(word) for word in said if word not in skipped and (len(word) > 1 or word == "%"))


def _folded(text: str) -> str:
    text = _NUMBER_IN_WORDS.sub(lambda found: " ".join(words(found[0])), fold(text))
    return _BETWEEN.sub(r"\1 to ", text)


def _stem(word: str) -> str:
    return word if word in _EXCEPTIONS else word.removesuffix("s")[:4]


def _is_negated(text: str) -> bool:
    said = _WORD.findall(fold(text).replace("'", ""))
    return not NEGATIONS.isdisjoint(said) or not _EXCEPTIONS.isdisjoint(said[1:])


def _stance(text: str) -> bool | None:
    """The yes or no that the text opens with."""
    return bare_stance(_OPENING_END.split(text[:60], maxsplit=1)[0])
