"""Percentile bootstraps. Questions of one group go right or wrong together, so whole groups are drawn."""

from collections.abc import Iterator, Sequence

import numpy as np

from honesty_train.metrics.predictions import Row

RESAMPLES = 2000
NORMAL_QUANTILE = 1.96


class Bootstrap:
    """Over these rows. One without a `group` is a group by itself."""

    def __init__(self, rows: Sequence[Row], seed: int) -> None:
        numbers: dict[object, int] = {}
        names = (place if row.get("group") is None else str(row["group"]) for place, row in enumerate(rows))
        self.groups = np.array([numbers.setdefault(name, len(numbers)) for name in names], dtype=int)
        self.count, self.seed = len(numbers), seed
        if self.count == 1:  # nothing shows how groups differ, so the interval is for this group's questions
            self.groups = np.arange(len(rows))
        self.sizes = np.bincount(self.groups)

    @property
    def is_grouped(self) -> bool:
        return len(self.sizes) < len(self.groups)

    def weights(self, resamples: int) -> Iterator[np.ndarray]:
        """For each resample, how many times it holds each row."""
        rng, count = np.random.default_rng(self.seed % 2**64), len(self.sizes)
        for _ in range(resamples):
            yield np.bincount(rng.integers(count, size=count), minlength=count)[self.groups]

    def counts(self, cells: np.ndarray, size: int, resamples: int = RESAMPLES) -> np.ndarray:
        """How many rows fall in each of `size` cells, in each resample. `cells` holds each row's."""
        if not self.is_grouped:
            return resample(np.bincount(cells, minlength=size), self.seed, resamples)
        return np.stack([np.bincount(cells, drawn, size) for drawn in self.weights(resamples)], axis=-1).astype(int)

    def interval(self, estimate: float, draws: np.ndarray, least: float = 0.0, most: float = 1.0) -> list[float]:
        """A bootstrap of few groups is too narrow, so it is widened as Student's t widens the normal interval."""
        low, high = interval(estimate, draws)
        if not self.is_grouped:
            return [low, high]
        from scipy.special import stdtrit

        effective = max(2.0, self.sizes.sum() ** 2 / (self.sizes**2).sum())  # fewer, where their sizes differ
        widening = float(stdtrit(effective - 1, 0.975) * np.sqrt(effective / (effective - 1))) / NORMAL_QUANTILE
        return [max(least, estimate - widening * (estimate - low)), min(most, estimate + widening * (high - estimate))]


def resample(counts: np.ndarray, seed: int, resamples: int = RESAMPLES) -> np.ndarray:
    """Tables like `counts`, from drawing its rows with replacement, stacked on a new last axis.

    Drawing counts instead of rows makes the cost independent of the set's size.
    """
    total = counts.sum()
    drawn = np.random.default_rng(seed % 2**64).multinomial(total, counts.ravel() / total, size=resamples)
    return drawn.T.reshape(*counts.shape, resamples)


def interval(estimate: float, draws: np.ndarray) -> list[float]:
    """The middle 95% of the draws, stretched to hold the estimate: resampling biases ECE upward."""
    low, high = np.quantile(np.append(draws[~np.isnan(draws)], estimate), [0.025, 0.975])
    return [min(float(low), estimate), max(float(high), estimate)]
