"""The pilot's list of the questions that a model wrote. One that the user marks `no` is left out of the run."""

from collections.abc import Iterable
from pathlib import Path

from data_builders.corrections import NEEDED
from data_builders.errors import InputError
from data_builders.records import stable_hash
from data_builders.tables.shared_sheet import SharedSheet

TITLE = "Written questions"
REWORDING, NEAR_MISS, FROM_A_DOCUMENT = "rewording", "near miss", "from a document"
COLUMNS = {"kind": 14, "written_from": 55, "written": 55, "keep": 8, "written_key": 20}


def written_key(kind: str, text: str) -> str:
    return f"w{stable_hash(kind, text):016x}"


def read_rejected(path: Path) -> set[str]:
    """Their keys."""
    sheet = _tab(path, keep_formulas=False) if path.exists() else None
    rejected = set()
    for number, (keep, key) in sheet.rows(["keep", "written_key"]) if sheet else ():
        if key and keep.lower() not in ("yes", "no", "y", "n"):
            raise InputError(f"{path}, tab `{TITLE}`, row {number}: `keep` is {keep!r}. Write yes or no.")
        if keep.lower() in ("no", "n"):
            rejected.add(key.lower())
    return rejected


def add_written(path: Path, written: Iterable[tuple[str, str, str]]) -> None:
    """Each has its kind, what it was written from, and its text. Rows that are there already stay as they are."""
    sheet = _tab(path, keep_formulas=True) or SharedSheet.open(path, NEEDED, keep_formulas=True).add(TITLE, COLUMNS)
    listed = {key.lower() for _, (key,) in sheet.rows(["written_key"])}
    rows = {written_key(kind, text): (kind, source, text, "yes") for kind, source, text in written}
    new = [(*cells, key) for key, cells in rows.items() if key not in listed]
    first = sheet.first_free_row()
    for number, cells in enumerate(new, first):
        sheet.write(number, dict(zip(COLUMNS, cells, strict=True)))
    sheet.offer("keep", ["yes", "no"], range(first, first + len(new)))
    sheet.save(path)


def _tab(path: Path, *, keep_formulas: bool) -> SharedSheet | None:
    book = SharedSheet.open(path, NEEDED, keep_formulas=keep_formulas).book
    try:
        return SharedSheet.open(path, ["keep", "written_key"], keep_formulas=keep_formulas)
    except InputError:
        if TITLE in book.sheetnames:
            raise
        return None
