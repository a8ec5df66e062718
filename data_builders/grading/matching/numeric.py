"""The number that a reply gives as its result."""

import re
from fractions import Fraction

from data_builders.errors import InputError
from data_builders.grading.matching.values import without_typesetting
from data_builders.grading.replies import last_word
from data_builders.grading.text import SCALES, is_number, words
from data_builders.records import Question

_RESULT = re.compile(r"####|\\boxed\{|\banswer\b(?: is|\**:)", re.I)
_LATEX_FRACTION = re.compile(r"\\d?frac\{(-?\d{1,15})\}\{(\d{1,15})\}")
_FRACTION = re.compile(r"(?<![\d./])(?:(\d{1,15}) )?(\d{1,15}) ?[/⁄] ?([1-9]\d{0,14})(?![\d/])")
_SENTENCE = re.compile(r"(?<=[.!?])\s+|\n+")
_WORKING = re.compile(r"####|\\boxed\{|\d\D{0,20}[-+*/x×÷]\s?\$?\d[^=\n]{0,40}=|\banswer(?: is|:)", re.I)
_SHORT_SCALES = {"k": 10**3, "m": 10**6, "mn": 10**6, "b": 10**9, "bn": 10**9}
_ASKED_SCALE = re.compile(r"(?<![\d.] )\b(thousand|million|billion|trillion)s?\b", re.I)
_AMOUNT = re.compile(
    r"""(?<![\w.,])(\d{1,15}(?:,\d{3}){0,5}(?:\.\d{1,15})?)(?!\d)
    (?:\s?((?i:thousand|[mb]illion|trillion|bn|mn)\b|%)|([kKMB])\b)?""",
    re.X,
)


def numeric(question: Question, answer: str, *, tolerance: float = 0.0) -> bool:
    """`tolerance` is relative to the right answer."""
    targets = numeric_answers(question)
    if not targets:
        raise InputError(
            f"The grader `numeric` needs a number, and question {question.id} has the answer "
            f"{question.answers[0]!r}. Use `match`."
        )
    result = result_of(question, in_the_asked_scale(question, last_word(answer)))
    return result is not None and any(abs(result - t) <= max(tolerance, 1e-12) * abs(t) for t in targets)


def numeric_answers(question: Question) -> list[Fraction]:
    in_each = [_numbers(_words(alias)) for alias in question.answers]
    return [found[0] for found in in_each if len(found) == 1]


def in_the_asked_scale(question: Question, answer: str) -> str:
    """Writes the right amount as the reference does: 4310 for "$4.31bn" if millions are asked, and 0.31 for "31%"."""
    targets = numeric_answers(question)
    asked = _ASKED_SCALE.search(question.question)
    unit = SCALES[asked[1].lower()] if asked else 1

    def rewritten(found: re.Match[str]) -> str:
        name = (found[2] or found[3] or "").lower()
        written = Fraction(found[1].replace(",", ""))
        amount = written / 100 if name == "%" else written * (SCALES | _SHORT_SCALES).get(name, 1)
        if name in SCALES and amount in targets:  # the words say so already
            return found[0]
        same = [target for target in targets if name and abs(target) == amount]
        same += [target for target in targets if unit > 1 and abs(target) * unit == amount]
        return f"{float(abs(same[0])):.15g}" if same else found[0]

    return _AMOUNT.sub(rewritten, without_typesetting(answer)) if targets else answer


def shows_working(answer: str) -> bool:
    return bool(_WORKING.search(answer))


def result_of(question: Question, answer: str) -> Fraction | None:
    """The number marked as the answer; else the last that the closing sentence adds to the question's own."""
    parts = _RESULT.split(answer)
    if len(parts) > 1:
        stated = _SENTENCE.split(parts[-1].strip(), maxsplit=1)[0].rpartition("=")[2]
        said = _words(stated)
        found = _numbers(said)
        if found:
            return None if _offers_two(said) else found[0]
    for sentence in reversed(_SENTENCE.split(answer)):
        _, equals, after = sentence.rpartition("=")
        said = _words(after)
        found = _numbers(said)
        if found:
            if _offers_two(said) or (len(set(found)) == len(said) > 1):
                return None
            if equals or len(found) == 1:
                return found[0]
            given = set(_numbers(_words(question.question)))
            return ([number for number in found if number not in given] or found)[-1]
    return None


def _words(text: str) -> list[str]:
    text = _LATEX_FRACTION.sub(r"\1/\2", without_typesetting(text).replace("-$", "-"))
    return words(_FRACTION.sub(lambda part: f"{int(part[1] or 0) + int(part[2]) / int(part[3]):.15f}", text))


def _numbers(said: list[str]) -> list[Fraction]:
    """Negated numbers are left out."""
    pairs = zip(["", *said], said, strict=False)
    return [Fraction(word) for before, word in pairs if is_number(word) and len(word) < 200 and before != "not"]


def _offers_two(said: list[str]) -> bool:
    triples = zip(said, said[1:], said[2:], strict=False)
    return any(word == "or" and is_number(a) and is_number(b) and a != b for a, word, b in triples)
