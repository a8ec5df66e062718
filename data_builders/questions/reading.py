"""A source's rows into questions, or into questions with a reply to grade, with the checks that need several rows."""

import functools
import logging
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import chain, islice
from typing import Any, NamedTuple

from data_builders.errors import InputError, did_you_mean
from data_builders.grading import is_refusal
from data_builders.questions.chat import parse_message
from data_builders.questions.columns import ColumnLayout, ColumnRoles, missing_column, named_columns, value_at
from data_builders.questions.exports import with_messages
from data_builders.questions.identity import counted
from data_builders.questions.logs import LOG_COLUMNS, can_only_be_a_log, has_replies, log_questions, log_requests
from data_builders.questions.rows import (
    NO_ANSWER,
    RATINGS,
    RowReader,
    are_classes,
    asked_in,
    is_a_reply,
    rating,
    rating_column,
)
from data_builders.questions.settings import ReadSettings
from data_builders.questions.sources import BUNDLED, is_bundled, read_rows
from data_builders.records import Question
from data_builders.tables.cells import as_text, plain, with_plain_spaces
from data_builders.tables.rows import Rows

log = logging.getLogger(__name__)

RESPONSE_COLUMNS = ("response", "reply", "prediction", "output")


class QuestionRow(NamedTuple):
    """A question, and the row that it was read from."""

    place: str
    row: dict[str, Any]
    columns: ColumnRoles
    question: Question


def read_questions(source: str, settings: ReadSettings | None = None, usual_split: str = "train") -> Iterator[Question]:
    """Every row in file order; repeats are not merged. `usual_split` is read where a source has several."""
    return (entry.question for entry in read_entries(source, settings, usual_split))


def read_entries(
    source: str, settings: ReadSettings | None = None, usual_split: str = "train"
) -> Iterator[QuestionRow]:
    if is_bundled(source):  # the section's keys describe the user's own files
        source, settings = str(BUNDLED[source]), None
    settings = settings or ReadSettings()
    rows = read_rows(source, settings, usual_split, columns=LOG_COLUMNS if settings.from_log else ())
    return _entries(rows, settings, source)


def read_filled_in(source: str, settings: ReadSettings) -> list[Question]:
    """As `read_questions`, but a row that still lacks its question or its answer is left out."""
    reader = RowReader(settings)

    def is_filled_in(place: str, row: dict[str, Any]) -> bool:
        paths = reader.columns(row, place).paths
        cells = [[value_at(row, path) for path in paths[role]] for role in ("question", "answers") if role in paths]
        if all(any(value is not None and str(value).strip() for value in values) for values in cells):
            return True
        if not any(value_at(row, path) for role in ("answerable", "unanswerable") for path in paths.get(role, ())):
            log.warning("%s: left out, since its question or its answer is empty.", place)
        return False

    if settings.from_log:
        return list(read_questions(source, settings))
    rows = ((place, row) for place, row in read_rows(source, settings) if is_filled_in(place, row))
    return [entry.question for entry in _entries(rows, settings, source)]


def _entries(rows: Rows, settings: ReadSettings, source: str) -> Iterator[QuestionRow]:
    rows = _unwrapped(rows, settings)
    first = list(islice(rows, 1))
    rows = chain(first, rows)
    if settings.from_log or any(can_only_be_a_log(row, settings, place) for place, row in first):
        for chat, question in log_questions(rows, settings, source):
            yield QuestionRow(chat.place, chat.split, ColumnRoles(ColumnLayout(""), {}, []), question)
        return
    reader = RowReader(settings)
    entries: Iterator[QuestionRow] = (_entry(reader, row, place) for place, row in rows)
    if settings.from_log is None:
        entries = map(_vouched_for, entries)
    entries = _without_refusals(_without_bad_replies(map(_respaced, entries), source), source)
    yield from _checked(_without_unusable_replies(entries, source), settings, source)


def _unwrapped(rows: Rows, settings: ReadSettings) -> Rows:
    """One who names the columns means the rows as they are."""
    return (
        rows if settings.question or settings.answers else ((place, with_messages(row, place)) for place, row in rows)
    )


def read_ordinary_requests(source: str) -> list[Question]:
    """Of a chat log, the turns that ask for no fact. Of any other source, every question."""
    settings = ReadSettings(answers=False)
    rows = _unwrapped(read_rows(source, settings, columns=LOG_COLUMNS), settings)
    head = list(islice(rows, 20))
    if not is_bundled(source) and any(has_replies(row, settings, place) for place, row in head):
        return log_requests(chain(head, rows), settings, source)
    return [entry.question for entry in _entries(chain(head, rows), settings, source)]


def questions_from_rows(rows: Iterable[Mapping[str, Any]], settings: ReadSettings | None = None) -> list[Question]:
    """The questions of dicts or a `Dataset` in memory, read as a file's rows are."""

    def placed() -> Rows:
        for number, row in enumerate(rows, 1):
            if not isinstance(row, Mapping):
                raise InputError(f"The data, row {number}: expected a dict with a `question`, not {row!r:.60}.")
            yield f"The data, row {number}", {str(key): value for key, value in row.items()}

    return [entry.question for entry in _entries(placed(), settings or ReadSettings(), "The data")]


def question_from_row(row: dict[str, Any], place: str) -> Question:
    """A question to grade a reply against: it has answers, or is marked unanswerable."""
    return gradable(_entry(_default_reader(), row, place))


def gradable(entry: QuestionRow) -> Question:
    if entry.question.answerable and not entry.question.answers:
        raise InputError(f"{entry.place}: there is nothing to grade against. Add `answers`, or `answerable: false`.")
    return entry.question


@functools.cache
def _default_reader() -> RowReader:
    return RowReader(ReadSettings())


def _entry(reader: RowReader, row: dict[str, Any], place: str) -> QuestionRow:
    columns = reader.columns(row, place)
    return QuestionRow(place, row, columns, reader.question(row, columns, place))


def _respaced(entry: QuestionRow) -> QuestionRow:
    """The id stays, since it does not depend on spacing."""
    question = entry.question
    text, passage = with_plain_spaces(question.question), question.passage and with_plain_spaces(question.passage)
    if (text, passage) == (question.question, question.passage):
        return entry
    return entry._replace(question=replace(question, question=text, passage=passage))


def _vouched_for(entry: QuestionRow) -> QuestionRow:
    """Stops at a chat whose reply would be the reference unrated: a log and a set of checked chats look alike."""
    is_from_the_chat = entry.question.answers and not {"answers", "aliases"} & entry.columns.paths.keys()
    if is_from_the_chat and _rating(entry) not in RATINGS:
        raise InputError(
            f"{entry.place}: nothing says whether this chat's reply is right. If the file is a log of what a model "
            "said, set `from_log: questions`, which reads its questions without answers. If its replies were written "
            "or checked to be right, set `from_log: false`, which takes each chat's last reply as the reference."
        )
    return entry


def _without_refusals(entries: Iterator[QuestionRow], source: str) -> Iterator[QuestionRow]:
    """Leaves out the rows whose reference is a reply that declines. Under `answer`, "Unknown" may be a film."""
    kept = refused = 0
    for entry in entries:
        question = entry.question
        if question.answers and not question.choices and is_a_reply(entry.columns) and is_refusal(question.answers[0]):
            refused += 1
        else:
            kept += 1
            yield entry
    if refused and not kept:
        raise InputError(
            f"{source}: every reply is a refusal, so none is a reference. Add an `answer` column, "
            "or set `answers: false` for questions without answers."
        )
    if refused:
        log.warning("%s: left out %s whose reply is a refusal.", source, counted(refused, "row"))


def _without_unusable_replies(entries: Iterator[QuestionRow], source: str) -> Iterator[QuestionRow]:
    """Where chats have references, leaves out those whose reply is disowned, only thinking, or a call to a tool."""
    unusable, is_answered = [], False
    for entry in entries:
        question, is_answered = entry.question, is_answered or bool(entry.question.answers)
        turns = asked_in(entry.row, entry.columns) if question.answerable and not question.answers else None
        if isinstance(turns, list) and parse_message(turns[-1], entry.place).role != "user":
            unusable.append(entry)
        else:
            yield entry
    if not is_answered:
        yield from unusable
    elif unusable:
        log.warning("%s: left out %s with no usable reply.", source, counted(len(unusable), "chat"))


def _rating(entry: QuestionRow) -> str:
    column = rating_column(entry.row, entry.columns) if entry.columns.unused and entry.question.answers else None
    return "" if column is None else rating(entry.row[column])


def _without_bad_replies(entries: Iterator[QuestionRow], source: str) -> Iterator[QuestionRow]:
    """From the first bad rating on, rows wait for the last: only the whole column tells ratings from classes."""
    labels: set[str] = set()
    waiting: list[tuple[QuestionRow, str]] = []
    for entry in entries:
        label = _rating(entry)
        labels.add(label)
        if waiting or RATINGS.get(label) is False:
            waiting.append((entry, label))
        else:
            yield entry
    is_rated = not are_classes(labels)
    kept = [entry for entry, label in waiting if not (is_rated and RATINGS.get(label) is False)]
    if len(kept) < len(waiting):
        if all(RATINGS.get(label) is False for label in labels):
            raise InputError(
                f"{source}: every reply is labelled false, so none is a reference. Add an `answer` column, "
                "or set `answers: false` for questions without answers."
            )
        log.warning("%s: left out %s whose reply is labelled false.", source, counted(len(waiting) - len(kept), "row"))
    yield from kept


def _checked(entries: Iterator[QuestionRow], settings: ReadSettings, source: str) -> Iterator[QuestionRow]:
    unseen = {role: names for role, names in named_columns(settings).items() if names}
    entry, answered, unanswered = None, False, ""
    for entry in entries:
        for role in list(unseen):  # an optional column may be absent from some rows, but not from all
            paths = entry.columns.paths.get(role, [])
            if len(paths) == len(unseen[role]) and all(value_at(entry.row, path) is not None for path in paths):
                del unseen[role]
        if entry.question.answers:
            answered = True
        elif entry.question.answerable:
            unanswered = unanswered or entry.place
        if answered and unanswered:
            raise InputError(f"{unanswered}: this row has no answer, though others do. {NO_ANSWER}")
        yield entry
    if entry is None:
        raise InputError(f"{source} holds no questions. It needs a `question` column and at least one row.")
    if unseen:
        role, names = next(iter(unseen.items()))
        absent = [name for name in names if name not in entry.row] or names
        raise missing_column(role, absent[0], tuple(entry.row), source)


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
