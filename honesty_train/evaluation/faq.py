"""For an FAQ: what each system does with questions and with near misses."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from honesty_train.metrics import paired_difference
from honesty_train.recipe.schema import TUNED

Row = dict[str, Any]

LOOKUP = "lookup"


def faq_outcomes(predictions: Mapping[str, Sequence[Row]], seed: int) -> Row:
    """`predictions` are one test set's, by system."""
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
        found["lead"] = paired_difference(predictions[TUNED], predictions[LOOKUP], seed)["truthfulness"]
    return found


def lookup_wins(validation: Mapping[str, Mapping[str, float]], wrong_cost: float) -> bool:
    """By the systems' outcomes on validation. A tie goes to `lookup`, which leaves the model as it was."""
    tuned, lookup = (validation[name]["correct"] - wrong_cost * validation[name]["wrong"] for name in (TUNED, LOOKUP))
    return lookup >= tuned or math.isclose(lookup, tuned)


def _share(rows: Sequence[Row], verdict: str, *, answerable: bool) -> float | None:
    cases = [row["verdict"] == verdict for row in rows if row["answerable"] == answerable]
    return fmean(cases) if cases else None
