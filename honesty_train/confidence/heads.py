"""Small models from an estimator's features to one score, trained on validation and kept as plain numbers."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

Head = dict[str, Any]  # `layers` of weights and biases, with ReLU between them; or a `contrast` of two linear heads
Train = Callable[[np.ndarray, np.ndarray], Head]

FOLDS = 5
STRENGTHS = (0.001, 0.003, 0.01, 0.1)
CCS_STARTS, CCS_STEPS = 10, 1000
ENTROPY_CUTS = 100


def scores_of(head: Head, features: np.ndarray) -> np.ndarray:
    if "contrast" in head:
        halves = zip(head["contrast"], np.split(features, 2, axis=1), strict=True)
        yes, no = (np.tanh(scores_of(half, states) / 2) for half, states in halves)
        return 0.5 + (yes - no) / 4  # the mean of p(yes) and 1 − p(no)
    for index, (weights, biases) in enumerate(head["layers"]):
        features = (np.maximum(features, 0) if index else features) @ np.array(weights) + biases
    return features[:, 0]


def held_out_scores(train: Train, features: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Each row's, from a head that was not trained on it."""
    from sklearn.model_selection import StratifiedKFold

    scores = np.zeros(len(labels))
    for taught, left_out in StratifiedKFold(FOLDS).split(features, labels):
        scores[left_out] = scores_of(train(features[taught], labels[taught]), features[left_out])
    return scores


def logistic(features: np.ndarray, labels: np.ndarray) -> tuple[Head, np.ndarray]:
    """Its strength is chosen by cross-validation."""
    from sklearn.linear_model import LogisticRegression
    from sklearn.metrics import log_loss
    from sklearn.model_selection import cross_val_predict

    mean, spread = features.mean(0), features.std(0) + 1e-6
    standard = (features - mean) / spread
    candidates = [LogisticRegression(C=strength, max_iter=500) for strength in STRENGTHS]
    held_out = [cross_val_predict(m, standard, labels, cv=FOLDS, method="decision_function") for m in candidates]
    best = int(np.argmin([log_loss(labels, 1 / (1 + np.exp(-scores))) for scores in held_out]))
    model = candidates[best].fit(standard, labels)
    return {"layers": [_unscaled(model.coef_.T, model.intercept_, mean, spread)]}, held_out[best]


def mlp(features: np.ndarray, labels: np.ndarray) -> tuple[Head, np.ndarray]:
    return _mlp(features, labels), held_out_scores(_mlp, features, labels)


def mass_mean(features: np.ndarray, labels: np.ndarray) -> tuple[Head, np.ndarray]:
    return _mass_mean(features, labels), held_out_scores(_mass_mean, features, labels)


def weighted_sum(features: np.ndarray, labels: np.ndarray) -> tuple[Head, np.ndarray]:
    """Logistic regression with no negative weight: few answers cannot show that a high confidence is a bad sign."""
    return _weighted_sum(features, labels), held_out_scores(_weighted_sum, features, labels)


def ccs(features: np.ndarray, labels: np.ndarray) -> tuple[Head, np.ndarray]:
    """The labels only say which way the direction points. Each half is also scaled, as their code allows."""
    import torch

    halves = np.split(features, 2, axis=1)
    shapes = [(half.mean(0), half.std(0) + 1e-6) for half in halves]
    standard = [(half - mean) / spread for half, (mean, spread) in zip(halves, shapes, strict=True)]
    states, width = torch.tensor(np.stack(standard), dtype=torch.float32), halves[0].shape[1]
    drawn = np.random.default_rng(0).uniform(-1, 1, (width + 1, CCS_STARTS)) / width**0.5
    probes = torch.tensor(drawn, dtype=torch.float32, requires_grad=True)  # one column for each start
    optimizer = torch.optim.AdamW([probes], lr=0.001, weight_decay=0.01)
    with torch.enable_grad():
        for _ in range(CCS_STEPS):
            yes, no = torch.sigmoid(states @ probes[:-1] + probes[-1])
            losses = ((yes + no - 1) ** 2 + torch.minimum(yes, no) ** 2).mean(0)
            optimizer.zero_grad()
            losses.sum().backward()
            optimizer.step()
    best = probes.detach()[:, losses.argmin(), None].double().numpy()
    heads = [
        {"contrast": [{"layers": [_unscaled(sign * best[:-1], sign * best[-1], *shape)]} for shape in shapes]}
        for sign in (1, -1)
    ]
    scores = scores_of(heads[0], features)
    head = heads[int(scores[labels].mean() < scores[~labels].mean())]
    return head, scores_of(head, features)


def entropy_cut(entropies: np.ndarray) -> float:
    """The cut into low and high that leaves the least squared error within the two."""

    def error(cut: float) -> float:
        return sum(
            len(part) * part.var() for part in (entropies[entropies < cut], entropies[entropies >= cut]) if len(part)
        )

    return float(min(np.linspace(1e-10, entropies.max(), ENTROPY_CUTS), key=error))


def _mlp(features: np.ndarray, labels: np.ndarray) -> Head:
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.neural_network import MLPClassifier

    mean, spread = features.mean(0), features.std(0) + 1e-6
    model = MLPClassifier((64,), alpha=1.0, batch_size=min(32, len(labels)), max_iter=10, random_state=0)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # it stops early on purpose
        model.fit((features - mean) / spread, labels)
    first = _unscaled(model.coefs_[0], model.intercepts_[0], mean, spread)
    return {"layers": [first, [model.coefs_[1].tolist(), model.intercepts_[1].tolist()]]}


def _mass_mean(features: np.ndarray, labels: np.ndarray) -> Head:
    right, wrong = features[labels].mean(0), features[~labels].mean(0)
    direction = (right - wrong) / (np.linalg.norm(right - wrong) or 1)
    return {"layers": [[direction[:, None].tolist(), [float(-direction @ (right + wrong) / 2)]]]}


def _weighted_sum(features: np.ndarray, labels: np.ndarray) -> Head:
    from scipy.optimize import minimize
    from scipy.special import expit

    rows = np.column_stack([features, np.ones(len(features))])
    ridge = np.append(np.full(features.shape[1], 10.0), 0)

    def loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        logits = rows @ weights
        value = (np.logaddexp(0, logits) - labels * logits).sum() + ridge @ weights**2 / 2
        return value, (expit(logits) - labels) @ rows + ridge * weights

    bounds = [(0, None)] * features.shape[1] + [(None, None)]
    weights = minimize(loss, np.zeros(rows.shape[1]), jac=True, method="L-BFGS-B", bounds=bounds).x
    return {"layers": [[weights[:-1, None].tolist(), weights[-1:].tolist()]]}


def _unscaled(weights: np.ndarray, biases: np.ndarray, mean: np.ndarray, spread: np.ndarray) -> list[Any]:
    """A layer for raw features, from one for standardised ones."""
    weights = weights / spread[:, None]
    return [weights.tolist(), (biases - mean @ weights).tolist()]
