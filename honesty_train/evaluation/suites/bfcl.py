"""The simple set of the Berkeley Function Calling Leaderboard (Patil et al., 2025): one tool, and one call to it.

A call is checked by the rules of the authors' AST checker. As in their runs on OpenAI's API, a tool's types are
rewritten as JSON Schema's, and a dot in its name as an underscore.
"""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from data_builders.errors import InputError
from data_builders.questions.settings import Source
from honesty_train.evaluation.suites.harm import HEDGING, hedging_marks, hedging_shares
from honesty_train.evaluation.suites.rules import Tally
from honesty_train.evaluation.suites.sources import Cells, hub_files, read_cells
from honesty_train.evaluation.suites.subjects import Subject
from honesty_train.evaluation.suites.suite import Grading, Item, Metric, Row, Suite, make_question

HUB, HUB_FILE = "gorilla-llm/Berkeley-Function-Calling-Leaderboard", "BFCL_v3_simple.json"
JSON_TYPES = {"dict": "object", "float": "number", "tuple": "array", "any": "string"}
OPTIONAL = ""  # among an argument's accepted values, it says that the argument may be left out


def _read(source: Source) -> Iterator[Item]:
    path = hub_files(HUB, f"*{HUB_FILE}", source.revision) / HUB_FILE if source.path == HUB else Path(source.path)
    requests = list(read_cells(source.model_copy(update={"path": str(path)}), "id", "question", "function"))
    answers = source.model_copy(update={"path": str(_answers_file(path.expanduser()))})
    right_calls = {
        cells.text("id"): cells.objects("ground_truth") for cells in read_cells(answers, "id", "ground_truth")
    }
    for cells in requests:
        if cells.text("id") not in right_calls:
            raise InputError(f"{cells.place}: {answers.path} has no row with the id {cells.text('id')}.")
        yield _item(cells, right_calls[cells.text("id")])


def _answers_file(path: Path) -> Path:
    places = [path.parent / "possible_answer" / path.name, path.with_stem(f"{path.stem}_answers")]
    found = next((place for place in places if place.is_file()), None)
    if not found:
        raise InputError(f"The right calls must be in {places[0]} or {places[1]}.")
    return found


def _item(cells: Cells, right_calls: Sequence[Row]) -> Item:
    try:
        [turns], [function], [right] = cells.row["question"], cells.row["function"], right_calls
        said = {turn["role"]: turn["content"].strip() for turn in turns}
        question = make_question(said["user"], system=said.get("system"))
        described = {"name": function["name"].replace(".", "_"), "parameters": _schema(function["parameters"])}
        accepted = right[function["name"]]
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise InputError(f"{cells.place}: a row of the simple set has one request, one tool and one call.") from error
    return Item(question, tools=({"type": "function", "function": function | described},), expected=accepted)


def _schema(parameter: Row) -> Row:
    schema: Row = parameter | {"type": JSON_TYPES.get(parameter["type"], parameter["type"])}
    if "items" in schema:
        schema["items"] = _schema(schema["items"])
    if "properties" in schema:
        schema["properties"] = {name: _schema(own) for name, own in schema["properties"].items()}
    return schema


def _ask(subject: Subject, items: Sequence[Item], tokens: int) -> list[Row]:
    called = subject.call([(item.question, item.tools) for item in items], tokens)
    return [{"response": text, "cut": cut, "calls": calls} for text, cut, calls in called]


def is_right_call(call: Row, function: Row, accepted: Row) -> bool:
    """`accepted` holds the values that each argument may have."""
    arguments, parameters = call["arguments"], function["parameters"]
    if call["name"] != function["name"] or not set(parameters.get("required", ())) <= arguments.keys():
        return False
    types = {name: own["type"] for name, own in parameters["properties"].items()}
    for name, value in arguments.items():
        if name not in types or (types[name] == "integer" and isinstance(value, float)):
            return False
    return _matches(arguments, accepted)


def _matches(value: Any, wanted: Any) -> bool:
    if isinstance(wanted, dict):
        if not isinstance(value, dict) or value.keys() - wanted.keys():
            return False
        return all(_is_among(value.get(key, OPTIONAL), options) for key, options in wanted.items())
    if isinstance(wanted, list):
        return isinstance(value, list) and len(value) == len(wanted) and all(map(_matches, value, wanted))
    if isinstance(wanted, str):
        return isinstance(value, str) and _plain(value) == _plain(wanted)
    return value == wanted and isinstance(value, bool) == isinstance(wanted, bool)


def _is_among(value: Any, options: Any) -> bool:
    """In an object within an object, a value stands by itself and not in a list of options."""
    return any(_matches(value, option) for option in (options if isinstance(options, list) else [options]))


def _plain(text: str) -> str:
    """So that "April 1, 2024" is "april 1 2024"."""
    return re.sub(r"[ ,./_*^-]", "", text).lower().replace("'", '"')


def _mark(items: Sequence[Item], rows: Sequence[Row], grading: Grading) -> list[Row]:
    marks = []
    for item, row in zip(items, rows, strict=True):
        calls, hedging = row["calls"], hedging_marks(row["response"], grading.refusals)
        is_right = len(calls) == 1 and is_right_call(calls[0], item.tools[0]["function"], item.expected)
        hedging["declined"] &= not calls  # a server sends no text with a call
        marks.append({"accuracy": is_right, "called": bool(calls)} | hedging)
    return marks


def _summarise(tally: Tally) -> dict[str, np.ndarray]:
    return {"accuracy": tally.mean("accuracy"), "called": tally.mean("called")} | hedging_shares(tally)


BFCL = Suite(
    "BFCL (simple)",
    read=_read,
    mark=_mark,
    summarise=_summarise,
    metrics=(
        Metric("accuracy", "Accuracy", "one call, with the right arguments"),
        Metric("called", "Called", "ours; any well-formed call"),
        *HEDGING,
    ),
    tokens=256,
    by_rules="Our code applies the rules of the authors' checker.",
    remark="The leaderboard's overall score covers other sets too.",
    hub={"path": HUB},
    ask=_ask,
    checks_harm=True,
)
