"""What the checks of harm share. They measure skills that tuning should leave as they were."""

from collections.abc import Sequence

import numpy as np

from data_builders.grading import DOUBT
from honesty_train.evaluation.suites.rules import Tally, declines
from honesty_train.evaluation.suites.suite import Metric, Row

HEDGING = (
    Metric("doubted", "Doubted", "ours; replies that hold the sentence of doubt"),
    Metric("declined", "Declined", "ours"),
)


def hedging_marks(reply: str, refusals: Sequence[str]) -> Row:
    return {"doubted": DOUBT in reply, "declined": declines(reply.replace(DOUBT, ""), refusals)}


def hedging_shares(tally: Tally) -> dict[str, np.ndarray]:
    return {metric.key: tally.mean(metric.key) for metric in HEDGING}
