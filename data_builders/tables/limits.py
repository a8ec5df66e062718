"""How large a file may be, and how far it may expand. Each check comes before the work that it would save."""

import gzip
import mmap
import re
import zipfile
import zlib
from contextlib import suppress
from pathlib import Path

from data_builders.errors import InputError

MB = 1_000_000
MAX_CELL = 4_000_000  # characters, also of a line
EXPANSION = 300  # real files unpack to 5 to 60 times their size
ALWAYS_ALLOWED = 20 * MB
ALLOWED_TEXT = 200 * MB  # many rows may share one long passage, which is stored once
CELL = 20  # what a cell or a row counts for beside its text, since a file may repeat empty ones

_PDF_STREAM = re.compile(rb">>\s*stream\r?\n")


def check_size(path: Path, most: int) -> None:
    if path.stat().st_size > most:
        raise InputError(f"{path} is over the limit of {most // MB:,} MB. Split it into several files.")


class Expansion:
    """Counts what a compressed file gives, and stops it at the limit."""

    def __init__(self, path: Path, allowed: int = ALWAYS_ALLOWED) -> None:
        self.path, self.total = path, 0
        self.most = max(allowed, EXPANSION * path.stat().st_size)

    def add(self, size: int) -> None:
        self.total += size
        if self.total > self.most:
            raise InputError(
                f"{self.path} expands to over {self.most // MB:,} MB, and the limit is {EXPANSION} times a file's "
                "size. Remove what is repeated in it, or save it as plain text."
            )


def check_archive(path: Path, most: int) -> None:
    """For a workbook or a Word file. `zipfile` never gives more of a member than the size that is recorded."""
    with zipfile.ZipFile(path) as archive:
        size = sum(member.file_size for member in archive.infolist() if not is_media(member.filename))
    Expansion(path).add(size)
    if size > most:
        raise InputError(f"{path} unpacks to over the limit of {most // MB:,} MB. Split it into several files.")


def is_media(member: str) -> bool:
    """Pictures and attachments are never read."""
    return bool(re.match(r"(?:word|xl)/(?:media|embeddings)/|Pictures/", member))


def check_gzip(path: Path) -> None:
    expansion = Expansion(path)
    with gzip.open(path) as file:
        while chunk := file.read(MB):
            expansion.add(len(chunk))


def check_pdf_streams(path: Path) -> None:
    """PDFium would inflate a page's content whole, whatever its size."""
    expansion = Expansion(path)
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        for start in [match.end() for match in _PDF_STREAM.finditer(data)]:
            if b"/Image" in data[max(0, start - 1000) : start].rpartition(b" obj")[2].partition(b"/Resources")[0]:
                continue
            inflater = zlib.decompressobj()
            with suppress(zlib.error):  # it is not compressed, or in another way
                while not inflater.eof and start < len(data):
                    expansion.add(len(inflater.decompress(data[start : start + 4096])))
                    start += 4096
