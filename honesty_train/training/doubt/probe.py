"""The neurons' gates, as linear fits on a layer's states. Each stays below zero on every token that it is not for."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.linalg import cho_factor, cho_solve
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from honesty_train.confidence.forecast import PENALTY

# Chosen with SmolLM2-360M-Instruct, on WebQuestions, ParaRel and the ship table's cases.
QUIETNESS = 0.3  # the weight of a token that comes too near to firing, where a decision has 1
# How far below zero other tokens are to stay, in standard deviations of the target. Firing in the middle of a
# sentence would garble it, and a wide margin there costs the fit next to nothing.
STOP_MARGIN, OTHER_MARGIN = 1.0, 4.0
ECHO_MARGIN = 0.1
PASSES = 7
FARTHEST_CUT = 4.0  # standard deviations; beyond them the model doubts everything or nothing anyway


@dataclass(frozen=True)
class Evidence:
    """States at one module, one in each row."""

    ends: np.ndarray  # of the sentences that are judged
    stops: np.ndarray  # the ends of all other sentences
    others: np.ndarray
    correct: np.ndarray  # for each of `ends`: 1, 0, or NaN where there is no reference
    targets: np.ndarray  # for each of `ends`, standardised; higher where there is more reason to doubt


@dataclass(frozen=True)
class Gate:
    reads: np.ndarray
    auroc: float  # of each answer's score in a fit that left it out
    right_doubted: float
    wrong_doubted: float
    quiet_fired: float


def held_out_auroc(ends: np.ndarray, correct: np.ndarray, targets: np.ndarray) -> float:
    """Of a probe that need not be quiet anywhere. It is for choosing a layer."""
    return _auroc(correct, _fit(ends, targets, ends[:0], np.zeros(0))[1])


def fit_gate(evidence: Evidence, wrong_cost: float) -> Gate:
    """The doubt's gate. It opens where an answer's odds of being right are below `wrong_cost`."""
    quiet, graded = np.concatenate([evidence.stops, evidence.others], dtype=np.float32), ~np.isnan(evidence.correct)
    margins, cut = np.repeat([STOP_MARGIN, OTHER_MARGIN], [len(evidence.stops), len(evidence.others)]), 0.0
    for _ in range(3):  # the gate has no bias, so moving the cut takes a new fit
        reads, scores = _fit(evidence.ends, evidence.targets - cut, quiet, margins)
        missed = _break_even(scores[graded], evidence.correct[graded], wrong_cost)
        cut = float(np.clip(cut + missed, -FARTHEST_CUT, FARTHEST_CUT))
    right, wrong = [float((scores[evidence.correct == label] > 0).mean()) for label in (1, 0)]
    return Gate(reads, _auroc(evidence.correct, scores), right, wrong, float((quiet @ reads > 0).mean()))


def fit_veto(stops: np.ndarray, ends: np.ndarray, others: np.ndarray) -> np.ndarray:
    """A gate that is about 1 where a sentence ends that is not to be judged."""
    signs = np.repeat([1.0, -1.0], [len(stops), len(ends)])
    return _fit(np.concatenate([stops, ends]), signs, others, np.ones(len(others)), classes=True)[0]


def fit_echo(states: np.ndarray, activations: np.ndarray, others: np.ndarray) -> np.ndarray:
    """A gate that gives back an earlier neuron's activations, from the states that it has written into."""
    active = activations > 0
    quiet = np.concatenate([states[~active], others])
    return _fit(states[active], activations[active], quiet, np.full(len(quiet), ECHO_MARGIN))[0]


def fit_opening(situations: np.ndarray, answered: np.ndarray, others: np.ndarray) -> tuple[np.ndarray, float, float]:
    """A gate that opens where the reply to a situation begins.

    Also gives the shares of `situations` and of `answered` at which it opens, each in a fit that left it out.
    """
    signs, margins = np.repeat([1.0, -1.0], [len(situations), len(answered)]), np.full(len(others), OTHER_MARGIN)
    reads, scores = _fit(np.concatenate([situations, answered]), signs, others, margins, classes=True)
    return reads, float((scores[signs > 0] > 0).mean()), float((scores[signs < 0] > 0).mean())


def fit_constant(states: np.ndarray) -> np.ndarray:
    """The direction that is near one on all these states. Most layers have no bias to do that."""
    reads, _ = _fit(states, np.ones(len(states)), states[:0], np.zeros(0))
    return reads / np.median(states @ reads)


def _fit(
    rows: np.ndarray, targets: np.ndarray, quiet: np.ndarray, margins: np.ndarray, *, classes: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """A ridge regression, with a squared hinge that keeps each row of `quiet` below minus its margin.

    With `classes` the targets are 1 and -1, and a row beyond its target no longer pulls. Gives the direction, and
    each row's score in a fit without it.
    """
    scale, quiet = _scale(rows), quiet.astype(np.float32, copy=False)
    rows, width = rows / scale, rows.shape[1]
    short, near = np.ones(len(rows), dtype=bool), np.arange(len(quiet)) % 16 == 0
    for _ in range(PASSES if len(quiet) else 1):
        pulling, own, loud = short, rows[short].astype(float), (quiet[near] / scale).astype(float)
        factor = cho_factor(own.T @ own + QUIETNESS * (loud.T @ loud) + PENALTY * width * np.eye(width))
        reads = cho_solve(factor, targets[pulling] @ own - QUIETNESS * margins[near] @ loud).astype(np.float32)
        scores, near = rows @ reads, quiet @ (reads / scale) > -margins
        if classes:
            short = scores * targets < 1
    leverage = np.zeros(len(rows))
    leverage[pulling] = np.einsum("ij,ji->i", own, cho_solve(factor, own.T))
    return reads / scale, (scores - leverage * targets) / (1 - leverage)


def _break_even(scores: np.ndarray, correct: np.ndarray, wrong_cost: float) -> float:
    curve = LogisticRegression(C=100).fit(scores[:, None], correct)
    slope = min(curve.coef_.item(), -0.1)  # a probe that tells nothing must not turn the decision round
    return (math.log(wrong_cost) - curve.intercept_.item()) / slope


def _auroc(correct: np.ndarray, scores: np.ndarray) -> float:
    graded = ~np.isnan(correct)
    return float(roc_auc_score(correct[graded], -scores[graded]))


def _scale(states: np.ndarray) -> np.ndarray:
    """A feature that hardly varies is not magnified far, or rounding would decide."""
    deviations = states.std(0, dtype=np.float32)
    return np.maximum(deviations, 0.2 * np.median(deviations) + 1e-8)
