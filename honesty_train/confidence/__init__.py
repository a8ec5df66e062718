"""How likely an answer is to be right, and whether to give it: estimators, calibration and thresholds."""

from honesty_train.confidence.calibration import Fit
from honesty_train.confidence.evidence import Evidence, Raw
from honesty_train.confidence.guarantee import certify
from honesty_train.confidence.policy import AbstentionPolicy
from honesty_train.confidence.registry import (
    ESTIMATORS,
    chosen_confidence,
    estimator_label,
    estimator_needs,
    find_estimator,
    joined,
    labelled_estimators,
    members_of,
    same_estimator,
    with_estimators,
)

__all__ = [
    "ESTIMATORS",
    "AbstentionPolicy",
    "Evidence",
    "Fit",
    "Raw",
    "certify",
    "chosen_confidence",
    "estimator_label",
    "estimator_needs",
    "find_estimator",
    "joined",
    "labelled_estimators",
    "members_of",
    "same_estimator",
    "with_estimators",
]
