"""Text files, plain or gzipped, read line by line."""

import gzip
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from data_builders.errors import InputError

MAX_LINE = 4_000_000  # characters


@contextmanager
def open_text(path: Path, encoding: str | None) -> Iterator[IO[str]]:
    """Encodings are never guessed: a wrong guess would change answers without a sign."""
    try:
        with _open(path, encoding or "utf-8-sig", "strict") as file:
            yield file
    except UnicodeError as error:
        raise InputError(
            f"{path}{_first_bad_line(path, encoding)}: the text is not in the {encoding or 'UTF-8'} encoding. "
            "Save it as UTF-8, or set `encoding`: cp1252 for a Western Windows CSV, utf-16 for 'Unicode text'."
        ) from error
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is not a whole gzip file ({error}). Download or compress it again.") from error


def lines(file: IO[str], path: Path, start: int = 1) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_LINE + 1), ""), start):
        if len(line) > MAX_LINE:
            raise InputError(f"{path}, line {number} is longer than {MAX_LINE:,} characters. Shorten or remove it.")
        if "\0" in line:
            raise InputError(
                f"{path}, line {number} holds zero bytes, so it is binary or in the UTF-16 encoding. "
                "Save it as UTF-8 text, or set `encoding: utf-16-le`."
            )
        yield line.removeprefix("\ufeff")  # files joined with `cat` keep each one's byte-order mark


def _open(path: Path, encoding: str, errors: str) -> IO[str]:
    if path.suffix.lower() == ".gz":
        return gzip.open(path, "rt", encoding=encoding, errors=errors, newline="")
    return path.open(encoding=encoding, errors=errors, newline="")


def _first_bad_line(path: Path, encoding: str | None) -> str:
    if not path.is_file():  # a pipe cannot be read twice
        return ""
    try:
        with _open(path, encoding or "utf-8", "replace") as file:
            return next((f", line {n}" for n, line in enumerate(file, 1) if "\ufffd" in line), "")
    except (UnicodeError, OSError, EOFError, zlib.error):
        return ""
