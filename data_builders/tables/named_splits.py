"""Choosing among the splits that a source comes with: as named parts, or in a column."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from data_builders.errors import InputError
from data_builders.tables.cells import as_text, plain

SPLIT_COLUMNS = ("split", "datasplit", "partition", "set", "subset")
Placed = tuple[str, dict[str, Any]]


class NoSuchSplit(InputError):
    """A table has no rows of the split that was asked for."""


@dataclass
class SplitChoice:
    """For one reading of one source."""

    wanted: str | None = None
    usual: str = "train"  # taken where there are several named parts and none is wanted
    found: bool = False  # a part of the source has the wanted name, so no column need have it

    def is_named(self, name: str) -> bool:
        return self.wanted is not None and plain(name) == plain(self.wanted)

    def among(self, names: Iterable[str], source: str, *, has_default: bool = True) -> str:
        splits = list(names)
        if self.wanted is None:
            if len(splits) == 1:
                return splits[0]
            if has_default and self.usual in splits:
                return self.usual
            raise InputError(f"{source} has several splits. Set `split` to one of: {', '.join(splits)}.")
        named = [self.wanted] if self.wanted in splits else list(filter(self.is_named, splits))
        if not named:
            raise InputError(f"{source} has no split `{self.wanted}`. Set `split` to one of: {', '.join(splits)}.")
        self.found = True
        return named[0]

    def rows_of(self, rows: Iterator[Placed], source: Path) -> Iterator[Placed]:
        """Where no part of the source is the wanted split, the rows whose `split` column names it."""
        others: dict[str, None] = {}
        taken = False
        file_is_split = any(map(self.is_named, [source.name, *re.split(r"[\W_]+", source.name)]))
        columns = SPLIT_COLUMNS[:1] if file_is_split else SPLIT_COLUMNS
        for place, row in rows:
            if self.wanted is not None and not self.found:
                split = _first_cell(row, columns, place)
                if split is None and not file_is_split:
                    raise NoSuchSplit(
                        f"{place}: `split` is `{self.wanted}`, but there is no `split` column to choose rows by. "
                        "Add one, or leave the key out to read every row."
                    )
                if split is not None and not self.is_named(split):
                    others[split] = None
                    continue
            taken = True
            yield place, row
        if others and not taken:
            names = ", ".join(name[:40] or "(empty)" for name in list(others)[:20])
            raise NoSuchSplit(f"{source} has no split `{self.wanted}`. Set `split` to one of: {names}.")


def _first_cell(row: dict[str, Any], columns: Iterable[str], place: str) -> str | None:
    cells = {plain(name): value for name, value in row.items()}
    return next((as_text(cells[name], place) for name in columns if name in cells), None)
