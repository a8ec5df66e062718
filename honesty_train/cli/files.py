"""The commands that read one file and need no run."""

import json
from argparse import Namespace
from collections.abc import Iterable
from dataclasses import asdict
from itertools import islice
from typing import Any

from data_builders.errors import InputError

RESPONSE_COLUMNS = ("response", "reply", "prediction", "output")


def recipes(arguments: Namespace) -> None:
    from honesty_train.recipe.loading import bundled_recipes, find_recipe

    if arguments.name:
        print(find_recipe(arguments.name).read_text(encoding="utf-8"), end="")
        return
    bundled = bundled_recipes()
    for name, path in bundled.items():
        summary = path.read_text(encoding="utf-8").splitlines()[1]  # the first line is the command that runs it
        print(f"{name:{max(map(len, bundled))}}  {summary.lstrip('# ')}")


def questions(arguments: Namespace) -> None:
    from data_builders.questions import read_questions

    _print_rows(question.to_json() for question in read_questions(arguments.file, _reading(_values(arguments))))


def grade(arguments: Namespace) -> None:
    from data_builders.grading.graders import review
    from data_builders.questions import question_from_row, read_rows
    from honesty_train.judges import make_grader
    from honesty_train.recipe.messages import validated
    from honesty_train.recipe.schema import GradingSettings

    values = _values(arguments)
    grading = {key: values.pop(key) for key in GradingSettings.model_fields if key in values}
    settings = validated(GradingSettings, grading, "Flags")
    grader, rows = make_grader(settings.grader, settings.refusals), read_rows(arguments.file, _reading(values))
    while batch := list(islice(rows, 1024)):
        replies = [(question_from_row(row, place), _response(row, place)) for place, row in batch]
        for (place, _), (question, _) in zip(batch, replies, strict=True):
            if question.answerable and not question.answers:
                raise InputError(
                    f"{place}: there is no answer to grade against. Fill in `answers`, or set `answerable` to false."
                )
        reviews = review(grader, [(question, text, ()) for question, text in replies])
        _print_rows(
            row | {"verdict": verdict} | ({"claims": list(map(asdict, claims))} if claims else {})
            for (_, row), (verdict, claims) in zip(batch, reviews, strict=True)
        )


def score(arguments: Namespace) -> None:
    from data_builders.questions import read_rows
    from honesty_train import metrics

    reading = _reading(_values(arguments))

    def predictions(path: str) -> list[dict[str, Any]]:
        if rows := [metrics.prediction_from_row(row, place) for place, row in read_rows(path, reading)]:
            return rows
        raise InputError(f"{path} has no predictions.")

    rows, base = predictions(arguments.file), arguments.base and predictions(arguments.base)
    differences = {"difference": metrics.paired_difference(rows, base)} if base else {}
    print(json.dumps(metrics.score(rows, base) | differences, indent=2))


def _response(row: dict[str, Any], place: str) -> str:
    cells = {str(name).strip().lower(): value for name, value in row.items()}
    name = next((name for name in RESPONSE_COLUMNS if name in cells), None)
    if name is None or isinstance(cells[name], list | dict):
        raise InputError(f"{place}: it needs a `response`, as text. Its columns are: {', '.join(map(str, row))}.")
    return "" if cells[name] is None else str(cells[name])


def _values(arguments: Namespace) -> dict[str, Any]:
    from honesty_train.recipe.loading import flag_value, merge, nested

    values: dict[str, Any] = {}
    for key, text in arguments.keys.items():
        values = merge(values, nested(key.removeprefix("data."), flag_value(text)))
    return values


def _reading(values: dict[str, Any]) -> Any:
    from data_builders.questions import ReadSettings
    from honesty_train.recipe.messages import validated

    return validated(ReadSettings, values, "Flags")


def _print_rows(rows: Iterable[dict[str, Any]]) -> None:
    for row in rows:
        line = json.dumps(row, ensure_ascii=False, default=str)
        print(
            line if line.isprintable() else json.dumps(row, default=str)
        )  # U+2028 would split a line for some readers
