"""The entry points that the command line and the Python API share."""

import logging
import sys
from collections.abc import Mapping
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from honesty_train import runtime
from honesty_train.pipeline.engine.runner import Part
from honesty_train.pipeline.migration import with_adopted_stages
from honesty_train.pipeline.plan import Plan
from honesty_train.pipeline.preflight.checks import check_plan
from honesty_train.pipeline.running import run_plan, with_written_questions
from honesty_train.pipeline.stages.advice import input_warnings
from honesty_train.recipe.loading import load_recipe
from honesty_train.run_dir import RunDir

log = logging.getLogger(__name__)


def run(recipe: str | Path, overrides: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Run every unfinished stage of a recipe, and return its metrics. `overrides` has dotted keys, as flags do."""
    runtime.share_the_cores()
    plan = make_plan(recipe, overrides)
    run_command(plan, "run")
    return plan.run.read_metrics()


def make_plan(recipe: str | Path, overrides: Mapping[str, Any] | None = None) -> Plan:
    """A recipe brings its run folder up to date. A run folder, given in its place, keeps what an upgrade outdated."""
    is_run_folder = RunDir(Path(recipe)).manifest.is_file()
    plan = with_adopted_stages(Plan.of(load_recipe(recipe, overrides), keeps_outdated=is_run_folder))
    for note in plan.splits.notes:
        log.info(note)
    for warning in input_warnings(plan.context):
        log.warning(warning)
    return plan


def run_command(plan: Plan, command: str, round_name: str | None = None, part: Part | None = None) -> None:
    runtime.on_main(lambda: check_plan(plan, plan.select(command, round_name)))
    plan = with_written_questions(plan)
    stages = plan.select(command, round_name)
    if not stages:
        log.info("There is nothing to %s: the round's builder needs no samples, or every round is finished.", command)
    with redirect_stdout(sys.stderr):  # libraries print their progress
        run_plan(plan, stages, part)


def export(
    run_dir: str | Path,
    out: str | Path,
    *,
    gguf: bool = False,
    quantize: str | None = None,
    push_to_hub: str | None = None,
) -> None:
    from honesty_train.export import exporting

    with redirect_stdout(sys.stderr):
        exporting.export(run_dir, Path(out), gguf=gguf, quantize=quantize, push_to_hub=push_to_hub)
