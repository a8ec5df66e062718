"""The pilot's spreadsheet of replies and verdicts. Verdicts that a user changes there override the grader."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from data_builders.errors import InputError
from data_builders.files import atomic
from data_builders.grading.graders import Review, Sampled, review
from data_builders.questions import ReadSettings, read_rows
from data_builders.records import Grader, Question, Samples, Verdict, stable_hash

# `key` stands for the question and the exact reply, which a spreadsheet program might otherwise alter.
COLUMNS = {"question": 60, "answers": 30, "reply": 45, "samples": 9, "verdict": 12, "grader_verdict": 15, "key": 20}


def reply_key(question: Question, reply: str) -> str:
    return f"k{stable_hash(question.id, reply):016x}"


@dataclass(frozen=True)
class CorrectedGrader:
    grader: Grader
    corrections: Mapping[str, Verdict]

    def grade(self, replies: Sequence[tuple[Question, str]]) -> list[Verdict]:
        return [verdict for verdict, _ in self.review([(question, text, ()) for question, text in replies])]

    def review(self, replies: Sequence[Sampled]) -> list[Review]:
        reviews = review(self.grader, replies)
        if not self.corrections:
            return reviews
        return [
            (self.corrections.get(reply_key(question, text), verdict), claims)
            for (question, text, _), (verdict, claims) in zip(replies, reviews, strict=True)
        ]


def read_corrections(path: Path) -> dict[str, Verdict]:
    return {row["key"]: row["verdict"] for row in _corrected_rows(path)}


def write_sheet(path: Path, graded: Iterable[tuple[Question, Samples]]) -> None:
    """Corrections already in the file stay, also for replies that did not come up again."""
    from openpyxl import Workbook
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE
    from openpyxl.worksheet.datavalidation import DataValidation

    rows: dict[str, dict[str, Any]] = {}
    for question, samples in graded:
        for reply, count in ((samples.greedy, 0), *((reply, reply.count) for reply in samples.replies)):
            cells = [question.question, "; ".join(question.answers[:10]), reply.text, 0, reply.verdict, reply.verdict]
            key = reply_key(question, reply.text)
            rows.setdefault(key, dict(zip(COLUMNS, [*cells, key], strict=True)))["samples"] += count
    for old in _corrected_rows(path):
        rows.setdefault(old["key"], old)["verdict"] = old["verdict"]

    book = Workbook()
    sheet: Any = book.active
    sheet.append(list(COLUMNS))
    for number, row in enumerate(rows.values(), start=2):
        for column, value in enumerate(map(row.get, COLUMNS), start=1):
            cell = sheet.cell(
                number, column, ILLEGAL_CHARACTERS_RE.sub("\ufffd", value) if isinstance(value, str) else value
            )
            if isinstance(value, str):
                cell.data_type, cell.number_format = "s", "@"  # or a reply that begins with = would be a formula
    for header, width in zip(sheet[1], COLUMNS.values(), strict=True):
        sheet.column_dimensions[header.column_letter].width = width
    choices = DataValidation(
        type="list", formula1=json.dumps(",".join(get_args(Verdict))), sqref=f"E2:E{len(rows) + 1}"
    )
    sheet.add_data_validation(choices)
    sheet.freeze_panes, sheet.auto_filter.ref = "A2", sheet.dimensions
    with atomic(path) as scratch:
        book.save(scratch)


def _corrected_rows(path: Path) -> list[dict[str, Any]]:
    rows = []
    for place, cells in read_rows(str(path), ReadSettings()) if path.exists() else ():
        row = {str(name).strip().lower(): value for name, value in cells.items()}
        if missing := {"key", "verdict", "grader_verdict"} - row.keys():
            raise InputError(f"{place}: the column `{min(missing)}` is gone. Restore it, or move the file away.")
        row["verdict"] = str(row["verdict"] or "").strip().lower()
        if row["verdict"] not in get_args(Verdict):
            raise InputError(f"{place}: the verdict is {row['verdict']!r}. Write correct, wrong or abstained.")
        if row["verdict"] != row["grader_verdict"]:
            rows.append(row)
    return rows
