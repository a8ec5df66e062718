"""Which sources are documents, and a file or a folder of them into passages that can be cited."""

import logging
import os
import re
from collections import Counter
from contextlib import suppress
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import Any

from data_builders.errors import InputError
from data_builders.records import Passage
from data_builders.tables.cells import plain
from data_builders.tables.rows import TableOptions
from data_builders.tables.sources import READERS, format_suffix, source_rows, visible_files

log = logging.getLogger(__name__)

EXTRA = ("bs4", "lxml", "mammoth", "markdown_it", "mdit_py_plugins", "pdfplumber", "sentencex")
KINDS = "Markdown, text, HTML, PDF or Word"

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


def read_documents(source: str, encoding: str | None = None) -> list[Passage]:
    """In the order of the files' names. `encoding` is that of text and Markdown, and of HTML that declares none."""
    if not all(map(find_spec, EXTRA)):
        raise InputError(
            f'Reading {source} needs the extra `documents`. In the project\'s folder, run: pip install ".[documents]"'
        )
    path = Path(os.path.expanduser(source))
    folder, files = (path, list(visible_files(path))) if path.is_dir() else (path.parent, [path])
    documents = list(filter(is_document, files))
    others = sorted(set(files) - set(documents))
    if not documents:
        raise InputError(f"{source} is no {KINDS} file, nor a folder that holds one.")

    by_file = _read_all(documents, encoding)
    bare = [file for file in documents if not by_file[file]]
    if bare == documents:
        raise InputError(f"{source} has no text but headings, navigation or scripts. Save it with its text.")
    if others:
        log.warning("%s: left out what is no %s document: %s.", source, KINDS, _listed(others, folder))
    if bare:
        log.warning("%s: found only headings, navigation or scripts in %s.", source, _listed(bare, folder))

    passages = []
    uses: Counter[str] = Counter()
    for file, pieces in by_file.items():
        for place, text in pieces:
            citation = ", ".join(filter(None, [file.relative_to(folder).as_posix(), place]))
            passages.append(Passage(_unique(citation, uses), text))
    return passages


def _read_all(files: list[Path], encoding: str | None) -> dict[Path, list[tuple[str, str]]]:
    """Goes on after a fault, so that the user can mend every file at once."""
    from data_builders.documents.blocks import cut
    from data_builders.documents.formats import BLOCK_READERS

    by_file, faults = {}, []
    for file in files:
        try:
            if not file.stat().st_size:
                raise InputError(f"{file} is empty. Fill it in or remove it.")
            by_file[file] = list(cut(BLOCK_READERS[FORMATS[file.suffix.lower()]](file, encoding)))
        except OSError as error:
            faults.append(f"Cannot read {file}: {error.strerror or error}.")
        except InputError as error:
            faults.append(str(error))
    if len(faults) > 1:
        raise InputError("\n- ".join([f"{len(faults)} documents cannot be read:", *faults]))
    if faults:
        raise InputError(faults[0])
    return by_file


def _unique(citation: str, uses: Counter[str]) -> str:
    name = citation
    while uses[name]:  # a heading may itself end in "(2)"
        uses[citation] += 1
        name = f"{citation} ({uses[citation]})"
    uses[name] += 1
    return name


def _listed(files: list[Path], folder: Path, most: int = 20) -> str:
    names = ", ".join(file.relative_to(folder).as_posix() for file in files[:most])
    return names if len(files) <= most else f"{names} and {len(files) - most:,} more"


def is_documents(source: str) -> bool:
    """Whether it is a document or a folder of them, as opposed to a table or a data set."""
    path = Path(os.path.expanduser(source))
    if not os.path.isdir(path):
        return os.path.isfile(path) and is_document(path)
    files = list(visible_files(path))
    documents = [file for file in files if is_document(file)]
    tables = [file for file in files if format_suffix(file) in READERS.keys() - {".txt"}]
    if not documents or not tables:
        return bool(documents)
    if any(_SPLIT.match(table.name) for table in tables):
        return False
    documents = [file for file in documents if not _ABOUT_A_DATA_SET.match(file.name)]
    telling = _COLUMNS if len(tables) >= len(documents) else QUESTION_COLUMNS  # a site's search index has `text`
    return bool(documents) and not any(telling & _column_names(_first_rows(table, 1)[0]) for table in tables)


def documents_among(source: str) -> list[Path]:
    """Those in a folder, without the files that only describe it."""
    files = visible_files(Path(os.path.expanduser(source))) if os.path.isdir(os.path.expanduser(source)) else ()
    return [file for file in files if is_document(file) and not _ABOUT_A_DATA_SET.match(file.name)]


def is_document(file: Path) -> bool:
    suffix = file.suffix.lower()
    return suffix in FORMATS and not (suffix == ".txt" and _is_a_table(file))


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
