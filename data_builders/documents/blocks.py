"""What every format is read into: a flat list of headings, paragraphs, list items and table rows."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import sentencex

UNRANKED = 99  # the level of a heading that is only bold or set apart, and so is below all others
RAISED = str.maketrans("0123456789+-−", "⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻⁻")
_INVISIBLE = re.compile("\x1b\\[[0-9;]*m|[\0-\x08\x0e-\x1b\u00ad\u200b\u2060\ufeff]")  # first a terminal's colours

ENDS_A_SENTENCE = re.compile(r"""[.!?:;…。！？：；]["'”’)\]⁰¹²³⁴⁵⁶⁷⁸⁹]*$""")
# Chinese, Japanese and Thai have no spaces, so a few of their characters count as a word.
_WORD = re.compile(r"[\u3040-\u9fff]{1,2}|[\u0e00-\u0e7f]{1,5}|[^\s\u3040-\u9fff\u0e00-\u0e7f]+")


@dataclass(frozen=True)
class Block:
    kind: Literal["heading", "paragraph", "item", "row", "code"]
    text: str
    level: int = 0  # a heading's rank; for the rest, how deep it is in lists
    page: int | None = None
    number: str = ""  # of an item in a numbered list
    guessed: bool = False  # a heading that is told by its looks, and may be a statement after all


def tidy(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", _INVISIBLE.sub("", text)).split())


def reads_as_a_heading(text: str) -> bool:
    most_words = 25 if text.endswith("?") else 12
    return len(text.split()) <= most_words and not text.endswith((".", ",", ";", "!")) and any(map(str.isalpha, text))


def table_rows(rows: Sequence[Sequence[str]], *, marked_header: bool) -> list[str]:
    """A text for each row, in which each cell has its column's name. It is empty for the header."""
    header = rows[0]
    if len(rows) == 1 or (len(header) == 2 and not marked_header):  # most often names beside their values
        return [": ".join(cell.rstrip(":") for cell in dict.fromkeys(row) if cell) for row in rows]
    return ["" if row == header else _named_cells(header, row) for row in rows]


def _named_cells(header: Sequence[str], row: Sequence[str]) -> str:
    if len(set(row)) == 1:  # one cell across the table
        return row[0]
    names = [*header, *[""] * (len(row) - len(header))]
    pairs = dict.fromkeys(zip(names, row, strict=False))
    return "; ".join(f"{name.rstrip(':')}: {cell}" if name else cell for name, cell in pairs if cell)


def sentences(text: str) -> list[str]:
    found = [""]
    for piece in sentencex.segment("en", text):
        if found[-1].endswith((" ", "。", "！", "？")) or piece.startswith(" "):
            found.append(piece)
        else:  # no sentence ends inside "1.1.X" or "faq.HTML"
            found[-1] += piece
    return [sentence.strip() for sentence in found if sentence.strip()]


def count_words(text: str) -> int:
    return len(_WORD.findall(text))


def in_parts(text: str, words: int) -> list[str]:
    """For what has no sentence ends to cut at."""
    starts = [match.start() for match in _WORD.finditer(text)][::words]
    return [text[start:end].strip() for start, end in zip(starts, [*starts[1:], len(text)], strict=True)]
