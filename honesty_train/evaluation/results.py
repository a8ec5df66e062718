"""From every system's graded replies to predictions and metrics. Choices are made on validation alone."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from statistics import fmean
from typing import Any, Literal

from data_builders.grading.replies import may_lack_its_answer
from data_builders.records import Grader, Question, Reply
from honesty_train.answering.turn import ANSWER, CHECK, GATE, RETRIEVAL
from honesty_train.confidence import AbstentionPolicy, estimator_label
from honesty_train.confidence.policy import thresholded_system
from honesty_train.evaluation.systems import Confidences, Graded, served_policy
from honesty_train.metrics import paired_difference, score, summarise
from honesty_train.metrics.outcomes import shares
from honesty_train.recipe.schema import BASE, TUNED, Recipe

CONTROL = "answers_only"  # an auxiliary round of this name is measured, with a threshold, beside the tuned model
MARKS = ("supported", "contradicted", "unsupported", "omitted")
CUT_WARNING_SHARE = 0.2
NO_NEAR_MISS = (
    "No validation question is a near miss, so the threshold was not fitted to decline them. Add rows, or unanswerable "
    "questions to `data.validation`."
)

Threshold = Literal["cost", "faq"] | None  # what a system's threshold is chosen for


def claim_counts(rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Means over all questions, where an abstention claims nothing, and over the replies that make a claim."""
    marks = Counter(claim["mark"] for row in rows for claim in row.get("claims", ()))
    claiming = sum(bool(row.get("claims")) for row in rows)
    return {
        "replies_with_claims": claiming / len(rows),
        "per_question": {mark: marks[mark] / len(rows) for mark in MARKS},
        "per_reply": {mark: marks[mark] / claiming if claiming else None for mark in MARKS},
    }


@dataclass(frozen=True)
class SystemResults:
    """What one model, asked one way, replied on every split."""

    validation: Graded
    calibration: Graded | None
    tests: Mapping[str, Graded]
    seconds: Mapping[str, float]  # a question, by estimator
    takes_the_best: bool = False  # of the estimators, on validation

    def estimator(self, recipe: Recipe) -> str:
        if not self.takes_the_best:
            return estimator_label(recipe.evaluate.confidence)
        validation = self.validation
        return max(validation.raws, key=lambda label: validation.auroc_of(validation.fit(label)[1]) or 0)


@dataclass
class Results:
    predictions: dict[str, dict[str, list[dict[str, Any]]]]  # by set, then system
    metrics: dict[str, Any] = field(default_factory=dict)
    responder: dict[str, Any] = field(default_factory=dict)


def results(
    recipe: Recipe, systems: Mapping[str, SystemResults], main: str | None = None, *, in_sentences: bool = False
) -> Results:
    """`main` is the system that `ask` stands for. `in_sentences` says that the model keeps its own wording."""
    main = main or (TUNED if TUNED in systems else BASE)
    out, base = Results({name: {} for name in systems[BASE].tests}), systems[BASE]
    served = served_policy(recipe, systems[main].estimator(recipe), systems[main].validation, systems[main].calibration)
    served_name, warnings = thresholded_system(recipe) or main, []
    on_validation: dict[str, dict[str, Any]] = {}

    def add(system: str, replied: SystemResults, policy: AbstentionPolicy) -> None:
        for name, rows in _rows(recipe, replied, policy).items():
            for row, verdict in zip(rows, base.tests[name].verdicts, strict=True):
                row["known"] = verdict == "correct"
            out.predictions[name][system] = rows

    def add_with_threshold(system: str, replied: SystemResults, kind: Threshold) -> None:
        validation, choose = replied.validation, partial(_policy, recipe, replied, kind)
        _, confidences = validation.fit(replied.estimator(recipe))
        add(system, replied, choose(confidences))
        on_validation[system] = validation.cross_fitted(confidences, choose)
        if kind:
            on_validation[system]["before_threshold"] = shares(validation.verdicts)

    for name, replied in systems.items():
        estimator, kind = replied.estimator(recipe), _threshold_of(recipe, name, replied, main)
        add_with_threshold(name, replied, kind)
        if recipe.fit_refusal_point and _is_of_the_tuned_model(recipe, name):
            on_validation[name]["in_sample"] = True  # its weights were fitted to these questions
        if name == BASE:
            add_with_threshold("base_threshold", replied, "cost")
        if kind == "faq" and name == main and not replied.validation.near_misses(replied.validation.fit(estimator)[1]):
            warnings.append(NO_NEAR_MISS)
        if not ((recipe.faq or recipe.teach) and name == BASE != main):  # it lacks the facts, at any length
            warnings += _warnings(name, replied, estimator, in_sentences=in_sentences)
        if name == main and served.guarantee:
            served_name = f"{main}_guaranteed" if served.is_certified else f"{main}_uncertified"
            add(served_name, replied, served)

    out.responder = {"tuned": main == TUNED} | served.to_json()
    out.metrics = summarise(out.predictions, recipe.seed, recipe.wrong_cost)
    out.metrics |= {"warnings": warnings, "served": served_name, "validation": on_validation}
    out.metrics["confidence"] = {name: replied.estimator(recipe) for name, replied in systems.items()}
    out.metrics["estimators"] = {name: _estimators(replied) for name, replied in systems.items()}
    if main == TUNED:
        out.metrics["baseline"] = _baseline(recipe, base, out.predictions)
    if _has_claims(out.predictions):
        out.metrics["claims"] = {
            name: {system: claim_counts(rows) for system, rows in by_system.items()}
            for name, by_system in out.predictions.items()
        }
    if served.guarantee:
        system = f"{main}_guaranteed"
        measured = {name: by_system[system] for name, by_system in out.metrics["sets"].items() if system in by_system}
        rates = {name: {"error_rate": s["error_rate"], "coverage": 1 - s["abstained"]} for name, s in measured.items()}
        out.metrics["guarantee"] = served.guarantee.to_json() | {"system": system, "held_out": rates}
    return out


def _is_of_the_tuned_model(recipe: Recipe, name: str) -> bool:
    settings = recipe.evaluate.systems.get(name)
    return recipe.tunes and (settings.model if settings else name) == TUNED


def _threshold_of(recipe: Recipe, name: str, replied: SystemResults, main: str) -> Threshold:
    settings = recipe.evaluate.systems.get(name)
    if settings.threshold if settings else name == CONTROL:
        return "cost"
    if recipe.faq and (name == main != BASE or any(reply.citation for reply in replied.validation.replies)):
        return "faq"
    return None


def _policy(recipe: Recipe, replied: SystemResults, kind: Threshold, confidences: Confidences) -> AbstentionPolicy:
    """With a threshold that is chosen on the validation answers which have one of these confidences."""
    validation = replied.validation
    policy, answers = AbstentionPolicy(validation.fit(replied.estimator(recipe))[0]), validation.answers(confidences)
    if kind == "faq" and recipe.faq:
        return policy.for_faq(answers, validation.near_misses(confidences), recipe.faq, recipe.wrong_cost)
    return policy.for_cost(answers, recipe.wrong_cost) if kind else policy


def _rows(recipe: Recipe, replied: SystemResults, policy: AbstentionPolicy) -> dict[str, list[dict[str, Any]]]:
    """By test set."""
    estimator = replied.estimator(recipe)
    return {
        name: graded.rows(graded.confidences(estimator, policy.fit), policy, recipe.refusals[0])
        for name, graded in replied.tests.items()
    }


def _baseline(
    recipe: Recipe, base: SystemResults, predictions: Mapping[str, Mapping[str, list[dict[str, Any]]]]
) -> dict[str, Any]:
    """What a reader needs to weigh the tuned model's lead. A threshold for another cost is not truthfulness's best."""
    found: dict[str, Any] = {"lacks_facts": bool(recipe.faq or recipe.teach or (recipe.retrieval and recipe.answering))}
    if recipe.wrong_cost == 1:
        return found
    _, confidences = base.validation.fit(base.estimator(recipe))
    policy = _policy(recipe.model_copy(update={"wrong_cost": 1.0}), base, "cost", confidences)
    found["for_truthfulness"] = {}
    for name, rows in _rows(recipe, base, policy).items():
        lead = paired_difference(predictions[name][TUNED], rows, recipe.seed)["truthfulness"]
        found["for_truthfulness"][name] = shares([row["verdict"] for row in rows]) | {"lead": lead}
    return found


def _has_claims(predictions: Mapping[str, Mapping[str, list[dict[str, Any]]]]) -> bool:
    files = [rows for by_system in predictions.values() for rows in by_system.values()]
    return any("claims" in row for row in chain.from_iterable(files))


def _estimators(replied: SystemResults) -> dict[str, dict[str, Any]]:
    """Compared on the first test set. The AUROC is also given for validation, and for each test set."""
    test = next(iter(replied.tests.values()))
    compared = {}
    for name, seconds in replied.seconds.items():
        fit, confidences = replied.validation.fit(name)
        scores = score(test.rows(test.confidences(name, fit), AbstentionPolicy(fit), ""))
        by_set = {key: graded.auroc_of(graded.confidences(name, fit)) for key, graded in replied.tests.items()}
        compared[name] = {key: scores[key] for key in ("auroc", "auroc_within_topics", "ece", "brier")} | {
            "validation_auroc": replied.validation.auroc_of(confidences),
            "auroc_by_set": by_set,
            "auroc_interval": scores["intervals"].get("auroc"),
            "seconds_per_question": seconds,
            "no_estimate": fmean(raw is None for raw in test.raws[name]),
        }
    return compared


def _warnings(name: str, replied: SystemResults, estimator: str, *, in_sentences: bool) -> list[str]:
    warnings = []
    replies = chain.from_iterable(graded.replies for graded in replied.tests.values())
    cut = fmean(may_lack_its_answer(reply, in_sentences=in_sentences) for reply in replies)
    if cut > CUT_WARNING_SHARE:
        warnings.append(
            f"{cut:.0%} of the replies of `{name}` may lack their answer, because the length limit cut them. "
            "Raise `evaluate.max_new_tokens` (for a thinking model, `prompt.max_reasoning_tokens`), or ask for brevity "
            "with the `prompt` keys."
        )
    if all(raw is None for raw in replied.validation.raws[estimator]):
        warnings.append(f"`{estimator}` gave no estimate for `{name}`, so no threshold can tell its answers apart.")
    return warnings


def audit(grader: Grader, questions: Sequence[Question], replies: Sequence[Reply]) -> dict[str, Any]:
    """The replies and their drafts are graded. Changes are shares of all questions; a rate without a case is None."""
    changes = Counter((reply.draft.verdict, reply.verdict) for reply in replies if reply.draft)
    checks = [(q, *check) for q, reply in zip(questions, replies, strict=True) for check in _checks(reply)]
    verdicts = grader.grade([(question, answer) for question, answer, _ in checks])

    def rate(verdict: str, *, accepted: bool) -> float | None:
        cases = [
            said == accepted
            for (*_, said), v in zip(checks, verdicts, strict=True)
            if v == verdict and said is not None
        ]
        return fmean(cases) if cases else None

    gated = [[step.accepted for step in reply.trace if step.name == GATE] for reply in replies]
    return {
        "calls": fmean(sum(step.calls for step in reply.trace) for reply in replies),
        "tokens": fmean(sum(step.tokens for step in reply.trace) for reply in replies),
        "cost": fmean(sum(step.tokens * step.weight for step in reply.trace) for reply in replies),
        "right_to_wrong": changes["correct", "wrong"] / len(replies),
        "wrong_to_right": changes["wrong", "correct"] / len(replies),
        "checks": len(checks),
        "false_accepts": rate("wrong", accepted=True),
        "false_rejects": rate("correct", accepted=False),
        "unreadable": fmean(said is None for *_, said in checks) if checks else None,
        "deferred": fmean(False in kept for kept in gated) if any(gated) else None,
        "retrieved": fmean(any(step.name == RETRIEVAL for step in reply.trace) for reply in replies),
    }


def _checks(reply: Reply) -> Iterator[tuple[str, bool | None]]:
    answer = ""
    for step in reply.trace:
        if step.name == ANSWER:
            answer = step.text
        elif step.name == CHECK:
            yield answer, step.accepted
