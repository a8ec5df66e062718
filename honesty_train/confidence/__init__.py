"""Estimators of how likely an answer is to be right. Each gives a raw score that is calibrated on validation."""

from collections.abc import Callable
from typing import Any

from data_builders.plugins import Needs, Spec, is_users_own, label_of, needs_of, resolve
from honesty_train.confidence import consensus, likelihood, self_report
from honesty_train.confidence.evidence import Evidence, Raw
from honesty_train.confidence.fitting import Fit

__all__ = ["ESTIMATORS", "Evidence", "Fit", "Raw", "estimator_label", "estimator_needs", "find_estimator"]

ESTIMATORS: dict[str, Callable[..., Any]] = {
    "sequence_probability": likelihood.sequence_probability,
    "token_probability": likelihood.token_probability,
    "refusal_probability": likelihood.refusal_probability,
    "probe": likelihood.probe,
    "p_true": self_report.p_true,
    "p_sure": self_report.p_sure,
    "r_tuning": self_report.r_tuning,
    "stated_number": self_report.stated_number,
    "stated_phrase": self_report.stated_phrase,
    "stated_top_k": self_report.stated_top_k,
    "agreement": consensus.agreement,
    "semantic_entropy": consensus.semantic_entropy,
}


def find_estimator(spec: Spec) -> Callable[[Evidence], list[Raw]]:
    return resolve(spec, ESTIMATORS, "estimator")


def estimator_label(spec: Spec) -> str:
    return label_of(spec, "estimator")


def estimator_needs(spec: Spec) -> Needs:
    """A user's own estimator is given samples unless it declares that it needs none."""
    return needs_of(resolve(spec, ESTIMATORS, "estimator"), samples=is_users_own(spec))
