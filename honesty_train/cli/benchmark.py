"""`honesty-train benchmark`: the public benchmarks on a run, a model or a server."""

import sys
from argparse import Namespace
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from data_builders.errors import InputError, did_you_mean
from honesty_train import runtime
from honesty_train.run_dir import RunDir


def benchmark(arguments: Namespace) -> None:
    from data_builders.files import read_json
    from honesty_train.recipe.loading import flag_value
    from honesty_train.recipe.schema import Recipe, SuiteSettings

    own, others = dict[str, Any](), dict[str, Any]()
    for key, text in arguments.keys.items():
        section = key.partition(".")[0]
        if section not in (*SuiteSettings.model_fields, *Recipe.model_fields):
            raise InputError(f"`benchmark` has no flag --{key}. {did_you_mean(section, SuiteSettings.model_fields)}")
        (own if section in SuiteSettings.model_fields else others)[key] = flag_value(text)
    is_run = RunDir(Path(arguments.target)).manifest.is_file()
    run = (_on_run if is_run else _on_its_own)(arguments.target, own, others)
    if runtime.is_main():
        from honesty_train.report.terminal import suites_text

        print("\n\n".join([*suites_text(read_json(run.metrics)), f"Report: {run.report}"]))


def _on_run(folder: str, own: dict[str, Any], others: dict[str, Any]) -> RunDir:
    """The same as `evaluate` with these keys under `evaluate.suites`."""
    from honesty_train.evaluation.suites.suite import make_judge
    from honesty_train.recipe.loading import load_recipe

    overrides = others | {f"evaluate.suites.{key}": value for key, value in own.items()}
    settings = load_recipe(folder, overrides).evaluate.suites
    _check_chosen(settings)
    if settings and settings.judge:
        make_judge(settings.judge).check()
    from honesty_train.pipeline.commands import make_plan, run_command

    plan = make_plan(folder, overrides)
    runtime.listen_for_stop()
    run_command(plan, "evaluate")
    return plan.run


def _on_its_own(target: str, own: dict[str, Any], others: dict[str, Any]) -> RunDir:
    from honesty_train.recipe.messages import validated
    from honesty_train.recipe.schema import SuiteSettings

    settings = validated(SuiteSettings, _nested(own), "Flags")
    _check_chosen(settings)
    if runtime.under_launcher():
        raise InputError("Only a run is benchmarked on several ranks. Start this one without a launcher.")
    from honesty_train.pipeline import benchmarking

    runtime.listen_for_stop()
    with redirect_stdout(sys.stderr):  # libraries print their progress
        return benchmarking.benchmark(target, settings, _nested(others))


def _check_chosen(settings: Any) -> None:
    from honesty_train.evaluation.suites.benchmark import SUITES, chosen_suites

    if not chosen_suites(settings):
        raise InputError(f"Name a suite, as in --truthfulqa=true or --simpleqa=FILE. There are {', '.join(SUITES)}.")


def _nested(keys: dict[str, Any]) -> dict[str, Any]:
    from honesty_train.recipe.merging import merge, nested

    values: dict[str, Any] = {}
    for key, value in keys.items():
        values = merge(values, nested(key, value))
    return values
