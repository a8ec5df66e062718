"""The commands that work on a recipe or a run folder. Each imports what it needs, so that the others start fast."""

import io
import json
import sys
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from data_builders.errors import InputError
from honesty_train import runtime
from honesty_train.run_dir import RunDir

if TYPE_CHECKING:
    from honesty_train.pipeline.plan import Plan
    from honesty_train.responder import Answer


def run_stages(arguments: Namespace) -> None:
    plan = plan_of(arguments)
    from honesty_train.pipeline.commands import run_command
    from honesty_train.report.terminal import closing_text

    if arguments.dry_run:
        from honesty_train.pipeline.preflight.checks import check_plan
        from honesty_train.pipeline.preflight.estimate import describe

        check_plan(plan, plan.select(arguments.command, arguments.round), dry_run=True)
        if runtime.is_main():
            print(describe(plan))
        return
    runtime.listen_for_stop()
    run_command(plan, arguments.command, arguments.round, arguments.part)
    if arguments.command in ("run", "evaluate") and runtime.is_main():
        print(closing_text(plan.run))


def pilot(arguments: Namespace) -> None:
    plan = plan_of(arguments)
    from honesty_train.pipeline.preflight.pilot import run_pilot

    if runtime.is_main():
        print(run_pilot(plan, arguments.questions))


def plan_of(arguments: Namespace) -> "Plan":
    from honesty_train.recipe.loading import flag_value, load_recipe

    if bool(arguments.recipe) == bool(arguments.config):
        raise InputError("Give one recipe: a file, or a name from `honesty-train recipes`.")
    source = arguments.recipe or arguments.config
    overrides = {key: flag_value(text) for key, text in arguments.keys.items()}
    load_recipe(source, overrides)  # a mistake in it is reported before the slow imports
    from honesty_train.pipeline.commands import make_plan

    return make_plan(source, overrides)


def ask(arguments: Namespace) -> None:
    from honesty_train.recipe.loading import flag_value, merge, nested
    from honesty_train.responder import Responder

    keys: dict[str, Any] = {}
    for key, text in arguments.keys.items():
        if not key.startswith(("server.", "answering.")) and key != "answering":
            raise InputError(
                f"`ask` has no flag --{key}. It takes --json, --answering and the `server` keys, such as --server.url."
            )
        keys = merge(keys, nested(key, flag_value(text)))
    if arguments.question is not None and not arguments.question.strip():
        raise InputError("The question is empty.")
    with Responder(arguments.run_dir, **keys) as responder:
        for question in [arguments.question] if arguments.question else _typed_questions():
            answer = responder.ask(question)
            print(_as_json(question, answer) if arguments.json else _as_line(answer), flush=True)


def _as_json(question: str, answer: "Answer") -> str:
    fields = {key: value for key, value in asdict(answer).items() if value or key not in ("citation", "trace")}
    return json.dumps({"question": question, **fields}, ensure_ascii=False)


def _as_line(answer: "Answer") -> str:
    from honesty_train.report.terminal import printable

    notes = []
    if answer.abstained:
        notes.append("abstained")
    if answer.confidence is not None:
        notes.append(f"confidence {answer.confidence:.2f}")
    if answer.citation:
        notes.append(f"from {answer.citation.id}")
    return printable(f"{answer.text}  ({', '.join(notes)})" if notes else answer.text)


def _typed_questions() -> Iterator[str]:
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding="utf-8", errors="surrogateescape")
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        line = sys.stdin.readline()
        if not line:
            return
        question = line.lstrip("\ufeff").strip()
        if question:
            yield question


def export(arguments: Namespace) -> None:
    from honesty_train.pipeline import commands

    commands.export(arguments.run_dir, arguments.out)
    print(arguments.out)


def compare(arguments: Namespace) -> None:
    from honesty_train import report

    print(report.compare([RunDir.open(path) for path in arguments.run_dirs], Path(arguments.html)))
    print(f"Chart: {arguments.html}", file=sys.stderr)
