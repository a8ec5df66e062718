"""JSON and JSON Lines, told apart by content because their file names are often swapped."""

import json
import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from data_builders.errors import InputError
from data_builders.tables.cells import WrittenFloat, plain
from data_builders.tables.limits import MAX_CELL
from data_builders.tables.rows import Rows, TableOptions
from data_builders.tables.text_files import lines, open_text

MAX_DOCUMENT = 200_000_000  # characters; a document is held in memory whole, JSON Lines is not
_SPACE = re.compile(r"[\s\ufeff]*")


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        seen: set[str] = set()
        for key, _ in pairs:
            if key in seen:
                raise ValueError(f"the key `{key}` stands twice in one object")
            seen.add(key)
    return result


_DECODER = json.JSONDecoder(parse_float=WrittenFloat, object_pairs_hook=_object, strict=False)


def json_rows(path: Path, options: TableOptions) -> Rows:
    known = options.known_names
    header: list[str] | None = None
    for index, (place, value) in enumerate(_items(path, options)):
        if isinstance(value, dict):
            yield place, value
        elif isinstance(value, str):
            yield place, {"question": value}
        elif not isinstance(value, list):
            raise InputError(f'{place}: expected an object such as {{"question": ...}} but found {json.dumps(value)}.')
        elif value and all(isinstance(turn, dict) and "role" in turn for turn in value):
            yield place, {"messages": value}
        elif index == 0 and sum(isinstance(v, str) and not v.isdecimal() and plain(v) in known for v in value) > 1:
            header = [str(name) for name in value]
        elif header and len(value) != len(header):
            raise InputError(f"{place} has {len(value)} values, but the first row names {len(header)}. Mend the row.")
        else:
            yield place, dict(zip(header or map(str, range(len(value))), value, strict=True))


def _items(path: Path, options: TableOptions) -> Iterator[tuple[str, Any]]:
    name = str(path)
    with open_text(path, options.encoding) as file:
        head = ""
        while not head.strip() and len(head) <= MAX_CELL and (line := file.readline(MAX_CELL + 1)):
            head += line.removeprefix("\ufeff")
        if "\0" in head:
            raise InputError(f"{name} is binary or in the UTF-16 encoding. Save it as UTF-8, or set `encoding`.")
        if _is_row(head, path, options):
            start = len(head.splitlines()) - len(head.lstrip().splitlines()) + 1
            for number, line in enumerate(chain([head], lines(file, path, start + 1)), start):
                if line.strip():
                    yield f"{name}, line {number}", _parse_line(line, name, number)
            return
        text = head + file.read(MAX_DOCUMENT)
        if len(text) > MAX_DOCUMENT:
            raise InputError(f"{name} is one JSON document of over {MAX_DOCUMENT:,} characters. Save it as JSON Lines.")
    values = list(_values(text, name))
    del text
    if len(values) == 1:
        values = _table(values.pop(), name, options)
    values.reverse()
    for number in range(1, len(values) + 1):
        yield f"{name}, item {number}", values.pop()  # frees each row once it is read


def _is_row(line: str, path: Path, options: TableOptions) -> bool:
    """Whether the first line is a row by itself, rather than a document or the start of one."""
    by_lines = not {".jsonl", ".ndjson"}.isdisjoint(path.suffixes)
    if len(line) > MAX_CELL:
        if by_lines and not line.lstrip().startswith("["):
            raise InputError(f"{path}, line 1 is longer than {MAX_CELL:,} characters. Shorten or remove it.")
        return False
    try:
        value = _DECODER.decode(line.strip())
    except (ValueError, RecursionError):
        return False
    if isinstance(value, list):
        return by_lines and bool(value) and not isinstance(value[0], dict | list)
    return isinstance(value, dict) and not _holds_rows(value, options)


def _parse_line(line: str, name: str, number: int) -> Any:
    try:
        return _DECODER.decode(line.strip())
    except (ValueError, RecursionError) as error:
        raise _broken(error, f"{name}, line {number}") from None


def _values(text: str, name: str) -> Iterator[Any]:
    """Usually one; `jq` prints several, each over many lines."""
    position = 0
    while (space := _SPACE.match(text, position)) and space.end() < len(text):
        try:
            value, position = _DECODER.raw_decode(text, space.end())
        except (ValueError, RecursionError) as error:
            line = getattr(error, "lineno", text.count("\n", 0, space.end()) + 1)
            raise _broken(error, f"{name}, line {line}") from None
        yield value


def _broken(error: Exception, place: str) -> InputError:
    if isinstance(error, RecursionError):
        return InputError(f"{place}: the JSON is nested too deeply to read. Flatten it.")
    if isinstance(error, json.JSONDecodeError):
        return InputError(
            f"{place}, column {error.colno}: not valid JSON ({error.msg}). "
            "Look for a cut-off line, single quotes, a comment, a ``` line or a comma too many."
        )
    return InputError(f"{place}: {error}. Mend the row.")


def _is_table(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict | list)


def _holds_rows(document: dict[str, Any], options: TableOptions) -> bool:
    known = options.known_names
    if len(document) > 1 and _by_column(document, known):
        return True
    if any(plain(key) in known - {"questions", "id", "index", "topic", "category", "subject"} for key in document):
        return False
    values = document.values()
    return any(map(_is_table, values)) or (len(values) > 1 and all(isinstance(value, dict) for value in values))


def _by_column(document: dict[str, Any], known: frozenset[str]) -> bool:
    """{"question": [...], "answer": [...]}, or the same with row numbers as keys, as pandas writes it."""
    values = document.values()
    if not any(plain(key) in known for key in document):
        return False
    if all(isinstance(value, list) and value for value in values):
        asked = [value for key, value in document.items() if plain(key) in ("question", "questions", "prompt")]
        return bool(asked) and isinstance(asked[0][0], str) and len(set(map(len, values))) == 1
    return all(isinstance(value, dict) and value and all(map(str.isdecimal, value)) for value in values)


def _table(document: Any, name: str, options: TableOptions) -> list[Any]:
    if isinstance(document, list):
        return document
    if not isinstance(document, dict) or not _holds_rows(document, options):
        return [document]
    if _by_column(document, options.known_names):
        columns = {key: v if isinstance(v, dict) else dict(enumerate(v)) for key, v in document.items()}
        numbers = dict.fromkeys(chain.from_iterable(columns.values()))
        return [{key: column.get(number) for key, column in columns.items()} for number in numbers]
    tables = [key for key, value in document.items() if _is_table(value)]
    if not tables:  # rows by their ids
        return list(document.values())
    names_a_split = len(tables) > 1 or options.split.is_named(tables[0])
    rows = document[options.split.among(tables, name) if names_a_split else tables[0]]
    if isinstance(rows[0], list) and isinstance(document.get("columns"), list):
        return [document["columns"], *rows]
    return _squad_rows(rows, name) if isinstance(rows[0], dict) and "paragraphs" in rows[0] else rows


def _squad_rows(articles: list[Any], name: str) -> list[dict[str, Any]]:
    try:
        return [
            {"title": article.get("title"), "context": paragraph["context"], **row}
            for article in articles
            for paragraph in article["paragraphs"]
            for row in paragraph["qas"]
        ]
    except (KeyError, TypeError, AttributeError):
        raise InputError(f"{name} looks like SQuAD, so each of its `paragraphs` needs `context` and `qas`.") from None
