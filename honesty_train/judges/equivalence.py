"""The grader `entailment`: the matcher, then a classifier over word overlap, then a model for what is still in doubt.

scripts/fit_equivalence.py fits the weights in equivalence.json.
"""

import math
import re
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from data_builders.files import read_json
from data_builders.grading.graders import Attempt
from data_builders.grading.matching.matcher import ENOUGH, compare, prepared
from data_builders.grading.matching.signals import resemblance
from data_builders.grading.matching.terms import content, expected_stance, said_in
from data_builders.grading.replies import last_word
from data_builders.records import Entailer, Question, Verdict

WEIGHTS_FILE = Path(__file__).with_name("equivalence.json")
ACCEPT_ABOVE = 0.7  # above a half, since a wrong answer that passes is then trained on as known
_HOPELESS, _CERTAIN = 0.4, 0.9  # outside these chances the model seldom changes the verdict, and it is the slow part
_READ = 240  # characters of a question or a reply that the model is shown
_SHORT = 8  # words
_OPENING_VERB = re.compile(r"^(?:is|are|was|were|do|does|did|has|have|can|will|true or false:?) ", re.I)
_SENTENCE_END = re.compile(r"(?<=\w\w[.!?])\s+")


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
