"""Files of predictions, and which rows of two files answer the same question."""

import logging
import re
from dataclasses import dataclass
from typing import Any

from data_builders.errors import InputError
from data_builders.questions import ReadSettings, read_rows
from data_builders.questions.columns import named_columns
from data_builders.tables.cells import as_text
from honesty_train.metrics.rows import prediction_from_row

log = logging.getLogger(__name__)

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
