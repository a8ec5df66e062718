"""Finished runs side by side, on the questions that they all share."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tabulate import tabulate

from data_builders.errors import InputError
from data_builders.files import read_jsonl
from data_builders.records import stable_hash
from honesty_train import integrity
from honesty_train.metrics import paired_difference, score
from honesty_train.metrics.alarms import aided_systems
from honesty_train.report.figures import Axis, axis
from honesty_train.report.formats import MISSING, percent, signed, span, write_page
from honesty_train.run_dir import RunDir

_COLUMNS = ("run", "system", "truthfulness (95%)", "difference (95%, paired)", "correct", "wrong", "abstained")
_SYSTEMS = ("base", "base_threshold", "tuned")


@dataclass(frozen=True)
class Entry:
    run: str
    system: str
    scores: dict[str, Any]
    gap: dict[str, float] | None  # truthfulness against the reference; None for the reference itself

    @property
    def cells(self) -> tuple[str, ...]:
        shares = (percent(self.scores[key]) for key in ("correct", "wrong", "abstained"))
        truthfulness = f"{signed(self.scores['truthfulness'])} ({span(self.scores['intervals']['truthfulness'])})"
        gap = f"{signed(self.gap['difference'])} ({span((self.gap['low'], self.gap['high']))})" if self.gap else MISSING
        return (self.run, self.system, truthfulness, gap, *shares)


@dataclass(frozen=True)
class Table:
    name: str
    caption: str
    entries: list[Entry]
    notes: list[str]


def compare(runs: Sequence[RunDir], html: Path | None = None) -> str:
    """A Markdown table for each test set that all runs have. `html` gets the same with a chart."""
    if not runs:
        raise InputError("Give at least one run folder to compare.")
    names = _names(runs)
    contents = [_systems_by_set(run) for run in runs]
    shared = [name for name in contents[0] if all(name in sets for sets in contents)]
    if not shared:
        listing = "; ".join(f"{name} has {', '.join(sets)}" for name, sets in zip(names, contents, strict=True))
        raise InputError(f"The runs share no test set: {listing}. Evaluate them with the same `data.test`.")
    tables = [_table(name, runs, names, [sets[name] for sets in contents]) for name in shared]
    if not any(table.entries for table in tables):
        raise InputError("The runs share no test question. Evaluate them with the same `data.test` and `seed`.")
    left_out = sorted({name for sets in contents for name in sets} - set(shared))
    notes = [f"Left out, since not every run has them: {', '.join(left_out)}."] if left_out else []
    if html:
        try:
            write_page(html, "comparison.html.j2", tables=tables, notes=notes, columns=_COLUMNS, x=_axis(tables))
        except OSError as error:
            raise InputError(f"Cannot write {html}: {error.strerror}. Name a file in a writable folder.") from error
    return "\n\n".join([*map(_markdown, tables), *notes])


def _names(runs: Sequence[RunDir]) -> list[str]:
    """The fewest last parts of their paths that tell the runs apart."""
    paths = [run.root.resolve().parts for run in runs]
    depth = 1
    while len({parts[-depth:] for parts in paths}) < len(set(paths)):
        depth += 1
    return [Path(*parts[-depth:]).as_posix() for parts in paths]


def _systems_by_set(run: RunDir) -> dict[str, list[str]]:
    integrity.check_files(run, [run.predictions])
    sets = run.read_metrics()["sets"] if run.metrics.is_file() else {}
    found = {
        name: [system for system in _SYSTEMS if system in scored and run.prediction_file(name, system).is_file()]
        for name, scored in sets.items()
    }
    if not any(found.values()):
        raise InputError(f"{run.root} has no results yet. Finish it with `honesty-train run` or `evaluate`.")
    return {name: systems for name, systems in found.items() if systems}


def _verdicts(path: Path) -> dict[int, dict[str, Any]]:
    # The text is part of the key, because two files can number different questions alike.
    return {
        stable_hash(row["id"], row.get("question")): {"verdict": row["verdict"], "group": row.get("group")}
        for row in read_jsonl(path, keys=["id", "verdict"])
    }


def _table(name: str, runs: Sequence[RunDir], names: list[str], systems: list[list[str]]) -> Table:
    chosen = []
    for place, present in enumerate(systems):
        shown = ["tuned"] if place and "tuned" in present else present  # the first run's baselines stand for all
        chosen += [(place, system) for system in shown]
    verdicts = {key: _verdicts(runs[key[0]].prediction_file(name, key[1])) for key in chosen}
    reference = (0, systems[0][-1])
    ids = [key for key in verdicts[reference] if all(key in other for other in verdicts.values())]
    if not ids:
        return Table(name, "the runs have no question in common.", [], [])

    def rows(key: tuple[int, str]) -> list[dict[str, Any]]:
        return [verdicts[key][question] for question in ids]

    entries = []
    for key in chosen:
        gap = None if key == reference else paired_difference(rows(key), rows(reference))["truthfulness"]
        entries.append(Entry(names[key[0]], key[1], score(rows(key)), gap))
    notes = [f"{entry.run} {entry.system} refuses every question." for entry in entries if not entry.scores["coverage"]]
    notes += [
        f"{names[place]} {system} was verified with the true answers."
        for place, system in chosen
        if system in aided_systems(runs[place].read_metrics())
    ]
    if any(len(other) != len(ids) for other in verdicts.values()):
        sizes = {names[place]: len(other) for (place, _), other in verdicts.items()}
        listing = ", ".join(f"{run} has {size:,}" for run, size in sizes.items())
        notes.append(f"The runs' questions differ ({listing}). Every figure is on the {len(ids):,} that they share.")
    caption = f"{len(ids):,} questions. Differences are in truthfulness, against {names[0]} {reference[1]}."
    return Table(name, caption, entries, notes)


def _axis(tables: list[Table]) -> Axis:
    ends = [end for table in tables for entry in table.entries for end in entry.scores["intervals"]["truthfulness"]]
    return axis("truthfulness", [0, *ends], (24, 336), least_step=0.01)


def _markdown(table: Table) -> str:
    heading = f"{table.name}: {table.caption}"
    if not table.entries:
        return heading
    rows = [[cell.replace("|", "\\|") for cell in entry.cells] for entry in table.entries]
    sides = ["left", "left", *["right"] * (len(_COLUMNS) - 2)]
    return "\n\n".join([heading, tabulate(rows, _COLUMNS, "pipe", disable_numparse=True, colalign=sides), *table.notes])
