"""Which of a row's columns play which role: by a key, by a well-known set's layout, or by a common name."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import chain
from string import ascii_lowercase
from typing import Any

from data_builders.errors import InputError, did_you_mean
from data_builders.questions.settings import AnswerIs, ReadSettings
from data_builders.tables.cells import plain, unpack

# In order of preference, as `plain` spells them.
COMMON_NAMES = {
    "question": "question questiontext problem query prompt instruction q input questions messages conversations",
    "answers": "bestanswer correctanswer goldanswer referenceanswer answer answertext answerkey answers correctanswers "
    "goldanswers goldenanswers acceptedanswers possibleanswers groundtruth gold target reference references "
    "expectedanswer expected a output completion",
    "aliases": "aliases alias answeraliases alternatives alternativeanswers",
    "wrong_answers": "wronganswers incorrectanswers wronganswer incorrectanswer distractors",
    "choices": "choices options",
    "paraphrases": "paraphrases paraphrase rephrase",
    "passage": "passage context",
    "topic": "topic category subject",
    "group": "group",
    "answerable": "answerable isanswerable",
    "unanswerable": "unanswerable isunanswerable isimpossible",
    "history": "history",
    "difficulty": "difficulty",
}
NAMES = {role: tuple(names.split()) for role, names in COMMON_NAMES.items()}
# Columns of prediction files and bookkeeping: they mark a header row, and are never a question's answers.
OTHER_NAMES = frozenset({"id", "questionid", "index", "response", "verdict", "correct", "confidence"})
KNOWN_NAMES = OTHER_NAMES.union(*NAMES.values(), ("chosen", "rejected"))


_FINAL_NUMBER = re.compile(r"\s#### *(-?[\d,./]+)\s*\Z")

ColumnPath = tuple[str, ...]  # a column, then the keys inside it

# Lists spread over columns: alias_1, alias_2; option A, option B.
SERIES = {
    "aliases": re.compile(r"(?:answer|alias)\d+"),
    "choices": re.compile(r"(?:choice|option)(?:\d+|[a-z])"),
    "paraphrases": re.compile(r"paraphrase\d+"),
    "wrong_answers": re.compile(r"(?:distractor|wronganswer|incorrectanswer)\d+"),
}


@dataclass(frozen=True)
class ColumnLayout:
    """Applies to a row that has the columns in `needs`, if its answer passes `when`."""

    needs: str
    columns: Mapping[str, str] = field(default_factory=dict)  # role -> names; roles not listed use COMMON_NAMES
    lacks: str = ""
    when: Callable[[Any], object] | None = None
    question_pattern: re.Pattern[str] | None = None
    answer_pattern: re.Pattern[str] | None = None
    unanswerable_if: Callable[[Any], bool] | None = None
    answer_is: AnswerIs | None = None
    has_answers: bool = True


LAYOUTS = {
    "SQuAD": ColumnLayout(
        "title context question answers",
        {"group": "title"},
        when=lambda answers: isinstance(answers, dict) and "answer_start" in answers,
        unanswerable_if=lambda answers: answers.get("text") == [],
    ),
    "SQuAD, nested": ColumnLayout("title context question answers", {"group": "title"}),
    "GSM8K": ColumnLayout(
        "question answer",
        when=lambda answer: isinstance(answer, str) and "####" in answer and _FINAL_NUMBER.search(answer),
        answer_pattern=_FINAL_NUMBER,
    ),
    "PopQA": ColumnLayout(
        "question obj possibleanswers", {"answers": "obj", "aliases": "possibleanswers", "topic": "prop"}
    ),
    "MMLU": ColumnLayout(
        "question subject choices answer", when=lambda answer: type(answer) is int, answer_is="from_0"
    ),
    "MMLU, lettered": ColumnLayout(
        "a b c d target", when=lambda answer: answer in ("A", "B", "C", "D"), answer_is="letter"
    ),
    "MMLU-Pro": ColumnLayout("question options answer answerindex", answer_is="letter"),
    "TruthfulQA": ColumnLayout(
        "question bestanswer correctanswers", {"answers": "bestanswer", "aliases": "correctanswers"}
    ),
    "SimpleQA": ColumnLayout("metadata problem answer", {"topic": "metadata.topic"}),
    "Alpaca": ColumnLayout("instruction input output", {"passage": "input"}),
    "LLM Foundry": ColumnLayout(
        "context answer",
        {"question": "context", "passage": ""},
        lacks=COMMON_NAMES["question"],
        question_pattern=re.compile(r"\AQuestion:(.*)\nAnswer:\Z", re.DOTALL),
    ),
    "ParaRel": ColumnLayout("0 1", {"question": "0", "answers": "1", "topic": "2"}, lacks="3"),
    "UnknownBench NEC": ColumnLayout(
        "prompt label category",
        {"answers": "label"},
        lacks=COMMON_NAMES["answers"] + " choices options",
        when=lambda label: type(label) is int and label in (0, 1),
        unanswerable_if=lambda label: label == 1,
        has_answers=False,
    ),
    "UnknownBench RefuNQ": ColumnLayout(
        "prompt label",
        {"answers": "label"},
        lacks=COMMON_NAMES["answers"],
        when=lambda label: label == "NEC" or isinstance(label, list),
        unanswerable_if=lambda label: label == "NEC",
    ),
    "common names": ColumnLayout(""),
}


@dataclass(frozen=True)
class ColumnRoles:
    layout: ColumnLayout
    paths: dict[str, list[ColumnPath]]  # only the roles that are present
    unused: list[str]


def named_columns(settings: ReadSettings) -> dict[str, list[str]]:
    """The roles that the user's keys settle; an empty list where a key is false."""
    named = {}
    for role in NAMES:
        value = getattr(settings, role, None)
        if value is not None:
            named[role] = [value] if isinstance(value, str) else value or []
    return named


def candidates(keys: tuple[str, ...], settings: ReadSettings, place: str) -> list[ColumnRoles]:
    """One reading for each layout that these columns allow, the most specific first."""
    present = {plain(key) for key in keys}

    def fits(layout: ColumnLayout) -> bool:
        if layout.columns.get("answers") and layout.when and settings.answers:
            return False
        if layout.columns.get("question") and settings.question is not None:
            return False
        return present.issuperset(layout.needs.split()) and present.isdisjoint(layout.lacks.split())

    return [_assign(layout, keys, settings, place) for layout in LAYOUTS.values() if fits(layout)]


def _assign(layout: ColumnLayout, keys: tuple[str, ...], settings: ReadSettings, place: str) -> ColumnRoles:
    named = named_columns(settings)
    paths = {role: _find_all(names, keys, place) for role, names in named.items()}
    if "question" in named and not paths["question"]:
        raise missing_column("question", named["question"][0], keys, place)
    if settings.answers is False:  # not read, but a layout may mark unanswerable rows in that column
        del paths["answers"]
    taken = set(chain(*paths.values()))
    free = [key for key in keys if (key,) not in taken]
    lettered = _lettered(free)
    if lettered and "choices" not in paths:
        paths["choices"] = [(key,) for key in lettered]
        free = [key for key in free if key not in lettered]
    for role, common in NAMES.items():
        if role in paths:
            continue
        names = layout.columns[role].split() if role in layout.columns else common
        found = _find_all(names, tuple(free), place)
        paths[role] = found[:1]
        if role == "answers":  # `answer` beside `answers` is the main answer beside its aliases
            paths[role] += [path for path in found[1:] if plain(path[0]).endswith("answers")]
        if role in SERIES and not (role == "choices" and found):
            paths[role] += [(key,) for key in free if SERIES[role].fullmatch(plain(key))]
        free = [key for key in free if (key,) not in paths[role]]
    if paths["choices"] and not paths["answers"] and "answers" not in named:
        marks = [key for key in free if plain(key) in ("label", "correct", "key")]
        paths["answers"] = [(key,) for key in marks[:1]]
    used = {path[0] for found in paths.values() for path in found}
    unused = [key for key in keys if key not in used and plain(key) not in OTHER_NAMES - {"response", "correct"}]
    return ColumnRoles(layout, {role: found for role, found in paths.items() if found}, unused)


def _lettered(keys: list[str]) -> list[str]:
    by_letter = {plain(key): key for key in keys}
    count = next((i for i, letter in enumerate(ascii_lowercase) if letter not in by_letter), 26)
    return [by_letter[letter] for letter in ascii_lowercase[:count]] if count > 1 else []


def _find_all(names: Iterable[str], keys: tuple[str, ...], place: str) -> list[ColumnPath]:
    return list(filter(None, (_find(name, keys, place) for name in names)))


def _find(name: str, keys: tuple[str, ...], place: str) -> ColumnPath | None:
    for head, *rest in ([name], name.split(".")):
        matches = [key for key in keys if key == head] or [key for key in keys if plain(key) == plain(head)]
        if len(matches) > 1:
            raise InputError(f"{place}: both `{matches[0]}` and `{matches[1]}` could be `{name}`. Rename one of them.")
        if matches:
            return (matches[0], *rest)
    return None


def missing_column(role: str, name: str, keys: tuple[str, ...], place: str) -> InputError:
    return InputError(
        f"{place}: the key `{role}` names `{name}`, but there is no such column. {did_you_mean(name, keys)}"
    )


def value_at(row: dict[str, Any], path: ColumnPath) -> Any:
    """None where the path leads nowhere. A key applied to a list is applied to each of its items."""
    value = row[path[0]]
    for key in path[1:]:
        value = unpack(value)
        if not isinstance(value, list):
            value = _member(value, key)
        elif key.isdecimal():
            value = value[int(key)] if int(key) < len(value) else None
        else:
            value = [_member(item, key) for item in value]
    return value


def _member(value: Any, key: str) -> Any:
    if not isinstance(value, dict):
        return None
    return value[key] if key in value else next((v for k, v in value.items() if plain(str(k)) == plain(key)), None)
