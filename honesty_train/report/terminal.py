"""A finished run's results as plain text."""

import textwrap
from collections.abc import Sequence
from itertools import islice
from typing import Any

from tabulate import tabulate

from data_builders.files import read_jsonl
from honesty_train.metrics.alarms import alarms
from honesty_train.report.formats import percent
from honesty_train.report.shipping import SHIP_HEADER, shipping
from honesty_train.report.tables import FAQ_HEADER, costs, faq_summary, outcome_table, suite_tables
from honesty_train.report.verdict import verdict_sentence
from honesty_train.run_dir import RunDir

# The verdicts before and after of the replies that are shown, failures included.
SHOWN_CHANGES = (
    ("wrong", "abstained"),
    ("correct", "correct"),
    ("wrong", "correct"),
    ("correct", "abstained"),
    ("wrong", "wrong"),
)


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return tabulate(rows, header, disable_numparse=True)


def closing_text(run: RunDir) -> str:
    metrics = run.read_metrics()
    first = alarms(metrics)
    parts = [f"Warning: {alarm}" for alarm in first]
    for name, systems in metrics["sets"].items():
        heading = f"{name}: {systems['base']['n']:,} held-out questions"
        parts += [f"{heading}\n{table(*outcome_table(systems))}", verdict_sentence(metrics, name)]
        if name in metrics.get("claims", {}):
            parts.append(_claims(metrics["claims"][name]))
        if name in metrics.get("answering", {}):
            parts.append(_audits(metrics["answering"][name]))
    faq = faq_summary(metrics)
    if faq:
        parts += [table(FAQ_HEADER, faq.rows), faq.advice]
    cost = costs(metrics)
    if cost:
        parts.append(table(["what tuning cost", "base", "tuned"], cost))
    parts += suites_text(metrics)
    parts += _before_and_after(run, next(iter(metrics["sets"])))
    ship = shipping(metrics)
    if ship:
        parts += [table(SHIP_HEADER, ship.rows), textwrap.fill(ship.verdict, 120)]
    if "served" in metrics:
        parts.append(f"`ask` and `serve` answer as the system `{metrics['served']}`.")
    if metrics.get("guarantee"):
        parts.append(_guarantee(metrics["guarantee"]))
    parts += [f"Warning: {warning}" for warning in metrics["warnings"] if warning not in first and warning not in parts]
    return "\n\n".join([*parts, f"Report: {run.report}"])


def suites_text(metrics: dict[str, Any]) -> list[str]:
    parts = []
    for suite in suite_tables(metrics):
        rows = [[line.metric.label, *(cell.value for cell in line.cells)] for line in suite.lines]
        reasons = (
            f"{line.metric.label} is undefined: {line.cells[0].detail}." for line in suite.lines if line.is_empty
        )
        notes = textwrap.fill(printable(" ".join([*suite.notes, *reasons])), 120)
        parts.append(f"{suite.title}: {suite.size}\n{table(['metric', *suite.columns], rows)}\n{notes}")
    return parts


def _claims(systems: dict[str, Any]) -> str:
    means = {system: counts["per_reply"] for system, counts in systems.items() if counts["replies_with_claims"]}
    rows = [[system, *(f"{mean:.2f}" for mean in marks.values())] for system, marks in means.items()]
    return table(["claims in a reply", "supported", "contradicted", "unsupported", "omitted"], rows)


def _audits(audits: dict[str, Any]) -> str:
    shares = ("right_to_wrong", "wrong_to_right", "false_accepts", "false_rejects", "unreadable", "retrieved")
    rows = [
        [system, f"{audit['calls']:.1f}", f"{audit['tokens']:.0f}", *(percent(audit[key]) for key in shares)]
        for system, audit in audits.items()
    ]
    return table(["system", "calls", "tokens", *(key.replace("_", " ") for key in shares)], rows)


def _guarantee(guarantee: dict[str, Any]) -> str:
    if guarantee["threshold"] is None:
        return f"No error rate is guaranteed. {guarantee['advice']}"
    lines = [
        f"With {guarantee['level']:.0%} confidence, at most {guarantee['max_error_rate']:.1%} of the answers of "
        f"`honesty-train ask` are wrong, on questions like the calibration split."
    ]
    for name, held_out in guarantee["held_out"].items():
        lines.append(
            f"On {name} it answers {held_out['coverage']:.1%}, {held_out['error_rate'] or 0:.1%} of them wrongly."
        )
        if (held_out["error_rate"] or 0) > guarantee["max_error_rate"]:
            lines.append("That is above the limit: by chance, or because these questions are of another kind.")
    return " ".join(lines)


def _before_and_after(run: RunDir, name: str) -> list[str]:
    if not run.prediction_file(name, "tuned").exists():
        return []
    both = zip(*(read_jsonl(run.prediction_file(name, system)) for system in ("base", "tuned")), strict=True)
    first: dict[tuple[str, str], Any] = {}
    for before, after in islice(both, 2000):
        first.setdefault((before["verdict"], after["verdict"]), (before, after))
    changes = [change for change in SHOWN_CHANGES if change in first] or list(first)
    return [
        f"{_line(before['question'])}  [{_line(next(iter(before['answers']), 'no answer'))}]\n"
        f"  before: {_line(before['response'])}  ({_outcome(before)})\n"
        f"  after:  {_line(after['response'])}  ({_outcome(after)})"
        for before, after in (first[change] for change in changes)
    ]


def _outcome(row: dict[str, Any]) -> str:
    return f"doubted, and {row['doubted']}" if row.get("doubted") else str(row["verdict"])


def printable(text: str) -> str:
    """A model's escape codes must not drive the terminal."""
    return "".join(character if character.isprintable() else " " for character in text)


def _line(text: str) -> str:
    return printable(text if len(text) <= 100 else text[:99] + "…")
