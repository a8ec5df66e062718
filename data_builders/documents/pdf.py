"""A PDF's lines, from the letters that PDFium finds. It undoes overprinting, and orders right-to-left text."""

import cmath
import re
from collections import Counter
from ctypes import c_double, c_uint, c_ushort, create_string_buffer
from pathlib import Path

from pypdfium2 import PdfDocument, PdfPage, raw

from data_builders.documents.blocks import RAISED, UNRANKED
from data_builders.documents.lines import Cell, Line
from data_builders.errors import InputError

MAX_PAGES = 10_000
OCR = "Add the text by OCR, as with `ocrmypdf --force-ocr IN.pdf OUT.pdf`"


def pdf_lines(path: Path, notes: list[str]) -> list[Line]:
    lines, marks, scanned = list[Line](), list[set[tuple[int, str]]](), []
    with PdfDocument(path) as document:
        if len(document) > MAX_PAGES:
            raise OverflowError(f"is over the limit of {MAX_PAGES:,} pages")
        document.init_forms()
        for number, page in enumerate(document, 1):
            found = _in_reading_order(_lines(page, number, notes))
            if _is_scanned(page, " ".join(line.text for line in found)):
                scanned.append(str(number))
            elif found:
                _add_form_fields(found, page)
                lines += found
                marks += [_margin_marks(line, page.get_height()) for line in found]
                if any("\ufffd" in line.text for line in found):
                    notes.append(f"page {number} has signs that its fonts do not name, which are read as \ufffd")
            page.close()
    if scanned and not lines:
        raise InputError(f"{path} is scanned, or its text cannot be copied. {OCR}, or remove it.")
    if scanned:
        notes.append(f"left out the pages that are scanned, or only pictures: {', '.join(scanned)}. {OCR}")
    sizes = sorted(line.size for line in lines for _ in line.text[::10])
    for line in lines:  # the larger the type, the higher the heading
        if line.size > 1.12 * sizes[len(sizes) // 2]:
            line.heading = max(1, UNRANKED - round(line.size))
        elif line.bold:
            line.heading = UNRANKED
    counts = Counter(mark for own in marks for mark in own)
    return [line for line, own in zip(lines, marks, strict=True) if all(counts[mark] == 1 for mark in own)]


def _is_scanned(page: PdfPage, text: str) -> bool:
    """A scanner may stamp a few words on a picture of a page."""
    if not text or text.count("\ufffd") > len(text) / 5:
        return raw.FPDFPage_CountObjects(page) > 0
    boxes = [image.get_bounds() for image in page.get_objects([raw.FPDF_PAGEOBJ_IMAGE])] if len(text) < 100 else []
    return sum((box[2] - box[0]) * (box[3] - box[1]) for box in boxes) > 0.7 * page.get_width() * page.get_height()


def _margin_marks(line: Line, height: float) -> set[tuple[int, str]]:
    """What a running header would share with its like: its text, or a number that goes up with the page."""
    if min(line.y, height - line.y) > (0.2 if line.text.isdecimal() else 0.085) * height:
        return set()
    numbers = re.finditer(r"\d{1,5}", line.text[:300])
    counted = [f"{line.text[: n.start()]}#{int(n[0]) - line.pages[0]}{line.text[n.end() :]}" for n in numbers]
    return {(round(line.y / 4), text) for text in [line.text, *counted]}


def _in_reading_order(lines: list[Line]) -> list[Line]:
    """As they were written, which keeps columns apart. A box that was drawn later moves up to its place."""
    runs, placed = list[list[Line]](), list[list[Line]]()
    for line in lines:
        if not (runs and 0 < line.y - runs[-1][-1].y < 2 * line.size):
            runs.append([])
        runs[-1].append(line)
    for run in runs:
        left, right = run[0].cells[0].left, run[0].cells[0].right
        tops = [(other[0].y, other[0].cells[0]) for other in placed]
        below = (i for i, (y, cell) in enumerate(tops) if run[-1].y < y and cell.left < right and left < cell.right)
        placed.insert(next(below, len(placed)), run)
    return [line for run in placed for line in run]


def _lines(page: PdfPage, number: int, notes: list[str]) -> list[Line]:
    """Points are complex numbers, so that one product turns sideways text upright."""
    letters, (left, foot, right, top), lines = page.get_textpage(), page.get_bbox(), list[Line]()
    matrix, x, y, font = raw.FS_MATRIX(), c_double(), c_double(), create_string_buffer(200)
    shapes = [shape.get_bounds() for shape in page.get_objects(max_depth=1) if shape.type != raw.FPDF_PAGEOBJ_TEXT]
    rules, colour = [shape for shape in shapes[:500] if shape[3] - shape[1] < 3], [c_uint() for _ in "rgba"]
    for index in range(letters.count_chars()):
        letter = chr(raw.FPDFText_GetUnicode(letters, index)).replace("\x02", "-")  # a hyphen at a line's end
        if raw.FPDFText_HasUnicodeMapError(letters, index):
            letter = "\ufffd"
        if letter.isspace():
            if lines:
                lines[-1].cells[-1].text += " "
            continue
        raw.FPDFText_GetMatrix(letters, index, matrix)
        raw.FPDFText_GetCharOrigin(letters, index, x, y)
        quarters = cmath.phase(complex(matrix.a, matrix.b)) / (cmath.pi / 2)
        if abs(quarters - round(quarters)) > 0.2 or not (left <= x.value <= right and foot <= y.value <= top):
            continue  # a slanted watermark, or off the page
        is_white = raw.FPDFText_GetFillColor(letters, index, *colour) and min(part.value for part in colour[:3]) > 250
        if is_white and not any(a <= x.value + 1 <= c and b <= y.value + 1 <= d for a, b, c, d in shapes):
            notes.append(f"left out hidden text, white on white, on page {number}")
            continue
        turn, box = (-1j) ** round(quarters), letters.get_charbox(index, loose=True)
        start, end = sorted((complex(*corner) * turn).real for corner in (box[:2], box[2:]))
        down = max((complex(a - x.value, b - y.value) * turn).imag for a, b in ((left, foot), (right, top)))
        size = abs(raw.FPDFText_GetFontSize(letters, index) * complex(matrix.c, matrix.d))
        if letter.isalnum() and any(
            a < (start + end) / 2 < c and 0.15 < ((b + d) / 2 - y.value) / (size or 1) < 0.45 for a, b, c, d in rules
        ):
            notes.append(f"page {number} may have text that is struck out, which is read like the rest")
        if not lines or abs(down - lines[-1].y) > 0.6 * max(size, lines[-1].size):
            lines.append(Line([Cell("", start, end)], down, size, (number,), bold=True))
        line, cell = lines[-1], lines[-1].cells[-1]
        if max(start - cell.right, cell.left - end) > max(size, line.size):
            line.cells.append(cell := Cell("", start, end))
        elif size < 0.9 * line.size and down < line.y - 0.2 * line.size:  # or $5 with a note 1 would read $51
            cell.text, letter = cell.text.rstrip(), letter.translate(RAISED)
        cell.text, cell.left, cell.right = cell.text + letter, min(cell.left, start), max(cell.right, end)
        if line.bold and letter.isalnum() and raw.FPDFText_GetFontInfo(letters, index, font, len(font), None):
            line.bold = bool(re.search(rb"(?i)bold|black|heavy|demi|cmbx", font.value))
    return lines


def _add_form_fields(lines: list[Line], page: PdfPage) -> None:
    """A field's value joins the nearest text of the nearest line."""
    form, value, box = page.formenv, (c_ushort * 50_000)(), raw.FS_RECTF()
    for index in range(raw.FPDFPage_GetAnnotCount(page) if form else 0):
        field = raw.FPDFPage_GetAnnot(page, index)
        size = raw.FPDFAnnot_GetFormFieldValue(form, field, value, 2 * len(value))
        text, kind = bytes(value)[:size].decode("utf-16-le")[:-1], raw.FPDFAnnot_GetFormFieldType(form, field)
        is_a_box = kind in (raw.FPDF_FORMFIELD_CHECKBOX, raw.FPDF_FORMFIELD_RADIOBUTTON)
        if is_a_box:
            text = "☒" if raw.FPDFAnnot_IsChecked(form, field) else "☐"
        if (
            text
            and raw.FPDFAnnot_GetRect(field, box)
            and not raw.FPDFAnnot_GetFlags(field) & raw.FPDF_ANNOT_FLAG_HIDDEN
        ):
            line = min(lines, key=lambda line: abs(line.y - line.size / 2 - (page.get_bbox()[3] - box.top)))
            labels = [cell for cell in line.cells if is_a_box or cell.left < box.right] or line.cells
            cell = min(labels, key=lambda cell: max(box.left - cell.right, cell.left - box.right))
            cell.text = f"{text} {cell.text}" if box.right < cell.left + 2 else f"{cell.text} {text}"
        raw.FPDFPage_CloseAnnot(field)
