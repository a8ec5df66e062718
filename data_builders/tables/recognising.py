"""Whether a text file holds a table, and whether a folder holds a data set."""

import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from data_builders.errors import InputError
from data_builders.tables.cells import plain
from data_builders.tables.rows import TableOptions
from data_builders.tables.sources import READERS, format_suffix, source_rows

# A table with one of these columns holds questions or passages.
QUESTION_COLUMNS = frozenset(
    "question questiontext problem query prompt instruction q input questions messages conversations "  # noqa: SIM905
    "answer answers role request".split()
)
PASSAGE_COLUMNS = frozenset({"passage", "passages", "context", "text", "content"})
_COLUMNS = QUESTION_COLUMNS | PASSAGE_COLUMNS
_SPLIT = re.compile(r"(train|test|validation|dev)\.|(train|test|validation|data)-\d{5}", re.I)
ABOUT_A_DATA_SET = re.compile(
    r"readme|licen[cs]e|copying|notice|citation|change(s|log)|contributing|authors|requirements|data(set)?_?(card|sheet)",
    re.I,
)


def is_a_data_set(files: Sequence[Path], documents: Sequence[Path]) -> bool:
    """Whether a folder's tables matter more than the `documents` that are among its files."""
    tables = [file for file in files if format_suffix(file) in READERS.keys() - {".txt"}]
    documents = [file for file in documents if not ABOUT_A_DATA_SET.match(file.name)]
    if tables and (not documents or any(_SPLIT.match(table.name) for table in tables)):
        return True
    telling = _COLUMNS if len(tables) >= len(documents) else QUESTION_COLUMNS  # a site's search index has `text`
    return any(telling & _column_names(_first_rows(table, 1)[0]) for table in tables)


def is_a_table(file: Path) -> bool:
    """For a .txt file, which may also be prose."""
    rows, is_regular = _first_rows(file, 30)
    if not rows:  # a table whose first row is faulty should get the table reader's message
        with suppress(OSError), file.open(encoding="latin-1") as text:
            return len(_COLUMNS & set(map(plain, re.split(r"[,;\t|]", text.readline(1000))))) > 1
        return False
    header = list(rows[0])
    if len(header) == 1:
        is_a_list_of_questions = all(str(cell).rstrip().endswith("?") for row in rows for cell in row.values())
        return is_regular and (plain(header[0]) in _COLUMNS or is_a_list_of_questions)
    has_short_names = all(len(name.split()) <= 3 for name in header)
    if has_short_names and _COLUMNS & _column_names(rows):
        return True
    is_full = all(cell.strip() for row in rows for cell in list(row.values())[:2])
    return is_regular and is_full and (header[0].endswith("?") or not header[-1].endswith((".", "!")))


def _first_rows(file: Path, count: int) -> tuple[list[dict[str, Any]], bool]:
    """And whether they were read without a fault. Only the shape matters, so any 8-bit encoding will do."""
    options = TableOptions(known_names=_COLUMNS, main_names=QUESTION_COLUMNS, encoding="latin-1")
    rows = []
    with suppress(InputError):
        for _, row in islice(source_rows(str(file), options), count):
            rows.append(row)
        return rows, True
    return rows, False


def _column_names(rows: list[dict[str, Any]]) -> set[str]:
    return {plain(name) for row in rows[:1] for name in row}
