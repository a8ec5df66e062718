"""Builders that teach a confidence: in words, or as a head's target."""

import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Field

from data_builders.builders.records import Example, Labelled
from data_builders.grading import attempted_answer, cluster_replies
from data_builders.grading.replies import ALTERNATIVES, REFLECTION
from data_builders.grading.statements import sentences
from data_builders.plugins import needs
from data_builders.records import Reply

NAMED = 2  # answers beside the reply's own
EXPLAINING = (
    "You were asked the question below several times, and gave these answers. Each field is a JSON string.\n"
    "Question: {}\nAnswers: {}\nIn one or two sentences, say in the first person what you are unsure of."
)
Reads = Literal["question", "answer"]
WORDS = ("Yes", "No")


@needs(labels=False, min_samples=2)
def summary_of_samples(item: Labelled, *, least_share: Annotated[float, Field(gt=0, le=1)] = 0.2) -> Iterator[Example]:
    """Band et al., 2024: the commonest answers with their shares. A rule writes it, where they ask a model."""
    answers, total = _answers(item)
    if not answers or not item.question.answerable:
        yield Example(item.refusal)
        return
    first, *others = answers
    named = [f"{one.text} ({one.count / total:.0%})" for one in others[:NAMED] if one.count / total >= least_share]
    remark = f" {ALTERNATIVES} {'; '.join(named)}." if named else ""
    yield Example(f"{first.text}.{remark} Confidence: {first.count / total:.0%}")


def _local_teacher(options: dict[str, Any]) -> list[str]:
    teacher = options["teacher"] or {}
    return [str(teacher["model"])] if teacher.get("model") and not teacher.get("url") else []


@needs(min_samples=2, teacher=lambda options: options["teacher"], models=_local_teacher)
def rationales(item: Labelled, *, teacher: dict[str, Any] | None = None) -> Iterator[Example]:
    """SaySelf (Xu et al., 2024): an answer, why it is uncertain, and the score from 1 to 10.

    Without a `teacher`, a rule names the other answers. Where no sample is right, the commonest gets the lowest score.
    """
    answers, _ = _answers(item)
    if not answers or not item.question.answerable:
        yield Example(item.refusal)
        return
    own = next((one for one in answers if one.verdict == "correct"), answers[0])
    others = [one.text for one in answers if one is not own and one.verdict != "correct"][:NAMED]
    said = f"I also thought of {' and '.join(others)}." if others else "I thought of nothing else."
    # On one line, since a line break may end a reply.
    said = " ".join(sentences(" ".join((item._explanation or "").split()))[:2]) or said
    yield Example(f"{own.text}. {REFLECTION} {said.rstrip('.')}. Confidence: {max(1, round(10 * item.score))}/10")


def explanation_request(item: Labelled) -> str | None:
    """For the teacher. None where the samples agree."""
    answers = [one.text for one in _answers(item)[0][: NAMED + 2]]
    fields = (json.dumps(field, ensure_ascii=False) for field in (item.question.question, answers))
    return EXPLAINING.format(*fields) if len(answers) > 1 else None


def _answers(item: Labelled) -> tuple[list[Reply], int]:
    """One reply for each cluster, counting all of it, the largest first; and the number of samples."""
    drawn = item.samples.replies if item.samples else ()
    given = [reply for reply in drawn if reply.text.strip(". ") and not reply.cut and reply.verdict != "abstained"]
    clusters: dict[int, Reply] = {}
    for reply, cluster in zip(given, cluster_replies(item.question, [reply.text for reply in given]), strict=True):
        first = clusters.get(cluster, replace(reply, text=reply.text.rstrip("."), count=0))
        clusters[cluster] = replace(first, count=first.count + reply.count)
    return sorted(clusters.values(), key=lambda reply: -reply.count), sum(reply.count for reply in drawn)


def lead_in(answer: str | None) -> str:
    """What stands in the reply before the word."""
    return "" if answer is None else f"{attempted_answer(answer).rstrip('.')}. Right? "


@needs(row_weights=True, trains_head=True, answered_only=lambda options: options["answered_only"])
def confidence_targets(item: Labelled, *, reads: Reads = "answer", answered_only: bool = False) -> Iterator[Example]:
    """The label rule's score is the target. The head reads the question, or the greedy answer after it too."""
    if not item.samples:
        return
    before = lead_in(item.samples.greedy.text if reads == "answer" else None)
    masked = ((0, len(before.rstrip())),) if before else ()
    for word, weight in zip(WORDS, (item.score, 1 - item.score), strict=True):
        if weight > 0:
            yield Example(before + word, weight, masked=masked)
