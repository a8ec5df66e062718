"""Which sources are documents, and which files of a folder."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from data_builders.errors import InputError
from data_builders.tables.cells import plain
from data_builders.tables.rows import TableOptions
from data_builders.tables.sources import READERS, source_rows

FORMATS = {
    **dict.fromkeys((".md", ".markdown"), "markdown"),
    **dict.fromkeys((".html", ".htm", ".xhtml"), "html"),
    ".txt": "text",
    ".pdf": "pdf",
    ".docx": "word",
    ".doc": "word",  # so that it is refused by name, and not passed over
}
# A table with one of these columns holds questions or passages.
QUESTION_COLUMNS = frozenset(
    "question questiontext problem query prompt instruction q input questions messages conversations "  # noqa: SIM905
    "answer answers role request".split()
)
PASSAGE_COLUMNS = frozenset({"passage", "passages", "context", "text", "content"})
_COLUMNS = QUESTION_COLUMNS | PASSAGE_COLUMNS
_SPLIT = re.compile(r"(train|test|validation|dev)\.|(train|test|validation|data)-\d{5}", re.I)
_ABOUT_A_DATA_SET = re.compile(
    r"readme|licen[cs]e|copying|notice|citation|change(s|log)|contributing|authors|requirements|data(set)?_?(card|sheet)",
    re.I,
)


def is_documents(source: str) -> bool:
    """Whether it is a document or a folder of them, as opposed to a table or a data set."""
    path = Path(os.path.expanduser(source))
    if not os.path.isdir(path):
        return os.path.isfile(path) and is_document(path)
    files = list(visible_files(path))
    documents = [file for file in files if is_document(file)]
    tables = [file for file in files if Path(file.name.lower().removesuffix(".gz")).suffix in READERS.keys() - {".txt"}]
    if not documents or not tables:
        return bool(documents)
    if any(_SPLIT.match(table.name) for table in tables):
        return False
    documents = [file for file in documents if not _ABOUT_A_DATA_SET.match(file.name)]
    telling = _COLUMNS if len(tables) >= len(documents) else QUESTION_COLUMNS  # a site's search index has `text`
    return bool(documents) and not any(telling & _names(_first_rows(table, 1)[0]) for table in tables)


def documents_among(source: str) -> list[Path]:
    """Those in a folder, without the files that only describe it."""
    files = visible_files(Path(os.path.expanduser(source))) if os.path.isdir(os.path.expanduser(source)) else ()
    return [file for file in files if is_document(file) and not _ABOUT_A_DATA_SET.match(file.name)]


def is_document(file: Path) -> bool:
    suffix = file.suffix.lower()
    return suffix in FORMATS and not (suffix == ".txt" and _is_a_table(file))


def visible_files(folder: Path) -> Iterator[Path]:
    for file in sorted(folder.rglob("*")):
        hidden = any(part.startswith((".", "~$", "__MACOSX")) for part in file.relative_to(folder).parts)
        if not hidden and file.name.lower() not in ("thumbs.db", "desktop.ini") and file.is_file():
            yield file


def _is_a_table(file: Path) -> bool:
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
    if has_short_names and _COLUMNS & _names(rows):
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


def _names(rows: list[dict[str, Any]]) -> set[str]:
    return {plain(name) for row in rows[:1] for name in row}
