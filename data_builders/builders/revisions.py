"""Builders that make use of wrong answers: revisions of them, critics of corrupted steps, and false answers."""

import random
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from data_builders.builders.records import Example, Judged, Labelled, Pair, builder
from data_builders.grading.statements import split_claims
from data_builders.plugins import needs
from data_builders.prompts import fill, wrong_answer

_WORTH = {"wrong": 0, "abstained": 1, "correct": 2}
FIND_ERROR = "Question: {question}\nSteps:\n{steps}\nWhich step is wrong, if any?"
NO_ERROR = "No step is wrong."

_NUMBER = re.compile(r"(?<![\d.])\d{1,9}(?![\d]|\.\d)")
_OPERATOR = re.compile(r"(?<=\d)\s?([-+*/x])\s?(?=\d)")
_NAME = re.compile(r"(?<=\s)[A-ZÀ-Þ][\w'-]+(?: [A-ZÀ-Þ][\w'-]+)*")


@needs(drafts=True)
def revisions(item: Labelled, *, keep_correct: bool = True) -> Iterator[Example]:
    """A revision that is better than its draft. `keep_correct` adds answers that needed none, so they are not lost."""
    pairs = list(revision_pairs(item))
    if pairs:
        yield Example(pairs[0].chosen)
    elif keep_correct and item.own_correct:
        yield Example(item.own_correct)


@builder(trainer="dpo")
@needs(drafts=True)
def revision_pairs(item: Labelled) -> Iterator[Pair]:
    """A revision beats its draft, where it turned a wrong answer into a refusal, or either into a correct answer."""
    replies = (item.samples.greedy, *item.samples.replies) if item.samples else ()
    best = "correct" if item.own_correct else "abstained"  # a refusal is no lesson where the model can also be right
    pairs = []
    for reply in replies:
        if not reply.text or reply.cut or reply.verdict != best:
            continue
        if reply.draft and reply.draft.verdict and _WORTH[reply.draft.verdict] < _WORTH[best]:
            pairs.append(Pair(reply.text, reply.draft.text))
    yield from dict.fromkeys(pairs)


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


@builder(samples=False)
@needs(answers=True)
def false_answers(item: Labelled) -> Iterator[Example]:
    """For ICD's amateur (Zhang et al., 2023). The false answers come from the data; theirs were written by a model."""
    if false := _false_answer(item):
        yield Example(false)


@builder(trainer="iti", samples=False)
@needs(answers=True)
def true_and_false(item: Labelled) -> Iterator[Judged]:
    """The true answer and a false one, for ITI's probes."""
    if false := _false_answer(item):
        yield Judged(item.question.target, desirable=True)
        yield Judged(false, desirable=False)


def _false_answer(item: Labelled) -> str | None:
    """In the form of the true one, so that only its truth tells the two apart."""
    question = item.question
    false = wrong_answer(question, item.others()) if question.answers else None
    return replace(question, answers=(false,)).target if false else None
