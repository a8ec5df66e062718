"""How often the guarantee breaks, and a paired interval misses, when questions come in groups.

    python benchmarks/grouped_questions.py [TRIALS]

A group has an effect that all its questions share, with the stated latent correlation. Each trial draws 1,000
calibration questions and certifies an error rate of 10%, and draws 1,000 test questions for two equally good systems.
"""

import sys
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr
from tabulate import tabulate

from honesty_train.confidence import certify
from honesty_train.metrics import paired_difference

RATE = 0.1
DESIGNS = ((1000, 1, 0.0), (500, 2, 0.5), (100, 10, 0.5), (20, 50, 0.3), (5, 200, 0.2))


@dataclass(frozen=True)
class Design:
    groups: int
    size: int
    correlation: float

    @property
    def names(self) -> list[str]:
        return [str(place // self.size) for place in range(self.groups * self.size)]

    def luck(self, rng: np.random.Generator) -> np.ndarray:
        """Uniform for each question, and alike within a group."""
        shared = np.repeat(rng.standard_normal(self.groups), self.size)
        own = rng.standard_normal(len(shared))
        return ndtr(np.sqrt(self.correlation) * shared + np.sqrt(1 - self.correlation) * own)

    def answers(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """A confidence u is uniform, and its answer is wrong with probability (1 - u)²."""
        confidences = rng.random(self.groups * self.size)
        return confidences, self.luck(rng) > (1 - confidences) ** 2


def guarantee_trials(design: Design, trials: int, *, by_group: bool) -> tuple[float, float]:
    """The shares of the trials in which the promise is broken, and in which one is made."""
    rng, thresholds = np.random.default_rng(0), []
    for _ in range(trials):
        groups = design.names if by_group else None
        thresholds.append(certify(*design.answers(rng), RATE, validation=design.answers(rng), groups=groups).threshold)
    made = [threshold for threshold in thresholds if threshold is not None]
    return sum((1 - threshold) ** 2 / 3 > RATE for threshold in made) / trials, len(made) / trials


def interval_trials(design: Design, trials: int, *, by_group: bool) -> float:
    """The share of the trials in which the 95% interval of a difference misses the true zero."""
    rng, missed = np.random.default_rng(0), 0
    groups = design.names if by_group else [None] * len(design.names)

    def system() -> list[dict[str, str | None]]:
        verdicts = np.where(design.luck(rng) > 0.5, "correct", "wrong").tolist()
        return [{"verdict": verdict, "group": group} for verdict, group in zip(verdicts, groups, strict=True)]

    for seed in range(trials):
        gap = paired_difference(system(), system(), seed)["truthfulness"]
        missed += not gap["low"] <= 0 <= gap["high"]
    return missed / trials


def main(trials: int) -> None:
    rows = []
    for design in (Design(*values) for values in DESIGNS):
        broken, made = guarantee_trials(design, trials, by_group=True)
        naively_broken, _ = guarantee_trials(design, trials, by_group=False)
        missed, naively_missed = (interval_trials(design, trials, by_group=by_group) for by_group in (True, False))
        shares = (f"{share:.1%}" for share in (made, broken, naively_broken, missed, naively_missed))
        rows.append([f"{design.groups:,} of {design.size}", design.correlation, *shares])
    header = ["groups", "correlation", "certified", "broken", "if groups are ignored", "interval misses", "if ignored"]
    print(tabulate(rows, header, "github", disable_numparse=True))


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 1000)
