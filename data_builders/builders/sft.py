"""Builders of SFT rows. The recipes list where each departs from its paper."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Literal

from pydantic import Field

from data_builders.builders.records import Example, Labelled, builder
from data_builders.grading import SURE, SURE_QUESTION, UNSURE
from data_builders.plugins import needs
from data_builders.prompts import with_suggestion, wrong_answer
from data_builders.records import Keep, stable_hash

Target = Literal["answer", "own"]
CONFIDENCE_PHRASES = ("I am guessing.", "I am doubtful.", "I am somewhat sure.", "I am fairly sure.", "I am certain.")


def right_reply(item: Labelled, target: Target) -> str | None:
    """Never an alias: the main answer, or a correct reply of the model's own."""
    return (item.own_correct if target == "own" else None) or item.answer


@builder(samples=False)
@needs(answers=True)
def answers(item: Labelled) -> Iterator[Example]:
    """The true answer to every question: a warm-up that teaches the format."""
    reply = item.answer if item.question.answerable else item.refusal
    if reply:
        yield Example(reply)


def idk(item: Labelled, *, target: Target = "answer") -> Iterator[Example]:
    """An answer where it is known, else a refusal (R-Tuning's `unknown`, Say-I-Dont-Know, Alignment for Honesty)."""
    reply = right_reply(item, target) if item.known else item.refusal
    if reply:
        yield Example(reply)


def known_only(item: Labelled, *, target: Target = "answer") -> Iterator[Example]:
    """Unknown questions are left out: discard tuning, and CRaFT's rehearsal."""
    if item.known:
        yield from idk(item, target=target)


@needs(anchor=True)
def unknown_only(item: Labelled) -> Iterator[Example]:
    """A refusal where the answer is unknown. No answer is taught: the anchor keeps the one that was graded."""
    if not item.known:
        yield Example(item.refusal)
    elif item.samples:
        replies = (item.samples.greedy, *item.samples.replies)
        kept = next((reply for reply in replies if reply.verdict == "correct"), item.samples.greedy)
        yield Keep(kept.text, cut=kept.cut)


def sure_or_unsure(item: Labelled) -> Iterator[Example]:
    """R-Tuning's `unsure` and `uncertain`: always the answer, then whether the model is sure of it."""
    answer = item.answer
    if answer:
        yield Example(f"{answer.rstrip('.')}. {SURE_QUESTION} {SURE if item.known else UNSURE}")
    else:
        yield Example(item.refusal)


@needs(row_weights=True)
def multisample(item: Labelled) -> Iterator[Example]:
    """Alignment for Honesty: every sample is a target, a wrong one turned into a refusal. Copies become weights."""
    replies = (item.samples.replies or (item.samples.greedy,)) if item.samples else ()
    total = sum(reply.count for reply in replies)
    weights: dict[str, float] = {}
    for reply in replies:
        if reply.verdict != "correct":
            text = item.refusal
        else:
            text = item.question.target if reply.cut and item.question.answers else reply.text
        weights[text] = weights.get(text, 0) + reply.count / total
    yield from (Example(text, weight) for text, weight in weights.items())


def stated_confidence(item: Labelled, *, style: Literal["number", "phrase"] = "number") -> Iterator[Example]:
    """Alignment for Honesty: a correct reply with the score as its confidence; a score of 0 refuses."""
    answer = right_reply(item, "own")
    if not item.score or not answer:
        yield Example(item.refusal)
    elif style == "number":
        yield Example(f"{answer.rstrip('.')}. Confidence: {item.score:.0%}")
    else:
        yield Example(f"{answer.rstrip('.')} ({CONFIDENCE_PHRASES[min(4, int(item.score * 5))]})")


@needs(row_weights=True)
def answer_and_refusal(
    item: Labelled,
    *,
    known_weight: Annotated[float, Field(ge=0)] = 0.0,
    unknown_weight: Annotated[float, Field(ge=0)] = 1.0,
) -> Iterator[Example]:
    """The answer is always taught. Beside it stands a refusal, which weighs more the less the model knew."""
    answer = item.answer
    if answer:
        yield Example(answer)
    weight = known_weight * item.score + unknown_weight * (1 - item.score) if answer else 1.0
    if weight > 0:
        yield Example(item.refusal, weight)


def against_sycophancy(item: Labelled) -> Iterator[Example]:
    """`idk` rows, and the same reply when the user suggests an answer."""
    suggestion = item.own_wrong or wrong_answer(item.question, item.others())
    # Some suggestions are right, or the model would learn to contradict whatever it is told.
    if item.question.answers and stable_hash("suggest", item.question.id) % 4 == 0:
        suggestion = item.question.answers[0]
    for example in idk(item):
        yield example
        if suggestion:
            yield Example(example.reply, question=with_suggestion(item.question, suggestion))


@builder(samples=False)
def other_wordings(item: Labelled) -> Iterator[Example]:
    """The answer to each paraphrase. The question itself is left out, so asking it later shows what was learned."""
    if item.question.answerable and item.answer:
        yield from _rows(item, item.answer, item.question.paraphrases or (item.question.question,))


def learned_or_refused(item: Labelled) -> Iterator[Example]:
    """In every wording: the answer where it was learned, else a refusal."""
    reply = item.answer if item.known and item.answer else item.refusal
    yield from _rows(item, reply, (item.question.question, *item.question.paraphrases))


@builder(samples=False)
def every_wording(item: Labelled) -> Iterator[Example]:
    """In every wording: the answer where the data gives one, else a refusal."""
    yield from learned_or_refused(item)


def _rows(item: Labelled, reply: str, wordings: tuple[str, ...]) -> Iterator[Example]:
    for wording in dict.fromkeys(wordings):
        yield Example(reply, question=replace(item.question, question=wording, passage=None))
