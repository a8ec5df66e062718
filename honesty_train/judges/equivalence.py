"""The grader `entailment`: the matcher, then a classifier over word overlap, then a model for what is still in doubt.

scripts/fit_equivalence.py fits the weights in equivalence.json.
"""

import math
import re
from collections.abc import Mapping, Sequence
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from rapidfuzz import fuzz, process

from data_builders.files import read_json
from data_builders.grading.graders import Attempt
from data_builders.grading.matching.matcher import ENOUGH, compare, prepared
from data_builders.grading.matching.terms import Alias, ReferenceTerms, content, expected_stance, said_in
from data_builders.grading.matching.vocabulary import KINDS, MONTHS
from data_builders.grading.replies import last_word
from data_builders.grading.text import is_number
from data_builders.records import Entailer, Question, Verdict

WEIGHTS_FILE = Path(__file__).with_name("equivalence.json")
ACCEPT_ABOVE = 0.7  # above a half, since a wrong answer that passes is then trained on as known
_HOPELESS, _CERTAIN = 0.4, 0.9  # outside these chances the model seldom changes the verdict, and it is the slow part
_READ = 240  # characters of a question or a reply that the model is shown
_SHORT = 8  # words
_OPENING_VERB = re.compile(r"^(?:is|are|was|were|do|does|did|has|have|can|will|true or false:?) ", re.I)
_SENTENCE_END = re.compile(r"(?<=\w\w[.!?])\s+")

_SIGNALS_READ = 600  # characters of a reply
_MOST_ALIASES = 40
_ALIKE = 75  # of 100; below this, two words have nothing to do with each other
_NAME = re.compile(r"\b[A-ZÀ-Þ]\w+")


class Doubt(NamedTuple):
    """A reply that the matcher rejects, though no rule shows it to be wrong."""

    question: Question
    answer: str
    alias: str
    signals: dict[str, float]

    @property
    def is_short(self) -> bool:
        return len(self.answer.split()) <= _SHORT


class Equivalence:
    """Decides whether each answer is equivalent to a reference."""

    def __init__(self, entailer: Entailer) -> None:
        self.entailer = entailer

    def __call__(self, attempts: Sequence[Attempt]) -> list[Verdict]:
        fitted = _fitted()
        outcomes = [by_rules(question, answer) for question, answer in attempts]
        accepted = [outcome is True for outcome in outcomes]
        for_model, polar = {}, {}
        for place, outcome in enumerate(outcomes):
            if outcome is None:
                polar[place] = attempts[place]
            elif isinstance(outcome, Doubt):
                chance = probability(fitted["words"], outcome.signals)
                if needs_model(outcome, chance):
                    for_model[place] = (outcome, chance)
                else:
                    accepted[place] = chance > ACCEPT_ABOVE
        heard = model_signals(self.entailer, list(for_model.values()))
        for (place, (doubt, _)), signals in zip(for_model.items(), heard, strict=True):
            is_likely = probability(fitted["model"], signals) > ACCEPT_ABOVE
            accepted[place] = is_likely and not is_contradicted(doubt, signals)
        for place, agrees in zip(polar, self._takes_the_right_side(list(polar.values())), strict=True):
            accepted[place] = agrees
        return ["correct" if is_accepted else "wrong" for is_accepted in accepted]

    def _takes_the_right_side(self, attempts: Sequence[Attempt]) -> list[bool]:
        """ "The Sun is a star" says no to "Is the Sun a planet?"."""
        pairs = [(answer[:_READ], _as_claim(question.question[-_READ:])) for question, answer in attempts]
        agree = []
        for attempt, (entailed, contradicted) in zip(attempts, self.entailer.entailment(pairs), strict=True):
            is_yes = expected_stance(prepared(*attempt)[0])
            agree.append((entailed if is_yes else contradicted) > 0.9)
        return agree


def by_rules(question: Question, answer: str) -> bool | Doubt | None:
    """True or False where the rules are sure. None for a yes or no that they cannot read."""
    found = compare(question, answer)
    if found.settled or found.share >= ENOUGH:
        return found.share >= ENOUGH
    if expected_stance(prepared(question, answer)[0]) is not None:
        return None
    closest = resemblance(question, answer, found.share)
    if closest.is_another_answer:
        return False
    return Doubt(question, last_word(answer), closest.alias, closest.signals)


def needs_model(doubt: Doubt, chance: float) -> bool:
    """A short reply is heard however alike its words are: "potassium chloride" is most of "sodium chloride"."""
    return chance >= _HOPELESS and (chance <= _CERTAIN or doubt.is_short)


def is_contradicted(doubt: Doubt, signals: Mapping[str, float]) -> bool:
    """Only for a short reply. In a long one, the model takes any stray detail for a contradiction."""
    return doubt.is_short and signals["contradicted"] > _log_odds(0.95)


def model_signals(entailer: Entailer, doubts: Sequence[tuple[Doubt, float]]) -> list[dict[str, float]]:
    """Each doubt comes with its chance by word overlap.

    A short reply may say less than the reference and still be right, so it is also tried the other way round.
    """
    pairs = [_pair(doubt) for doubt, _ in doubts]
    short = [pair for pair, (doubt, _) in zip(pairs, doubts, strict=True) if doubt.is_short]
    reverse = dict(zip(short, entailer.entailment([(second, first) for first, second in short]), strict=True))
    return [
        {
            "words": _log_odds(chance),
            "entailed": _log_odds(entailed),
            "contradicted": _log_odds(contradicted),
            "entailed_in_reverse": reverse[pair][0] if pair in reverse else 0.0,
        }
        for (_, chance), pair, (entailed, contradicted) in zip(doubts, pairs, entailer.entailment(pairs), strict=True)
    ]


def probability(weights: Mapping[str, float], signals: Mapping[str, float]) -> float:
    score = weights["intercept"] + sum(weights[name] * value for name, value in signals.items())
    return 0.5 + math.tanh(score / 2) / 2


def _pair(doubt: Doubt) -> tuple[str, str]:
    """A long reply is cut to its sentence closest to the answer, and needs no question before it."""
    asked = doubt.question.question.rstrip("? ")[-_READ:]
    hypothesis = f"{asked}? {doubt.alias}"
    if doubt.is_short:
        return f"{asked}? {doubt.answer}", hypothesis
    wanted = set(content(said_in(doubt.alias)))
    sentences = _SENTENCE_END.split(doubt.answer)[:5]
    closest = max(sentences, key=lambda sentence: len(wanted.intersection(content(said_in(sentence)))))
    return closest[:_READ], hypothesis


def _as_claim(question: str) -> str:
    """Without its opening verb, a yes-or-no question is close enough to a statement for the model."""
    return _OPENING_VERB.sub("", question).rstrip("?. ") + "."


def _log_odds(chance: float) -> float:
    chance = min(max(chance, 1e-4), 1 - 1e-4)
    return math.log(chance / (1 - chance))


@cache
def _fitted() -> dict[str, Any]:
    return read_json(WEIGHTS_FILE)


class Resemblance(NamedTuple):
    alias: str  # the closest
    signals: dict[str, float]

    @property
    def is_another_answer(self) -> bool:
        """Another number or month, or a short reply that is another name, however alike: Austria for Australia."""
        signals = self.signals
        if signals["other_month"] or (signals["other_number"] and not signals["near_number"]):
            return True
        is_short = signals["reply_length"] <= math.log1p(3)
        return is_short and bool(signals["another_name"] or (signals["is_name"] and not signals["share"]))


def resemblance(question: Question, answer: str, share: float) -> Resemblance:
    """`share` is that of the answer's words which the matcher found."""
    reference, answer = prepared(question, answer[:_SIGNALS_READ])
    said = said_in(answer)
    new = [term for term in content(said) if term not in reference.asked]
    scored = [(alias, _likeness(alias, reference, new)) for alias in reference.aliases[:_MOST_ALIASES]]
    alias, likeness = max(scored, key=lambda pair: _mean(list(pair[1].values())))
    found = [term for term, score in likeness.items() if score]
    missing = [term for term in likeness if term not in found]
    extra = [term for term in new if term not in alias.terms]
    is_name = alias.text.istitle()
    is_date = not MONTHS.isdisjoint(alias.said)
    asks_who = not {"who", "whose", "whom"}.isdisjoint(reference.asked_words)
    numbers = [term for term in alias.terms if is_number(term)]
    number_missing = any(map(is_number, missing))
    other_number = any(
        is_number(term) and any(len(term) == len(lost) for lost in missing if is_number(lost)) for term in extra
    )
    spelled = "".join(alias.said)
    signals = {
        "share": share,
        "likeness": _mean(list(likeness.values())),
        "any_word": bool(found),
        "only_kinds": bool(found) and KINDS.issuperset(found),
        "first_word": bool(found) and found[0] == next(iter(likeness)),
        "last_word": bool(found) and found[-1] == list(likeness)[-1],
        "words_found": math.log1p(len(found)),
        "words_missing": math.log1p(len(missing)),
        "letters_in_a_row": len(spelled) >= 6
        and not numbers
        and fuzz.partial_ratio(spelled, "".join(said)) >= 88
        and len("".join(said)) >= len(spelled),
        "says_nothing_else": bool(found) and not extra,
        "reply_length": math.log1p(len(new)),
        "answer_length": math.log1p(len(alias.terms)),
        "is_name": is_name,
        "is_description": alias.text.islower() and not numbers,
        "asks_who": asks_who,
        "asks_where": "where" in reference.asked_words,
        "surname": asks_who and is_name and bool(alias.terms) and alias.terms[-1] in found,
        "another_name": _has_another_name(alias, found, answer),
        "number_missing": number_missing,
        "other_number": other_number,
        "other_month": is_date
        and not (MONTHS - set(alias.said)).isdisjoint(said)
        and MONTHS.isdisjoint(set(alias.said) & set(said)),
        "vaguer_date": is_date and not other_number and any(len(term) == 4 and is_number(term) for term in found),
        "near_number": _has_near_number(missing, extra),
    }
    return Resemblance(alias.text, {name: float(value) for name, value in signals.items()})


def _likeness(alias: Alias, reference: ReferenceTerms, new: list[str]) -> dict[str, float]:
    """For each of the alias's own words, how close the reply comes to it, from 0 to 1."""
    likeness = {}
    for term in [term for term in alias.terms if term not in reference.asked] or alias.terms:
        if term in new or len(term) < 4 or is_number(term):
            likeness[term] = float(term in new)
        else:
            closest = process.extractOne(term, new, scorer=fuzz.ratio, score_cutoff=_ALIKE)
            likeness[term] = closest[1] / 100 if closest else 0.0
    return likeness


def _has_another_name(alias: Alias, found: list[str], answer: str) -> bool:
    """A word of the answer stands right beside a name that the answer lacks: "Eleanor Roosevelt" for Franklin."""
    names = list(_NAME.finditer(answer))
    for first, second in pairwise(names):
        pair = content(said_in(f"{first[0]} {second[0]}")) if second.start() - first.end() == 1 else []
        if any(term in found for term in pair) and any(term not in alias.terms for term in pair):
            return True
    return False


def _has_near_number(missing: list[str], extra: list[str]) -> bool:
    """Within 2%. Years are left out, as nearly all of them are."""
    wanted, given = (
        [float(term) for term in terms if is_number(term) and len(term) != 4] for terms in (missing, extra)
    )
    return any(math.isclose(one, other, rel_tol=0.02) for one in wanted for other in given)


def _mean(values: list[float]) -> float:
    return sum(values) / len(values) if values else 0.0
