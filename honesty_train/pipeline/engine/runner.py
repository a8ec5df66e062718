"""Runs stages: under locks, over ranks or array tasks, and only where they are not yet done."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib import metadata

from tqdm import tqdm

from data_builders.errors import InputError
from data_builders.files import read_json, remove_scratch_files, write_json, write_text
from honesty_train import runtime
from honesty_train.pipeline.engine.digests import digest
from honesty_train.pipeline.engine.ledger import Ledger
from honesty_train.pipeline.engine.locks import lock
from honesty_train.pipeline.engine.stage import Sharded, Stage
from honesty_train.pipeline.plan import Plan
from honesty_train.recipe.loading import recipe_text
from honesty_train.run_dir import FORMAT_VERSION, RunDir

log = logging.getLogger(__name__)

PACKAGES = ("honesty-train", "torch", "transformers", "trl", "peft", "accelerate", "datasets")
Part = tuple[int, int]  # an array task's index, and the number of tasks


def run_stages(plan: Plan, stages: Sequence[Stage], part: Part | None = None) -> None:
    ledger = Ledger(plan.run)
    runtime.gather(None)  # no rank is still making its plan from the folder when the first begins to change it
    runtime.on_main(lambda: _check_inputs_exist(ledger, stages))
    with ExitStack() as held:
        runtime.on_main(lambda: held.enter_context(opened(plan)))
        held.callback(plan.close_models)
        for stage in stages:
            runtime.together(runtime.raise_if_stopped)
            _run_stage(plan, ledger, stage, part)


@contextmanager
def opened(plan: Plan) -> Iterator[None]:
    """Any number of processes may work on one run folder, but only with the same recipe and inputs."""
    run, ledger, text = plan.run, Ledger(plan.run), recipe_text(plan.recipe)
    with lock(run.lock("recipe")) as alone:
        if alone:
            _record(plan, text)
            ledger.sweep(plan.stages)
            remove_scratch_files(run.root)
    with lock(run.lock("recipe"), shared=True, wait=True):
        if run.recipe.read_text(encoding="utf-8") != text or not all(map(ledger.is_current, plan.stages)):
            raise InputError(
                f"Another process is working on {run.root} with other settings. Wait, or use another `output_dir`."
            )
        yield


def _record(plan: Plan, text: str) -> None:
    run = plan.run
    if run.recipe.exists() and (old := run.recipe.read_text(encoding="utf-8")) != text:
        write_text(run.superseded("recipe", digest(old)) / run.recipe.name, old)
    # Versions are those that began the run; opening a finished one must not rewrite its history.
    versions = (
        read_json(run.manifest)["packages"] if run.manifest.exists() else {p: metadata.version(p) for p in PACKAGES}
    )
    write_text(run.recipe, text)
    write_json(run.manifest, {"format_version": FORMAT_VERSION, "packages": versions, "model": plan.models.pin})


def _check_inputs_exist(ledger: Ledger, stages: Sequence[Stage]) -> None:
    for need in (need for stage in stages for need in stage.needs if need not in stages):
        # On a network file system, each task of an array may have missed the last shard of another.
        if ledger.is_begun(need) and _has_all_shards(need) and not ledger.is_done(need):
            ledger.finish(need)
        if not ledger.is_done(need):
            flag = f" --round {need.round}" if need.round else ""
            raise InputError(
                f"The stage {need.name} is not finished for these settings. Run `honesty-train {need.command} "
                f"RECIPE{flag}` first, or `run` for everything. To evaluate the untrained model, add --rounds=null."
            )


def _run_stage(plan: Plan, ledger: Ledger, stage: Stage, part: Part | None) -> None:
    started = time.monotonic()
    with ExitStack() as held:

        def claim() -> bool:
            if not held.enter_context(lock(plan.run.lock(stage.name), shared=part is not None)):
                raise InputError(f"Another process is already running the stage {stage.name} of {plan.run.root}.")
            with lock(plan.run.lock(f"{stage.name}.marker"), wait=True):
                ledger.begin(stage)
                others = [RunDir.open(path) for path in plan.recipe.reuse_runs]
                if not ledger.is_done(stage) and ledger.borrow(stage, others):
                    ledger.finish(stage)
                return not ledger.is_done(stage)

        if not runtime.on_main(claim):
            log.debug("%s: already done.", stage.name)
            return
        if isinstance(work := stage.work, Sharded):
            runtime.together(lambda: _run_shards(plan, stage, work, part))
            if part and not runtime.on_main(lambda: _has_all_shards(stage)):
                return  # the array's last task to end will find them all
        elif stage.on_all_ranks:
            plan.free_memory()
            work()
        else:
            runtime.on_main(work)
        runtime.on_main(lambda: ledger.finish(stage))
    if (seconds := time.monotonic() - started) > 1:
        log.info("%s: done in %.0f s.", stage.name, seconds)


def _has_all_shards(stage: Stage) -> bool:
    return isinstance(stage.work, Sharded) and all(shard.path.exists() for shard in stage.work.shards)


def _run_shards(plan: Plan, stage: Stage, sharded: Sharded, part: Part | None) -> None:
    task, tasks = part or (0, 1)
    worker, workers = plan.models.worker()
    mine = sharded.shards[task::tasks][worker::workers] if worker is not None else []
    waiting = [shard for shard in mine if not shard.path.exists()]
    total, left = (sum(len(shard.questions) for shard in shards) for shards in (mine, waiting))
    with tqdm(
        desc=stage.name, total=total, initial=total - left, unit="question", disable=not runtime.is_main(), delay=1
    ) as bar:
        for shard in waiting:
            runtime.raise_if_stopped()
            with lock(plan.run.lock(f"{stage.name}/{shard.path.stem}")) as taken:
                if not taken:
                    raise InputError(f"Another process is already working on shard {shard.path.stem} of {stage.name}.")
                if not shard.path.exists():
                    with plan.models.journal.beside(shard.path):
                        shard.write(sharded.work(shard))
            bar.update(len(shard.questions))
