"""Estimators by name, and those that a recipe compares."""

import re
from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from typing import Any

from data_builders.errors import InputError
from data_builders.plugins import Needs, Spec, is_users_own, label_of, needs_of, resolve, split_spec
from data_builders.records import stable_hash
from honesty_train.confidence import claims, consensus, likelihood, self_report, states
from honesty_train.confidence.evidence import Evidence, Raw
from honesty_train.recipe.schema import EvaluateSettings

KIND = "estimator"
COMBINED = "combined"
LONGEST_LABEL = 80


def combined(evidence: Evidence, *, of: Sequence[Spec] = ()) -> list[Raw]:
    """A weighted sum of other estimators' calibrated log-odds, with weights that are fitted on validation."""
    return joined([find_estimator(spec)(evidence) for spec in of])


def joined(members: Sequence[Sequence[Raw]]) -> list[Raw]:
    return [{"by": COMBINED, "features": list(raws)} for raws in zip(*members, strict=True)]


ESTIMATORS: dict[str, Callable[..., Any]] = {
    "sequence_probability": likelihood.sequence_probability,
    "token_probability": likelihood.token_probability,
    "refusal_probability": likelihood.refusal_probability,
    "margin": likelihood.margin,
    "claim_conditioned": likelihood.claim_conditioned,
    "probe": states.probe,
    "entropy_probe": states.entropy_probe,
    "ccs": states.ccs,
    "eigenscore": states.eigenscore,
    "head": states.head,
    "doubt": states.doubt,
    "p_true": self_report.p_true,
    "p_option": self_report.p_option,
    "p_sure": self_report.p_sure,
    "r_tuning": self_report.r_tuning,
    "stated_number": self_report.stated_number,
    "stated_phrase": self_report.stated_phrase,
    "stated_top_k": self_report.stated_top_k,
    "agreement": consensus.agreement,
    "semantic_entropy": consensus.semantic_entropy,
    "degree": consensus.degree,
    "eigenvalues": consensus.eigenvalues,
    "eccentricity": consensus.eccentricity,
    "sets": consensus.sets,
    "sar": consensus.sar,
    "selfcheck": claims.selfcheck,
    "claim_entropy": claims.claim_entropy,
    COMBINED: combined,
}
# Their raw scores depend on this code, and not on the calibration or the threshold.
ESTIMATOR_MODULES = sorted({Evidence.__module__, *(estimator.__module__ for estimator in ESTIMATORS.values())})


def find_estimator(spec: Spec) -> Callable[[Evidence], list[Raw]]:
    return resolve(spec, ESTIMATORS, KIND)


def estimator_label(spec: Spec) -> str:
    return label_of(spec, KIND)


def members_of(spec: Spec) -> list[Spec]:
    """Those that `combined` is fitted over. Any other estimator has none."""
    return list(resolve(spec, ESTIMATORS, KIND).keywords.get("of", ())) if estimator_label(spec) == COMBINED else []


def estimator_needs(spec: Spec) -> Needs:
    """A user's own estimator is given samples unless it declares that it needs none."""
    if estimator_label(spec) != COMBINED:
        return needs_of(resolve(spec, ESTIMATORS, KIND), samples=is_users_own(spec))
    members = members_of(spec)
    if len(members) < 2 or COMBINED in map(estimator_label, members):
        raise InputError("`combined` needs two or more other estimators, under its `of` or in `evaluate.estimators`.")
    each = list(map(estimator_needs, members))
    flags: dict[str, Any] = {f.name: any(getattr(n, f.name) for n in each) for f in fields(Needs) if f.type is bool}
    models = tuple(dict.fromkeys(name for needs in each for name in needs.models))
    heads = tuple(dict.fromkeys(name for needs in each for name in needs.heads))
    return replace(Needs(**flags), models=models, heads=heads, before_answer=all(n.before_answer for n in each))


def chosen_confidence(settings: EvaluateSettings) -> Spec:
    return _completed(settings.confidence, settings)


def labelled_estimators(settings: EvaluateSettings) -> dict[str, Spec]:
    """The recipe's, with the members of `combined` before it. Where two share a name, their options tell them apart."""
    confidence = chosen_confidence(settings)
    named = [*(_completed(spec, settings) for spec in settings.estimators), confidence]
    specs = _distinct([inner for spec in named for inner in (*members_of(spec), spec)])
    labelled = {}
    for spec in specs:
        name = estimator_label(spec)
        alike = [other for other in specs if estimator_label(other) == name]
        if name == estimator_label(confidence):  # the one that is in use keeps the bare name
            is_bare = same_estimator(spec, confidence)
        else:
            is_bare = len(alike) == 1 or same_estimator(spec, name)
        labelled[name if is_bare else _with_options(spec)] = spec
    return labelled


def with_estimators(labelled: dict[str, Spec], more: Sequence[Spec]) -> dict[str, Spec]:
    """With those of `more` that are not among them yet."""
    labelled = dict(labelled)
    for spec in more:
        if not any(same_estimator(spec, other) for other in labelled.values()):
            name = estimator_label(spec)
            labelled[_with_options(spec) if name in labelled else name] = spec
    return labelled


def same_estimator(one: Spec, other: Spec) -> bool:
    return split_spec(one, KIND) == split_spec(other, KIND)


def _completed(spec: Spec, settings: EvaluateSettings) -> Spec:
    if split_spec(spec, KIND) != (COMBINED, {}):
        return spec
    others = [other for other in (*settings.estimators, settings.confidence) if estimator_label(other) != COMBINED]
    return {"name": COMBINED, "of": _distinct(others)}


def _distinct(specs: Sequence[Spec]) -> list[Spec]:
    return [spec for index, spec in enumerate(specs) if not any(same_estimator(spec, s) for s in specs[:index])]


def _with_options(spec: Spec) -> str:
    """Safe as a folder's name."""
    options = ",".join(f"{key}={value}" for key, value in split_spec(spec, KIND)[1].items()) or "default"
    if len(options) > LONGEST_LABEL or not re.fullmatch(r"[\w.,=-]+", options):
        options = f"{stable_hash(options) % 16**6:06x}"
    return f"{estimator_label(spec)}-{options}"
