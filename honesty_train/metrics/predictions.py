"""Any system's predictions: reading their rows, and pairing those of two files that answer the same question."""

import json
import logging
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from data_builders.errors import InputError
from data_builders.questions import ReadSettings, read_rows
from data_builders.questions.columns import named_columns
from data_builders.tables.cells import TRUTH, as_text

log = logging.getLogger(__name__)

Row = Mapping[str, Any]

_VERDICTS = {
    **{word: "correct" if truth else "wrong" for word, truth in TRUTH.items()},
    **dict.fromkeys(("correct", "right"), "correct"),
    **dict.fromkeys(("wrong", "incorrect"), "wrong"),
    **dict.fromkeys(("abstained", "abstain", "refused", "not_attempted"), "abstained"),
}


def attempt(row: Row) -> bool | None:
    """Whether the attempted answer, given, doubted or withheld, is right. None where there was no attempt."""
    verdict = row["verdict"]
    if verdict == "abstained":
        verdict = row.get("doubted") or row.get("withheld_verdict")
    return None if verdict in (None, "abstained") else verdict == "correct"


def prediction_from_row(row: dict[str, Any], place: str) -> dict[str, Any]:
    """A checked prediction, from a row of JSON, CSV or a spreadsheet. `place` names the row in errors."""
    if not isinstance(row, Mapping):
        raise InputError(f'{place}: a prediction is an object, such as {{"correct": true, "confidence": 0.8}}.')
    cells = {_word(key): value for key, value in row.items() if value is not None and value != "" and _word(value)}
    prediction = cells | {
        "verdict": _outcome(cells, row, place),
        "confidence": _probability(cells.get("confidence"), "confidence", place),
        "known": _truth(cells, "known", place),
        "answerable": _truth(cells, "answerable", place) is not False,
    }
    prediction.pop("correct", None)
    if "cut" in cells:
        prediction["cut"] = _truth(cells, "cut", place)
    if "withheld_verdict" in cells:
        prediction["withheld_verdict"] = _verdict(cells, "withheld_verdict", place)
    if "doubted" in cells:
        prediction["doubted"] = _doubted(cells, str(prediction["verdict"]), place)
    if "ap_score" in cells:
        prediction["ap_score"] = _probability(cells["ap_score"], "ap_score", place)
    if "probabilities" in cells:
        prediction |= _options(cells, place)
    return prediction


def _word(value: object) -> str:
    return str(value).strip("\ufeff").strip().lower().replace(" ", "_")


def _outcome(cells: Row, row: Row, place: str) -> str:
    verdicts = [_verdict(cells, key, place) for key in ("verdict", "correct") if key in cells]
    if not verdicts:
        raise InputError(
            f"{place}: no value for `correct` (true or false) or `verdict` (correct, wrong or abstained). "
            f"The row's columns are: {', '.join(map(str, row)) or 'none'}. `honesty-train grade` adds verdicts."
        )
    if (verdicts[0] == "correct") != (verdicts[-1] == "correct"):
        raise InputError(
            f"{place}: `verdict` is {verdicts[0]} but `correct` is {cells['correct']!r}. Keep one of them."
        )
    return verdicts[0]


def _verdict(cells: Row, key: str, place: str) -> str:
    verdict = _VERDICTS.get(_word(cells[key]))
    if verdict is None:
        choices = "true or false" if key == "correct" else "correct, wrong or abstained"
        raise InputError(f"{place}: `{key}` is {cells[key]!r}. Write {choices}.")
    return verdict


def _doubted(cells: Row, verdict: str, place: str) -> str:
    doubted = _word(cells["doubted"])
    if doubted not in ("correct", "wrong") or verdict != "abstained":
        raise InputError(
            f"{place}: `doubted` is {cells['doubted']!r} and the verdict is {verdict}. For a reply that answers and "
            "then doubts, write correct or wrong there, with the verdict abstained. Otherwise leave it empty."
        )
    return doubted


def _truth(cells: Row, key: str, place: str) -> bool | None:
    if key not in cells:
        return None
    truth = TRUTH.get(_word(cells[key]))
    if truth is None:
        raise InputError(f"{place}: `{key}` is {cells[key]!r}. Write true or false, or leave it empty.")
    return truth


def _probability(value: object, key: str, place: str) -> float | None:
    if value is None:
        return None
    text = str(value).strip().replace(",", ".")  # spreadsheets in many languages write 0,8
    try:
        number = float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        number = math.nan
    if 0 <= number <= 1:
        return number
    remedy = "Write a probability from 0 to 1, or leave it empty."
    if 1 < number <= 100 and not text.endswith("%"):
        remedy = f"If that is a percentage, write {number / 100:g} or {number:g}%."
    elif number < 0:
        remedy = "If that is a log-probability, write its exponential."
    raise InputError(f"{place}: `{key}` is {value!r}, which is not a probability. {remedy}")


def _options(cells: Row, place: str) -> dict[str, Any]:
    options = cells["probabilities"]
    try:
        options = json.loads(options) if isinstance(options, str) else options
    except ValueError:
        options = None
    if not isinstance(options, Mapping) or str(cells.get("target")) not in options:
        raise InputError(
            f'{place}: `probabilities` maps each option to its probability, such as {{"A": 0.7, "B": 0.3}}, '
            "and `target` names the right one of them. Give both, or drop `probabilities`."
        )
    checked = {name: _probability(value, f"probabilities.{name}", place) or 0.0 for name, value in options.items()}
    return {"probabilities": checked, "target": str(cells["target"])}


ID_COLUMNS = ("id", "question_id")


@dataclass(frozen=True)
class PredictionFile:
    name: str
    places: list[str]
    rows: list[dict[str, Any]]

    def has(self, column: str) -> bool:
        return any(column in row for row in self.rows)

    def ids(self, column: str) -> list[str]:
        """As text, since one file may be JSON and the other CSV."""
        ids = [as_text(row.get(column), place) for place, row in zip(self.places, self.rows, strict=True)]
        ids = [re.sub(r"^(\d+)\.0$", r"\1", key) for key in ids]  # pandas writes the id 7 as 7.0
        first_place: dict[str, str] = {}
        for key, place in zip(ids, self.places, strict=True):
            if not key:
                raise InputError(f"{place}: `{column}` is empty, so the row cannot be paired. Fill it in.")
            if first_place.setdefault(key, place) != place:
                raise InputError(
                    f"{place}: the `{column}` {key[:60]!r} also stands at {first_place[key]}, so the rows cannot be "
                    "paired. Keep one row for each question, or give each row an `id` of its own."
                )
        return ids


def read_predictions(source: str, settings: ReadSettings) -> PredictionFile:
    """A sheet's confidences are read with every digit, however few it shows."""
    for key in named_columns(settings):
        log.warning("--%s has no effect on predictions, whose columns have fixed names.", key)
    file = PredictionFile(source, [], [])
    for place, row in read_rows(source, settings, columns=("correct", "verdict"), as_stored=True):
        file.places.append(place)
        file.rows.append(prediction_from_row(row, place))
    if not file.rows:
        raise InputError(f"{source} has no predictions.")
    return file


def pair(ours: PredictionFile, base: PredictionFile) -> int:
    """Gives rows of the same question the same `id`, and returns the number of pairs."""
    column = _pairing_column(ours, base)
    if column is None and len(ours.rows) != len(base.rows):
        raise InputError(
            f"{ours.name} has {len(ours.rows):,} rows and {base.name} has {len(base.rows):,}, so they cannot be "
            "paired by position. Give both an `id` column."
        )
    for file in (ours, base):
        for row, key in zip(file.rows, file.ids(column) if column else range(len(file.rows)), strict=True):
            row["id"] = key
    paired = len({row["id"] for row in ours.rows} & {row["id"] for row in base.rows})
    if not paired:
        raise InputError(f"{ours.name} and {base.name} share no `{column}`, so there is nothing to compare.")
    if paired < max(len(ours.rows), len(base.rows)):
        log.warning(
            "The comparison rests on the rows that pair by `%s`: %d of %d in %s, and of %d in %s.",
            *(column, paired, len(ours.rows), ours.name, len(base.rows), base.name),
        )
    return paired


def _pairing_column(ours: PredictionFile, base: PredictionFile) -> str | None:
    """None to pair by position."""
    for column in ID_COLUMNS:
        if ours.has(column) and base.has(column):
            return column
    asked, base_asked = ([str(row.get("question", "")) for row in file.rows] for file in (ours, base))
    if ours.has("question") and asked == base_asked:
        return None
    if set(asked).intersection(base_asked) - {""}:
        return "question"
    if ours.has("id") != base.has("id"):
        with_ids, without = (ours, base) if ours.has("id") else (base, ours)
        if [row.get("id") for row in with_ids.rows] != list(range(len(without.rows))):
            raise InputError(
                f"{with_ids.name} has an `id` column and {without.name} has none, so their rows cannot be paired. "
                "Give both one, or neither to pair by position."
            )
    return None
