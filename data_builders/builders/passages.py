"""Builders whose prompts hold passages: open-book tuning, grounded answers, and Self-RAG (Asai et al., 2024)."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated

from pydantic import Field

from data_builders.builders.records import Example, Labelled, builder
from data_builders.builders.sft import answers
from data_builders.grading import normalise
from data_builders.plugins import needs
from data_builders.records import stable_hash

Share = Annotated[float, Field(ge=0, le=1)]
RETRIEVE, NO_RETRIEVAL = "[Retrieve]", "[No retrieval]"
RELEVANT, IRRELEVANT = "[Relevant]", "[Irrelevant]"
SUPPORTED, UNSUPPORTED = "[Supported]", "[Unsupported]"
USEFUL, USELESS = "[Useful]", "[Not useful]"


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


def lines(*parts: str) -> str:
    """The reply so far. Each part is flattened, so that a passage cannot begin a line with a token of its own."""
    return "".join(f"{' '.join(part.split())}\n" for part in parts)


@needs(retrieval=True)
def self_rag(item: Labelled) -> Iterator[Example]:
    """Retrieve where it is not known. A passage that supports the true answer is relevant; a true answer is useful."""
    answer, wrong = item.answer, item.own_wrong
    if item.known and answer:
        yield _row(NO_RETRIEVAL, answer, USEFUL)
    elif wrong:
        yield _row(NO_RETRIEVAL, wrong, USELESS, masked=(0, 1))
    if not item.known and not item._found:
        yield _row(RETRIEVE)
    for place, found in enumerate(item._found):
        # The choice to retrieve is taught once. A known question's passages teach only how to read them.
        masked = (0, 1) if item.known or place else (1,)
        text = found.passage.text
        if not (found.supports_answer and answer):
            yield _row(RETRIEVE, text, IRRELEVANT, item.refusal, masked=masked)
            continue
        yield _row(RETRIEVE, text, RELEVANT, answer, SUPPORTED + USEFUL, masked=masked)
        if wrong:
            critique = (SUPPORTED if found.supports_own_wrong else UNSUPPORTED) + USELESS
            yield _row(RETRIEVE, text, RELEVANT, wrong, critique, masked=(0, 1, 2, 3))


def _row(*parts: str, masked: tuple[int, ...] = ()) -> Example:
    spans = tuple((len(lines(*parts[:place])), len(lines(*parts[: place + 1]))) for place in masked)
    return Example(lines(*parts).rstrip(), masked=spans)
