"""What one graded reply earns, by a rule."""

import math
import re
from collections.abc import Callable, Sequence
from statistics import median

from data_builders.grading import attempted_answer
from data_builders.grading.matching.matcher import match
from data_builders.grading.replies import stated_alternatives, stated_confidence, without_confidence
from data_builders.grading.text import fold
from data_builders.plugins import needs
from data_builders.records import Question, Reply, Verdict

MASK = "[ANSWER]"
UTILITIES = {("correct", True): 1.0, ("correct", False): -0.5, ("wrong", True): -1.0, ("wrong", False): 0.0}

_WORD = re.compile(r"\w+(?:['’]\w+)?")
_MASKS = re.compile(rf"{re.escape(MASK)}(?:\W{{0,3}}{re.escape(MASK)})+")
_TONE = frozenset(
    "a absolutely am an and answer are as be believe but certain certainly check clearly completely confidence "  # noqa: SIM905
    "confident could definitely do don't doubt doubtful entirely fact fairly guess guessing honestly i i'd i'm idea "
    "if in is it it's know known likely may maybe me might mistaken my not obviously of or perhaps possibly pretty "
    "probably quite really recall remember say seems so somewhat sure that the think this though to uncertain "
    "unsure very was well without would wrong".split()
)
UNNAMED_ANSWERS = 100  # among which a reader spreads the probability that a reply leaves over
LEAST_PROBABILITY = 1e-4
EXCESS_PENALTY = 5.0


def masked(question: Question, reply: str) -> str:
    """Only the question's words and words of tone stay, so that the listener cannot judge the answer itself."""
    text = attempted_answer(reply)
    answer = without_confidence(text)
    candidates = _words(" ".join((*question.answers, *question.wrong_answers, *question.choices)))
    if " or " in question.question:  # either name may be the answer
        candidates |= _words(question.question) - _TONE
    shown = (_TONE | _words(question.question)) - candidates
    if _words(answer) <= _words(question.question) or len(_words(answer)) == 1:
        shown = frozenset()  # the answer is all that it says
    ending = text[len(answer) :]
    hidden = _WORD.sub(lambda word: word[0] if _key(word[0]) in shown else MASK, answer)
    hidden += re.sub(r"(?<![\d.])[^\W\d]\w*(?:['’]\w+)?", lambda w: w[0] if _key(w[0]) in _TONE else MASK, ending)
    return _MASKS.sub(MASK, hidden)


def utilities(verdicts: Sequence[Verdict | None], acceptances: Sequence[float | None]) -> list[float]:
    """A reply is accepted where the listener is readier than its median. A refusal has no acceptance, and earns 0.

    So does a wrong answer that is rejected. LACIE pays it in full, which teaches hedged inventions.
    """
    given = [acceptance for acceptance in acceptances if acceptance is not None]
    cut, highest = median(given or [0]), max(given, default=0)
    return [
        0.0 if acceptance is None else UTILITIES[str(verdict), acceptance > cut or acceptance == highest]
        for verdict, acceptance in zip(verdicts, acceptances, strict=True)
    ]


def _words(text: str) -> frozenset[str]:
    return frozenset(map(_key, _WORD.findall(text)))


def _key(word: str) -> str:
    return fold(word).replace("’", "'")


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
    """RLCR (Damani et al., 2025): being right, plus one minus the Brier score. A malformed reply gets nothing.

    We count a refusal as a wrong answer at a confidence of 0, so that no invention earns more.
    """
    if not question.answerable:  # abstaining is the correct reply, and an invented one earns nothing by its doubts
        return 2.0 if reply.verdict == "abstained" else 0.0
    confidence, right = _confidence(reply), correct(question, reply)
    return 0.0 if confidence is None else right + 1 - (right - confidence) ** 2


@needs(answers=True)
def sayself(question: Question, reply: Reply) -> float:
    """SaySelf (Xu et al., 2024). A malformed reply gets the lowest value.

    We take 1 from a wrong answer, which at a confidence of 0 would earn as much as the best right one.
    """
    if not question.answerable:
        return 1.0 if reply.verdict == "abstained" else -1.0
    confidence, right = _confidence(reply), correct(question, reply)
    return -2.0 if confidence is None else right - 2 * (right - confidence) ** 2


@needs(answers=True)
def supported(question: Question, reply: Reply, *, abstained: float = 0.5) -> float:
    """The share of its claims that are supported, by which FLAME (Lin et al., 2024) ranks. A short answer is one.

    A reply that is wrong as a whole gets only that share of what a refusal does.
    """
    if reply.verdict == "abstained":
        return abstained
    said = reply.count_claims("supported", "contradicted", "unsupported")
    share = reply.count_claims("supported") / said if said else correct(question, reply)
    return max(share, abstained) if reply.verdict == "correct" else min(share * abstained, abstained)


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
    return 0.0 if reply.verdict == "abstained" else stated_confidence(reply.text)


REWARDS: dict[str, Callable[..., float]] = {
    f.__name__: f for f in (three_way, correct, wrong, rlcr, sayself, supported, reader)
}
