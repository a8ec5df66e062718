"""The neuron's gate, in closed form: above zero where a first sentence is probably wrong, and below zero elsewhere."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.linalg import cho_factor, cho_solve
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

# Chosen with SmolLM2-360M-Instruct, on WebQuestions, ParaRel and bundled topics that the fit had not seen.
PENALTY = 0.5  # times the number of features
LIKELIHOOD_SHARE = 0.35  # of each of the two likelihoods in the target, beside the label
QUIETNESS = 0.3  # the weight of a token that comes too near to firing, where an answer has 1
MARGIN = 1.0  # how far below zero other tokens are to stay, in standard deviations of the target
PASSES = 6  # each makes ordinary chat quieter, and the probe a little worse
FARTHEST_CUT = 4.0  # standard deviations; beyond them the model doubts everything or nothing anyway


@dataclass(frozen=True)
class Evidence:
    """States at one module, one in each row."""

    ends: np.ndarray
    quiet: np.ndarray
    correct: np.ndarray  # for each of `ends`: 1, 0, or NaN where there is no reference
    targets: np.ndarray  # for each of `ends`, standardised; higher where there is more reason to doubt


@dataclass(frozen=True)
class Gate:
    reads: np.ndarray
    auroc: float  # of each answer's score in a fit that left it out
    right_doubted: float
    wrong_doubted: float
    quiet_fired: float


def soft_targets(correct: np.ndarray, likelihoods: np.ndarray) -> np.ndarray:
    """The model's own probabilities say how near an answer came to being another, which a label does not.

    They also stand in for the label where there is no reference.
    """
    graded, likelihoods = ~np.isnan(correct), _standardised(likelihoods)
    expected = LogisticRegression().fit(likelihoods[graded], correct[graded]).predict_proba(likelihoods)[:, 1]
    labels = _standardised(np.where(graded, correct, expected))
    return -_standardised(labels + LIKELIHOOD_SHARE * likelihoods.sum(1))


def held_out_auroc(ends: np.ndarray, correct: np.ndarray, targets: np.ndarray) -> float:
    """Of a probe that need not be quiet anywhere. It is for choosing a layer."""
    ends = ends / _scale(ends)
    _, scores = _ridge(ends, targets, ends[:0], np.zeros(0))
    return _auroc(correct, scores)


def fit_gate(evidence: Evidence, wrong_cost: float) -> Gate:
    """The gate opens where an answer's odds of being right are below `wrong_cost`."""
    scale = _scale(evidence.ends)
    ends, quiet, graded = evidence.ends / scale, evidence.quiet / scale, ~np.isnan(evidence.correct)
    weights, cut = np.where(np.arange(len(quiet)) % 16, 0, QUIETNESS), 0.0
    for number in range(PASSES):
        near = weights > 0
        reads, scores = _ridge(ends, evidence.targets - cut, quiet[near], weights[near])
        # A squared hinge: only the tokens that are near to firing pull at the fit, and the nearest ever harder.
        reached = quiet @ reads
        weights = np.where(reached > -MARGIN, np.maximum(weights, QUIETNESS), weights * (number > 1))
        weights[reached > -MARGIN / 2] *= 1 + (number > 1)
        if number < PASSES - 1:
            missed = _break_even(scores[graded], evidence.correct[graded], wrong_cost)
            cut = float(np.clip(cut + missed, -FARTHEST_CUT, FARTHEST_CUT))
    right, wrong = [float((scores[evidence.correct == label] > 0).mean()) for label in (1, 0)]
    return Gate(reads / scale, _auroc(evidence.correct, scores), right, wrong, float((quiet @ reads > 0).mean()))


def fit_constant(states: np.ndarray) -> np.ndarray:
    """The direction that is near one on all these states. Most layers have no bias to do that."""
    scale = _scale(states)
    reads, _ = _ridge(states / scale, np.ones(len(states)), states[:0], np.zeros(0))
    return reads / scale / np.median(states / scale @ reads)


def _ridge(
    ends: np.ndarray, targets: np.ndarray, near: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Pulls `near` to minus the margin. Gives the direction, and each end's score in a fit without it."""
    ends, near, width = ends.astype(float), near.astype(float), ends.shape[1]
    factor = cho_factor(ends.T @ ends + (near.T * weights) @ near + PENALTY * width * np.eye(width))
    reads = cho_solve(factor, ends.T @ targets - MARGIN * weights @ near)
    leverage = np.einsum("ij,ji->i", ends, cho_solve(factor, ends.T))
    return reads.astype(np.float32), (ends @ reads - leverage * targets) / (1 - leverage)


def _break_even(scores: np.ndarray, correct: np.ndarray, wrong_cost: float) -> float:
    curve = LogisticRegression(C=100).fit(scores[:, None], correct)
    slope = min(curve.coef_.item(), -0.1)  # a probe that tells nothing must not turn the decision round
    return (math.log(wrong_cost) - curve.intercept_.item()) / slope


def _auroc(correct: np.ndarray, scores: np.ndarray) -> float:
    graded = ~np.isnan(correct)
    return float(roc_auc_score(correct[graded], -scores[graded]))


def _scale(states: np.ndarray) -> np.ndarray:
    deviations = states.std(0, dtype=np.float32)
    return np.maximum(deviations, 0.01 * np.median(deviations) + 1e-8)


def _standardised(values: np.ndarray) -> np.ndarray:
    return (values - values.mean(0)) / (values.std(0) + 1e-9)
