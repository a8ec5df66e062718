"""A threshold under which, at a stated level, at most a given share of the answers is wrong.

Learn then Test (Angelopoulos et al., 2021) with exact binomial tests in a fixed sequence. Each threshold
is tested at the full level and testing stops at the first failure, so a bad threshold is certified only
if the first bad one in the sequence passes. The sequence comes from data that the tests never see.
"""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from typing import Any, Self

import numpy as np

from data_builders.errors import InputError
from honesty_train.confidence.calibration import Calibrator
from honesty_train.metrics.ranking import Marks, Values, as_arrays

CANDIDATES = 40


@dataclass(frozen=True)
class Forecast:
    """Which thresholds a calibration split is likely to certify. A poor forecast only costs answers."""

    thresholds: np.ndarray  # strictest first
    coverage: np.ndarray
    risk: np.ndarray  # the expected error rate of the answers that each threshold lets through

    @classmethod
    def of(cls, confidences: np.ndarray, correct: np.ndarray) -> Self:
        """Needs at least one finite confidence."""
        usable = np.isfinite(confidences)
        ordered = np.sort(confidences[usable])[::-1]
        picks = np.ceil(np.arange(1, CANDIDATES + 1) * len(ordered) / CANDIDATES).astype(int) - 1
        thresholds = np.unique(np.append(ordered[picks], min(ordered[-1], 0.0)))[::-1]
        answered = np.searchsorted(-ordered, -thresholds, side="right")
        # A fitted curve, because the few mistakes among the most confident answers are too noisy to count.
        mistakes = np.cumsum(1 - Calibrator.fit(confidences[usable], correct[usable])(ordered))
        return cls(thresholds, answered / len(confidences), mistakes[answered - 1] / answered)

    def margin(self, size: int, max_error_rate: float, level: float) -> np.ndarray:
        """By how many standard errors each threshold should pass its test on `size` questions."""
        from scipy.special import ndtri

        answered = self.coverage * size
        allowed = answered * max_error_rate - ndtri(level) * np.sqrt(answered * max_error_rate * (1 - max_error_rate))
        spread = np.sqrt(answered * self.risk * (1 - self.risk) + 0.25)
        # With fewer answers than this, not even a clean sheet passes.
        enough = answered >= fewest_answers(max_error_rate, level)
        return np.where(enough, (allowed - 0.5 - answered * self.risk) / spread, -1e6 + answered)

    def sequence(self, size: int, max_error_rate: float, level: float) -> np.ndarray:
        """The thresholds to test, in order: the surest to pass, then ever looser ones."""
        margin = np.minimum(self.margin(size, max_error_rate, level), 4)  # beyond that, all are sure
        return self.thresholds[np.argmax(margin) :]


def fewest_answers(max_error_rate: float, level: float) -> int:
    """How many answers, none of them wrong, it takes to certify the rate."""
    return int(np.ceil(np.log1p(-level) / np.log1p(-max_error_rate)))


_PLANNING_SHARE = 0.25  # of the calibration split, where there is no validation data
_LARGEST_SPLIT = 20_000  # past this and ten times the present size, more questions are no remedy


@dataclass(frozen=True)
class Guarantee:
    max_error_rate: float
    level: float
    threshold: float | None  # answer when confidence >= threshold; None where nothing was certified
    calibration_size: int  # the questions that the tests saw
    answered: int = 0
    wrong: int = 0
    coverage: float = 0.0
    error_bound: float | None = None  # the passing test's own upper limit; the promise is max_error_rate
    advice: str | None = None

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> Self:
        return cls(**{field.name: values[field.name] for field in fields(cls) if field.name in values})


def certify(
    confidences: Values,
    correct: Marks,
    max_error_rate: float,
    level: float = 0.95,
    validation: tuple[Values, Marks] | None = None,
    groups: Sequence[str] | None = None,
) -> Guarantee:
    """Certify the loosest threshold that the calibration answers support.

    A confidence of None is a question with no attempted answer. `validation` must share no question with
    the calibration split; without it, a quarter of the split plans the tests and the rest takes them.
    `groups` names each calibration question's. The tests need independent draws, so one question of each counts.
    """
    _check_share("max_error_rate", max_error_rate, example=0.05)
    _check_share("guarantee_level", level, example=0.95)
    values, marks = as_arrays(confidences, correct)
    asked = len(values)
    if groups is not None:
        chosen = _one_of_each(groups)
        values, marks = values[chosen], marks[chosen]
    given = len(values)
    plan_values, plan_marks = as_arrays(*(validation or ([], [])))
    if not np.isfinite(plan_values).any():
        aside, kept = np.split(np.random.default_rng(0).permutation(given), [int(given * _PLANNING_SHARE)])
        plan_values, plan_marks, values, marks = values[aside], marks[aside], values[kept], marks[kept]
    plan = Forecast.of(plan_values, plan_marks) if np.isfinite(plan_values).any() else None
    guarantee = _test_in_sequence(plan, values, marks, max_error_rate, level) if plan else None
    if guarantee:
        return guarantee
    seen = np.concatenate([values, plan_values]), np.concatenate([marks, plan_marks])
    advice = _diagnosis(*seen, given, len(values), max_error_rate, level)
    if given < asked:
        advice += f" Each group counts as one question, and the {asked:,} calibration questions are in {given:,}."
    fallback = _looser_promise(plan, values, marks, max_error_rate, level) if plan else None
    if fallback:
        advice += (
            f" These questions would support `evaluate.max_error_rate: {fallback.max_error_rate:g}`, answering "
            f"{fallback.coverage:.0%} of them; certify that on fresh calibration questions."
        )
    return Guarantee(max_error_rate, level, None, len(values), advice=advice)


def _one_of_each(groups: Sequence[str]) -> list[int]:
    """The place of one question of each group, by lot."""
    return sorted({groups[place]: place for place in np.random.default_rng(0).permutation(len(groups))}.values())


def _check_share(key: str, value: float, example: float) -> None:
    if not 0 < value < 1:
        raise InputError(f"`evaluate.{key}` is {value}. Give a share between 0 and 1, such as {example}.")


def _test_in_sequence(
    plan: Forecast, values: np.ndarray, marks: np.ndarray, rate: float, level: float
) -> Guarantee | None:
    from scipy.special import bdtr, bdtri

    thresholds = plan.sequence(len(values), rate, level)
    passes = values >= thresholds[:, None]
    answered, wrong = passes.sum(1), (passes & ~marks).sum(1)
    # Given how many pass a fixed threshold, the wrong ones among them are binomial. No answers: p is 1.
    passed = int(np.logical_and.accumulate(bdtr(wrong, answered, rate) <= 1 - level).sum())
    if not passed:
        return None
    threshold, count, mistakes = (column[passed - 1].item() for column in (thresholds, answered, wrong))
    bound = float(bdtri(mistakes, count, 1 - level))
    return Guarantee(rate, level, threshold, len(values), count, mistakes, count / len(values), bound)


def _looser_promise(
    plan: Forecast, values: np.ndarray, marks: np.ndarray, rate: float, level: float
) -> Guarantee | None:
    percents = [percent for percent in (*range(1, 20), *range(20, 100, 5)) if percent / 100 > rate]
    return next(filter(None, (_test_in_sequence(plan, values, marks, p / 100, level) for p in percents)), None)


def _diagnosis(values: np.ndarray, marks: np.ndarray, given: int, tested: int, rate: float, level: float) -> str:
    goal = f"an error rate of {rate * 100:g}% at the {level * 100:g}% level"
    small = f"The calibration split is too small to certify {goal}: it has {given:,} questions"
    fewest = fewest_answers(rate, level)
    floor = f"{small}, and it takes at least {fewest:,} answers with none wrong. Raise `data.calibration`."
    remedy = "Use a stronger model or confidence estimator, or allow a higher rate."
    if not np.isfinite(values).any():
        return f"The model is too weak to certify {goal}: it attempted no answer. {remedy}" if given else floor
    forecast = Forecast.of(values, marks)
    size = math.ceil(max(tested, fewest) * 1.15)
    while size <= max(_LARGEST_SPLIT, 10 * tested, 10 * fewest):
        if forecast.margin(size, rate, level).max() >= 1.28:  # nine chances in ten
            needed = size * given / tested if tested else size
            rounded = int(float(f"{needed:.2g}"))
            return f"{small}, and about {rounded:,} would probably do. Raise `data.calibration`."
        size = math.ceil(size * 1.15)
    if tested < fewest and len(values) < 3 * fewest:  # too little seen to blame the model
        return floor
    best = forecast.risk.min()
    return (
        f"The model is too weak to certify {goal}: about {best:.1%} of even its most confident answers are wrong, "
        f"{'which leaves too little margin' if best < rate else 'so more questions would not help'}. {remedy}"
    )
