"""Rows that hold a question and a reply to grade."""

from collections.abc import Iterator
from typing import Any

from data_builders.errors import InputError, did_you_mean
from data_builders.questions.reading import QuestionRow, gradable, read_entries
from data_builders.questions.settings import ReadSettings
from data_builders.records import Question
from data_builders.tables.cells import as_text, plain

RESPONSE_COLUMNS = ("response", "reply", "prediction", "output")


def read_replies(
    source: str, settings: ReadSettings, column: str | None = None
) -> Iterator[tuple[dict[str, Any], Question, str]]:
    """Each row, its question as `read_questions` gives it, and the reply in `column` or under a common name."""
    for entry in read_entries(source, settings):
        yield entry.row, gradable(entry), _reply(entry, column)


def _reply(entry: QuestionRow, column: str | None) -> str:
    place, row = entry.place, entry.row
    keys = {plain(key): key for key in row}
    present = [keys[name] for name in ([plain(column)] if column else RESPONSE_COLUMNS) if name in keys]
    if not present:
        hint = did_you_mean(column, row) if column else "Name another column with --response."
        raise InputError(f"{place}: it needs a `{column or 'response'}`. Its columns are: {', '.join(row)}. {hint}")
    roles: dict[str, str] = {}
    for role, paths in entry.columns.paths.items():
        roles |= {path[0]: role for path in paths}
    free = [key for key in present if key not in roles]
    if not free:
        raise InputError(
            f"{place}: `{present[0]}` cannot be both the row's `{roles[present[0]]}` and the reply to grade. "
            "Give the references in `answer` and the replies in `response`, or name them with --answers and --response."
        )
    reply = row[free[0]]
    if isinstance(reply, list | dict):
        raise InputError(f"{place}: it needs a `response`, as text, but `{free[0]}` is a list or an object.")
    return reply if isinstance(reply, str) else as_text(reply, place)
