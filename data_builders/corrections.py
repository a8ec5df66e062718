"""The pilot's workbook: verdicts that the user may correct, and written questions that they may reject."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast, get_args

from data_builders.errors import InputError
from data_builders.grading.graders import AttemptWithSamples, Review, review
from data_builders.records import Grader, Question, Samples, Verdict, stable_hash
from data_builders.tables.shared_sheet import SharedSheet

# `key` stands for the question and the exact reply, which a spreadsheet program might otherwise alter.
COLUMNS = {"question": 60, "answers": 30, "reply": 45, "samples": 9, "verdict": 12, "grader_verdict": 15, "key": 20}
NEEDED = ("key", "verdict", "grader_verdict")
TITLE = "Written questions"
REWORDING, NEAR_MISS, FROM_A_DOCUMENT = "rewording", "near miss", "from a document"
WRITTEN_COLUMNS = {"kind": 14, "written_from": 55, "written": 55, "keep": 8, "written_key": 20}


def reply_key(question: Question, reply: str) -> str:
    return f"k{stable_hash(question.id, reply):016x}"


@dataclass(frozen=True)
class CorrectedGrader:
    grader: Grader
    corrections: Mapping[str, Verdict]

    def grade(self, replies: Sequence[tuple[Question, str]]) -> list[Verdict]:
        return [verdict for verdict, _ in self.review([(question, text, ()) for question, text in replies])]

    def review(self, replies: Sequence[AttemptWithSamples]) -> list[Review]:
        reviews = review(self.grader, replies)
        if not self.corrections:
            return reviews
        return [
            (self.corrections.get(reply_key(question, text), verdict), claims)
            for (question, text, _), (verdict, claims) in zip(replies, reviews, strict=True)
        ]


def read_corrections(path: Path) -> dict[str, Verdict]:
    if not path.exists():
        return {}
    corrections: dict[str, Verdict] = {}
    for number, cells in SharedSheet.open(path, NEEDED, keep_formulas=False).rows(NEEDED):
        key, verdict, graders = map(str.lower, cells)
        if not (key or graders) or key == "key":  # a row of the user's own, or the header again
            continue
        place = f"{path}, row {number}"
        if verdict not in get_args(Verdict):
            raise InputError(f"{place}: the verdict is {verdict!r}. Write correct, wrong or abstained.")
        if verdict == graders:
            continue
        if not re.fullmatch("k[0-9a-f]{16}", key):
            raise InputError(f"{place}: the `key` was changed, so the verdict belongs to no reply. Restore it.")
        if corrections.setdefault(key, cast(Verdict, verdict)) != verdict:
            raise InputError(f"{place}: an earlier row gives the same reply another verdict. Keep one of them.")
    return corrections


def write_sheet(path: Path, graded: Iterable[tuple[Question, Samples]]) -> None:
    """Adds to the workbook that is there. Its rows stay, also those of replies that did not come up again."""
    corrections = read_corrections(path)
    sheet = SharedSheet.open(path, NEEDED, keep_formulas=True) if path.exists() else SharedSheet.new(COLUMNS)
    rows = _rows(graded)
    listed = set()
    for number, (written,) in list(sheet.rows(["key"])):
        key = written.lower()
        listed.add(key)
        if key in rows:
            sheet.write(number, {name: rows[key][name] for name in ("samples", "verdict", "grader_verdict")})
        if key in corrections:
            sheet.write(number, {"verdict": corrections[key]})
    new = [row for key, row in rows.items() if key not in listed]
    first = sheet.first_free_row()
    for number, row in enumerate(new, first):
        sheet.write(number, row)
    sheet.offer("verdict", get_args(Verdict), range(first, first + len(new)))
    sheet.save(path)


def _rows(graded: Iterable[tuple[Question, Samples]]) -> dict[str, dict[str, Any]]:
    rows: dict[str, dict[str, Any]] = {}
    for question, samples in graded:
        answers = "; ".join(question.answers[:10])
        for reply in (samples.greedy, *samples.replies):
            key = reply_key(question, reply.text)
            cells = question.question, answers, reply.text, 0, reply.verdict, reply.verdict, key
            rows.setdefault(key, dict(zip(COLUMNS, cells, strict=True)))
        for reply in samples.replies:
            rows[reply_key(question, reply.text)]["samples"] += reply.count
    return rows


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
    sheet = _tab(path, keep_formulas=True) or SharedSheet.open(path, NEEDED, keep_formulas=True).add(
        TITLE, WRITTEN_COLUMNS
    )
    listed = {key.lower() for _, (key,) in sheet.rows(["written_key"])}
    rows = {written_key(kind, text): (kind, source, text, "yes") for kind, source, text in written}
    new = [(*cells, key) for key, cells in rows.items() if key not in listed]
    first = sheet.first_free_row()
    for number, cells in enumerate(new, first):
        sheet.write(number, dict(zip(WRITTEN_COLUMNS, cells, strict=True)))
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
