"""A table in a workbook that we write and a user edits. Whatever the user adds, moves or renames stays."""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from data_builders.errors import InputError
from data_builders.files import atomic
from data_builders.tables.cells import plain
from data_builders.tables.rows import HEAD

OWN_TITLE = "Sheet"
_NOT_XML = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


class SharedSheet:
    def __init__(self, book: Any, sheet: Any, header_row: int) -> None:
        self.book, self.sheet, self.header_row = book, sheet, header_row
        self.columns: dict[str, int] = {}
        for cell in sheet[header_row]:
            self.columns.setdefault(plain(str(cell.value)), cell.column)

    @classmethod
    def new(cls, widths: Mapping[str, int]) -> "SharedSheet":
        from openpyxl import Workbook

        book = Workbook()
        book.remove(book.worksheets[0])
        return cls._added_to(book, OWN_TITLE, widths)

    def add(self, title: str, widths: Mapping[str, int]) -> "SharedSheet":
        """Another table, on a new tab of the same workbook."""
        return self._added_to(self.book, title, widths)

    @classmethod
    def _added_to(cls, book: Any, title: str, widths: Mapping[str, int]) -> "SharedSheet":
        sheet = book.create_sheet(title)
        sheet.freeze_panes = "A2"
        sheet.append(list(widths))
        for header, width in zip(sheet[1], widths.values(), strict=True):
            sheet.column_dimensions[header.column_letter].width = width
        return cls(book, sheet, 1)

    @classmethod
    def open(cls, path: Path, needed: Sequence[str], *, keep_formulas: bool) -> "SharedSheet":
        """The sheet whose header has the `needed` columns. Of several, the one that we made, or else the first."""
        from openpyxl import load_workbook

        try:
            book = load_workbook(path, data_only=not keep_formulas, rich_text=keep_formulas)
        except Exception as error:  # zip and XML each have errors of their own
            raise InputError(
                f"{path} cannot be read as a workbook ({str(error).splitlines()[0]}). Save it again as .xlsx, "
                "without a password, or move it away to go on without it."
            ) from error
        fewest_missing = list(needed)
        for sheet in sorted(book.worksheets, key=lambda sheet: sheet.title != OWN_TITLE):
            for number, values in enumerate(islice(sheet.values, HEAD), 1):
                names = {plain(str(value)) for value in values}
                missing = [name for name in needed if plain(name) not in names]
                if not missing:
                    return cls(book, sheet, number)
                fewest_missing = min(fewest_missing, missing, key=len)
        raise InputError(f"{path}: the column `{fewest_missing[0]}` is gone. Restore it, or move the file away.")

    def rows(self, names: Sequence[str]) -> Iterator[tuple[int, list[str]]]:
        """Each row's number, and its text under `names`."""
        columns = [self.columns[plain(name)] - 1 for name in names]
        first = self.header_row + 1
        for number, values in enumerate(self.sheet.iter_rows(min_row=first, values_only=True), first):
            yield number, ["" if values[column] is None else str(values[column]).strip() for column in columns]

    def first_free_row(self) -> int:
        used = (number for number, values in enumerate(self.sheet.values, 1) if any(v is not None for v in values))
        return max(used) + 1

    def write(self, number: int, values: Mapping[str, str | int]) -> None:
        """A column that the user removed stays away."""
        from openpyxl.cell import MergedCell

        for name, value in values.items():
            if plain(name) not in self.columns:
                continue
            cell = self.sheet.cell(number, self.columns[plain(name)])
            if isinstance(cell, MergedCell):
                continue
            if isinstance(value, str):
                cell.value = _NOT_XML.sub("\ufffd", value)
                cell.data_type, cell.number_format = "s", "@"  # or text that begins with = would be a formula
            else:
                cell.value = value

    def offer(self, name: str, choices: Sequence[str], rows: range) -> None:
        """A drop-down list in these rows of a column."""
        from openpyxl.utils import get_column_letter
        from openpyxl.worksheet.datavalidation import DataValidation

        if rows:
            letter = get_column_letter(self.columns[plain(name)])
            cells = f"{letter}{rows[0]}:{letter}{rows[-1]}"
            self.sheet.add_data_validation(DataValidation(type="list", formula1=f'"{",".join(choices)}"', sqref=cells))

    def save(self, path: Path) -> None:
        if not self.sheet.tables:  # Excel refuses a filter on top of a table's own
            corner = self.sheet.cell(self.sheet.max_row, self.sheet.max_column).coordinate
            self.sheet.auto_filter.ref = f"A{self.header_row}:{corner}"
        with atomic(path) as scratch:
            self.book.save(scratch)
