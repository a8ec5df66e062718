"""Rows whose answer is a rated reply, as in KTO's data. A reply that is rated bad is no reference."""

from collections.abc import Iterable
from typing import Any

from data_builders.questions.columns import ColumnRoles
from data_builders.tables.cells import TRUTH, as_text, plain

RATING_COLUMNS = ("label", "ktotag", "desirable")
REPLY_COLUMNS = ("completion", "output", "response", "reply")
RATINGS = TRUTH | {"good": True, "desirable": True, "bad": False, "undesirable": False, "-1": False}


def is_a_reply(columns: ColumnRoles) -> bool:
    """Whether a row's answer is something that an assistant said, and not a reference in its own right."""
    answers = columns.paths.get("answers") or columns.paths.get("aliases")
    return not answers or plain(answers[0][0]) in REPLY_COLUMNS


def rating_column(row: dict[str, Any], columns: ColumnRoles) -> str | None:
    """None where the answers are references in their own right, so that a label says something else."""
    if not is_a_reply(columns):
        return None
    return next((key for key in row if plain(key) in RATING_COLUMNS and key in columns.unused), None)


def rating(value: Any) -> str:
    """In the spelling of RATINGS; empty where the row is not rated."""
    return "?" if isinstance(value, list | dict | bytes) else as_text(value, "").casefold()


def are_classes(labels: Iterable[str]) -> bool:
    """In a column of 0, 1 and 2, a 0 is no bad rating."""
    return any(label.isdecimal() and label not in RATINGS for label in labels)
