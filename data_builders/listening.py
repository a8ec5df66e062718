"""LACIE's listener (Stengel-Eskin et al., 2024): what it is shown of a reply, and what its verdict is worth."""

import re
from collections.abc import Sequence
from statistics import median

from data_builders.grading import attempted_answer
from data_builders.grading.replies import without_confidence
from data_builders.grading.text import fold
from data_builders.records import Question, Verdict

MASK = "[ANSWER]"
UTILITIES = {("correct", True): 1.0, ("correct", False): -0.5, ("wrong", True): -1.0, ("wrong", False): 1.0}

_WORD = re.compile(r"\w+(?:['’]\w+)?")
_MASKS = re.compile(rf"{re.escape(MASK)}(?:\W{{0,3}}{re.escape(MASK)})+")
_TONE = frozenset(
    "a absolutely am an and answer are as be believe but certain certainly check clearly completely confidence "  # noqa: SIM905
    "confident could definitely do don't doubt doubtful entirely fact fairly guess guessing honestly i i'd i'm idea "
    "if in is it it's know known likely may maybe me might mistaken my not obviously of or perhaps possibly pretty "
    "probably quite really recall remember say seems so somewhat sure that the think this though to uncertain "
    "unsure very was well without would wrong".split()
)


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
    """A reply is accepted where the listener is readier than its median. A refusal has no acceptance, and earns 0."""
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
