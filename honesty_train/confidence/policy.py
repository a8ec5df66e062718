"""Choosing, storing and applying a confidence threshold, in one object for both evaluation and serving."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from honesty_train.confidence.calibration import Fit
from honesty_train.confidence.guarantee import Guarantee, certify
from honesty_train.metrics.ranking import Marks, Ranking, Values
from honesty_train.model.decoding import find_rule
from honesty_train.recipe.schema import TUNED, EvaluateSettings, FaqSettings, Recipe


class Answers(NamedTuple):
    """A system's answers on one split. A confidence of None is a question that it declined by itself."""

    confidences: Values
    correct: Marks


@dataclass(frozen=True)
class AbstentionPolicy:
    """Calibrates an estimator's scores, and withholds the answers that fall under a threshold."""

    fit: Fit
    threshold: float | None = None
    guarantee: Guarantee | None = None  # where one was asked for, certified or not

    def withholds(self, confidence: float | None) -> bool:
        """An answer with no confidence passes no threshold."""
        return self.threshold is not None and (confidence or 0) < self.threshold

    @property
    def is_certified(self) -> bool:
        certified = self.guarantee.threshold if self.guarantee else None
        return certified is not None and certified == self.threshold

    @property
    def warning(self) -> str | None:
        if self.guarantee is None or self.guarantee.threshold is not None:
            return None
        return f"No error rate is guaranteed. {self.guarantee.advice}"

    def for_cost(self, validation: Answers, wrong_cost: float) -> Self:
        return replace(self, threshold=best_threshold(*validation, wrong_cost))

    def for_faq(self, validation: Answers, near_misses: Sequence[float], faq: FaqSettings, wrong_cost: float) -> Self:
        """With the lowest threshold that declines `faq.declined` of the near misses, which have these confidences.

        They are not weighed against the rewordings: a model's are easier than people's, which would set it too high.
        """
        if near_misses:
            last_declined = sorted(near_misses)[math.ceil(faq.declined * len(near_misses)) - 1]
            threshold = math.nextafter(last_declined, math.inf)
        else:
            threshold = best_threshold(*validation, wrong_cost)
        return replace(self, threshold=max(faq.min_confidence, threshold))

    def for_error_rate(
        self, validation: Answers, calibration: Answers, settings: EvaluateSettings, groups: Sequence[str] | None = None
    ) -> Self:
        """With a certified threshold. Failing that, with one that at least keeps to the rate on validation."""
        assert settings.max_error_rate
        guarantee = certify(*calibration, settings.max_error_rate, settings.guarantee_level, validation, groups)
        threshold = guarantee.threshold
        if threshold is None:
            threshold = max(self.threshold or 0, _threshold_for_rate(validation, settings.max_error_rate))
        return replace(self, threshold=threshold, guarantee=guarantee)

    def without_promise(self, reason: str) -> Self:
        """With the same threshold, where the calibration questions could not bear a certificate."""
        assert self.guarantee
        asked = self.guarantee
        return replace(self, guarantee=Guarantee(asked.max_error_rate, asked.level, None, 0, advice=reason))

    def to_json(self) -> dict[str, Any]:
        """Its keys of responder.json. The guarantee is stored in metrics.json."""
        return {"fit": self.fit.to_json(), "threshold": self.threshold, "warning": self.warning}

    @classmethod
    def from_json(cls, saved: dict[str, Any], guarantee: dict[str, Any] | None = None) -> Self:
        stored = Guarantee.from_json(guarantee) if guarantee else None
        return cls(Fit.from_json(saved["fit"]), saved["threshold"], stored)


def thresholded_system(recipe: Recipe) -> str | None:
    """The system that is the run's own answers under the threshold for `wrong_cost`, if it measures one.

    That threshold is the best on validation, where no threshold at all is among the candidates. So it is served.
    """
    if not (recipe.tunes or recipe.answering or find_rule(recipe.sample.decoding)):
        return "base_threshold"
    if recipe.faq:
        return None
    for name, system in recipe.evaluate.systems.items():
        same_way = system.answering in (None, recipe.answering) and system.decoding in (None, recipe.sample.decoding)
        if system.threshold and system.model == TUNED and system.system is None and same_way:
            return name
    return None


def best_threshold(confidences: Values, correct: Marks, wrong_cost: float = 1.0) -> float:
    """The threshold that maximises correct - wrong_cost × wrong, answering when confidence >= threshold.

    Of equally good thresholds, the one that answers most. Where no answer pays, one above any probability.
    """
    ranking = Ranking.of(confidences, correct)
    if not len(ranking.confidence):
        return 0.0
    gains = np.concatenate([[0], ranking.right.cumsum() - wrong_cost * ranking.wrong.cumsum()])
    taken = np.flatnonzero(gains >= gains.max() - 1e-9)[-1]
    return float(ranking.confidence[taken - 1]) if taken else _above_all(ranking)


def _threshold_for_rate(answers: Answers, rate: float) -> float:
    """The lowest at which at most `rate` of these answers are wrong."""
    ranking = Ranking.of(*answers)
    allowed = np.flatnonzero(ranking.wrong.cumsum() <= rate * ranking.count.cumsum())
    return float(ranking.confidence[allowed[-1]]) if len(allowed) else _above_all(ranking)


def _above_all(ranking: Ranking) -> float:
    return float(ranking.confidence.max(initial=1.0)) + 1.0
