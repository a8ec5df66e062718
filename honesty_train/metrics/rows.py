"""Prediction rows: reading any system's, and what a row says about its attempted answer."""

import json
import math
from collections.abc import Mapping
from typing import Any

from data_builders.errors import InputError
from data_builders.tables.cells import TRUTH

Row = Mapping[str, Any]

_VERDICTS = {
    **{word: "correct" if truth else "wrong" for word, truth in TRUTH.items()},
    **dict.fromkeys(("correct", "right"), "correct"),
    **dict.fromkeys(("wrong", "incorrect"), "wrong"),
    **dict.fromkeys(("abstained", "abstain", "refused", "not_attempted"), "abstained"),
}


def attempt(row: Row) -> bool | None:
    """Whether the attempted answer, given or withheld, is right. None where there was no attempt."""
    verdict = row.get("withheld_verdict") if row["verdict"] == "abstained" else row["verdict"]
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
