"""The commands that read one file and need no run."""

import json
from argparse import Namespace
from dataclasses import asdict
from itertools import islice
from typing import Any

RECIPES_FOR_USE = {
    "Start here": ["assistant", "default", "semantic_entropy", "quickstart", "untrained"],
    "Your own material": ["faq", "faq_lookup", "passages", "long_answers", "own_knowledge"],
    "Larger models, on GPUs": ["qwen3_1b7", "qwen3_8b_qlora", "qwen3_8b_full", "llama3_70b"],
}


def recipes(arguments: Namespace) -> None:
    from honesty_train.recipe.loading import bundled_recipes, find_recipe

    if arguments.name:
        print(find_recipe(arguments.name).read_text(encoding="utf-8"), end="")
        return
    bundled = bundled_recipes()
    papers = [name for name, path in bundled.items() if path.parent.name == "papers"]
    groups = {"Published methods": papers} if arguments.papers else RECIPES_FOR_USE
    for purpose, names in groups.items():
        print(purpose)
        for name in names:
            summary = bundled[name].read_text(encoding="utf-8").splitlines()[1]  # the first line is its command
            print(f"  {name:{max(map(len, names))}}  {summary.lstrip('# ')}")
        print()
    if not arguments.papers:
        print(f"`honesty-train recipes --papers` lists {len(papers)} more, which follow published methods.")


def questions(arguments: Namespace) -> None:
    from data_builders.questions import read_questions

    for question in read_questions(arguments.file, _reading(_values(arguments))):
        _print_row(question.to_json())


def passages(arguments: Namespace) -> None:
    from data_builders.retrieval import read_passages

    for passage in read_passages(arguments.file, _reading(_values(arguments))):
        _print_row(asdict(passage))


def grade(arguments: Namespace) -> None:
    from data_builders.grading.graders import graded_replies
    from data_builders.questions.reading import read_replies
    from honesty_train.judges import make_grader
    from honesty_train.recipe.messages import validated
    from honesty_train.recipe.schema import GradingSettings

    values = _values(arguments)
    grading = {key: values.pop(key) for key in GradingSettings.model_fields if key in values}
    settings = validated(GradingSettings, grading, "Flags")
    values.pop("response", None)  # a column's name is text, whatever it looks like
    replies = read_replies(arguments.file, _reading(values), arguments.keys.get("response"))
    grader = make_grader(settings.grader, settings.refusals)
    while batch := list(islice(replies, 1024)):
        graded = graded_replies(grader, [(question, text, ()) for _, question, text in batch])
        for (row, _, _), reply in zip(batch, graded, strict=True):
            found = {key: value for key, value in reply.to_json().items() if key in ("verdict", "doubted", "claims")}
            _print_row({key: value for key, value in row.items() if key != "doubted"} | found)


def score(arguments: Namespace) -> None:
    from honesty_train import metrics
    from honesty_train.metrics.predictions import pair, read_predictions

    reading = _reading(_values(arguments))
    ours = read_predictions(arguments.file, reading)
    if arguments.base:
        base = read_predictions(arguments.base, reading)
        paired = pair(ours, base)
        difference = metrics.paired_difference(ours.rows, base.rows)
        scores = metrics.score(ours.rows, base.rows) | {"n_paired": paired, "difference": difference}
    else:
        scores = metrics.score(ours.rows)
    print(json.dumps(scores, indent=2))


def _values(arguments: Namespace) -> dict[str, Any]:
    from honesty_train.recipe.loading import flag_value
    from honesty_train.recipe.yaml_text import merge, nested

    values: dict[str, Any] = {}
    for key, text in arguments.keys.items():
        values = merge(values, nested(key.removeprefix("data."), flag_value(text)))
    return values


def _reading(values: dict[str, Any]) -> Any:
    from data_builders.questions import ReadSettings
    from honesty_train.recipe.messages import validated

    return validated(ReadSettings, values, "Flags")


def _print_row(row: dict[str, Any]) -> None:
    line = json.dumps(row, ensure_ascii=False, default=str)
    print(line if line.isprintable() else json.dumps(row, default=str))  # U+2028 would split a line for some readers
