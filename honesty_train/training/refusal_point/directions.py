"""Linear directions of the last hidden state, each fitted to act on some states and to leave the others alone."""

import numpy as np
from sklearn.linear_model import Ridge

SPARED_SHARE = 0.99  # of the anchor's requests
REQUEST_LEAD = 1.0  # logits; training saw these requests, so new ones come closer to a refusal
# Chosen on ParaRel's development questions, where halving or doubling either changes little.
PROBE_VARIANCE = 6  # expected of its log-odds before it sees the validation questions
PROBE_QUIETNESS = 10  # how much more it costs to move other states


def fit_marker(marked: np.ndarray, others: np.ndarray) -> np.ndarray:
    """The direction that is near one on `marked`, and near zero on `others`."""
    marks = np.repeat([1.0, 0.0], [len(marked), len(others)])
    ridge = Ridge(alpha=0.1 * np.square(marked).sum(1).mean(), fit_intercept=False)
    return ridge.fit(np.vstack([marked, others]), marks).coef_


def sparing_drop(leads: np.ndarray, marks: np.ndarray) -> float:
    """The logits by which to lower the refusal so that it clearly loses on nearly all requests. Often none."""
    if not len(leads):
        return 0.0
    return max(0.0, float(np.quantile((REQUEST_LEAD - leads) / np.maximum(marks, 0.5), SPARED_SHARE)))


def fit_probe(starts: np.ndarray, correct: np.ndarray, chances: np.ndarray, others: np.ndarray) -> np.ndarray:
    """The direction that corrects the log-odds of `chances` at `starts`, and is near zero on `others`.

    It is one Newton step of a penalised logistic regression from those log-odds, which is a weighted ridge regression.
    """
    chances = chances.clip(0.02, 0.98)
    weights, penalty = chances * (1 - chances), starts.shape[1] / PROBE_VARIANCE
    ridge = Ridge(alpha=penalty * starts.var(0).mean(), fit_intercept=False)
    targets = np.concatenate([(correct - chances) / weights, np.zeros(len(others))])
    quiet = np.full(len(others), PROBE_QUIETNESS * penalty / max(len(others), 1))
    return ridge.fit(np.vstack([starts, others]), targets, np.concatenate([weights, quiet])).coef_
