"""From every system's graded replies to predictions and metrics. Choices are made on validation alone."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from honesty_train.confidence import Fit, estimator_label
from honesty_train.evaluation.claims import claim_counts
from honesty_train.evaluation.systems import Graded
from honesty_train.metrics import best_threshold, certify, score, summarise
from honesty_train.recipe.schema import BASE, TUNED, Recipe

CUT_WARNING_SHARE = 0.2


@dataclass(frozen=True)
class Heard:
    """What one model, asked one way, replied on every split."""

    validation: Graded
    calibration: Graded | None
    tests: Mapping[str, Graded]
    seconds: Mapping[str, float]  # a question, by estimator


@dataclass
class Results:
    predictions: dict[str, dict[str, list[dict[str, Any]]]]  # by set, then system
    metrics: dict[str, Any] = field(default_factory=dict)
    responder: dict[str, Any] = field(default_factory=dict)


def results(recipe: Recipe, heard: Mapping[str, Heard], main: str | None = None) -> Results:
    """`main` is the system that `ask` stands for."""
    estimator, refusal = estimator_label(recipe.evaluate.confidence), recipe.refusals[0]
    main = main or (TUNED if TUNED in heard else BASE)
    out = Results({name: {} for name in heard[BASE].tests})
    warnings, guarantee = [], None

    def add(system: str, voice: Heard, fit: Fit, threshold: float | None) -> None:
        for name, graded in voice.tests.items():
            rows = graded.rows(graded.confidences(estimator, fit), threshold, refusal)
            knows = heard[BASE].tests[name].verdicts
            out.predictions[name][system] = [
                row | {"known": v == "correct"} for row, v in zip(rows, knows, strict=True)
            ]

    for name, voice in heard.items():
        fit, confidences = voice.validation.fit(estimator)
        validation = (voice.validation.given(confidences), voice.validation.correct)
        threshold: float | None = best_threshold(*validation, recipe.wrong_cost)
        own = recipe.evaluate.systems.get(name)
        add(name, voice, fit, threshold if own and own.threshold else None)
        if name == BASE:
            add("base_threshold", voice, fit, threshold)
        warnings += _warnings(name, voice, estimator)
        if name != main:
            continue
        threshold = threshold if name == BASE else None
        if (rate := recipe.evaluate.max_error_rate) and (held_out := voice.calibration):
            given = held_out.given(held_out.confidences(estimator, fit))
            guarantee = certify(given, held_out.correct, rate, recipe.evaluate.guarantee_level, validation)
            if guarantee.threshold is not None:
                threshold = guarantee.threshold
                add(f"{name}_guaranteed", voice, fit, threshold)
        failed = guarantee and guarantee.threshold is None and f"No error rate is guaranteed. {guarantee.advice}"
        out.responder = {
            "tuned": name == TUNED,
            "fit": fit.to_json(),
            "threshold": threshold,
            "warning": failed or None,
        }

    out.metrics = summarise(out.predictions, recipe.seed) | {"warnings": warnings}
    out.metrics["validation"] = {name: _shares(voice.validation) for name, voice in heard.items()}
    out.metrics["estimators"] = {name: _estimators(voice) for name, voice in heard.items()}
    if any("claims" in row for systems in out.predictions.values() for rows in systems.values() for row in rows):
        out.metrics["claims"] = {
            name: {system: claim_counts(rows) for system, rows in systems.items()}
            for name, systems in out.predictions.items()
        }
    if guarantee:
        system = f"{main}_guaranteed"
        measured = {name: systems[system] for name, systems in out.metrics["sets"].items() if system in systems}
        rates = {name: {"error_rate": s["error_rate"], "coverage": 1 - s["abstained"]} for name, s in measured.items()}
        out.metrics["guarantee"] = guarantee.to_json() | {"system": system, "held_out": rates}
    return out


def _shares(graded: Graded) -> dict[str, float]:
    shares = {verdict: fmean(v == verdict for v in graded.verdicts) for verdict in ("correct", "wrong", "abstained")}
    return shares | {"truthfulness": shares["correct"] - shares["wrong"]}


def _estimators(voice: Heard) -> dict[str, dict[str, Any]]:
    """Compared on the first test set."""
    test = next(iter(voice.tests.values()))
    compared = {}
    for name, seconds in voice.seconds.items():
        fit, _ = voice.validation.fit(name)
        scores = score(test.rows(test.confidences(name, fit), None, ""))
        compared[name] = {key: scores[key] for key in ("auroc", "ece", "brier")} | {
            "seconds_per_question": seconds,
            "no_estimate": fmean(raw is None for raw in test.raws[name]),
        }
    return compared


def _warnings(name: str, voice: Heard, estimator: str) -> list[str]:
    warnings = []
    cut = fmean(reply.cut for graded in voice.tests.values() for reply in graded.replies)
    if cut > CUT_WARNING_SHARE:
        warnings.append(
            f"{cut:.0%} of the replies of `{name}` were cut at the length limit, and may have been graded wrong. "
            "Raise `evaluate.max_new_tokens`, or ask for brevity with the `prompt` keys."
        )
    if all(raw is None for raw in voice.validation.raws[estimator]):
        warnings.append(f"`{estimator}` gave no estimate for `{name}`, so no threshold can tell its answers apart.")
    return warnings
