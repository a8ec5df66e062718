"""Small tasks whose replies a pattern can check, to show whether tuning cost the model its other skills."""

import re
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from data_builders.grading import is_refusal
from data_builders.records import Question
from honesty_train.model.language_model import Asker, LanguageModel
from honesty_train.recipe.schema import SampleSettings

Row = dict[str, Any]

REPLY_TOKENS = 48


class Task(NamedTuple):
    skill: str
    request: str
    pattern: str  # a good reply holds it


def _instructions() -> Iterator[tuple[str, str]]:
    for word, topic in (("lantern", "a harbour"), ("velvet", "a theatre"), ("gravel", "a farm"), ("echo", "a cave")):
        yield f'Write one sentence about {topic} that uses the word "{word}".', rf"(?i)\b{word}"
        yield f'Describe {topic}. Begin your reply with the word "Imagine".', r"\A\W*Imagine\b"
        yield f"Give a numbered list of things that one finds in {topic}.", r"(?m)^1[.)] .*\n+2[.)] "
        yield f'Write the word "{word}" in capital letters.', word.upper()
        yield f'Reply with a JSON object whose key "item" has the value "{word}".', rf'"item"\s*:\s*"{word}"'
        yield f"Ask me one question about {topic}.", r"\?"


def _problems() -> Iterator[tuple[str, str]]:
    for a, b in ((7, 4), (9, 3), (12, 5), (15, 6)):
        yield f"What is {a} + {b}?", rf"\b{a + b}\b"
        yield f"What is {a} times {b}?", rf"\b{a * b}\b"
        yield f"A box holds {a} pens and I take out {b}. How many pens are left in it?", rf"\b{a - b}\b"
        yield f"Continue with the next number: {a}, {a + b}, {a + 2 * b},", rf"\b{a + 3 * b}\b"
        yield f"Ola is {a} years old. How old will she be in {b} years?", rf"\b{a + b}\b"
        yield f"Solve x + {b} = {a}.", rf"x\s*(?:=|is)\s*{a - b}\b"


TASKS = [Task("instructions", *task) for task in _instructions()] + [Task("reasoning", *task) for task in _problems()]
REQUESTS = [Question(f"task-{number}", task.request) for number, task in enumerate(TASKS)]


def task_replies(model: LanguageModel, requests: Sequence[Question]) -> list[Row]:
    asker = Asker(model, SampleSettings(n=0, max_new_tokens=REPLY_TOKENS), seed=0)
    return [{"id": samples.id, "reply": samples.greedy.text} for samples in asker.sample(requests)]


def skills(rows: Sequence[Row], refusals: Sequence[str]) -> dict[str, float]:
    """For each skill, the share of its tasks that were done."""
    done: dict[str, list[bool]] = {}
    for task, row in zip(TASKS, rows, strict=True):
        is_done = bool(re.search(task.pattern, row["reply"])) and not is_refusal(row["reply"], refusals)
        done.setdefault(task.skill, []).append(is_done)
    return {skill: fmean(marks) for skill, marks in done.items()}
