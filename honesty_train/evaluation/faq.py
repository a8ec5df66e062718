"""For an FAQ: what each system does with questions and with near misses."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from honesty_train.recipe.schema import TUNED

Row = dict[str, Any]

LOOKUP = "lookup"
RESAMPLES = 2000


def faq_outcomes(predictions: Mapping[str, Sequence[Row]], groups: Sequence[str], seed: int) -> Row:
    """`predictions` are one test set's, by system, and `groups` name the row that each question comes from."""
    first = next(iter(predictions.values()))
    answerable = sum(row["answerable"] for row in first)
    found: Row = {"questions": answerable, "near_misses": len(first) - answerable}
    found["systems"] = {
        name: {
            "right": _share(rows, "correct", answerable=True),
            "wrong": _share(rows, "wrong", answerable=True),
            "near_misses_declined": _share(rows, "abstained", answerable=False),
        }
        for name, rows in predictions.items()
        if name != "base_threshold"
    }
    if TUNED in predictions and LOOKUP in predictions:
        found["lead"] = _lead(predictions[TUNED], predictions[LOOKUP], groups, seed)
    return found


def _share(rows: Sequence[Row], verdict: str, *, answerable: bool) -> float | None:
    cases = [row["verdict"] == verdict for row in rows if row["answerable"] == answerable]
    return fmean(cases) if cases else None


def _lead(tuned: Sequence[Row], lookup: Sequence[Row], groups: Sequence[str], seed: int) -> dict[str, float]:
    """In truthfulness. The bootstrap draws whole rows, since one row's questions go right or wrong together."""
    points = {"correct": 1, "wrong": -1, "abstained": 0}
    gains = defaultdict(list)
    for group, ours, theirs in zip(groups, tuned, lookup, strict=True):
        gains[group].append(points[ours["verdict"]] - points[theirs["verdict"]])
    sums, sizes = np.array([[sum(own), len(own)] for own in gains.values()]).T
    drawn = np.random.default_rng(seed).integers(len(sums), size=(RESAMPLES, len(sums)))
    low, high = np.quantile(sums[drawn].sum(1) / sizes[drawn].sum(1), [0.025, 0.975])
    return {"difference": float(sums.sum() / sizes.sum()), "low": float(low), "high": float(high)}
