"""A reader's options, a grid of cells into rows under their header, and the rows of a named split."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import Any

from data_builders.errors import InputError
from data_builders.tables.cells import as_text, plain

SPLIT_COLUMNS = ("split", "datasplit", "partition", "set", "subset")

Rows = Iterator[tuple[str, dict[str, Any]]]  # each with its place, for messages
GridRow = tuple[int, list[str]]  # the row number that a spreadsheet shows, and the cells

HEAD = 30  # the header is among this many rows, blank ones aside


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

    def rows_of(self, rows: Rows, source: Path) -> Rows:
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


@dataclass(frozen=True)
class TableOptions:
    known_names: frozenset[str] = frozenset()  # as `plain` spells them; two in a row make it the header
    main_names: frozenset[str] = frozenset()  # one of these is enough
    column_number: str | None = None  # set where the user counts columns, so there may be no header
    encoding: str | None = None
    delimiter: str | None = None
    sheet: str | None = None
    config: str | None = None
    revision: str | None = None
    split: SplitChoice = field(default_factory=SplitChoice)
    as_stored: bool = False  # a sheet's numbers with every digit, instead of as the sheet shows them


def filled(lines: Iterable[GridRow]) -> Iterator[GridRow]:
    return (line for line in lines if any(map(str.strip, line[1])))


def find_header(head: list[GridRow], options: TableOptions) -> tuple[int, int]:
    """The header's index in `head`, and the number of known names in it."""
    scores = [len(options.known_names & {plain(cell) for cell in cells if len(cell) < 200}) for _, cells in head]
    widths = [sum(bool(cell.strip()) for cell in cells) for _, cells in head]
    usual = Counter(reversed(widths)).most_common(1)[0][0]
    for index, score in enumerate(scores):
        asks = score and any(plain(cell) in options.main_names for cell in head[index][1])
        if score > 1 or (asks and widths[index] >= usual > 1):
            return index, score
    for index, score in enumerate(scores):
        # One known word may be a title ("Questions") or an answer, unless its row is the first of full width.
        if score and widths[index] >= usual and (usual == 1 or max(widths[:index], default=0) < widths[index]):
            return index, score
    index = next(i for i, width in enumerate(widths) if width >= usual)
    return index, scores[index]


def table_rows(lines: Iterable[GridRow], name: str, options: TableOptions, delimiter: str | None = None) -> Rows:
    rest = filled(lines)
    head = list(islice(rest, HEAD))
    if not head:
        return
    header: list[str]
    if _has_no_header(head, options):
        start, header, columns = 0, [], [str(i) for i in range(max(len(cells) for _, cells in head))]
    else:
        index, _ = find_header(head, options)
        start, (number, header) = index + 1, head[index]
        columns = _column_names(header, options.known_names, f"{name}, row {number}")
    widest = max(len(header), Counter(len(cells) for _, cells in head).most_common(1)[0][0], len(columns))
    for number, cells in chain(head[start:], rest):
        if cells == header:  # files joined with `cat`
            continue
        if len(cells) != len(columns):
            extra = [cell for cell in cells[len(columns) :] if cell.strip()]
            if delimiter and (extra or len(cells) > widest):  # a stray delimiter shifts cells, even into empty ones
                raise InputError(
                    f"{name}, row {number} has {len(cells)} cells, but the header names {len(columns)}. "
                    f"Put quotes around text that holds {delimiter!r}, or set `delimiter`."
                )
            if extra:
                raise InputError(f"{name}, row {number}: {extra[0][:40]!r} is under no header. Name its column.")
            cells = (cells + [""] * len(columns))[: len(columns)]
        row = dict(zip(columns, cells, strict=True))
        row.pop("", None)
        yield f"{name}, row {number}", row


def _has_no_header(head: list[GridRow], options: TableOptions) -> bool:
    if options.column_number is None:
        return False
    first = [cell.strip() for cell in head[0][1] if cell.strip()]
    if len(options.known_names & {plain(cell) for cell in first if not cell.isdecimal()}) > 1:
        raise InputError(f"The table has a header ({', '.join(first)}), so name its columns instead of numbering them.")
    return not (options.column_number in first and all(map(str.isdecimal, first)))  # pandas names columns 0, 1, 2


def _column_names(header: list[str], known: frozenset[str], place: str) -> list[str]:
    names = [cell.strip() for cell in header]
    while not names[-1]:
        names.pop()
    seen: Counter[str] = Counter()
    for index, name in enumerate(names):
        seen[plain(name)] += 1
        if name and seen[plain(name)] > 1:
            if plain(name) in known:
                raise InputError(f"{place}: two columns are called `{name}`. Rename or remove one of them.")
            names[index] = f"{name} ({seen[plain(name)]})"
    return names
