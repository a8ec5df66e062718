"""The rows of a source: a bundled set, or anything that `tables` reads."""

import os
from pathlib import Path

from data_builders.questions.columns import named_columns
from data_builders.questions.layouts import KNOWN_NAMES, NAMES
from data_builders.questions.settings import ReadSettings
from data_builders.tables.headers import Rows
from data_builders.tables.options import TableOptions, plain
from data_builders.tables.sources import source_rows

BUNDLED = {
    name: Path(__file__).parent / "bundled" / f"{name}.jsonl"
    for name in ("geography", "geography_passages", "cities", "everyday_chat")
}


def read_rows(path: str, settings: ReadSettings | None = None, usual_split: str = "train") -> Rows:
    """The raw rows of any source, each with its place. A CSV's or workbook's values are all text."""
    if is_bundled(path):
        path, settings = str(BUNDLED[path]), None
    return source_rows(path, _table_options(settings or ReadSettings(), usual_split), BUNDLED)


def is_bundled(source: str) -> bool:
    return source in BUNDLED and not os.path.isfile(source)


def _table_options(settings: ReadSettings, usual_split: str) -> TableOptions:
    named = [name for names in named_columns(settings).values() for name in names]
    return TableOptions(
        known_names=KNOWN_NAMES.union(map(plain, named), (plain(name.split(".")[0]) for name in named)),
        main_names=frozenset(NAMES["question"]),
        column_number=settings.question if (settings.question or "").isdecimal() else None,
        encoding=settings.encoding,
        delimiter=settings.delimiter,
        sheet=settings.sheet,
        config=settings.config,
        revision=settings.revision,
        split=settings.split,
        usual_split=usual_split,
    )
