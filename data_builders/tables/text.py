"""Text files, plain or gzipped, read line by line."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import webencodings

from data_builders.errors import InputError

MAX_LINE = 4_000_000  # characters


@contextmanager
def open_text(path: Path, encoding: str | None) -> Iterator[IO[str]]:
    """A byte-order mark settles the encoding. None is ever guessed: that could change answers without a sign."""
    try:
        with _open(path, encoding, "strict") as file:
            yield file
    except UnicodeError as error:
        raise InputError(
            f"{path}{_first_bad_line(path, encoding)}: the text is not in the {encoding or 'UTF-8'} encoding. "
            "Save it as UTF-8, or set `encoding`: cp1252 for a Western Windows CSV."
        ) from error
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is not a whole gzip file ({error}). Download or compress it again.") from error


def lines(file: IO[str], path: Path, start: int = 1) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_LINE + 1), ""), start):
        if len(line) > MAX_LINE:
            raise InputError(f"{path}, line {number} is longer than {MAX_LINE:,} characters. Shorten or remove it.")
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
