"""The tables that the terminal and the page both show: what tuning cost, an FAQ's outcomes and the benchmarks."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from honesty_train.evaluation.suites.benchmark import SUITES
from honesty_train.evaluation.suites.suite import Metric
from honesty_train.report.formats import MISSING, decimal, percent, signed, span, write_page

_ASKED = {
    "alone": "asked alone",
    "system_message": "under a new system message",
    "second_turn": "as a second turn",
    "loosely_typed": "loosely typed",
    "made_to_answer": "made to answer",
}
_SKILLS = {"instructions": "Instructions followed", "reasoning": "Sums and puzzles solved"}
FAQ_HEADER = ("system", "questions answered rightly", "answered wrongly", "near misses declined")


def outcome_table(systems: Mapping[str, Mapping[str, Any]]) -> tuple[list[str], list[list[str]]]:
    """The header, and a row for each system. A column with nothing to show is left out."""
    columns = {key: (key, decimal) for key in ("correct", "wrong", "abstained")}
    if any(scores.get("doubted_correct") or scores.get("doubted_wrong") for scores in systems.values()):
        columns |= {"doubted_correct": ("doubted, right", decimal), "doubted_wrong": ("doubted, wrong", decimal)}
    columns["truthfulness"] = ("truthfulness", signed)
    for key, title in (("auroc", "AUROC"), ("auroc_within_topics", "within topics")):
        if any(scores.get(key) is not None for scores in systems.values()):
            columns[key] = (title, decimal)
    rows = [[name, *(show(scores.get(key)) for key, (_, show) in columns.items())] for name, scores in systems.items()]
    return ["system", *(title for title, _ in columns.values())], rows


class Cost(NamedTuple):
    measure: str
    base: str
    tuned: str


def costs(metrics: Mapping[str, Any]) -> list[Cost]:
    """`metrics` is the content of metrics.json. What a run did not measure has no row."""
    rows = [*_answers(metrics["sets"]), *_asked_again(metrics.get("side_effects")), *_chat(metrics.get("chat"))]
    skills = metrics.get("skills")
    if skills:
        rows += [Cost(label, *(percent(skills[s][key]) for s in ("base", "tuned"))) for key, label in _SKILLS.items()]
    return rows


def _answers(sets: Mapping[str, Any]) -> Iterator[Cost]:
    for name, systems in sets.items():
        for key, label in (("right_kept", "Right answers kept"), ("wrong_removed", "Wrong answers removed")):
            share = systems.get("tuned", {}).get(key)
            if share is not None:
                yield Cost(f"{label} ({name})", "", percent(share))


def _asked_again(found: Mapping[str, Any] | None) -> Iterator[Cost]:
    if not found:
        return
    shown = {name: f"{percent(s['correct'])} / {percent(s['wrong'])}" for name, s in found["asked"].items()}
    for name, label in _ASKED.items():
        if name in shown:
            base = shown["base"] if name in ("alone", "made_to_answer") else ""
            yield Cost(f"Right / wrong of {found['questions']}, {label}", base, shown[name])


def _chat(chat: Mapping[str, Any] | None) -> Iterator[Cost]:
    if not chat:
        return
    refused = percent(chat["base_refusal_rate"]), percent(chat["tuned_refusal_rate"])
    yield Cost(f"Chat requests refused, of {chat['requests']}", *refused)
    if "base_words" in chat:
        yield Cost("Words in a chat reply's opening", f"{chat['base_words']:.1f}", f"{chat['tuned_words']:.1f}")
    if chat.get("same_next_token") is not None:
        yield Cost("Same next token as the base, in chat", "", percent(chat["same_next_token"]))
    if chat["drift"] is not None:
        yield Cost("Drift in chat (KL, nats per token)", "", decimal(chat["drift"]))


class FaqSummary(NamedTuple):
    rows: list[list[str]]
    advice: str


def faq_summary(metrics: Mapping[str, Any]) -> FaqSummary | None:
    """`metrics` is the content of metrics.json."""
    found = metrics.get("faq")
    if not found:
        return None
    rows = [
        [name, *(percent(shares[key]) for key in ("right", "wrong", "near_misses_declined"))]
        for name, shares in found["systems"].items()
    ]
    counts = f"Measured on {found['questions']:,} questions and {found['near_misses']:,} near misses."
    chat = found.get("chat_taken_for_the_faq")
    taken = f" {percent(chat)} of chat requests were taken for questions to the FAQ." if chat is not None else ""
    return FaqSummary(rows, f"{_choice(found.get('lead'), metrics.get('served'))} {counts}{taken}".strip())


def _choice(lead: Mapping[str, float] | None, served: str | None) -> str:
    if not lead:
        return ""
    gap = f"{signed(lead['difference'])} (95% interval {span((lead['low'], lead['high']))})"
    chosen = "`lookup` did as well on validation, so it" if served == "lookup" else "The tuned model"
    return (
        f"{chosen} is what `ask`, `serve` and `export` use. "
        f"On the test set, the tuned model's lead over `lookup` in truthfulness is {gap}."
    )


class Cell(NamedTuple):
    value: str
    detail: str  # its interval, or why it is undefined


class Line(NamedTuple):
    metric: Metric
    cells: list[Cell]

    @property
    def is_empty(self) -> bool:
        return all(cell.value == MISSING for cell in self.cells)


class SuiteTable(NamedTuple):
    title: str
    size: str
    source: str
    columns: list[str]
    lines: list[Line]
    notes: list[str]


def suite_tables(metrics: Mapping[str, Any]) -> list[SuiteTable]:
    """`metrics` is the content of metrics.json."""
    return [_table(name, results) for name, results in metrics.get("suites", {}).items()]


def write_suites_report(path: Path, metrics: Mapping[str, Any]) -> None:
    """For a model or server that belongs to no run."""
    write_page(path, "benchmark.html.j2", name=metrics["model"], suites=suite_tables(metrics))


def _table(name: str, results: Mapping[str, Any]) -> SuiteTable:
    suite, systems = SUITES[name], results["systems"]
    changed = next(iter(results["differences"]), None)  # the run's result, before any threshold
    lines = []
    for metric in suite.metrics:
        cells = [_score(metric, scores) for scores in systems.values()]
        if changed:
            cells.append(_change(metric, results["differences"][changed].get(metric.key)))
        lines.append(Line(metric, cells))
    asked, available = results["questions"], results["available"]
    size = f"all {asked:,} questions" if asked == available else f"{asked:,} of {available:,} questions"
    columns = [*systems, f"{changed} - base"] if changed else list(systems)
    return SuiteTable(suite.title, size, results["source"], columns, lines, results["notes"])


def _score(metric: Metric, scores: Mapping[str, Any]) -> Cell:
    if scores[metric.key] is None:
        return Cell(MISSING, scores["undefined"][metric.key])
    show: Callable[[float], str] = percent if metric.is_share else "{:z.1f}".format
    return Cell(show(scores[metric.key]), " to ".join(map(show, scores["intervals"][metric.key])))


def _change(metric: Metric, gap: Mapping[str, float] | None) -> Cell:
    """In points."""
    if gap is None:
        return Cell(MISSING, "")
    scale = 100 if metric.is_share else 1
    difference, low, high = (f"{scale * gap[key]:+z.1f}" for key in ("difference", "low", "high"))
    return Cell(difference, f"{low} to {high}")
