"""Running a recipe's stages in its folder. The command line and the Python API share these entry points."""

import logging
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout
from dataclasses import replace
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

from data_builders.errors import InputError
from data_builders.files import digest, path_digest, remove_scratch_files, write_json, write_text
from honesty_train import runtime
from honesty_train.pipeline.checks import check_plan
from honesty_train.pipeline.engine.locks import lock
from honesty_train.pipeline.engine.runner import Part, check_inputs_exist, run_stages
from honesty_train.pipeline.engine.stage import Stage
from honesty_train.pipeline.material.writing import write_what_is_lacking
from honesty_train.pipeline.migration import migrate, with_adopted_stages
from honesty_train.pipeline.plan import Plan
from honesty_train.pipeline.resolving import with_revision
from honesty_train.pipeline.stages.advice import input_warnings
from honesty_train.recipe.loading import load_recipe, recipe_text
from honesty_train.run_dir import FORMAT_VERSION, RunDir

log = logging.getLogger(__name__)

PACKAGES = ("honesty-train", "torch", "transformers", "trl", "peft", "accelerate", "datasets")


def run_plan(plan: Plan, stages: Sequence[Stage], part: Part | None = None) -> None:
    runtime.gather(None)  # no rank is still making its plan from the folder when the first begins to change it
    runtime.on_main(lambda: _migrate(plan))
    plan = replace(plan, ledger=replace(plan.ledger, adopted={}))
    runtime.on_main(lambda: check_inputs_exist(plan.ledger, stages))
    with ExitStack() as stack:
        runtime.on_main(lambda: stack.enter_context(_opened(plan)))
        plan.models.pins.record()
        stack.enter_context(plan.models.pins.in_force())
        stack.callback(plan.context.free_memory)
        run_stages(plan.ledger, stages, part, lenders=[RunDir.open(path) for path in plan.recipe.reuse_runs])
        runtime.on_main(lambda: _record_outdated(plan))


def with_written_questions(plan: Plan) -> Plan:
    """The plan once a model has written the questions that its splits need."""
    while plan.unworded:
        with redirect_stdout(sys.stderr):
            runtime.on_main(partial(_write, plan))
        plan = with_adopted_stages(Plan.of(plan.given, keeps_outdated=plan.ledger.keeps_outdated))
        log.info(plan.splits.notes[-1])
    return plan


def _write(plan: Plan) -> None:
    """It has no marker, since the ledger would set a file aside that the user edits."""
    with lock(plan.run.lock("recipe")) as alone:
        if not alone:
            raise InputError(f"Another process is working on {plan.run.root}. Wait, or use another `output_dir`.")
        if not plan.run.manifest.exists():
            _record(plan)
        plan.models.pins.record()
        try:
            with plan.models.pins.in_force():
                write_what_is_lacking(plan.models, plan.unworded)
        finally:
            plan.models.close()


def _migrate(plan: Plan) -> None:
    if plan.run.is_of_an_earlier_format:
        with lock(plan.run.lock("migration"), wait=True):
            if plan.run.is_of_an_earlier_format:  # unless another task of an array was first
                migrate(plan.ledger)


def _record_outdated(plan: Plan) -> None:
    """Say which results this version would make differently, and note it beside the figures."""
    outdated = plan.ledger.outdated(plan.stages)
    if outdated:
        log.info(
            "These stages were done by another version, and are kept: %s. To bring them up to date, run the recipe: "
            "`honesty-train run %s`. With --dry_run, it says what has changed.",
            *(", ".join(outdated), plan.run.recipe),
        )
    if plan.run.metrics.exists() and plan.run.read_metrics().get("outdated", {}) != outdated:
        write_json(plan.run.metrics, plan.run.read_metrics() | {"outdated": outdated})


@contextmanager
def _opened(plan: Plan) -> Iterator[None]:
    """Any number of processes may work on one run folder, but only with the same recipe and inputs."""
    run, ledger = plan.run, plan.ledger
    with lock(run.lock("recipe")) as alone:
        if alone:
            ledger.sweep(plan.stages)  # first, so that a kill never leaves old results under the new recipe
            _record(plan)
            remove_scratch_files(run.root)
    with lock(run.lock("recipe"), shared=True, wait=True):
        if _stored_recipe(run) != _recipe_text(plan) or not all(map(ledger.is_current, plan.stages)):
            raise InputError(
                f"Another process is working on {run.root} with other settings. Wait, or use another `output_dir`."
            )
        yield


def _record(plan: Plan) -> None:
    run, model, text, old = plan.run, plan.recipe.model, _recipe_text(plan), _stored_recipe(plan.run)
    if old not in (None, text):
        write_text(run.superseded("recipe", digest(old)) / run.recipe.name, str(old))
    if run.manifest.exists():
        manifest = run.read_manifest()  # with the versions that began the run: opening it must not rewrite its history
    else:
        manifest = {"packages": {package: metadata.version(package) for package in PACKAGES}}
    base = {
        "name": model.model_name_or_path,
        "revision": plan.given.model.model_revision,
        "commit": model.model_revision,
    }
    # A migrated run does not know which weights it began with, and today's must not pass for them.
    if "model" not in manifest or "digest" in manifest["model"]:
        base["digest"] = None if model.model_revision else path_digest(Path(model.model_name_or_path), nested=False)
    manifest |= {"format_version": FORMAT_VERSION, "model": base}
    write_text(run.recipe, text)
    write_json(run.manifest, manifest)


def _recipe_text(plan: Plan) -> str:
    """With the revision that the user asked for. Its commit is in run.json."""
    return recipe_text(with_revision(plan.recipe, plan.given.model.model_revision))


def _stored_recipe(run: RunDir) -> str | None:
    return run.recipe.read_text(encoding="utf-8", errors="replace") if run.recipe.exists() else None


def run(recipe: str | Path, overrides: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Run every unfinished stage of a recipe, and return its metrics. `overrides` has dotted keys, as flags do."""
    runtime.share_the_cores()
    runtime.use_huge_pages()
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
