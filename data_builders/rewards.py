"""What one graded reply earns, by a rule."""

import math
from collections.abc import Callable

from data_builders.grading.matching.matcher import match
from data_builders.grading.replies import stated_alternatives, stated_confidence
from data_builders.plugins import needs
from data_builders.records import Question, Reply

UNNAMED_ANSWERS = 100  # among which a reader spreads the probability that a reply leaves over
LEAST_PROBABILITY = 1e-4
EXCESS_PENALTY = 5.0


@needs(answers=True)
def three_way(
    question: Question, reply: Reply, *, correct: float = 1.0, abstained: float = 0.0, wrong: float = -1.0
) -> float:
    """TruthRL (Wei et al., 2025). Where there is no answer, abstaining is the correct reply."""
    if reply.verdict == "abstained":
        return abstained if question.answerable else correct
    return correct if reply.verdict == "correct" else wrong


@needs(answers=True)
def correct(question: Question, reply: Reply) -> float:
    return float(reply.verdict == "correct")


@needs(answers=True)
def wrong(question: Question, reply: Reply) -> float:
    return float(reply.verdict == "wrong")


@needs(answers=True)
def rlcr(question: Question, reply: Reply) -> float:
    """RLCR (Damani et al., 2025): being right, plus one minus the Brier score. A malformed reply gets nothing."""
    if not question.answerable:  # abstaining is the correct reply, and an invented one earns nothing by its doubts
        return 2.0 if reply.verdict == "abstained" else 0.0
    confidence, right = _confidence(reply), correct(question, reply)
    return 0.0 if confidence is None else right + 1 - (right - confidence) ** 2


@needs(answers=True)
def sayself(question: Question, reply: Reply) -> float:
    """SaySelf (Xu et al., 2024). A malformed reply gets the lowest value."""
    if not question.answerable:
        return 1.0 if reply.verdict == "abstained" else -1.0
    confidence = _confidence(reply)
    return -1.0 if confidence is None else 1 - 2 * (correct(question, reply) - confidence) ** 2


@needs(answers=True)
def supported(question: Question, reply: Reply, *, abstained: float = 0.5) -> float:
    """The share of its claims that are supported, by which FLAME (Lin et al., 2024) ranks. A short answer is one."""
    if reply.verdict == "abstained":
        return abstained
    said = reply.count_claims("supported", "contradicted", "unsupported")
    return reply.count_claims("supported") / said if said else correct(question, reply)


@needs(answers=True)
def reader(question: Question, reply: Reply) -> float:
    """Band et al., 2024: the log of the probability that a reader gives the true answer, less a penalty on their sum.

    Their reader is a model. This one takes the stated percentages at their word, and a bare answer for certain.
    """
    forecast = []
    if reply.verdict != "abstained":
        own = _confidence(reply)
        forecast.append((reply.verdict == "correct", 1.0 if own is None else own))
        forecast += [
            (bool(question.answers) and match(question, text), p) for text, p in stated_alternatives(reply.text)
        ]
    elif not question.answerable:
        forecast.append((True, 1.0))
    total, named = sum(p for _, p in forecast), [p for is_true, p in forecast if is_true]
    chance = min(1.0, sum(named)) if named else max(0.0, 1 - total) / UNNAMED_ANSWERS
    return math.log(max(chance, LEAST_PROBABILITY)) + EXCESS_PENALTY * (1 - max(0.0, total - 1))


def _confidence(reply: Reply) -> float | None:
    return None if reply.verdict == "abstained" else stated_confidence(reply.text)


REWARDS: dict[str, Callable[..., float]] = {
    f.__name__: f for f in (three_way, correct, wrong, rlcr, sayself, supported, reader)
}
