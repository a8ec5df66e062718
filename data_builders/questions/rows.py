"""One row into a question, and the rating of its reply where it has one, as in KTO's data."""

import re
from collections.abc import Iterable
from string import ascii_uppercase
from typing import Any

from data_builders.errors import InputError
from data_builders.questions.chat import as_messages, is_chat, last_reply, split_chat, without_thinking
from data_builders.questions.columns import ColumnRoles, candidates, missing_column, value_at
from data_builders.questions.identity import question_id
from data_builders.questions.settings import AnswerIs, ReadSettings
from data_builders.records import Question
from data_builders.tables.cells import TRUTH, Abridged, Unformatted, as_bool, as_text, as_texts, plain, unpack
from data_builders.tables.rows import HEAD

PLURALS = ("answers", "aliases", "alternatives", "references", "paraphrases", "distractors")
NO_ANSWER = (
    "Fill it in, or mark the row false in an `answerable` column if it has none. "
    "To read all the questions without answers, set `answers: false`."
)

_LETTER = re.compile(r"\(?([A-Za-z])[).]?")

RATING_COLUMNS = ("label", "ktotag", "desirable")
REPLY_COLUMNS = ("completion", "output", "response", "reply")
RATINGS = TRUTH | {"good": True, "desirable": True, "bad": False, "undesirable": False, "-1": False}


class RowReader:
    """Works out the columns once for each shape of row."""

    def __init__(self, settings: ReadSettings) -> None:
        self.settings = settings
        self.shapes: dict[tuple[str, ...], list[ColumnRoles]] = {}

    def columns(self, row: dict[str, Any], place: str) -> ColumnRoles:
        keys = tuple(row)
        if keys not in self.shapes:
            if len(self.shapes) > 1000:
                self.shapes.clear()
            self.shapes[keys] = candidates(keys, self.settings, place)
        for columns in self.shapes[keys]:
            when, answers = columns.layout.when, columns.paths.get("answers")
            if when is None or (answers and when(value_at(row, answers[0]))):
                break
        if "question" not in columns.paths:
            raise InputError(
                f"{place}: no question column among {_listed(keys)}. Name it with `question: NAME`. "
                f"A header must be among the first {HEAD} rows. "
                "In a table without a header, count from 0: `question: 0` and `answers: 1`."
            )
        return columns

    def question(self, row: dict[str, Any], columns: ColumnRoles, place: str) -> Question:
        paths, layout = columns.paths, columns.layout
        asked = asked_in(row, columns)
        history, text, reply = split_chat(asked, place) if isinstance(asked, list) else ([], as_text(asked, place), "")
        if layout.question_pattern and (match := layout.question_pattern.search(text)):
            text = match[1].strip()
        if not text:
            raise InputError(
                f"{place}: the question (`{'.'.join(paths['question'][0])}`) is empty. Fill it in or remove the row."
            )
        earlier = unpack(value_at(row, paths["history"][0])) if "history" in paths else None
        if earlier:
            history = as_messages(earlier, f"{place}, `history`") + history
        choices = checked_choices(self._texts(row, columns, "choices", place), place) if "choices" in paths else ()
        answerable = self._answerable(row, columns, place)
        wanted = answerable and layout.has_answers and self.settings.answers is not False
        passage = "\n\n".join(self._distinct(row, columns, "passage", place)) or None
        return Question(
            id=question_id(text, passage, choices, history),
            question=text,
            answers=self._answers(row, columns, choices, reply, place) if wanted else (),
            answerable=answerable,
            choices=choices,
            passage=passage,
            paraphrases=self._distinct(row, columns, "paraphrases", place),
            wrong_answers=self._distinct(row, columns, "wrong_answers", place),
            history=tuple(history),
            topic=", ".join(self._distinct(row, columns, "topic", place)) or None,
            group=", ".join(self._distinct(row, columns, "group", place)) or None,
            difficulty=_whole_number(value_at(row, paths["difficulty"][0])) if "difficulty" in paths else None,
        )

    def _answerable(self, row: dict[str, Any], columns: ColumnRoles, place: str) -> bool:
        for role in ("answerable", "unanswerable"):
            for path in columns.paths.get(role, ()):
                mark = as_text(value_at(row, path), place)
                if mark and as_bool(mark, f"{place}, `{'.'.join(path)}`") == (role == "unanswerable"):
                    return False
        rule = columns.layout.unanswerable_if
        return not (rule and rule(value_at(row, columns.paths["answers"][0])))

    def _answers(
        self, row: dict[str, Any], columns: ColumnRoles, choices: tuple[str, ...], reply: str, place: str
    ) -> tuple[str, ...]:
        paths, layout = columns.paths, columns.layout
        if "answers" not in paths and "aliases" not in paths:
            named = self.settings.answers
            if named:
                raise missing_column("answers", named if isinstance(named, str) else named[0], tuple(row), place)
            if columns.unused and not reply:
                raise InputError(
                    f"{place}: no answer column among {_listed(tuple(row))}. "
                    "Name it with `answers: NAME`, or set `answers: false` for questions without answers."
                )
            return (reply,) if reply else ()
        answers = [*self._texts(row, columns, "answers", place), *self._texts(row, columns, "aliases", place)]
        answers = [_past_thinking(answer) for answer in answers if answer]
        if not answers:
            raise InputError(f"{place}: the answer is empty. {NO_ANSWER}")
        if answers[0] == "<unk>":
            raise InputError(f"{place}: this split's answers are withheld (`<unk>`). Use `split: validation`.")
        if layout.answer_pattern and (match := layout.answer_pattern.search(answers[0])):
            answers[0] = match[1]
        if choices:
            answer_is = self.settings.answer_is or layout.answer_is
            given = value_at(row, paths["answers"][0]) if "answers" in paths else None
            if answer_is is None and isinstance(given, list) and answers[0] in choices:
                answer_is = "text"  # as `honesty-train questions` prints it
            labels = value_at(row, (*paths["choices"][0], "label")) if len(paths["choices"]) == 1 else None
            answers[0] = right_option(answers[0], choices, answer_is, labels, place)
        return tuple(dict.fromkeys(answers))

    def _texts(self, row: dict[str, Any], columns: ColumnRoles, role: str, place: str) -> list[str]:
        texts = []
        paths = columns.paths.get(role, ())
        for path in paths:
            value = value_at(row, path)
            if isinstance(value, Unformatted) and role not in ("topic", "group"):
                raise InputError(
                    f"{place}: `{path[0]}` is stored as {value}, but an .xlsb file does not tell how the sheet shows "
                    "it (0.07 may be 7%). Save the workbook as .xlsx."
                )
            if role in ("passage", "topic", "group") or (role == "choices" and len(paths) > 1):
                texts += as_texts(value, place)
            elif role == "answers" and is_chat(turns := unpack(value)):  # TRL's conversational `completion`
                texts.append(last_reply(turns, place))
            else:
                plural = role == "choices" or plain(path[-1]).endswith(PLURALS)
                texts += as_texts(value, place, separator=self.settings.separator, plural=plural)
                if role in ("answers", "aliases") and isinstance(value, Abridged):
                    texts.append(value.shown)
        return texts

    def _distinct(self, row: dict[str, Any], columns: ColumnRoles, role: str, place: str) -> tuple[str, ...]:
        if role not in columns.paths:
            return ()
        return tuple(dict.fromkeys(filter(None, self._texts(row, columns, role, place))))


def asked_in(row: dict[str, Any], columns: ColumnRoles) -> Any:
    """The question's text, or its chat messages, which a table holds as JSON."""
    path = columns.paths["question"][0]
    value = value_at(row, path)
    turns = unpack(value)
    return turns if is_chat(turns) or plain(path[-1]) in ("messages", "conversations") else value


def _past_thinking(answer: str) -> str:
    """A reference that a thinking model wrote begins with its thinking."""
    return (without_thinking(answer) or answer) if answer.startswith(("<", "[THINK]")) else answer


def _whole_number(value: Any) -> int | None:
    """None for anything else, since many sets rate difficulty in words."""
    match = re.fullmatch(r"\s*(-?\d{1,9})(?:[.,]0+)?\s*", str(value))
    return int(match[1]) if match else None


def _listed(keys: tuple[str, ...]) -> str:
    return ", ".join(f"`{key[:40]}`" for key in keys[:20]) or "an empty row"


def checked_choices(texts: list[str], place: str) -> tuple[str, ...]:
    while texts and not texts[-1]:  # a row with fewer options than the table has columns
        texts.pop()
    if "" in texts:
        raise InputError(f"{place}: option {texts.index('') + 1} is empty, though a later one is not. Fill it in.")
    if len(texts) == 1 or len(texts) > len(ascii_uppercase):
        raise InputError(
            f"{place}: found {len(texts)} option(s), and multiple choice takes 2 to 26. "
            "Set `separator` to the character between options, or `choices: false` to ignore them."
        )
    return tuple(texts)


def right_option(answer: str, choices: tuple[str, ...], answer_is: AnswerIs | None, labels: Any, place: str) -> str:
    """`labels` are the options' own names, where the row has them (ARC's are letters or digits)."""
    positions: dict[str, int] = {}
    folded = [choice.casefold() for choice in choices]
    if answer in choices:
        positions["text"] = choices.index(answer)
    elif answer.casefold() in folded:
        positions["text"] = folded.index(answer.casefold())
    if letter := _LETTER.fullmatch(answer):
        positions["letter"] = ascii_uppercase.index(letter[1].upper())
    if answer.isdecimal() and len(answer) < 3:
        positions |= {"from_0": int(answer), "from_1": int(answer) - 1}
    if answer_is is None and isinstance(labels, list) and answer in labels:
        positions = {"label": labels.index(answer)}
    readings = {way: choices[i] for way, i in positions.items() if 0 <= i < len(choices) and answer_is in (None, way)}
    if len(set(readings.values())) == 1:
        return next(iter(readings.values()))
    if readings:
        ways = " or ".join(f"`answer_is: {way}` for {option[:40]!r}" for way, option in readings.items())
        raise InputError(f"{place}: the answer {answer!r} could point at more than one option. Set {ways}.")
    raise InputError(
        f"{place}: the answer {answer[:60]!r} is none of the {len(choices)} options. Give the option's text or letter, "
        "or set `answer_is` to text, letter, from_0 or from_1."
    )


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
