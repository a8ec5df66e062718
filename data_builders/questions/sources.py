"""The rows of a source: a bundled set, or anything that `tables` reads."""

import os
from collections.abc import Iterable
from pathlib import Path

from data_builders.questions.columns import KNOWN_NAMES, NAMES, named_columns
from data_builders.questions.settings import ReadSettings
from data_builders.tables.cells import plain
from data_builders.tables.rows import Rows, SplitChoice, TableOptions
from data_builders.tables.sources import source_rows

BUNDLED = {
    name: Path(__file__).parent / "bundled" / f"{name}.jsonl"
    for name in (
        "geography",
        "geography_passages",
        "cities",
        "general_knowledge",
        "faq_examples",
        "everyday_chat",
        "everyday_requests",
        "ordinary_requests",
        "varied_requests",
        "lookalike_requests",
    )
}
BUNDLED["world_knowledge"] = Path(__file__).parent / "bundled" / "world_knowledge"


def read_rows(
    path: str,
    settings: ReadSettings | None = None,
    usual_split: str = "train",
    *,
    columns: Iterable[str] = (),
    as_stored: bool = False,
) -> Rows:
    """The raw rows of any source, each with its place. A CSV's or workbook's values are all text.

    `columns` are names that mark the header, beside those of questions. The rest is as in TableOptions.
    """
    if is_bundled(path):
        path, settings = str(BUNDLED[path]), None
    settings = settings or ReadSettings()
    named = [name for names in named_columns(settings).values() for name in names]
    main_names = frozenset(map(plain, columns))
    options = TableOptions(
        known_names=KNOWN_NAMES.union(main_names, map(plain, named), (plain(name.split(".")[0]) for name in named)),
        main_names=main_names.union(NAMES["question"]),
        column_number=settings.question if (settings.question or "").isdecimal() else None,
        encoding=settings.encoding,
        delimiter=settings.delimiter,
        sheet=settings.sheet,
        config=settings.config,
        revision=settings.revision,
        split=SplitChoice(settings.split, usual_split),
        as_stored=as_stored,
    )
    return source_rows(path, options, BUNDLED)


def is_bundled(source: str) -> bool:
    return source in BUNDLED and not os.path.isfile(source)
