"""Repeated questions into one, with a result that does not depend on the order of the rows."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

from data_builders.records import Question


def merge_repeats(questions: Iterable[Question], source: str, notes: list[str]) -> list[Question]:
    merged: dict[str, Question] = {}
    repeats: dict[str, list[Question]] = {}
    for question in questions:
        first = merged.setdefault(question.id, question)
        if first is not question:
            repeats.setdefault(question.id, [first]).append(question)
    for key, rows in repeats.items():
        merged[key] = _merge(rows)
    if repeats:
        extra = sum(len(rows) - 1 for rows in repeats.values())
        differing = sum(len({frozenset(row.answers) for row in rows}) > 1 for rows in repeats.values())
        note = f"{source}: merged {counted(extra, 'repeated row')}, leaving {counted(len(merged), 'question')}."
        if differing:
            note += f" For {differing:,} of them the rows gave different answers, and all are accepted."
        notes.append(note)
    disputed = sum(len({row.answerable for row in rows}) > 1 for rows in repeats.values())
    if disputed:
        notes.append(f"{source}: kept {counted(disputed, 'question')} as answerable that a repeat marks unanswerable.")
    return list(merged.values())


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _merge(rows: list[Question]) -> Question:
    """The main answer is the one that most rows give; ties go by the alphabet."""
    votes = Counter(row.answers[:1] for row in rows)
    rows = sorted(
        rows, key=lambda row: (not row.answers, -votes[row.answers[:1]], row.answers, row.question, row.passage or "")
    )
    answers = dict.fromkeys(answer for row in rows for answer in row.answers)
    return replace(
        rows[0],
        answers=tuple(answers),
        answerable=any(row.answerable for row in rows),
        paraphrases=tuple(sorted({text for row in rows for text in row.paraphrases})),
        wrong_answers=tuple(sorted({text for row in rows for text in row.wrong_answers} - answers.keys())),
        topic=min((row.topic for row in rows if row.topic), default=None),
        group=min((row.group for row in rows if row.group), default=None),
    )
