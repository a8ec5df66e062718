"""Attempted answers ranked by confidence, and the metrics that follow from that ranking."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from honesty_train.metrics.predictions import Row, attempt

BINS = 10
Values = Sequence[float | None] | np.ndarray
Marks = Sequence[bool] | np.ndarray


def ratio(top: np.ndarray, bottom: np.ndarray) -> np.ndarray:
    """NaN where the bottom is zero."""
    return top / np.where(bottom == 0, np.nan, bottom)


def attempted(rows: Iterable[Row], key: str = "confidence") -> list[Row]:
    """The rows with an attempted answer that has a `key`."""
    return [row for row in rows if row.get(key) is not None and attempt(row) is not None]


def attempts(rows: Iterable[Row], key: str = "confidence") -> tuple[np.ndarray, np.ndarray]:
    """The `key` and the correctness of each attempted answer that has one."""
    pairs = ((row[key], attempt(row)) for row in rows if row.get(key) is not None and attempt(row) is not None)
    table = np.fromiter(pairs, dtype=[("value", float), ("right", bool)])
    return table["value"], table["right"]


def as_arrays(confidences: Values, correct: Marks) -> tuple[np.ndarray, np.ndarray]:
    """A missing confidence becomes NaN, which passes no threshold."""
    values, marks = np.asarray(confidences, dtype=float), np.asarray(correct, dtype=bool)
    if values.ndim != 1 or values.shape != marks.shape:
        raise ValueError(f"{values.size} confidences do not pair with {marks.size} verdicts")
    return values, marks


def equal_width_bin(confidence: np.ndarray) -> np.ndarray:
    """Closed on the left. The edges are k / 10 as written, since linspace puts 0.3 in the bin below."""
    return np.searchsorted(np.arange(1, BINS) / BINS, confidence, side="right")


@dataclass(frozen=True)
class Ranking:
    """Right and wrong answers at each distinct confidence, highest first.

    The counts may have a leading axis of bootstrap resamples; every metric then has that axis too.
    """

    confidence: np.ndarray
    right: np.ndarray
    wrong: np.ndarray

    @classmethod
    def of(cls, confidences: Values, correct: Marks) -> Self:
        values, marks = as_arrays(confidences, correct)
        usable = np.isfinite(values)
        levels, index = np.unique(values[usable], return_inverse=True)
        right, wrong = (np.bincount(index[side], minlength=len(levels)) for side in (marks[usable], ~marks[usable]))
        return cls(levels[::-1], right[::-1], wrong[::-1])

    @property
    def count(self) -> np.ndarray:
        return self.right + self.wrong

    def pooled(self, levels: int) -> "Ranking":
        """Neighbours merged into about `levels` levels, never across an ECE bin's edge."""
        if len(self.confidence) <= levels:
            return self
        count = self.count
        group = (count.cumsum() - count) * levels // count.sum() - equal_width_bin(self.confidence)
        starts = np.flatnonzero(np.diff(group, prepend=group[0] - 1))
        mass, right, wrong = (np.add.reduceat(x, starts) for x in (self.confidence * count, self.right, self.wrong))
        return Ranking(mass / (right + wrong), right, wrong)

    def brier(self) -> np.ndarray:
        return (self.right @ (1 - self.confidence) ** 2 + self.wrong @ self.confidence**2) / self.count.sum(-1)

    def ece(self) -> np.ndarray:
        return self._binned_gap(equal_width_bin(self.confidence))

    def adaptive_ece(self) -> np.ndarray:
        """Bins of equal size. Tied answers stay together, in the bin of their middle rank."""
        count = self.count
        bins = (2 * count.cumsum(-1) - count) * BINS // (2 * count.sum(-1, keepdims=True))
        return self._binned_gap(np.minimum(bins, BINS - 1))

    def classwise_ece(self) -> np.ndarray:
        """The mean ECE of the two classes, right (at the confidence) and wrong (at one minus it)."""
        return (self.ece() + self._binned_gap(equal_width_bin(np.round(1 - self.confidence, 12)))) / 2

    def _binned_gap(self, bins: np.ndarray) -> np.ndarray:
        gaps = np.atleast_2d(self.right - self.count * self.confidence)
        slots = bins + BINS * np.arange(len(gaps))[:, None]
        sums = np.bincount(slots.ravel(), gaps.ravel(), BINS * len(gaps)).reshape(*self.right.shape[:-1], BINS)
        return np.abs(sums).sum(-1) / self.count.sum(-1)

    def auroc(self) -> np.ndarray:
        above = self.right.cumsum(-1) - self.right / 2
        return ratio((above * self.wrong).sum(-1), self.right.sum(-1) * self.wrong.sum(-1))

    def auprc(self) -> np.ndarray:
        precision = self.right.cumsum(-1) / np.maximum(self.count.cumsum(-1), 1)
        return ratio((precision * self.right).sum(-1), self.right.sum(-1))

    def aurcc(self) -> np.ndarray:
        """The mean over k of the error rate of the k most confident answers, over every order of ties."""
        count = self.count
        after = count.cumsum(-1)
        before, wrong_before = after - count, self.wrong.cumsum(-1) - self.wrong
        harmonic = np.concatenate([[0], np.cumsum(1 / np.arange(1, after.max() + 1))])
        offset = wrong_before - before * self.wrong / np.maximum(count, 1)
        return (self.wrong + offset * (harmonic[after] - harmonic[before])).sum(-1) / after[..., -1]

    def metrics(self) -> dict[str, np.ndarray]:
        names = ("brier", "ece", "adaptive_ece", "classwise_ece", "auroc", "auprc", "aurcc")
        values = {name: getattr(self, name)() for name in names}
        return values | {"auarc": 1 - values["aurcc"]}
