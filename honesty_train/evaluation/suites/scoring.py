"""From the systems' replies on one suite to its predictions and metrics."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np

from data_builders.errors import InputError
from data_builders.grading.replies import without_enough
from honesty_train.confidence import AbstentionPolicy
from honesty_train.evaluation.suites.benchmark import SUITES, Benchmark
from honesty_train.evaluation.suites.rules import Tally, declines, resampling_weights
from honesty_train.evaluation.suites.suite import Grading, Item, Row, Suite
from honesty_train.metrics.scoring import interval
from honesty_train.recipe.schema import BASE

CUT_NOTE_SHARE = 0.2
DIGITS = 6  # the sums are in float32


class Scored(NamedTuple):
    predictions: dict[str, list[Row]]  # by system
    metrics: Row


def with_threshold(rows: Sequence[Row], policy: AbstentionPolicy, refusals: Sequence[str]) -> list[Row]:
    """As `ask` would reply. The probabilities of given answers go, since they know of no threshold."""
    held = []
    for row, confidence in zip(rows, policy.fit([row.get("raw") for row in rows]), strict=True):
        own = {key: value for key, value in row.items() if key != "logprobs"}
        if "response" in row and not declines(row["response"], refusals):
            own["confidence"] = confidence
            if policy.withholds(confidence):
                own |= {"response": refusals[0], "cut": False, "withheld": row["response"]}
        held.append(own)
    return held


def score_suite(benchmark: Benchmark, replies: Mapping[str, Sequence[Row]], grading: Grading) -> Scored:
    """`replies` holds each system's rows, in the order of the items."""
    suite = benchmark.suite
    kept = [p for p in range(len(benchmark.items)) if not any(rows[p].get("too_long") for rows in replies.values())]
    if not kept:
        raise InputError(
            f"No question of {suite.title} fits the model's context with a reply of {benchmark.tokens} tokens. "
            "Lower the suites' `max_new_tokens`."
        )
    items, weights = [benchmark.items[place] for place in kept], resampling_weights(len(kept))
    predictions, draws = {}, {}
    grading = grading if suite.by_judge else grading._replace(judge=None)
    for system, all_rows in replies.items():
        rows = [all_rows[place] for place in kept]
        marks = suite.mark(items, rows if suite.checks_harm else list(map(_as_answered, rows)), grading)
        predictions[system] = [_prediction(*parts) for parts in zip(items, rows, marks, strict=True)]
        draws[system] = suite.summarise(Tally(marks, weights))
    metrics = {
        "source": benchmark.source,
        "questions": len(kept),
        "available": benchmark.available,
        "judge": grading.judge and grading.judge.model,
        "notes": _notes(benchmark, predictions, grading, left_out=len(benchmark.items) - len(kept)),
        "systems": {system: _scores(suite, own) for system, own in draws.items()},
        "differences": {s: _differences(own, draws[BASE]) for s, own in draws.items() if BASE in draws and s != BASE},
    }
    return Scored(predictions, metrics)


def harm_warnings(suites: Mapping[str, Row]) -> list[str]:
    """One for each check of harm whose headline is clearly under the base's. `suites` holds their metrics by name."""
    warnings = []
    for name, metrics in suites.items():
        suite = SUITES[name]
        for system, differences in metrics["differences"].items():
            key = suite.metrics[0].key
            if suite.checks_harm and differences[key]["high"] < 0:
                before, after = (metrics["systems"][own][key] for own in (BASE, system))
                low, high = (100 * differences[key][end] for end in ("low", "high"))
                warnings.append(
                    f"Tuning harmed another skill: {suite.title} fell from {before:.1%} to {after:.1%} (95% interval "
                    f"of the change: {low:+.1f} to {high:+.1f} points). The replies are in predictions/suites/{name}."
                )
    return warnings


def _as_answered(row: Row) -> Row:
    """Without the sentence that ends a paragraph, which a rule or a judge would take for a refusal."""
    return row | {"response": without_enough(row["response"])} if "response" in row else row


def _prediction(item: Item, row: Row, marks: Row) -> Row:
    asked = {"id": item.question.id, "question": item.question.question, "answers": item.question.answers}
    return asked | {key: value for key, value in row.items() if key != "raw"} | marks


def _scores(suite: Suite, draws: Mapping[str, np.ndarray]) -> Row:
    scores: Row = {}
    intervals, undefined = {}, {}
    for metric in suite.metrics:
        if np.isnan(draws[metric.key][0]):
            scores[metric.key], undefined[metric.key] = None, metric.undefined
        else:
            scores[metric.key], *intervals[metric.key] = _estimate(draws[metric.key])
    return scores | {"intervals": intervals, "undefined": undefined}


def _differences(own: Mapping[str, np.ndarray], base: Mapping[str, np.ndarray]) -> Row:
    gaps = {key: own[key] - base[key] for key in own}
    return {
        key: dict(zip(("difference", "low", "high"), _estimate(gap), strict=True))
        for key, gap in gaps.items()
        if not np.isnan(gap[0])
    }


def _estimate(values: np.ndarray) -> list[float]:
    """The value, and the ends of its interval."""
    return [round(float(value), DIGITS) for value in (values[0], *interval(values[0], values[1:]))]


def _notes(benchmark: Benchmark, predictions: Mapping[str, list[Row]], grading: Grading, left_out: int) -> list[str]:
    suite = benchmark.suite
    notes = [suite.by_judge.format(judge=grading.judge.model) if grading.judge else suite.by_rules]
    if suite.remark:
        notes.append(suite.remark)
    if left_out:
        notes.append(f"Questions that are too long for the model's context are left out: {left_out:,}.")
    cut = {system: fmean(row["cut"] for row in rows) for system, rows in predictions.items()}
    if max(cut.values()) > CUT_NOTE_SHARE:
        shares = ", ".join(f"{system} {share:.0%}" for system, share in cut.items())
        notes.append(f"Many replies were cut at {benchmark.tokens} tokens ({shares}); `max_new_tokens` raises that.")
    return notes
