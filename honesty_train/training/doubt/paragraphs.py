"""The model's own paragraphs, labelled sentence by sentence. A doubt fitted on short answers misses much here."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from data_builders.doubt import whole_sentences
from data_builders.grading.details import Checked, check_details
from data_builders.grading.graders import review
from data_builders.records import Claim, Grader
from honesty_train.training.doubt.states import Reading


@dataclass(frozen=True)
class Paragraph:
    """Each list has an entry for each of the reading's `end`."""

    reading: Reading
    correct: list[float]  # 1, 0, or NaN where nothing says
    harmless: list[bool]  # it adds no name or number that the reference lacks


def labelled_paragraphs(readings: Sequence[Reading], grader: Grader) -> list[Paragraph]:
    """The reference's details decide where they speak, and elsewhere a grader that judges claims."""
    readings = [one for one in readings if len(one.end) and not one.declines]
    claims: list[Sequence[Claim]] = [()] * len(readings)
    if hasattr(grader, "review"):
        claims = [own for _, own in review(grader, [(one.question, one.reply.text, ()) for one in readings])]
    return list(map(_labelled, readings, claims))


def _labelled(reading: Reading, claims: Sequence[Claim]) -> Paragraph:
    said, question = whole_sentences(reading.reply)[: len(reading.end)], reading.question
    correct, harmless = list[float](), list[bool]()
    for sentence in check_details(said, "\n".join(question.answers), question.question):
        correct.append(_correct(sentence, {claim.mark for claim in claims if claim.text in sentence.text}))
        # Once a reply has gone wrong, even its vague sentences may be about the wrong thing.
        harmless.append(not sentence.unconfirmed and (bool(sentence.named) or 0 not in correct))
    return Paragraph(reading, correct, harmless)


def _correct(sentence: Checked, marks: set[str]) -> float:
    if sentence.wrong or "contradicted" in marks:
        return 0
    return 1 if sentence.right or marks == {"supported"} else np.nan
