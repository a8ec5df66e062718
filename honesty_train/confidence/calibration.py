"""From an estimator's raw scores to the probability that an answer is right, fitted on validation answers."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np

from honesty_train.confidence import heads
from honesty_train.confidence.evidence import Raw
from honesty_train.confidence.heads import Head
from honesty_train.metrics.ranking import Marks, Values, as_arrays

_QUANTILES = np.array([0.02, 0.05, 0.1, 0.2, 0.35, 0.5, 0.65, 0.8, 0.9, 0.95, 0.98])
_MIN_SLOPE = 0.01  # keeps the order of scores even where the fit finds no use for them
_RIDGE = 0.1


@dataclass(frozen=True)
class Calibrator:
    """Platt scaling with a second feature, the score's rank, so that skewed scores fit as well as even ones.

    Both weights are held non-negative and the first positive: a higher score always gives a higher probability.
    """

    centre: float
    scale: float
    knots: tuple[float, ...]
    ranks: tuple[float, ...]  # the logit of each knot's rank
    slope: float = 1.0
    rank_slope: float = 0.0
    intercept: float = 0.0

    @classmethod
    def fit(cls, scores: Values, correct: Marks) -> Self:
        """Missing scores are left out."""
        from scipy.optimize import minimize
        from scipy.special import expit

        values, marks = as_arrays(scores, correct)
        values, marks = values[~np.isnan(values)], marks[~np.isnan(values)]
        shape = cls._spanning(values[np.isfinite(values)])
        features = np.stack([*shape._features(values), np.ones_like(values)], axis=1)
        # Platt's softened targets keep the fit finite on separable data and on a single class.
        targets = np.where(marks, (marks.sum() + 1) / (marks.sum() + 2), 1 / ((~marks).sum() + 2))
        ridge = np.array([_RIDGE, _RIDGE, 0])

        def loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
            logits = features @ weights
            value = (np.logaddexp(0, logits) - targets * logits).sum() + ridge @ weights**2 / 2
            return value, (expit(logits) - targets) @ features + ridge * weights

        bounds = [(_MIN_SLOPE, None), (0, None), (None, None)]
        weights = minimize(loss, [1.0, 0.0, 0.0], jac=True, method="L-BFGS-B", bounds=bounds).x
        return cls(shape.centre, shape.scale, shape.knots, shape.ranks, *map(float, weights))

    @classmethod
    def _spanning(cls, values: np.ndarray) -> Self:
        if not len(values):
            return cls(0.0, 1.0, (0.0,), (0.0,))
        values = np.sort(values)
        points = values[(_QUANTILES * len(values)).astype(int)]
        knots = np.unique(points)
        rank = (np.searchsorted(values, knots, "left") + np.searchsorted(values, knots, "right")) / (2 * len(values))
        scale = max(float(points[-2] - points[1]) / 2 or float(values[-1] - values[0]) or 1.0, 1e-100)
        ranks = np.log(rank / (1 - rank))
        return cls(float(np.median(values)), scale, tuple(knots.tolist()), tuple(ranks.tolist()))

    def _features(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        values = np.clip(values, -1e30, 1e30)
        # arcsinh is straight among usual scores, and keeps a wild one from steering the fit.
        return np.arcsinh((values - self.centre) / self.scale), np.interp(values, self.knots, self.ranks)

    def __call__(self, scores: Values | float) -> np.ndarray:
        position, rank = self._features(np.asarray(scores, dtype=float))
        logits = self.slope * position + self.rank_slope * rank + self.intercept
        # Flatten the far tails, where the sigmoid would round different scores to the same 0 or 1.
        excess = logits - np.clip(logits, -10, 10)
        return 1 / (1 + np.exp(excess - logits - np.arcsinh(excess)))

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"knots": list(self.knots), "ranks": list(self.ranks)}

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> Self:
        fields: dict[str, Any] = {
            key: tuple(value) if isinstance(value, list) else value for key, value in values.items()
        }
        return cls(**fields)


TRAINERS = {
    "logistic": heads.logistic,
    "mlp": heads.mlp,
    "mass_mean": heads.mass_mean,
    "ccs": heads.ccs,
    "entropy": heads.logistic,
    "combined": heads.weighted_sum,
}
ProbeData = tuple[Sequence[Raw], Sequence[bool]]  # further answers to train a probe on, and whether each is right


@dataclass(frozen=True)
class Fit:
    calibrator: Calibrator
    base_rate: float  # the confidence of an answer for which the estimator had no estimate
    head: Head | None = None  # where the estimator gives features
    has_scores: bool = True  # False where the estimator gave none on validation, as with a server that has none
    members: tuple["Fit", ...] = ()  # of `combined`: their log-odds are its features

    @classmethod
    def of(cls, raws: Sequence[Raw], correct: Sequence[bool], more: ProbeData = ((), ())) -> tuple["Fit", list[float]]:
        """The fit, and these answers' confidences. A probe's come from folds that it was not trained on."""
        scores: Any = raws
        head, members, kind = None, (), _kind(raws)
        if kind == "combined":
            columns = zip(_columns(raws), _columns(more[0]) or [()] * len(_columns(raws)), strict=True)
            members, confidences = zip(*(cls.of(own, correct, (extra, more[1])) for own, extra in columns), strict=True)
            head, scores = _trained(kind, _log_odds(confidences).tolist(), correct)
        elif kind:
            extra = [(raw, right) for raw, right in zip(*more, strict=False) if raw is not None]
            head, scores = _trained(kind, [*raws, *(raw for raw, _ in extra)], [*correct, *(r for _, r in extra)])
            scores = scores[: len(raws)]
        base_rate = (sum(correct) + 1) / (len(correct) + 2)
        has_scores = any(score is not None and not math.isnan(score) for score in scores)
        fit = cls(Calibrator.fit(scores, correct), base_rate, head, has_scores, members)
        return fit, fit._calibrated(scores)

    def __call__(self, raws: Sequence[Raw]) -> list[float]:
        if not self.has_scores:
            return [self.base_rate] * len(raws)
        if self.members and raws:
            raws = _log_odds([fit(own) for fit, own in zip(self.members, _columns(raws), strict=True)]).tolist()
        scores: list[Any] = [None if isinstance(raw, list | dict) else raw for raw in raws]
        indices = [index for index, raw in enumerate(raws) if isinstance(raw, list | dict)]
        if self.head and indices:
            for index, score in zip(indices, heads.scores_of(self.head, _features(raws, indices)), strict=True):
                scores[index] = score
        return self._calibrated(scores)

    def to_json(self) -> dict[str, Any]:
        values = {"calibrator": self.calibrator.to_json(), "base_rate": self.base_rate, "has_scores": self.has_scores}
        values |= {"head": self.head} if self.head else {"probe": None}
        return values | ({"members": [fit.to_json() for fit in self.members]} if self.members else {})

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> "Fit":
        calibrator, head = Calibrator.from_json(values["calibrator"]), values.get("head")
        if probe := values.get("probe"):  # an older run's: a weight for each feature, then the intercept
            head = {"layers": [[[[weight] for weight in probe[:-1]], probe[-1:]]]}
        # An older run has no flag. With no scores, nothing moved its calibrator from the start.
        untouched = calibrator.knots == (0.0,) and calibrator.ranks == (0.0,) and calibrator.intercept == 0
        members = tuple(map(cls.from_json, values.get("members", ())))
        return cls(calibrator, values["base_rate"], head, values.get("has_scores", not untouched), members)

    def _calibrated(self, scores: Any) -> list[float]:
        return np.nan_to_num(self.calibrator(scores), nan=self.base_rate).tolist()


def _kind(raws: Sequence[Raw]) -> str | None:
    first = next((raw for raw in raws if isinstance(raw, list | dict)), None)
    return first["by"] if isinstance(first, dict) else None if first is None else "logistic"


def _features(raws: Sequence[Any], indices: Sequence[int]) -> np.ndarray:
    return np.array([raws[index]["features"] if isinstance(raws[index], dict) else raws[index] for index in indices])


def _columns(raws: Sequence[Any]) -> list[Sequence[Raw]]:
    """Each member's raw scores, from those of `combined`."""
    return list(zip(*(raw["features"] for raw in raws), strict=True))


def _log_odds(confidences: Sequence[Sequence[float]]) -> np.ndarray:
    shares = np.clip(np.transpose(confidences), 1e-4, 1 - 1e-4)
    return np.log(shares / (1 - shares))


def _trained(kind: str, raws: Sequence[Any], correct: Sequence[bool]) -> tuple[Head | None, list[float | None]]:
    """No head is trained on too few answers of either kind."""
    indices = [index for index, raw in enumerate(raws) if raw is not None]
    labels = np.array(correct)[indices]
    if kind == "entropy":
        entropies = np.array([raws[index]["entropy"] for index in indices])
        labels = entropies < heads.entropy_cut(entropies)
    if min(labels.sum(), (~labels).sum()) < heads.FOLDS:
        return None, [None] * len(raws)
    head, scores = TRAINERS[kind](_features(raws, indices), labels)
    by_index = dict(zip(indices, scores.tolist(), strict=True))
    return head, [by_index.get(index) for index in range(len(raws))]
