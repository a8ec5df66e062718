"""The commands that work on a recipe or a run folder. Each imports what it needs, so that the others start fast."""

import logging
import sys
from argparse import Namespace
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Any

from data_builders.errors import InputError, did_you_mean
from honesty_train import runtime
from honesty_train.run_dir import RunDir

if TYPE_CHECKING:
    from honesty_train.pipeline.plan import Plan

log = logging.getLogger(__name__)


def run_stages(arguments: Namespace) -> None:
    plan = plan_of(arguments)
    from honesty_train.pipeline.commands import run_command
    from honesty_train.report.terminal import closing_text

    if arguments.dry_run:
        from honesty_train.pipeline.checks import check_plan
        from honesty_train.pipeline.estimate import describe

        check_plan(plan, plan.select(arguments.command, arguments.round))
        if runtime.is_main():
            print(describe(plan))
        return
    runtime.listen_for_stop()
    run_command(plan, arguments.command, arguments.round, arguments.part)
    if arguments.command in ("run", "evaluate") and runtime.is_main():
        print(closing_text(plan.run))


def pilot(arguments: Namespace) -> None:
    plan = plan_of(arguments)
    from honesty_train.pipeline.pilot import run_pilot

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


def export(arguments: Namespace) -> None:
    from honesty_train.pipeline import commands

    options = {"quantize": arguments.quantize, "push_to_hub": arguments.push_to_hub}
    commands.export(arguments.run_dir, arguments.out, gguf=arguments.format == "gguf", **options)
    print(arguments.out)


def compare(arguments: Namespace) -> None:
    from honesty_train import report

    print(report.compare([RunDir.open(path) for path in arguments.run_dirs], Path(arguments.html)))
    print(f"Chart: {arguments.html}", file=sys.stderr)


def submit(arguments: Namespace) -> None:
    from honesty_train.cluster.site import load_site
    from honesty_train.recipe.loading import flag_value

    site_keys = {key: arguments.keys.pop(key) for key in list(arguments.keys) if key.startswith("site.")}
    # A time stays text: on the command line, 90 is plainly minutes.
    values = {key: text if key.endswith(".time") else flag_value(text) for key, text in site_keys.items()}
    site = load_site(arguments.site, {key.removeprefix("site."): value for key, value in values.items()})
    plan = plan_of(arguments)

    from honesty_train.cluster import submission
    from honesty_train.pipeline.checks import check_plan

    check_plan(plan, plan.stages)
    if arguments.dry_run:
        scripts = submission.scripts(plan, site)
        for job, text in scripts.items():
            print(f"# ---- {plan.run.job_script(job.name)} ----\n{text}")
        log.info("%d jobs, each to start when the one before it has succeeded. Nothing was submitted.", len(scripts))
    elif submitted := submission.submit(plan, site):
        for job, id_ in submitted:
            print(f"{id_}\t{job.name}")
        log.info("Logs will be in %s.", plan.run.jobs)
    else:
        log.info("Every stage of %s is done. Nothing was submitted.", plan.run.root)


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
    from honesty_train.recipe.yaml_text import merge, nested

    values: dict[str, Any] = {}
    for key, value in keys.items():
        values = merge(values, nested(key, value))
    return values
