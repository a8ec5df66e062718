"""The lines of a PDF or a text file into blocks. They keep the order in which they were written."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from data_builders.documents.blocks import ENDS_A_SENTENCE, UNRANKED, Block, reads_as_a_heading, table_rows, tidy

MARKER = re.compile(r"[•◦▪■●○‣·\uf0a7\uf0b7]\s*|[-–*+]\s+(?!\d+\b\W*$)|\(?(\d{1,2}|[a-z])[.)]\s+|(?=[☐☒☑])")
_CONTENTS = re.compile(r"(?:\. ?){5}\s*\d{1,3}$")
_BROKEN = re.compile(r"\b(?!(?:self|non|well|half|third|two|three|four|five|high|low|e)-)([^\W\d]+)-\n([a-z]+)")
_CELL = re.compile(r"[^\s|](?:[^\s|]| (?=[^\s|])|(?<=[.?!:])  (?=[^\s|]))*")  # typists leave two spaces after a stop
_RULE = re.compile(r"\s*[-=~*_+|#^][-=~*_+|#^: ]{2,}")


@dataclass
class Cell:
    text: str  # words with no wide gap between them
    left: float
    right: float


@dataclass
class Line:
    cells: list[Cell]
    y: float  # from the top of the page
    size: float  # of the type
    pages: tuple[int, ...] = ()
    bold: bool = False
    heading: int = 0  # its level, if it looks like one

    @property
    def text(self) -> str:
        return " ".join(cell.text.strip() for cell in self.cells)


def text_lines(text: str) -> Iterator[Line]:
    """Measured in characters. A heading is underlined, has # before it, or is short and opens a paragraph."""
    rows = ["", *map(str.rstrip, text.replace("\xa0", " ").replace("\t", "  \t").expandtabs().splitlines()), ""]
    for number, (above, row, below) in enumerate(zip(rows, rows[1:], rows[2:], strict=False)):
        hashes = re.match(r"#{1,6} ", row)
        cells = [Cell(match[0], *match.span()) for match in _CELL.finditer(row, hashes.end() if hashes else 0)]
        is_apart = above[-1:] in ("", ".") and (not below or row.isupper() or len(below) > 2 * len(row))
        heading = UNRANKED if is_apart and ":" not in row and not MARKER.match(row.lstrip()) else 0
        if hashes or _RULE.fullmatch(below):
            heading = hashes.end() - 1 if hashes else 1 if "=" in below else 2
        if cells and not _RULE.fullmatch(row):
            yield Line(cells, 2.4 * number, 2, heading=heading if len(cells) == 1 else 0)


def line_blocks(lines: list[Line]) -> Iterator[Block]:
    lines = [line for line in lines if not _CONTENTS.search(line.text)]
    words = set(re.findall(r"[\w-]+", " ".join(line.text for line in lines)))
    start, margin = 0, None  # the left edge of a lead-in, under which an indent marks an item
    while start < len(lines):
        first = lines[start]
        end, rows = _table(lines, start)
        if rows:
            texts = table_rows([cells for cells, _ in rows], marked_header=first.bold)
            yield from (Block("row", text, 1, pages) for text, (_, pages) in zip(texts, rows, strict=True))
            start = end
            continue
        while end < len(lines) and _runs_on(lines, end):
            end += 1
        text = "\n".join(line.text for line in lines[start:end])
        text = _BROKEN.sub(lambda match: match[0] if f"{match[1]}-{match[2]}" in words else match[1] + match[2], text)
        text = re.sub(r"(?<=\w-)\n(?!and |or )|(?<=[\u3000-\u9fff])\n", "", text)
        marker, left, pages = MARKER.match(text), first.cells[0].left, first.pages + lines[end - 1].pages
        if first.heading and reads_as_a_heading(text):
            yield Block("guessed heading", tidy(text), first.heading, pages)
        elif marker or (margin is not None and left > margin + first.size):
            number = f"({marker[1]}) " if marker and marker[1] else ""
            yield Block("item", tidy(number + text[marker.end() if marker else 0 :]), 1, pages)
        else:
            yield Block("paragraph", tidy(text), 0, pages)
            margin = left if text.endswith(":") else None
        start = end


def _runs_on(lines: list[Line], index: int) -> bool:
    """Whether the line before it ended only for lack of room."""
    before, line = lines[index - 1], lines[index]
    is_unfinished, marker = not ENDS_A_SENTENCE.search(before.text[-9:]), MARKER.match(line.text)
    if marker or abs(before.size - line.size) > 0.15 * line.size:
        return False
    if is_unfinished and line.text[0].islower() and (len(before.text) > 20 or before.text.endswith("-")):
        return True
    near = lines[max(0, index - 4) : index + 3]
    edge = max(
        other.cells[-1].right for other in near if abs(other.cells[0].left - before.cells[0].left) <= 4 * line.size
    )
    is_full = len(before.text) > 30 and edge - before.cells[-1].right < line.size * (3 + len(line.text.split()[0]) / 2)
    is_next = 0 < line.y - before.y < 1.7 * line.size or (is_unfinished and line.y < before.y)
    return is_full and is_next and before.heading == line.heading and len(line.cells) == 1


def _table(lines: list[Line], start: int) -> tuple[int, list[tuple[list[str], tuple[int, ...]]]]:
    """Where cells line up in columns: the end of those lines, and each row with its page. Else no rows."""
    if len(lines[start].cells) < 2 or MARKER.fullmatch(f"{lines[start].cells[0].text.strip()} "):
        return start + 1, []
    columns, placed = list[Cell](), list[tuple[int, Cell, Cell]]()
    for index in range(start, len(lines)):
        line, is_a_row = lines[index], len(lines[index].cells) > 1
        under = [[c for c in columns if cell.left < c.right and c.left < cell.right] for cell in line.cells]
        is_far = index > start and line.y - lines[index - 1].y > (4 if is_a_row else 2.2) * line.size
        is_a_header = line.bold and index > start and not lines[index - 1].bold and line.text != lines[start].text
        if is_far or is_a_header or max(map(len, under)) > 1 or len(columns) > 50:
            break
        for cell, found in zip(line.cells, under, strict=True):
            if not found:
                columns.append(Cell("", cell.left, cell.right))
            column = (found or columns)[-1]
            column.left, column.right = min(column.left, cell.left), max(column.right, cell.right)
            placed.append((index, cell, column))
    columns.sort(key=lambda column: column.left)
    rows, last, end = list[tuple[list[str], tuple[int, ...]]](), len(columns), start + 1
    for index, cell, column in placed:
        place = columns.index(column)
        opens_a_line = cell is lines[index].cells[0] and len(lines[index].cells) > 1
        if (place < last and (place == 0 or opens_a_line)) or not rows:
            rows.append(([""] * len(columns), lines[index].pages))
        rows[-1][0][place], last = tidy(f"{rows[-1][0][place]} {cell.text}"), place
        end = index + 1 if place else end  # what follows in the first column alone is no part of the table
    rows = [(cells, pages) for cells, pages in rows if any(cells[1:])]
    return (end, rows) if len(rows) > 1 else (start + 1, [])
