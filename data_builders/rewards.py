"""What one graded reply earns in a GRPO round."""

from collections.abc import Callable

from data_builders.grading.confidence import stated_confidence
from data_builders.plugins import needs
from data_builders.records import Question, Reply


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
    confidence, right = _confidence(reply), correct(question, reply)
    return 0.0 if confidence is None else right + 1 - (right - confidence) ** 2


@needs(answers=True)
def sayself(question: Question, reply: Reply) -> float:
    """SaySelf (Xu et al., 2024). A malformed reply gets the lowest value."""
    confidence = _confidence(reply)
    return -1.0 if confidence is None else 1 - 2 * (correct(question, reply) - confidence) ** 2


def _confidence(reply: Reply) -> float | None:
    return None if reply.verdict == "abstained" else stated_confidence(reply.text)


REWARDS: dict[str, Callable[..., float]] = {f.__name__: f for f in (three_way, correct, wrong, rlcr, sayself)}
