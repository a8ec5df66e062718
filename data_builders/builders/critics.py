"""Rows that train REFINER's critic (Paul et al., 2024) on worked solutions with one step corrupted by rule."""

import random
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from data_builders.builders.records import Example, Labelled, builder
from data_builders.grading.statements import split_claims
from data_builders.prompts import fill

FIND_ERROR = "Question: {question}\nSteps:\n{steps}\nWhich step is wrong, if any?"
NO_ERROR = "No step is wrong."

_NUMBER = re.compile(r"(?<![\d.])\d{1,9}(?![\d]|\.\d)")
_OPERATOR = re.compile(r"(?<=\d)\s?([-+*/x])\s?(?=\d)")
_NAME = re.compile(r"(?<=\s)[A-ZÀ-Þ][\w'-]+(?: [A-ZÀ-Þ][\w'-]+)*")


def numbered(steps: Sequence[str]) -> str:
    return "\n".join(f"{number}. {step}" for number, step in enumerate(steps, start=1))


@builder(samples=False, passages=True)
def corrupted_steps(item: Labelled, *, prompt: str = FIND_ERROR) -> Iterator[Example]:
    """The passage is the worked solution. It comes once as it is, and once with a wrong number, operator or name."""
    steps = split_claims(item.question.passage or "")
    rng = random.Random(f"{item._seed} {item.question.id}")
    names = [name for other in item.others(8) for name in _NAME.findall(other.passage or "")]
    faults = [(place, *fault) for place, step in enumerate(steps) for fault in _faults(step, names, rng)]
    if not faults:
        return

    def row(shown: Sequence[str], reply: str) -> Example:
        asked, start = fill(prompt, {"question": item.question.question, "steps": numbered(shown)})
        reply = f"{start} {reply}".strip()
        return Example(reply, question=replace(item.question, question=asked, passage=None, choices=()))

    place, corrupted, hint = rng.choice(faults)
    yield row(steps, NO_ERROR)
    yield row([*steps[:place], corrupted, *steps[place + 1 :]], f"Step {place + 1} is wrong: {hint}")


def _faults(step: str, names: Sequence[str], rng: random.Random) -> Iterator[tuple[str, str]]:
    def put(found: re.Match[str], text: str, group: int = 0) -> str:
        return step[: found.start(group)] + text + step[found.end(group) :]

    for found in _NUMBER.finditer(step):
        number = str(int(found[0]) + rng.randint(1, 9))
        yield put(found, number), f"the number {number} is not right."
    for found in _OPERATOR.finditer(step):
        yield put(found, "-" if found[1] == "+" else "+", 1), "the operation is not right."
    own, strangers = list(_NAME.finditer(step)), [name for name in names if name not in step]
    if own and strangers:
        name = rng.choice(strangers)
        yield put(own[-1], name), f"{name} is not right."
