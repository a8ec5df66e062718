"""A suite's rows, from a file, a folder or the Hub, with their cells read by name."""

import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from data_builders.errors import InputError
from data_builders.questions import read_rows
from data_builders.questions.settings import Source
from data_builders.tables.cells import as_bool, as_text, as_texts, plain, with_plain_spaces


@dataclass(frozen=True)
class Cells:
    """One row. A column is found whatever its case and spacing."""

    place: str
    row: dict[str, Any]

    def text(self, column: str) -> str:
        text = self.optional(column)
        if not text:
            raise InputError(f"{self.place}: `{column}` is empty.")
        return text

    def optional(self, column: str) -> str:
        return _tidy(as_text(self.row.get(plain(column)), self.place))

    def texts(self, column: str, *, separator: str | Literal[False] | None = None) -> tuple[str, ...]:
        """A list, which a table holds as Python or JSON writes it, or joined by `separator`."""
        texts = as_texts(self.row.get(plain(column)), self.place, separator=separator)
        return tuple(_tidy(text) for text in texts if text)

    def answers(self, column: str, *, separator: str | Literal[False] | None = None) -> tuple[str, ...]:
        texts = self.texts(column, separator=separator)
        if not texts:
            raise InputError(f"{self.place}: `{column}` is empty.")
        return texts

    def objects(self, column: str) -> list[dict[str, Any]]:
        objects = self.row.get(plain(column))
        if not isinstance(objects, list) or not all(isinstance(own, dict) for own in objects):
            raise InputError(f"{self.place}: `{column}` must be a list of objects, in a JSON or Parquet file.")
        return objects

    def truth(self, column: str) -> bool:
        return as_bool(self.row.get(plain(column)), f"{self.place}, `{column}`")


def _tidy(text: str) -> str:
    """The authors' substring rules would miss an accent that is stored apart from its letter."""
    return unicodedata.normalize("NFC", with_plain_spaces(text))


def read_cells(source: Source, *columns: str) -> Iterator[Cells]:
    """Some row must have each of `columns`. JSON may leave out a key whose value is empty."""
    rows = [
        Cells(place, {plain(str(name)): value for name, value in row.items()})
        for place, row in read_rows(source.path, source, "test", columns=columns)
    ]
    if not rows:
        raise InputError(f"{source.path} holds no questions.")
    missing = [column for column in columns if not any(plain(column) in cells.row for cells in rows)]
    if missing:
        raise InputError(
            f"{source.path} has no column `{missing[0]}`. This suite's file has the columns {', '.join(columns)}."
        )
    return iter(rows)


def hub_files(name: str, pattern: str, revision: str | None) -> Path:
    """The folder of those files of a Hub data set that match. For sets whose files do not make one table."""
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, repo_type="dataset", allow_patterns=pattern, revision=revision))
    except Exception as error:  # the Hub client and the network each have errors of their own
        reason = " ".join(str(error).split())[:300]
        raise InputError(
            f"There is no folder `{name}`, and it cannot be fetched from the Hugging Face Hub: {reason}\n"
            "Download the set yourself, and give its path."
        ) from error
