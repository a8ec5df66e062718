"""The blocks that every format is read into, and their cut into passages."""

import re
import unicodedata
from collections.abc import Iterator
from typing import Literal, NamedTuple

import sentencex

UNRANKED = 99  # the level of a heading that is only bold or set apart, and so is below all others
FEWEST, USUAL, MOST = 30, 65, 100  # words in a passage
RAISED = str.maketrans("0123456789+-−", "⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻⁻")
ENDS_A_SENTENCE = re.compile(r"""[.!?:;…。！？：；]["'”’)\]⁰¹²³⁴⁵⁶⁷⁸⁹]*$""")
_BOXES = str.maketrans({"☐": " [not ticked] ", "☒": " [ticked] ", "☑": " [ticked] "})
INVISIBLE = re.compile(
    "\x1b\\[[0-9;]*m|[\0-\x08\x0e-\x1b\u00ad\u200b\u2060\ufeff\ufffe\uffff]"
)  # first a terminal's colours
# Chinese, Japanese and Thai have no spaces, so a few of their characters count as a word.
_WORD = re.compile(r"[\u3040-\u9fff]{1,2}|[\u0e00-\u0e7f]{1,5}|[^\s\u3040-\u9fff\u0e00-\u0e7f]+")


class Block(NamedTuple):
    kind: Literal["heading", "guessed heading", "paragraph", "item", "row", "code"]
    text: str
    level: int = 0  # a heading's rank; for the rest, how deep it is in lists
    pages: tuple[int, ...] = ()


def tidy(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", INVISIBLE.sub("", text)).translate(_BOXES).split())


def reads_as_a_heading(text: str) -> bool:
    is_short = len(text.split()) <= (25 if text.endswith("?") else 12)
    return is_short and any(map(str.isalpha, text)) and not text[0].islower() and text[-1] not in ".,;!"


def table_rows(rows: list[list[str]], *, marked_header: bool) -> list[str]:
    """A text for each row, in which each cell has its column's name. It is empty for the header."""
    header = rows[0]
    if not marked_header and (len(header) == 2 or re.search(r"\d", "".join(header))):
        between = ": " if len(header) == 2 else "; "  # two columns most often hold names and their values
        return [between.join(cell.rstrip(":") for cell in row if cell) for row in rows]
    texts = []
    for row in rows:
        named = [f"{name}: {cell}" if name else cell for name, cell in zip(header, row, strict=True) if cell]
        texts.append("" if row == header else row[0] if len(set(row)) == 1 else "; ".join(dict.fromkeys(named)))
    return texts


def cut(blocks: list[Block]) -> Iterator[tuple[str, str]]:
    """Each passage's place in the document, which may be empty, and its text."""
    for headings, section in _sections([block for block in blocks if block.text]):
        for text, pages in _passages(section):
            place = headings[-1] if headings else ""
            if pages:
                place = f"page {min(pages)}" if len(pages) == 1 else f"pages {min(pages)}-{max(pages)}"
            yield place, f"{' > '.join(headings)}\n{text}".lstrip()


def _sections(blocks: list[Block]) -> Iterator[tuple[list[str], list[Block]]]:
    path, section = list[Block](), list[Block]()
    # Of headings that look alike, a question is under a topic.
    blocks = [b._replace(level=b.level + 1) if b.level == UNRANKED and b.text.endswith("?") else b for b in blocks]
    for block, following in zip(blocks, [*blocks[1:], None], strict=False):
        is_bare = following is None or ("heading" in following.kind and following.level <= block.level)
        if "heading" not in block.kind:
            section.append(block)
        elif block.kind == "guessed heading" and is_bare and (block is not blocks[0] or following is None):
            section.append(block._replace(kind="paragraph", level=0))  # a statement after all; the first is a title
        else:
            yield list(dict.fromkeys(heading.text for heading in path)), section
            path, section = [*(heading for heading in path if heading.level < block.level), block], []
    yield list(dict.fromkeys(heading.text for heading in path)), section


def _passages(section: list[Block]) -> Iterator[tuple[str, set[int]]]:
    """Whole sentences, with their pages. A passage that begins inside a list repeats the list's lead-in."""
    left = sum(len(_WORD.findall(block.text)) for block in section)
    text, words, pages = "", 0, set[int]()
    leads: dict[int, str] = {}  # the last lead-in at each depth above the present one
    for block, following in zip(section, [*section[1:], None], strict=False):
        leads = {level: lead for level, lead in leads.items() if level < block.level}
        for number, sentence in enumerate(_sentences(block, following)):
            size = len(_WORD.findall(sentence))
            turns_a_page = bool(pages) and pages.isdisjoint(block.pages)
            is_full = words >= (FEWEST if turns_a_page or words + size > MOST else USUAL if number else USUAL - 15)
            is_hanging = text.endswith((":", "?")) and words < 2 * MOST
            if is_full and not is_hanging and (left >= FEWEST or words + left > MOST):
                yield re.sub(";$", ".", text.strip()), pages
                text, words, pages = " ".join(leads.values()), 0, set()
            text, words, left, pages = f"{text} {sentence}", words + size, left - size, pages.union(block.pages)
        if size <= MOST // 2 and (number == 0 or re.search(r"(?i)[:?]$|\b(follow(s|ing)|these|below)\b", sentence)):
            leads[block.level] = sentence
    if any(map(str.isalnum, text)):
        yield text.strip(), pages


def _sentences(block: Block, following: Block | None) -> Iterator[str]:
    """With the punctuation that tells blocks apart once they stand on one line."""
    text = block.text
    if block.kind != "code" and not ENDS_A_SENTENCE.search(text[-9:]) and not text.endswith(","):
        if following and (following.level > block.level or following.kind == "code"):
            text += ":"
        else:
            text += ";" if following and block.kind == following.kind == "item" else "."
    found = [""]
    for piece in [text] if block.kind in ("code", "row") else sentencex.segment("en", text):
        if found[-1].endswith((" ", "。", "！", "？")) or piece.startswith(" "):  # none ends inside "1.1.X"
            found.append("")
        found[-1] += piece
    for sentence in filter(None, map(str.strip, found)):
        starts = [word.start() for word in _WORD.finditer(sentence)]
        starts = starts[::USUAL] if len(starts) > 1.5 * MOST else [0]  # it has no sentence ends to cut at
        yield from (sentence[start:end].strip() for start, end in zip(starts, [*starts[1:], None], strict=True))
