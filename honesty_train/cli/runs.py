"""The commands that work on a recipe or a run folder. Each imports what it needs, so that the others start fast."""

import logging
import sys
from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from data_builders.errors import InputError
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
        from honesty_train.pipeline.preflight.checks import check_plan
        from honesty_train.pipeline.preflight.estimate import describe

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
    from honesty_train.pipeline.preflight.checks import check_plan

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
