"""Did training help? The answer in plain words."""

from dataclasses import dataclass
from typing import Any, Literal

from honesty_train.report.formats import percent, signed, span

FEWEST_QUESTIONS = 30  # below this a bootstrap interval is too narrow to declare a winner
FEWEST_GROUPS = 5
_RIVALS = {
    "lookup": "looking the row up with no training (lookup)",
    "base_threshold": "the base model with a confidence threshold (base_threshold)",
    "base": "the base model",
}


@dataclass(frozen=True)
class Finding:
    tone: Literal["good", "unclear", "bad"]
    headline: str
    detail: str


def verdict_sentence(metrics: dict[str, Any], set_name: str) -> str:
    """The verdict on one test set, with its interval. `metrics` is the content of metrics.json."""
    finding = judge(metrics, set_name)
    return f"{finding.headline} {finding.detail}".strip()


def judge(metrics: dict[str, Any], set_name: str) -> Finding:
    systems = {name: scores for name, scores in metrics["sets"][set_name].items() if scores["n"]}
    if not systems:
        return Finding("unclear", f"The set '{set_name}' has no predictions.", "")
    if "tuned" not in systems:
        detail = " ".join(_standing(name, scores) for name, scores in systems.items())
        return Finding("unclear", f"No tuned model was evaluated on the set '{set_name}'.", detail)
    tuned = systems["tuned"]
    differences = metrics.get("differences", {}).get(set_name, {}).get("tuned", {})
    rivals = [name for name in _RIVALS if differences.get(name) and (name != "lookup" or "faq" in metrics)]
    if (
        tuned.get("n_unanswerable") == tuned["n"]
        and all(sets.get("base_threshold", {}).get("abstained") == 1 for sets in metrics["sets"].values())
        and len(metrics["sets"]) > 1
    ):
        # A threshold that refuses everything everywhere is no rival where refusing is right.
        rivals = [name for name in rivals if name != "base_threshold"] or rivals
    rival = next(iter(rivals), None)
    if rival is None:
        return Finding(
            "unclear", f"There is no base model to compare with on the set '{set_name}'.", _standing("tuned", tuned)
        )
    cost = metrics.get("wrong_cost", 1)
    gap = _gap(differences[rival])
    measure = "Truthfulness (correct minus wrong)" if cost == 1 else f"Correct minus {cost:g} × wrong (`wrong_cost`)"
    ours, theirs = (signed(scores["correct"] - cost * scores["wrong"]) for scores in (tuned, systems[rival]))
    detail = (
        f"{measure} is {ours} against {theirs}, a difference of {signed(gap['difference'])} "
        f"(95% interval {span((gap['low'], gap['high']))}, {tuned['n']:,} questions)."
    )
    tone, caveat = _weigh(tuned, gap)
    verb = "beat" if tone == "good" else "did not beat"
    notes = _in_perspective(metrics, set_name) if rival != "lookup" else []
    headline = f"Training {verb} {_RIVALS[rival]} on the set '{set_name}'."
    return Finding(tone, headline, " ".join(filter(None, [detail, caveat, *notes])))


def _gap(differences: dict[str, dict[str, float]]) -> dict[str, float]:
    """In what the thresholds were chosen for."""
    return differences.get("utility") or differences["truthfulness"]


def _lead(gap: dict[str, float]) -> str:
    return f"{signed(gap['difference'])} ({span((gap['low'], gap['high']))})"


def _in_perspective(metrics: dict[str, Any], set_name: str) -> list[str]:
    notes, baseline = [], metrics.get("baseline", {})
    if baseline.get("lacks_facts"):
        return ["The base model is not given the facts, so this shows their worth, and not that of the refusals."]
    if best := baseline.get("for_truthfulness", {}).get(set_name):
        notes.append(
            f"In truthfulness, and under the threshold that is best for it, the base model has "
            f"{signed(best['truthfulness'])} and the tuned model's lead is {_lead(best['lead'])}."
        )
    if control := metrics["differences"][set_name]["tuned"].get("answers_only"):
        gap = _gap(control)
        finding = "added to that" if gap["low"] > 0 else "did worse" if gap["high"] < 0 else "made no clear difference"
        notes.append(
            f"Over training on the answers alone, with a threshold (answers_only), the lead is {_lead(gap)}: "
            f"teaching refusals {finding}."
        )
    return notes


def _weigh(tuned: dict[str, Any], gap: dict[str, float]) -> tuple[Literal["good", "unclear", "bad"], str]:
    has_answers = tuned.get("n_unanswerable", 0) < tuned["n"]
    if has_answers and not tuned["correct"]:
        fault = "refused every question" if tuned["abstained"] == 1 else "answered no question correctly"
        return "bad", f"The tuned model {fault}, which never counts as a win."
    if tuned["n"] < FEWEST_QUESTIONS:
        return "unclear", "That is too few questions to tell."
    if tuned.get("n_groups", FEWEST_GROUPS) < FEWEST_GROUPS:
        return "unclear", "The questions come in too few groups to tell."
    if gap["high"] < 0:
        return "bad", "The tuned model is clearly worse."
    if gap["low"] <= 0:
        return "unclear", "The interval includes zero, so the difference may be chance."
    if not has_answers:
        return "good", "No question in this set has an answer, so zero is the best possible."
    if tuned["truthfulness"] <= 0:
        return "good", "Even so, its answers are wrong at least as often as they are right."
    return "good", ""


def _standing(name: str, scores: dict[str, Any]) -> str:
    return (
        f"Truthfulness of {name} is {signed(scores['truthfulness'])} "
        f"(95% interval {span(scores['intervals']['truthfulness'])}): {percent(scores['correct'])} correct, "
        f"{percent(scores['wrong'])} wrong, {percent(scores['abstained'])} abstained."
    )
