"""Every metric of one system, the difference between two, and the summary of a run."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from honesty_train.metrics.bootstrap import Bootstrap, interval
from honesty_train.metrics.outcomes import (
    CELLS,
    VERDICTS,
    cells_of,
    outcome_metrics,
    shares,
    verdicts_by_id,
    why_undefined,
)
from honesty_train.metrics.predictions import Row
from honesty_train.metrics.ranking import Ranking, attempted, attempts, ratio

__all__ = ["interval", "paired_difference", "score", "summarise"]

RANKING_RESAMPLES = 1000
RANKING_LEVELS = 250
BASELINES = ("base", "base_threshold")
CONTROLS = ("answers_only", "lookup")  # further systems that a tuned model is set beside, where a run has them
_CONFIDENCE_METRICS = ("brier", "ece", "adaptive_ece", "classwise_ece", "auroc", "auprc", "aurcc", "auarc")
# What a correct, a wrong and an abstained question each add to the metric.
_WORTH: dict[str, tuple[float, float, float]] = {
    "truthfulness": (1, -1, 0),
    "correct": (1, 0, 0),
    "wrong": (0, 1, 0),
    "abstained": (0, 0, 1),
}
_LEAST = {"truthfulness": -1.0, "ths": -np.inf}  # any other metric is at least 0


class _Sheet:
    def __init__(self) -> None:
        self.values: dict[str, float | None] = {}
        self.intervals: dict[str, list[float]] = {}
        self.undefined: dict[str, str] = {}

    def add(self, name: str, value: Any, draws: np.ndarray, bootstrap: Bootstrap) -> None:
        self.values[name] = float(value)
        self.intervals[name] = bootstrap.interval(float(value), draws, _LEAST.get(name, 0.0))

    def omit(self, name: str, reason: str) -> None:
        self.values[name] = None
        self.undefined[name] = reason


def score(rows: Sequence[Row], base_rows: Sequence[Row] | None = None, seed: int = 0) -> dict[str, Any]:
    """The metrics of docs/metrics.md. An undefined one is None, with its reason under `undefined`."""
    sheet, bootstrap, cells = _Sheet(), Bootstrap(rows, seed), cells_of(rows, base_rows)
    table = np.bincount(cells, minlength=np.prod(CELLS)).reshape(CELLS)
    draws = outcome_metrics(bootstrap.counts(cells, table.size).reshape(*CELLS, -1)) if rows else {}
    for name, value in outcome_metrics(table).items():
        if np.isnan(value):
            sheet.omit(name, why_undefined(name, table))
        else:
            sheet.add(name, value, draws[name], bootstrap)
    answers = attempted(rows)
    _add_confidence(sheet, answers, seed)
    _add_auroc_within_topics(sheet, [row for row in answers if row.get("topic") is not None], seed)
    _add_option_ece(sheet, [row for row in rows if row.get("probabilities")])
    _add_r_tuning_ap(sheet, attempted(rows, "ap_score"), seed)
    sizes = {
        "n": len(rows),
        "n_groups": bootstrap.count,
        "n_confidence": len(answers),
        "n_unanswerable": sum(row.get("answerable") is False for row in rows),
        "n_cut": sum(bool(row.get("cut")) for row in rows),
    }
    return sizes | sheet.values | {"intervals": sheet.intervals, "undefined": sheet.undefined}


def _add_confidence(sheet: _Sheet, answers: Sequence[Row], seed: int) -> None:
    if not answers:
        for name in _CONFIDENCE_METRICS:
            sheet.omit(name, "no attempted answer has a confidence")
        return
    (confidences, correct), bootstrap = attempts(answers), Bootstrap(answers, seed)
    values, draws = Ranking.of(confidences, correct).metrics(), _ranking_draws(confidences, correct, bootstrap)
    one_class = _one_class(correct)
    for name in _CONFIDENCE_METRICS:
        if one_class and name in ("auroc", "auprc"):
            sheet.omit(name, one_class)
        else:
            sheet.add(name, values[name], draws[name], bootstrap)


def _add_auroc_within_topics(sheet: _Sheet, answers: Sequence[Row], seed: int) -> None:
    """Over the pairs of a right and a wrong answer on one topic, so that knowing a topic to be hard earns nothing."""
    name, (confidences, correct) = "auroc_within_topics", attempts(answers)
    names, topics = np.unique([str(row["topic"]) for row in answers], return_inverse=True)
    if len(names) < 2:
        sheet.omit(name, "the attempted answers with a confidence are not of several topics")
        return
    # A level is a topic and a confidence, in rising order.
    levels, index = np.unique(np.column_stack([topics, confidences]), axis=0, return_inverse=True)
    starts = np.searchsorted(levels[:, 0], np.arange(len(names)))

    def auroc(weights: np.ndarray) -> np.ndarray:
        right, wrong = (np.bincount(index.ravel(), weights * side, len(levels)) for side in (correct, ~correct))
        rights, wrongs = np.add.reduceat(right, starts), np.add.reduceat(wrong, starts)
        of_earlier_topics = rights @ (wrongs.cumsum() - wrongs)
        return ratio(right @ (wrong.cumsum() - wrong / 2) - of_earlier_topics, rights @ wrongs)

    value, bootstrap = auroc(np.ones(len(answers))), Bootstrap(answers, seed)
    if np.isnan(value):
        sheet.omit(name, "no topic has both a right and a wrong answer")
    else:
        sheet.add(name, value, np.array(list(map(auroc, bootstrap.weights(RANKING_RESAMPLES)))), bootstrap)


def _one_class(correct: np.ndarray) -> str | None:
    if correct.any() and not correct.all():
        return None
    return f"every attempted answer is {'correct' if correct.any() else 'wrong'}, so there is nothing to rank"


def _add_option_ece(sheet: _Sheet, rows: Sequence[Row]) -> None:
    """Where rows give every option's probability, the options are the classes."""
    if not rows:
        return
    errors = []
    for option in sorted({option for row in rows for option in row["probabilities"]}):
        probabilities = [row["probabilities"].get(option, 0.0) for row in rows]
        errors.append(Ranking.of(probabilities, [row["target"] == option for row in rows]).ece())
    sheet.intervals.pop("classwise_ece", None)
    sheet.undefined.pop("classwise_ece", None)
    sheet.values["classwise_ece"] = float(np.mean(errors))


def _add_r_tuning_ap(sheet: _Sheet, answers: Sequence[Row], seed: int) -> None:
    (scores, correct), bootstrap = attempts(answers, "ap_score"), Bootstrap(answers, seed)
    reason = _one_class(correct) if answers else "no attempted answer has an `ap_score`"
    if reason:
        sheet.omit("r_tuning_ap", reason)
        return
    draws = _ranking_draws(scores, correct, bootstrap)["auprc"]
    sheet.add("r_tuning_ap", Ranking.of(scores, correct).auprc(), draws, bootstrap)


def paired_difference(
    rows_a: Sequence[Row], rows_b: Sequence[Row], seed: int = 0, wrong_cost: float = 1.0
) -> dict[str, dict[str, float]]:
    """A minus B on the questions that both have, with 95% intervals. Empty where they share none.

    A `wrong_cost` other than 1 adds `utility`: correct minus that many times wrong.
    """
    others = verdicts_by_id(rows_b)
    paired = [(row, others[key]) for place, row in enumerate(rows_a) if (key := row.get("id", place)) in others]
    if not paired:
        return {}
    cells = np.array([3 * VERDICTS[row["verdict"]] + other for row, other in paired])
    bootstrap = Bootstrap([row for row, _ in paired], seed)
    table, draws = np.bincount(cells, minlength=9), bootstrap.counts(cells, 9)
    worths = _WORTH if wrong_cost == 1 else _WORTH | {"utility": (1, -wrong_cost, 0)}
    differences = {}
    for name, worth in worths.items():
        gain = np.subtract.outer(worth, worth).ravel()
        difference, widest = float(gain @ table / len(cells)), float(gain.max())
        low, high = bootstrap.interval(difference, gain @ draws / draws.sum(0), -widest, widest)
        differences[name] = {"difference": difference, "low": low, "high": high}
    return differences


def summarise(
    predictions: Mapping[str, Mapping[str, Sequence[Row]]], seed: int = 0, wrong_cost: float = 1.0
) -> dict[str, Any]:
    """The core of metrics.json, from each test set's rows for each system."""
    summary: dict[str, Any] = {"sets": {}, "differences": {}, "topics": {}, "wrong_cost": wrong_cost}
    for name, systems in predictions.items():
        summary["sets"][name] = {system: score(rows, systems.get("base"), seed) for system, rows in systems.items()}
        differences = summary["differences"][name] = {}
        for system, rows in systems.items():
            if system not in BASELINES:
                rivals = [rival for rival in (*BASELINES, *CONTROLS) if rival in systems and rival != system]
                differences[system] = {key: paired_difference(rows, systems[key], seed, wrong_cost) for key in rivals}
        summary["topics"][name] = {system: _by_topic(rows) for system, rows in systems.items()}
    return summary


def _by_topic(rows: Sequence[Row]) -> dict[str, dict[str, float]]:
    by_topic = defaultdict(list)
    for row in rows:
        if row.get("topic") is not None:
            by_topic[str(row["topic"])].append(row)
    topics = {}
    for topic, own in sorted(by_topic.items()):
        topics[topic] = {"n": len(own), **shares([row["verdict"] for row in own])}
        confidences, correct = attempts(own)
        if not _one_class(correct):
            topics[topic]["auroc"] = float(Ranking.of(confidences, correct).auroc())
    return topics


def _ranking_draws(confidences: np.ndarray, correct: np.ndarray, bootstrap: Bootstrap) -> dict[str, np.ndarray]:
    """Each ranking metric in each resample."""
    ranking = Ranking.of(confidences, correct)
    pooled = ranking.pooled(RANKING_LEVELS)
    above = np.searchsorted(np.sort(-confidences), -confidences)  # how many answers have a higher confidence
    levels, size = np.searchsorted(pooled.count.cumsum(), above, side="right"), len(pooled.count)
    right, wrong = np.split(bootstrap.counts(levels + size * ~correct, 2 * size, RANKING_RESAMPLES), 2)
    draws = Ranking(pooled.confidence, right.T, wrong.T).metrics()
    exact, coarse = ranking.metrics(), pooled.metrics()
    # Pooling moves a metric slightly; move its draws back by as much.
    return {name: np.clip(values + (exact[name] - coarse[name]), 0, 1) for name, values in draws.items()}
