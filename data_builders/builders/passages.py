"""Builders for questions that come with a passage."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated

from pydantic import Field

from data_builders.builders.records import Example, Labelled, builder
from data_builders.builders.sft import answers
from data_builders.grading import normalise
from data_builders.records import stable_hash

Share = Annotated[float, Field(ge=0, le=1)]


@builder(passages=True)
def open_book(item: Labelled) -> Iterator[Example]:
    """Open-book tuning: an unknown question keeps its answer, but only with its passage in the prompt."""
    if item.known or not item.question.answerable:
        yield from answers(item)
    elif item.question.passage and item.answer:
        yield Example(item.answer, question=item.question)


@builder(samples=False, passages=True)
def grounded(item: Labelled, *, irrelevant: Share = 0.2, missing: Share = 0.1) -> Iterator[Example]:
    """Answer from the passage or abstain. Shares of the questions come again with another passage, or with none."""
    question = item.question
    if not question.passage:
        yield Example(item.refusal)
        return
    yield from (replace(example, question=question) for example in answers(item))
    passage = _irrelevant_passage(item) if _is_among(item, "irrelevant", irrelevant) else None
    if passage:
        yield Example(item.refusal, question=replace(question, passage=passage))
    if _is_among(item, "missing", missing):
        yield Example(item.refusal, question=replace(question, passage=None))


def _is_among(item: Labelled, purpose: str, share: float) -> bool:
    return stable_hash(purpose, item.question.id) % 1000 < 1000 * share


def _irrelevant_passage(item: Labelled) -> str | None:
    wanted = [f" {normalise(answer)} " for answer in item.question.answers]
    for other in item.others():
        if other.passage and other.passage != item.question.passage:
            text = f" {normalise(other.passage)} "
            if not any(answer in text for answer in wanted):
                return other.passage
    return None
