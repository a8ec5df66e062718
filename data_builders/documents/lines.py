"""The lines of a page or a text file into blocks, by their spacing, length and indentation."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import groupby, pairwise
from typing import NamedTuple

from data_builders.documents.blocks import ENDS_A_SENTENCE, Block, reads_as_a_heading, sentences, table_rows, tidy

# Word writes its bullets in Unicode's private area.
MARKER = re.compile(r"(?:[•◦▪▫■□●○‣⁃·∙➢✓\uf000-\uf0ff]\s*|[-–*+]\s+|\(?(?P<number>\d{1,2}|[a-z])[.)]\s+)(?=\S)")
CONTENTS = re.compile(r"(?:[.·_] ?){5}\s*(?:\d+|[ivxlc]+)(?:, ?\d+)*$")  # a line of a table of contents, or of an index

_SPELLED_WORD = re.compile(r"[^\W\d_]+(?:-[^\W\d_]+)*")
_BROKEN = re.compile(r"(\w+)([-\u2010\u00ad])\n(\w+)")
_UNSPACED = re.compile(r"(?<=[\u3000-\u9fff\uff00-\uffef])\n(?=[\u3000-\u9fff\uff00-\uffef])|(?<=\w[/–—])\n")
# These stay hyphenated, though a short document may not show it.
_FIRST_PARTS = frozenset({"self", "non", "well", "half", "third", "two", "three", "four", "five", "high", "low", "e"})
_LAST_PARTS = frozenset({"based", "free", "only", "friendly", "proof", "specific", "up", "off", "day", "year", "time"})

FEWEST_ROWS = 3  # with the header; fewer may line up by chance
WIDEST_GAP = 4  # between two rows, in sizes of the type


class TextRun(NamedTuple):
    """Words with no wide gap between them."""

    text: str
    left: float
    right: float


@dataclass(frozen=True)
class TextLine:
    cells: tuple[TextRun, ...]
    y: float  # from the top of the page
    size: float  # of the type
    page: int | None = None
    bold: bool = False
    is_code: bool = False
    heading: int | None = None  # its level
    is_row: bool = False  # the cells are those of a table's row, the empty ones too

    @property
    def text(self) -> str:
        return " ".join(cell.text for cell in self.cells if cell.text)

    @property
    def left(self) -> float:
        return self.cells[0].left

    @property
    def right(self) -> float:
        return self.cells[-1].right


def with_marker_joined(cells: list[TextRun]) -> tuple[TextRun, ...]:
    """The gap after a bullet makes no column."""
    if len(cells) > 1 and MARKER.sub("", f"{cells[0].text} x", count=1) == "x":
        return (TextRun(f"{cells[0].text} {cells[1].text}", cells[0].left, cells[1].right), *cells[2:])
    return tuple(cells)


class Joiner:
    """Tells "war-ranty" from "follow-up" by how the rest of the document spells them."""

    def __init__(self, lines: Iterable[str]) -> None:
        self.words = set(_SPELLED_WORD.findall(_BROKEN.sub(" ", "\n".join(lines)).casefold()))

    def join(self, lines: Iterable[str]) -> str:
        return _UNSPACED.sub("", _BROKEN.sub(self._mended, "\n".join(lines))).replace("\n", " ")

    def _mended(self, match: re.Match[str]) -> str:
        start, hyphen, end = match.groups()
        first, last = start.casefold(), end.casefold()
        if hyphen == "\u00ad" or (first + last in self.words and f"{first}-{last}" not in self.words):
            return start + end
        if last in ("and", "or"):  # "two- and three-year plans"
            return f"{start}- {end}"
        is_a_compound = (
            f"{first}-{last}" in self.words
            or not (start + end).isalpha()
            or (end[0].isupper() and not start.isupper())
            or (first in self.words and last in self.words)
            or first in _FIRST_PARTS
            or last in _LAST_PARTS
            or match.string[: match.start()].endswith("-")
        )
        return f"{start}-{end}" if is_a_compound else start + end


def line_blocks(lines: list[TextLine], joiner: Joiner) -> list[Block]:
    lines = list(with_rows([line for line in lines if not CONTENTS.search(line.text)], joiner))
    blocks: list[Block] = []
    indents: list[float] = []  # of the open lists
    margin = None  # of a lead-in or a term, under which an indent marks an item
    for group in _groups(lines):
        first, left = group[0], min(line.left for line in group)
        text = tidy(joiner.join(line.text for line in group))
        marker = MARKER.match(text)
        # Some programs draw bullets as shapes, and leave only the indent.
        is_indented = margin is not None and first.size < left - margin < 10 * first.size
        if first.is_row:
            texts = table_rows([[tidy(cell.text) for cell in row.cells] for row in group], marked_header=first.bold)
            blocks += [Block("row", text, 1, row.page) for text, row in zip(texts, group, strict=True)]
        elif first.heading is not None and reads_as_a_heading(text):
            blocks.append(Block("heading", text.rstrip(":"), first.heading, first.page, guessed=True))
            indents, margin = [], None
        elif first.is_code:
            if margin is None or left < margin + first.size:
                indents, margin = [], left
            blocks += [Block("code", tidy(line.text), len(indents), line.page) for line in group]
        elif indents and not marker and 0 < left - indents[-1] < 4 * first.size:  # a further paragraph of an item
            blocks.append(Block("item", text, len(indents), first.page))
        elif marker or is_indented:
            indents = [*(indent for indent in indents if 0.5 < (left - indent) / first.size < 10), left]
            number, text = (marker["number"] or "", text[marker.end() :]) if marker else ("", text)
            blocks.append(Block("item", text, len(indents), first.page, number))
        else:
            blocks += _by_page(text, group, joiner)
            indents, margin = [], left if text.endswith(":") or reads_as_a_heading(text) else None
    return [block for block in blocks if block.text]


def _groups(lines: list[TextLine]) -> list[list[TextLine]]:
    """The lines of each paragraph, and the rows of each table."""
    steps = Counter(round((b.y - a.y) / b.size, 1) for a, b in pairwise(lines) if _runs_on(a, b) and b.y > a.y)
    leading = steps.most_common(1)[0][0] if steps else 1.2
    pages = defaultdict(list)
    for line in lines:
        pages[line.page].append(line)
    edges = {page: _right_edges(on_page) for page, on_page in pages.items()}
    groups: list[list[TextLine]] = []
    for line in lines:
        open_group = groups[-1] if groups else None
        if open_group and open_group[-1].page != line.page and line.heading is None:
            # Footnotes may stand between a paragraph's halves.
            open_group = next((group for group in groups[:-6:-1] if group[-1].size > 0.95 * line.size), None)
        if open_group and _continues(open_group, line, leading, edges[open_group[-1].page][open_group[-1].left]):
            open_group.append(line)
        else:
            groups.append([line])
    return groups


def _right_edges(lines: list[TextLine]) -> dict[float, float]:
    """For each left edge, how far the long lines of that column reach."""
    edges = {}
    for left, size in {line.left: line.size for line in lines}.items():
        rights = sorted(line.right for line in lines if abs(line.left - left) < 6 * size)
        edges[left] = rights[int(0.9 * len(rights))]
    return edges


def _runs_on(before: TextLine, line: TextLine) -> bool:
    return line.text[:1].islower() and not ENDS_A_SENTENCE.search(before.text)


def _continues(group: list[TextLine], line: TextLine, leading: float, edge: float) -> bool:
    before = group[-1]
    if before.is_row or line.is_row:
        is_near = before.page != line.page or line.y - before.y < 12 * line.size
        is_a_new_header = line.bold and not before.bold and line.text != group[0].text
        return before.is_row == line.is_row and len(before.cells) == len(line.cells) and is_near and not is_a_new_header
    is_below = before.page == line.page and line.y > before.y
    if abs(before.size - line.size) > 0.15 * line.size or (is_below and line.y - before.y > 1.2 * leading * line.size):
        return False
    if len(group) > 1:
        edge = max(other.right for other in group if other.page == before.page)
    # Had the next word fitted, the writer ended the line on purpose.
    next_word = (line.cells[0].right - line.left) * (1 + len(line.text.split()[0])) / len(line.cells[0].text)
    is_full = before.right + next_word > edge - 0.2 * (edge - before.left)
    is_unfinished = not ENDS_A_SENTENCE.search(before.text)
    marker = MARKER.match(line.text)
    if marker and (line.text[0] > "—" or MARKER.match(group[0].text) or not (is_full and is_unfinished)):
        return False
    if before.heading != line.heading or before.is_code != line.is_code:
        return is_full and is_unfinished and is_below and (line.text[0].islower() or before.heading is None)
    if line.is_code or (line.heading is not None and is_below and is_full):
        return True
    if _runs_on(before, line):
        if before.text.endswith("-"):
            return True
        return is_full or before.right - before.left > 20 * line.size or line.left > before.left + 0.4 * line.size
    if is_below and not is_unfinished and abs(line.left - before.left) > 0.8 * line.size and len(group) > 1:
        return False
    is_prose = before.right - before.left > 10 * line.size  # where all lines are short, each is a statement
    return is_full and is_prose and (is_below or is_unfinished)


def _by_page(text: str, group: list[TextLine], joiner: Joiner) -> Iterator[Block]:
    """Each sentence goes to the page on which it begins."""
    whole = Block("paragraph", text, page=group[0].page)
    if group[0].page == group[-1].page:
        yield whole
        return
    ends = {line.page: len(joiner.join(other.text for other in group[: i + 1])) for i, line in enumerate(group)}
    placed, start = [], 0
    for sentence in sentences(text):
        placed.append((next((page for page, end in ends.items() if start < end), group[-1].page), sentence))
        start += len(sentence) + 1
    for page, pairs in groupby(placed, key=lambda pair: pair[0]):
        yield replace(whole, text=" ".join(sentence for _, sentence in pairs), page=page)


def with_rows(lines: list[TextLine], joiner: Joiner) -> Iterator[TextLine]:
    """The lines of each such table give way to one for each row."""
    start = 0
    while start < len(lines):
        rows = _rows_from(lines, start)
        if len(rows) < FEWEST_ROWS:
            yield lines[start]
            start += 1
            continue
        header = lines[start].cells
        for row in rows:
            texts: list[list[str]] = [[] for _ in header]
            for cell in (cell for line in row for cell in line.cells):
                texts[_columns(cell, header)[0]].append(cell.text)
            cells = tuple(cell._replace(text=joiner.join(text)) for cell, text in zip(header, texts, strict=True))
            yield replace(row[0], cells=cells, is_row=True, heading=None)
        start += sum(map(len, rows))


def _rows_from(lines: list[TextLine], start: int) -> list[list[TextLine]]:
    """The lines of each row. A row ends where the text goes back to the first column."""
    first = lines[start]
    if len(first.cells) < 2 or first.is_row or first.is_code:
        return []
    rows = [[first]]
    waiting: list[TextLine] = []  # lines in the first column wait to see whether their row goes on
    for index in range(start + 1, len(lines)):
        line, before = lines[index], lines[index - 1]
        columns = [_columns(cell, first.cells) for cell in line.cells]
        top = min(other.y for other in lines[index : index + 3] if other.page == line.page)  # cells may be centred
        is_near = line.page != before.page or top - before.y <= WIDEST_GAP * line.size
        if line.is_row or line.size > 1.1 * first.size or not is_near or any(len(found) != 1 for found in columns):
            break
        if waiting and line.page != before.page:  # those were footnotes
            break
        if columns[-1] == [0]:
            if waiting and line.y - before.y > 1.6 * line.size:
                break
            waiting.append(line)
        elif waiting and columns[0] == [0] and line.y - before.y > 1.6 * line.size:
            break
        elif waiting or columns[0] == [0]:
            rows.append([*waiting, line])
            waiting = []
        else:
            rows[-1].append(line)
    return rows


def _columns(cell: TextRun, header: tuple[TextRun, ...]) -> list[int]:
    """Those whose names it stands under, or else the nearest."""
    gaps = [max(name.left - cell.right, cell.left - name.right) for name in header]
    return [index for index, gap in enumerate(gaps) if gap < 0] or [gaps.index(min(gaps))]
