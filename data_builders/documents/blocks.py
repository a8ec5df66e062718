"""The blocks that every format is read into (headings, paragraphs, items, rows), and their cut into passages."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import sentencex

UNRANKED = 99  # the level of a heading that is only bold or set apart, and so is below all others
RAISED = str.maketrans("0123456789+-−", "⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻⁻")
_INVISIBLE = re.compile("\x1b\\[[0-9;]*m|[\0-\x08\x0e-\x1b\u00ad\u200b\u2060\ufeff]")  # first a terminal's colours

ENDS_A_SENTENCE = re.compile(r"""[.!?:;…。！？：；]["'”’)\]⁰¹²³⁴⁵⁶⁷⁸⁹]*$""")
# Chinese, Japanese and Thai have no spaces, so a few of their characters count as a word.
_WORD = re.compile(r"[\u3040-\u9fff]{1,2}|[\u0e00-\u0e7f]{1,5}|[^\s\u3040-\u9fff\u0e00-\u0e7f]+")

FEWEST, USUAL, MOST = 30, 65, 100  # words
LONGEST_SENTENCE = 150
LONGEST_LEAD_IN = 40
_POINTS_AHEAD = re.compile(r"[:?：]$|\b(?:follow(?:s|ing)|these|below)\b", re.I)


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


@dataclass(frozen=True)
class Sentence:
    text: str
    words: int
    lead_in: str  # is repeated where a passage begins with this sentence
    cut_cost: float  # of beginning a passage here
    page: int | None


def cut(blocks: Sequence[Block]) -> Iterator[tuple[str, str]]:
    """Each passage's place in the document, which may be empty, and its text."""
    for headings, section in _sections(blocks):
        for passage in _packed(list(_sentences(section))):
            body = " ".join([passage[0].lead_in, *(sentence.text for sentence in passage)]).strip()
            body = body.removesuffix(";") + "." if body.endswith(";") and passage[-1].lead_in else body
            if any(map(str.isalnum, body)):
                yield _place(headings, passage), f"{' > '.join(headings)}\n{body}".lstrip()


def _place(headings: list[str], passage: list[Sentence]) -> str:
    first, last = passage[0].page, passage[-1].page
    if first is None:
        return headings[-1] if headings else ""
    return f"page {first}" if first == last else f"pages {first}-{last}"


def _sections(blocks: Sequence[Block]) -> Iterator[tuple[list[str], list[Block]]]:
    path: list[Block] = []
    section: list[Block] = []
    # Of headings that look alike, a question is under a topic.
    blocks = [replace(b, level=b.level + 1) if b.level == UNRANKED and b.text.endswith("?") else b for b in blocks]
    for block, following in zip(blocks, [*blocks[1:], None], strict=False):
        is_bare = following is None or (following.kind == "heading" and following.level <= block.level)
        name = block.text.casefold()
        if name == "table of contents" or (name == "contents" and (not following or following.kind == "heading")):
            continue
        if block.kind != "heading":
            section.append(block)
        elif block.guessed and is_bare and (block is not blocks[0] or following is None):  # the first is a title
            section.append(replace(block, kind="paragraph", level=0))
        else:
            yield list(dict.fromkeys(heading.text for heading in path)), section
            path, section = [*(heading for heading in path if heading.level < block.level), block], []
    yield list(dict.fromkeys(heading.text for heading in path)), section


def _sentences(section: list[Block]) -> Iterator[Sentence]:
    leads: dict[int, str] = {}  # the last sentence at each depth above the present one
    previous = None
    for block, following in zip(section, [*section[1:], None], strict=False):
        leads = {level: text for level, text in leads.items() if level < block.level}
        lead_in = " ".join(leads.values())
        texts = _texts(block, following)
        for index, text in enumerate(texts):
            if index == 0 and previous and (previous.level < block.level or previous.text.endswith((":", "?"))):
                cut_cost = 8.0  # it would leave a lead-in or a question hanging
            elif index == 0:
                cut_cost = 0.5 if block.level or block.kind == "code" else 0.0
            else:
                cut_cost = 1.5
            yield Sentence(text, count_words(text), lead_in, cut_cost, block.page)
        if _may_lead_in(texts[-1], is_alone=len(texts) == 1):
            leads[block.level] = texts[-1]
        previous = block


def _may_lead_in(sentence: str, *, is_alone: bool) -> bool:
    return count_words(sentence) <= LONGEST_LEAD_IN and (is_alone or bool(_POINTS_AHEAD.search(sentence)))


def _texts(block: Block, following: Block | None) -> list[str]:
    """With the punctuation that tells blocks apart once they stand on one line."""
    text = block.text
    if block.kind != "code" and not ENDS_A_SENTENCE.search(text) and not text.endswith(","):
        if following and (following.level > block.level or following.kind == "code"):
            text += ":"
        elif following and block.kind == following.kind == "item" and following.level == block.level:
            text += ";"
        elif not (following and following.kind == block.kind == "paragraph" and following.text[0].islower()):
            text += "."
    is_whole = block.kind == "code" or (block.kind == "row" and count_words(text) <= LONGEST_SENTENCE)
    texts = []
    for sentence in [text] if is_whole else sentences(text):
        texts += in_parts(sentence, USUAL) if count_words(sentence) > LONGEST_SENTENCE else [sentence]
    if block.number:
        texts[0] = f"({block.number}) {texts[0]}"
    return texts


def _packed(section: list[Sentence]) -> list[list[Sentence]]:
    """The cheapest way to cut the section, found as a typesetter finds line breaks."""
    best = [(0.0, 0)]  # for each end: the least cost so far, and where the last passage starts
    for end in range(1, len(section) + 1):
        options: list[tuple[float, int]] = []
        words = 0
        for start in reversed(range(end)):
            first = section[start]
            words += first.words
            if options and words > 2 * MOST:
                break
            cost = first.cut_cost + _size_cost(words + count_words(first.lead_in))
            options.append((best[start][0] + cost + (first.page != section[end - 1].page), start))
        best.append(min(options))
    passages, end = [], len(section)
    while end:
        start = best[end][1]
        passages.append(section[start:end])
        end = start
    return passages[::-1]


def _size_cost(words: int) -> float:
    return ((words - USUAL) / USUAL) ** 2 + 0.3 * max(FEWEST - words, 0) + 0.6 * max(words - MOST, 0)
