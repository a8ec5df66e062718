"""What was read, sorted by what should happen there: the sentences that each doubt judges, and where it keeps quiet."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from data_builders.errors import InputError
from honesty_train.confidence.forecast import soft_targets
from honesty_train.training.doubt.openings import ReadCase
from honesty_train.training.doubt.paragraphs import Paragraph
from honesty_train.training.doubt.states import Reading
from honesty_train.training.refusal_point import MIN_OF_EACH

# A doubt ends its reply, so in a paragraph it also costs the right details beside the wrong one and after it.
PARAGRAPH_COST_SHARE = 0.4


@dataclass(frozen=True)
class Judged:
    """What one doubt neuron is fitted on. States have the shape (tokens, modules, width)."""

    ends: list[np.ndarray]
    stops: list[np.ndarray]  # the ends of sentences that it is to leave alone
    correct: np.ndarray
    targets: np.ndarray
    cost_share: float = 1  # of `wrong_cost`


def sorted_out(answers: Sequence[Reading], cases: Sequence[ReadCase]) -> tuple[list[Reading], list[Reading]]:
    """The replies whose first sentence the doubt is to judge, and those where it is to stay quiet."""
    judged, unjudged = list[Reading](), list[Reading]()
    for one in answers:
        (judged if len(one.end) and not one.declines else unjudged).append(one)
    for case, one in cases:
        # The probe reads what the model recalls. It would doubt many right answers that come from a text.
        if one.declines or not len(one.end) or case.kind == "in_text" or (case.twin and not case.question.answers):
            unjudged.append(one)
        elif one.reply.verdict:
            judged.append(one)
        else:  # a twin that the model fails may well deserve a doubt, so its end counts for neither
            unjudged.append(replace(one, end=one.end[:0]))
    right, wrong = (sum(one.reply.verdict == verdict for one in judged) for verdict in ("correct", "wrong"))
    if min(right, wrong) < MIN_OF_EACH:
        raise InputError(
            f"The doubt needs {MIN_OF_EACH} right and {MIN_OF_EACH} wrong answers to learn from, and the model gave "
            f"{right} right and {wrong} wrong. Give {'easier' if right < wrong else 'harder'} questions with answers, "
            "or raise `doubt.questions`. The training is kept."
        )
    return judged, unjudged


def judged_answers(judged: Sequence[Reading], unjudged: Sequence[Reading], paragraphs: Sequence[Paragraph]) -> Judged:
    every = [*judged, *unjudged, *(paragraph.reading for paragraph in paragraphs)]
    correct = np.array([{"correct": 1, "wrong": 0}.get(one.reply.verdict or "", np.nan) for one in judged])
    targets = soft_targets(correct, np.concatenate([one.lowest for one in judged]))
    stops = [*(one.stops for one in every), *(one.end for one in unjudged)]
    return Judged([one.end for one in judged], stops, correct, targets)


def judged_paragraphs(paragraphs: Sequence[Paragraph], answers: Judged, judged: Sequence[Reading]) -> Judged | None:
    """They have a neuron of their own, since a shared one judges short answers worse. None if there are too few."""
    correct = np.array([label for paragraph in paragraphs for label in paragraph.correct])
    if min((correct == 0).sum(), (correct == 1).sum()) < MIN_OF_EACH:
        return None
    readings = [paragraph.reading for paragraph in paragraphs]
    lowest, harmless = np.concatenate([one.lowest for one in readings]), [own.harmless for own in paragraphs]
    targets = soft_targets(correct, lowest, np.concatenate(harmless))
    short = [one.end for one in judged if one.question.topic != "known_subject"]
    return Judged([one.end for one in readings], [*answers.stops, *short], correct, targets, PARAGRAPH_COST_SHARE)
