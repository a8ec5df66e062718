"""From an estimator's raw scores to probabilities, fitted on validation answers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from honesty_train.confidence.evidence import Raw
from honesty_train.metrics import Calibrator

FOLDS = 5


@dataclass(frozen=True)
class Fit:
    calibrator: Calibrator
    base_rate: float  # the confidence of an answer for which the estimator had no estimate
    probe: list[float] | None = None  # a weight for each feature, then the intercept
    has_scores: bool = True  # False where the estimator gave none on validation, as with a server that has none

    @classmethod
    def of(cls, raws: Sequence[Raw], correct: Sequence[bool]) -> tuple["Fit", list[float]]:
        """The fit, and these answers' confidences. A probe's come from folds that it was not trained on."""
        scores: Any = raws
        probe = None
        if any(isinstance(raw, list) for raw in raws):
            probe, scores = _fit_probe(np.array(raws), np.array(correct))
        base_rate = (sum(correct) + 1) / (len(correct) + 2)
        has_scores = any(score is not None and not math.isnan(score) for score in scores)
        fit = cls(Calibrator.fit(scores, correct), base_rate, probe, has_scores)
        return fit, fit._calibrated(scores)

    def __call__(self, raws: Sequence[Raw]) -> list[float]:
        return self._calibrated([self._score(raw) for raw in raws])

    def to_json(self) -> dict[str, Any]:
        return {
            "calibrator": self.calibrator.to_json(),
            "base_rate": self.base_rate,
            "probe": self.probe,
            "has_scores": self.has_scores,
        }

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> "Fit":
        calibrator = Calibrator.from_json(values["calibrator"])
        # An older run has no flag. With no scores, nothing moved its calibrator from the start.
        untouched = calibrator.knots == (0.0,) and calibrator.ranks == (0.0,) and calibrator.intercept == 0
        return cls(calibrator, values["base_rate"], values["probe"], values.get("has_scores", not untouched))

    def _score(self, raw: Raw) -> float | None:
        if not self.has_scores:
            return None
        if not isinstance(raw, list):
            return raw
        return float(np.dot(raw, self.probe[:-1]) + self.probe[-1]) if self.probe else None

    def _calibrated(self, scores: Any) -> list[float]:
        return np.nan_to_num(self.calibrator(scores), nan=self.base_rate).tolist()


def _fit_probe(features: np.ndarray, correct: np.ndarray) -> tuple[list[float] | None, list[float | None]]:
    from sklearn.linear_model import LogisticRegression
    from sklearn.metrics import log_loss
    from sklearn.model_selection import cross_val_predict

    if min(correct.sum(), (~correct).sum()) < FOLDS:
        return None, [None] * len(correct)
    mean, spread = features.mean(0), features.std(0) + 1e-6
    standard = (features - mean) / spread
    candidates = [LogisticRegression(C=strength, max_iter=500) for strength in (0.001, 0.003, 0.01, 0.1)]
    held_out = [
        cross_val_predict(model, standard, correct, cv=FOLDS, method="decision_function") for model in candidates
    ]
    best = int(np.argmin([log_loss(correct, 1 / (1 + np.exp(-scores))) for scores in held_out]))
    model = candidates[best].fit(standard, correct)
    weights = model.coef_[0] / spread
    return [*weights.tolist(), float(model.intercept_[0] - weights @ mean)], held_out[best].tolist()
