"""Text files, plain or gzipped: their lines, and the rows of CSV and TSV."""

import codecs
import csv
import gzip
import io
import re
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import IO

import webencodings

from data_builders.errors import InputError
from data_builders.tables.limits import MAX_CELL, check_gzip
from data_builders.tables.rows import HEAD, GridRow, Rows, TableOptions, filled, find_header, table_rows

DELIMITERS = ",;\t|"


@contextmanager
def open_text(path: Path, encoding: str | None) -> Iterator[IO[str]]:
    """A byte-order mark settles the encoding. None is ever guessed: that could change answers without a sign."""
    try:
        if path.suffix.lower() == ".gz" and path.is_file():
            check_gzip(path)
        with _open(path, encoding, "strict") as file:
            yield file
    except UnicodeError as error:
        raise InputError(
            f"{path}{_first_bad_line(path, encoding)}: the text is not in the {encoding or 'UTF-8'} encoding. "
            "Save it as UTF-8, or set `encoding`: cp1252 for a Western Windows CSV."
        ) from error
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is not a whole gzip file ({error}). Download or compress it again.") from error


def whole_text(path: Path, encoding: str | None) -> str:
    """With every line ending as a newline."""
    with open_text(path, encoding) as file:
        text = "\n".join(file.read().removeprefix("\ufeff").splitlines())
    if "\0" in text:
        raise InputError(f"{path} holds zero bytes, so it is damaged, binary, or UTF-16. Save it as UTF-8 text.")
    return text


def lines(file: IO[str], path: Path, start: int = 1) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_CELL + 1), ""), start):
        if len(line) > MAX_CELL:
            raise InputError(f"{path}, line {number} is longer than {MAX_CELL:,} characters. Shorten or remove it.")
        if "\0" in line:
            raise InputError(
                f"{path}, line {number} holds zero bytes, so it is damaged, binary, or UTF-16 without a mark. "
                "Save it as UTF-8 text, or set `encoding: utf-16-le`."
            )
        yield line.removeprefix("\ufeff")  # on any line: files joined with `cat` keep each one's mark


@contextmanager
def _open(path: Path, encoding: str | None, errors: str) -> Iterator[IO[str]]:
    with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as data:
        codec = codecs.lookup(encoding or "utf-8")
        if not codec.name.startswith("utf-32"):  # its mark begins like that of UTF-16
            codec = webencodings.decode(data.peek(3)[:3], webencodings.Encoding(codec.name, codec))[1].codec_info
        yield io.TextIOWrapper(data, codec.name, errors, newline="")


def _first_bad_line(path: Path, encoding: str | None) -> str:
    if not path.is_file():  # a pipe cannot be read twice
        return ""
    try:
        with _open(path, encoding, "replace") as file:
            return next((f", line {n}" for n, line in enumerate(file, 1) if "\ufffd" in line), "")
    except (UnicodeError, OSError, EOFError, zlib.error):
        return ""


def delimited_rows(path: Path, options: TableOptions) -> Rows:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL))
    with open_text(path, options.encoding) as file:
        rest = lines(file, path)
        head = list(islice(rest, 200))
        delimiter = options.delimiter
        if head and (hint := re.fullmatch(r'"?sep=([^"\s]|\t)"?\s*', head[0])):  # Excel's own first line
            delimiter, head[0] = delimiter or hint[1], "\n"
        delimiter = delimiter or _find_delimiter(head, options, "\t" if ".tsv" in path.suffixes else ",")
        grid: Iterator[GridRow]
        if delimiter == "\t" and _quotes_are_text(path, options):
            grid = enumerate((line.rstrip("\r\n").split("\t") for line in chain(head, rest)), 1)
        else:
            grid = _cells(chain(head, rest), delimiter, path)
        grid = (line for line in grid if line[1] != ["```"])  # ends a table that was copied from a chat
        yield from table_rows(grid, str(path), options, delimiter)


def _cells(text: Iterable[str], delimiter: str, path: Path) -> Iterator[GridRow]:
    number = 0
    try:
        for number, cells in enumerate(csv.reader(text, delimiter=delimiter, strict=True, skipinitialspace=True), 1):
            yield number, cells
    except csv.Error as error:
        if "field limit" in str(error):
            raise InputError(
                f"{path}, row {number + 1}: a cell is over the limit of {MAX_CELL:,} characters. "
                "Shorten it, or close its quote if that is open."
            ) from None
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
