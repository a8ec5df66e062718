"""A PDF file into blocks. It records where each letter stands, and nothing of paragraphs, headings or margins."""

import logging
import re
from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import replace
from itertools import chain, groupby, pairwise, takewhile
from pathlib import Path
from typing import Any

import pdfplumber
from pdfminer.pdfdocument import PDFEncryptionError

from data_builders.documents.blocks import RAISED, UNRANKED, Block
from data_builders.documents.lines import Joiner, TextLine, TextRun, line_blocks, with_marker_joined
from data_builders.errors import InputError

log = logging.getLogger(__name__)
logging.getLogger("pdfminer").setLevel(logging.ERROR)  # it warns of each odd font and colour, which no user can mend

STAMP = 15  # words; a scanner may add as many to a picture of a page
RUN_OCR = "Add the text by OCR, as with `ocrmypdf --force-ocr IN.pdf OUT.pdf`"

Word = dict[str, Any]  # as pdfplumber gives it
COLUMN_GAP = 0.75  # in sizes of the type
_BOLD = re.compile(r"bold|black|heavy|demi|-medi|cmbx|sfbx", re.I)
_FIXED_WIDTH = re.compile(r"mono|courier|consol|cmtt|cmsltt|sftt|monl", re.I)
_UNMAPPED = re.compile(r"\(cid:\d+\)|[\0\ufffd]")  # a shape for which the font names no letter

MARGIN = 0.15  # of a page's height, at the top and at the bottom
EDGE = 0.04
_NUMBER_ALONE = re.compile(r"[-–— ]*(?:\d{1,4}|[ivx]{1,6})[-–— ]*")
_PAGE_OF = re.compile(r"(?:^|[|·•–—-] ?)page \d+(?: of \d+)?$|\bpage \d+ of \d+|^\d+ ?(?:/|of) ?\d+$", re.I)


def pdf_blocks(path: Path) -> list[Block]:
    pages, scanned = _pages(path)
    every_line = [line for lines, _ in pages for line in lines]
    if scanned and not every_line:
        raise InputError(f"{path} is scanned, or its text cannot be copied. {RUN_OCR}, or remove it.")
    if not every_line:
        raise InputError(f"{path} is empty or damaged: no page has text. Export it again or remove it.")
    if scanned:
        numbers = ", ".join(map(str, scanned))
        log.warning("%s: left out the pages that are scanned, or only pictures: %s. %s.", path, numbers, RUN_OCR)
    sizes: Counter[float] = Counter()
    for line in every_line:
        sizes[line.size] += 0 if line.is_code else len(line.text)
    body_size = sizes.most_common(1)[0][0]
    is_typewritten = sum(line.is_code for line in every_line) > 0.9 * len(every_line)
    joiner = Joiner(line.text for line in every_line)
    lines = []
    for line in in_reading_order(without_margins(pages, body_size)):
        cells = tuple(cell._replace(text=joiner.join([cell.text])) for cell in line.cells)
        is_code = line.is_code and not is_typewritten
        lines.append(replace(line, cells=cells, is_code=is_code, heading=_heading_level(line, body_size)))
    return line_blocks(lines, joiner)


def _pages(path: Path) -> tuple[list[tuple[list[TextLine], float]], list[int]]:
    """The lines and the height of each page, and the numbers of those that are scanned."""
    pages, scanned = [], []
    with path.open("rb") as file:
        try:
            for page in pdfplumber.open(file).pages:
                lines = page_lines(page)
                if _is_scanned(page, lines):
                    scanned.append(page.page_number)
                else:
                    pages.append((lines, page.height))
                page.close()  # or every page's letters stay in memory
        except Exception as error:  # pdfminer fails in many ways on a damaged file
            if any(isinstance(cause, PDFEncryptionError) for cause in (error, *error.args)):
                raise InputError(f"{path} is encrypted. Save a copy without the password.") from error
            raise InputError(f"{path} is damaged, or is no PDF. Download or export it again.") from error
    return pages, scanned


def _is_scanned(page: Any, lines: list[TextLine]) -> bool:
    if not lines:
        return bool(page.images or page.chars or len(page.curves) > 50)  # letters may be drawn as outlines
    pictured = sum(image["width"] * image["height"] for image in page.images)
    return pictured > 0.7 * page.width * page.height and sum(len(line.text.split()) for line in lines) <= STAMP


def _heading_level(line: TextLine, body_size: float) -> int | None:
    """The larger the type, the higher the heading."""
    if line.is_row:
        return None
    if line.size > 1.12 * body_size:
        return UNRANKED - round(line.size)
    if len(line.cells) > 1 and not line.text[0].isdecimal():  # a table's header
        return None
    return UNRANKED if line.bold and line.size > 0.95 * body_size else None


def page_lines(page: Any) -> list[TextLine]:
    """A cell of a ruled table may hold line breaks."""
    level = page.filter(lambda item: item["object_type"] != "char" or _is_level(item))
    words = level.extract_words(use_text_flow=True, x_tolerance_ratio=0.15, return_chars=True)
    if sum(bool(_UNMAPPED.search(word["text"])) for word in words) > len(words) / 2:
        return []
    words = [word | {"text": _UNMAPPED.sub("", word["text"])} for word in words]
    words = [word for word in words if word["text"].strip()]
    words = _with_drawn_bullets(words, [*page.curves, *page.rects])
    tables = {table.bbox: _rows(table, words, page.page_number) for table in page.filter(_is_a_rule).find_tables()}
    tables = {box: rows for box, rows in tables.items() if rows}
    lines: list[TextLine] = []
    run = []
    for word in words:
        box = next((box for box in tables if _is_inside(word, box)), None)
        if box is None:
            run.append(word)
        elif tables[box]:  # a table takes the place of its first word
            lines += [*_lines(run, page.page_number), *tables[box]]
            tables[box], run = [], []
    return [*lines, *_lines(run, page.page_number)]


def _is_level(char: dict[str, Any]) -> bool:
    """A watermark, or a stamp up the margin, is not."""
    across, up = char["matrix"][:2]
    return abs(up) < 0.1 * abs(across) and char["size"] > 0


def _is_a_rule(item: dict[str, Any]) -> bool:
    """As opposed to a background."""
    return item["object_type"] in ("line", "rect", "curve") and (
        item["stroke"] or min(item["width"], item["height"]) < 3
    )


def _with_drawn_bullets(words: list[Word], shapes: list[dict[str, Any]]) -> list[Word]:
    """Browsers draw a bullet as a small shape before the item's first word."""
    dots = [shape for shape in shapes if 1.5 < shape["width"] < 9 and abs(shape["width"] - shape["height"]) < 0.5]
    marked = []
    for index, word in enumerate(words):
        starts_a_line = index == 0 or not _is_beside(words[index - 1], word)
        if starts_a_line and any(_is_before(dot, word) for dot in dots):
            word = word | {"text": f"• {word['text']}", "x0": word["x0"] - word["height"]}
        marked.append(word)
    return marked


def _is_before(dot: dict[str, Any], word: Word) -> bool:
    return word["top"] < dot["top"] < word["bottom"] and 0 < word["x0"] - dot["x1"] < 2 * word["height"]


def _lines(words: list[Word], page: int) -> Iterator[TextLine]:
    start = 0
    for end in range(1, len(words) + 1):
        if end == len(words) or not _is_beside(words[end - 1], words[end]):
            yield _line(words[start:end], page)
            start = end


def _is_beside(before: Word, word: Word) -> bool:
    overlap = min(before["bottom"], word["bottom"]) - max(before["top"], word["top"])
    return word["x0"] > before["x0"] and overlap > 0.3 * min(before["height"], word["height"])


def _line(words: list[Word], page: int) -> TextLine:
    chars = [char for word in words for char in word["chars"]]
    letters = [char for char in chars if char["text"].isalnum()] or chars
    size, y = Counter((round(char["size"], 1), round(char["bottom"], 1)) for char in letters).most_common(1)[0][0]
    cells: list[TextRun] = []
    gaps = [after["x0"] - word["x1"] for word, after in pairwise(words)]
    is_even = len(gaps) > 1 and max(gaps) - min(gaps) < 0.02 * size  # justified text has wide spaces, but even ones
    space = min(gaps) if len(gaps) > 5 or is_even else 0
    for word, gap in zip(words, [None, *gaps], strict=True):
        text = _with_raised_digits(word, size, y)
        if gap is None or gap > max(COLUMN_GAP * size, min(2 * space, 2 * size)):
            cells.append(TextRun(text, word["x0"], word["x1"]))
        else:
            cells[-1] = TextRun(f"{cells[-1].text}{' ' if gap > 0.1 * size else ''}{text}", cells[-1].left, word["x1"])
    fonts = {char["fontname"] for char in letters}
    bold, is_code = (all(pattern.search(str(font)) for font in fonts) for pattern in (_BOLD, _FIXED_WIDTH))
    return TextLine(with_marker_joined(cells), y, size or 1, page, bold, is_code)


def _with_raised_digits(word: Word, size: float, y: float) -> str:
    """Or a price of 5 with a note 1 would read 51."""
    last = reversed(word["chars"])
    count = len(list(takewhile(lambda char: char["size"] < 0.85 * size and char["bottom"] < y - 0.2 * size, last)))
    start = max(len(word["text"]) - count, 0)
    return word["text"][:start] + word["text"][start:].translate(RAISED)


def _rows(table: Any, words: list[Word], page: int) -> list[TextLine]:
    """Empty for a mere frame around text. A merged cell stands in each row and column that it covers."""
    words = [word for word in words if _is_inside(word, table.bbox)]
    cells = {box: list(_lines([word for word in words if _is_inside(word, box)], page)) for box in table.cells}
    cells = {box: lines for box, lines in cells.items() if lines}
    lefts, tops = sorted({box[0] for box in cells}), sorted({box[1] for box in cells})
    is_whole = all(any(_is_inside(word, box) for box in cells) for word in words)
    if len(lefts) < 2 or len(tops) < 2 or not is_whole:
        return []
    rows = []
    for top in tops:
        in_row = [box for box in cells if box[1] <= top < box[3]]
        found = [next((cells[box] for box in in_row if box[0] <= left < box[2]), []) for left in lefts]
        texts = ["\n".join(line.text for line in lines) for lines in found]
        row = [TextRun(*cell) for cell in zip(texts, lefts, [*lefts[1:], table.bbox[2]], strict=True)]
        lines = [line for box in in_row for line in cells[box]]
        bold = all(line.bold for line in lines)
        rows.append(replace(lines[0], cells=tuple(row), y=top, bold=bold, is_code=False, is_row=True))
    return rows


def _is_inside(word: Word, box: tuple[float, float, float, float]) -> bool:
    return box[0] <= (word["x0"] + word["x1"]) / 2 < box[2] and box[1] <= (word["top"] + word["bottom"]) / 2 < box[3]


def in_reading_order(lines: list[TextLine]) -> list[TextLine]:
    """As they were written, which keeps columns apart. A box or table that was drawn later moves up to its place."""
    ordered: list[TextLine] = []
    for _, on_page in groupby(lines, key=lambda line: line.page):
        placed: list[list[TextLine]] = []
        for run in _runs(list(on_page)):
            below = (index for index, other in enumerate(placed) if _is_above(run, other))
            placed.insert(next(below, len(placed)), run)
        ordered += chain(*placed)
    return ordered


def _runs(lines: list[TextLine]) -> list[list[TextLine]]:
    runs = [lines[:1]]
    for line in lines[1:]:
        before = runs[-1][-1]
        if 0 < line.y - before.y < 2 * line.size or (line.is_row and before.is_row):
            runs[-1].append(line)
        else:
            runs.append([line])
    return runs


def _is_above(run: list[TextLine], other: list[TextLine]) -> bool:
    if run[-1].y >= other[0].y:
        return False
    left = max(min(line.left for line in lines) for lines in (run, other))
    right = min(max(line.right for line in lines) for lines in (run, other))
    return left < right


def without_margins(pages: list[tuple[list[TextLine], float]], body_size: float) -> list[TextLine]:
    """Each page comes with its height."""
    bands = [band for lines, height in pages for band in _outer_bands(lines, height)]
    counts = Counter(mark for band in bands for mark in set(_marks(band, body_size)))
    enough = 2 if len(pages) <= 6 else 3
    dropped: set[TextLine] = set()
    for lines, height in pages:  # small print at the very edge, as a browser adds it
        small = [line for line in lines if line.size < 0.9 * body_size and not line.is_row]
        dropped.update(line for line in small if not EDGE * height < line.y < (1 - EDGE) * height)
    for band in bands:
        repeats = any(counts[mark] >= enough for mark in _marks(band, body_size))
        cells = [cell.text for line in band for cell in line.cells]
        is_a_number = len(cells) == 1 and _NUMBER_ALONE.fullmatch(cells[0])
        if repeats or is_a_number or any(map(_PAGE_OF.search, cells)):
            dropped.update(band)
    return [line for lines, _ in pages for line in lines if line not in dropped]


def _outer_bands(lines: list[TextLine], height: float) -> Iterator[list[TextLine]]:
    """The lines at each height in a margin, if a gap sets them off from the body."""
    bands: list[list[TextLine]] = []
    for line in sorted(lines, key=lambda line: line.y):
        if bands and line.y - bands[-1][0].y < 0.5 * line.size:
            bands[-1].append(line)
        else:
            bands.append([line])
    for inward, edge in ((bands, 0.0), (bands[::-1], height)):
        waiting = []
        for band, inner in zip(inward[:3], [*inward[1:4], None], strict=False):
            reach = 2 * MARGIN if _NUMBER_ALONE.fullmatch(band[0].text) and len(band) == 1 else MARGIN
            if abs(band[0].y - edge) > reach * height or band[0].is_row:
                break
            if (
                inner
                and 1 < _count_cells(band) == _count_cells(inner)
                and abs(inner[0].y - band[0].y) < 3 * band[0].size
            ):
                break  # a table's header repeats on each page too
            waiting.append(band)
            if inner is None or abs(inner[0].y - band[0].y) > 1.6 * band[0].size:
                yield from waiting
                waiting = []


def _count_cells(band: list[TextLine]) -> int:
    return sum(len(line.cells) for line in band)


def _marks(band: list[TextLine], body_size: float) -> Iterator[Hashable]:
    """What it would share with its like on other pages: its text, or a number that goes up with the page."""
    first = band[0]
    text = " ".join(line.text for line in sorted(band, key=lambda line: line.left))
    yield round(first.y / 4), text
    if first.size <= 1.1 * body_size:  # "Chapter 2" may head the second page
        for match in re.finditer(r"\d{1,6}", text):
            offset = int(match[0]) - (first.page or 0)
            yield round(first.y / 4), offset, text[: match.start()], text[match.end() :]
            if any(cell.text == match[0] for line in band for cell in line.cells):
                yield round(first.y / 4), offset
