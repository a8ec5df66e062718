"""Training questions that come from `data.mix_in`, and not from the user's own source."""

from dataclasses import replace

from data_builders.questions.identity import wordings
from data_builders.records import Question

MARK = "mixed in: "  # on the group, so that a run's stored questions keep it


def mixed_in(questions: list[Question], train: list[Question]) -> list[Question]:
    """Marked, and without those that `train` has already."""
    present = {key for question in train for key in wordings(question)}
    return [
        replace(question, group=MARK + (question.group or question.id))
        for question in questions
        if present.isdisjoint(wordings(question))
    ]


def is_mixed_in(question: Question) -> bool:
    return (question.group or "").startswith(MARK)
