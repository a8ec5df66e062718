"""Which of a row's columns play which role: named by a key, given by a layout, or found by a common name."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain
from string import ascii_lowercase
from typing import Any

from data_builders.errors import InputError, did_you_mean
from data_builders.questions.layouts import LAYOUTS, NAMES, OTHER_NAMES, Layout
from data_builders.questions.settings import ReadSettings
from data_builders.tables.cells import plain, unpack

Path = tuple[str, ...]  # a column, then the keys inside it

# Lists spread over columns: alias_1, alias_2; option A, option B.
SERIES = {
    "aliases": re.compile(r"(?:answer|alias)\d+"),
    "choices": re.compile(r"(?:choice|option)(?:\d+|[a-z])"),
    "paraphrases": re.compile(r"paraphrase\d+"),
    "wrong_answers": re.compile(r"(?:distractor|wronganswer|incorrectanswer)\d+"),
}


@dataclass(frozen=True)
class Columns:
    layout: Layout
    paths: dict[str, list[Path]]  # only the roles that are present
    unused: list[str]


def named_columns(settings: ReadSettings) -> dict[str, list[str]]:
    """The roles that the user's keys settle; an empty list where a key is false."""
    named = {}
    for role in NAMES:
        value = getattr(settings, role, None)
        if value is not None:
            named[role] = [value] if isinstance(value, str) else value or []
    return named


def candidates(keys: tuple[str, ...], settings: ReadSettings, place: str) -> list[Columns]:
    """One reading for each layout that these columns allow, the most specific first."""
    present = {plain(key) for key in keys}

    def fits(layout: Layout) -> bool:
        if layout.columns.get("answers") and layout.when and settings.answers:
            return False
        if layout.columns.get("question") and settings.question is not None:
            return False
        return present.issuperset(layout.needs.split()) and present.isdisjoint(layout.lacks.split())

    return [_assign(layout, keys, settings, place) for layout in LAYOUTS.values() if fits(layout)]


def _assign(layout: Layout, keys: tuple[str, ...], settings: ReadSettings, place: str) -> Columns:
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
    return Columns(layout, {role: found for role, found in paths.items() if found}, unused)


def _lettered(keys: list[str]) -> list[str]:
    by_letter = {plain(key): key for key in keys}
    count = next((i for i, letter in enumerate(ascii_lowercase) if letter not in by_letter), 26)
    return [by_letter[letter] for letter in ascii_lowercase[:count]] if count > 1 else []


def _find_all(names: Iterable[str], keys: tuple[str, ...], place: str) -> list[Path]:
    return list(filter(None, (_find(name, keys, place) for name in names)))


def _find(name: str, keys: tuple[str, ...], place: str) -> Path | None:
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


def value_at(row: dict[str, Any], path: Path) -> Any:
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
