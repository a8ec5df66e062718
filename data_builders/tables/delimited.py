"""CSV and TSV."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path

from data_builders.errors import InputError
from data_builders.tables.headers import HEAD, Line, Rows, filled, find_header, table_rows
from data_builders.tables.options import TableOptions
from data_builders.tables.text import MAX_LINE, lines, open_text

DELIMITERS = ",;\t|"


def delimited_rows(path: Path, options: TableOptions) -> Rows:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    with open_text(path, options.encoding) as file:
        rest = lines(file, path)
        head = list(islice(rest, 200))
        delimiter = options.delimiter
        if head and (hint := re.fullmatch(r'"?sep=([^"\s]|\t)"?\s*', head[0])):  # Excel's own first line
            delimiter, head[0] = delimiter or hint[1], "\n"
        delimiter = delimiter or _find_delimiter(head, options, "\t" if ".tsv" in path.suffixes else ",")
        grid: Iterator[Line]
        if delimiter == "\t" and _quotes_are_text(path, options):
            grid = enumerate((line.rstrip("\r\n").split("\t") for line in chain(head, rest)), 1)
        else:
            grid = _cells(chain(head, rest), delimiter, path)
        if not options.legacy:
            grid = (line for line in grid if line[1] != ["```"])  # ends a table that was copied from a chat
        yield from table_rows(grid, str(path), options, delimiter)


def _cells(text: Iterable[str], delimiter: str, path: Path) -> Iterator[Line]:
    number = 0
    try:
        for number, cells in enumerate(csv.reader(text, delimiter=delimiter, strict=True, skipinitialspace=True), 1):
            yield number, cells
    except csv.Error as error:
        raise InputError(
            f"{path}, row {number + 1}: a quoted cell is not closed where it should be ({error}). "
            'Put quotes around the whole cell, and write a quote inside it as "".'
        ) from None


def _find_delimiter(head: list[str], options: TableOptions, usual: str) -> str:
    """The one that gives the most known column names, then the most rows of one width."""

    def fit(delimiter: str) -> tuple[int, int, bool]:
        try:
            rows = list(islice(filled(enumerate(csv.reader(head, delimiter=delimiter, skipinitialspace=True))), HEAD))
        except csv.Error:
            rows = []
        if not rows:
            return 0, 0, delimiter == usual
        index, score = find_header(rows, options)
        width = len(rows[index][1])
        alike = Counter(len(cells) for _, cells in rows)[width]
        return score, alike if width > 1 else 0, delimiter == usual

    return max(DELIMITERS, key=fit)


def _quotes_are_text(path: Path, options: TableOptions) -> bool:
    """Spreadsheets quote TSV cells as in CSV; scripts that join cells with tabs leave quotes as they are."""
    with open_text(path, options.encoding) as file:
        try:
            for _ in _cells(lines(file, path), "\t", path):
                pass
            return False
        except InputError:
            file.seek(0)
            return len({line.count("\t") for line in lines(file, path) if line.strip()}) == 1
