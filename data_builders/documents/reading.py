"""Which sources are documents, and a file or a folder of them into passages that can be cited."""

import logging
import os
from collections import Counter
from importlib.util import find_spec
from pathlib import Path

from data_builders.errors import InputError
from data_builders.records import Passage
from data_builders.tables.recognising import is_a_data_set, is_a_table
from data_builders.tables.sources import visible_files

log = logging.getLogger(__name__)

EXTRA = ("lxml", "mammoth", "markdown_it", "mdit_py_plugins", "pypdfium2", "sentencex")
KINDS = "Markdown, text, HTML, PDF or Word"
SUFFIXES = (".md", ".markdown", ".html", ".htm", ".xhtml", ".txt", ".pdf", ".docx", ".doc")  # .doc is refused by name


def read_documents(source: str, encoding: str | None = None) -> list[Passage]:
    """In the order of the files' names. `encoding` is that of text and Markdown, and of HTML that declares none."""
    if not all(map(find_spec, EXTRA)):
        raise InputError(f'{source} needs the extra `documents`. In the project, run: pip install ".[documents]"')
    from data_builders.documents.blocks import cut
    from data_builders.documents.formats import read_blocks

    path = Path(os.path.expanduser(source))
    folder, files = (path, list(visible_files(path))) if path.is_dir() else (path.parent, [path])
    names = {file: file.relative_to(folder).as_posix() for file in files}
    by_file, faults = {}, []
    for file in filter(is_document, files):  # goes on after a fault, so that the user can mend every file at once
        try:
            by_file[file] = list(cut(read_blocks(file, encoding)))
        except (InputError, OSError) as error:
            faults.append(str(error))
    if faults:
        count = [f"{len(faults)} documents cannot be read:"] if len(faults) > 1 else []
        raise InputError("\n- ".join(count + faults))
    if not any(by_file.values()):
        raise InputError(f"{source} holds no {KINDS} document with more than headings, navigation or scripts.")
    if others := [names[file] for file in files if file not in by_file]:
        log.warning("%s: left out what is no %s document: %.500s.", source, KINDS, ", ".join(others))
    if bare := [names[file] for file in by_file if not by_file[file]]:
        log.warning("%s: found only headings, navigation or scripts in %.500s.", source, ", ".join(bare))

    passages, uses = [], Counter[str]()
    for file, pieces in by_file.items():
        for place, text in pieces:
            name = citation = ", ".join(filter(None, [names[file], place]))
            while uses[name]:  # a heading may itself end in "(2)"
                uses[citation] += 1
                name = f"{citation} ({uses[citation]})"
            uses[name] += 1
            passages.append(Passage(name, text))
    return passages


def is_documents(source: str) -> bool:
    """Whether it is a document or a folder of them, as opposed to a table or a data set."""
    path = Path(os.path.expanduser(source))
    if not os.path.isdir(path):
        return os.path.isfile(path) and is_document(path)
    files = list(visible_files(path))
    documents = list(filter(is_document, files))
    return bool(documents) and not is_a_data_set(files, documents)


def is_document(file: Path) -> bool:
    return file.suffix.lower() in SUFFIXES and not (file.suffix.lower() == ".txt" and is_a_table(file))
