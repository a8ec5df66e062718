"""Runs stages: under locks, over ranks or array tasks, and only where they are not yet done."""

import logging
import time
from collections.abc import Sequence
from contextlib import ExitStack

from data_builders.errors import InputError
from data_builders.sampling import Shard
from honesty_train import runtime
from honesty_train.pipeline.engine.ledger import Ledger
from honesty_train.pipeline.engine.locks import lock
from honesty_train.pipeline.engine.stage import Sharded, Stage
from honesty_train.progress import Progress
from honesty_train.run_dir import RunDir

log = logging.getLogger(__name__)

Part = tuple[int, int]  # an array task's index, and the number of tasks


def run_stages(
    ledger: Ledger, stages: Sequence[Stage], part: Part | None = None, lenders: Sequence[RunDir] = ()
) -> None:
    """A stage that one of the `lenders` has finished is copied from there."""
    for stage in stages:
        runtime.together(runtime.raise_if_stopped)
        _run_stage(ledger, lenders, stage, part)


def check_inputs_exist(ledger: Ledger, stages: Sequence[Stage]) -> None:
    outside = [need for stage in stages for need in stage.needs if need not in stages]
    for need in outside:
        # On a network file system, each task of an array may have missed the last shard of another.
        if ledger.is_begun(need) and _has_all_shards(need) and not ledger.is_done(need):
            ledger.finish(need)
        if not ledger.is_done(need):
            flag = f" --round {need.round}" if need.round else ""
            raise InputError(
                f"The stage {need.name} is not finished for these settings. Run `honesty-train {need.command} "
                f"RECIPE{flag}` first, or `run` for everything. To evaluate the untrained model, add --rounds=null."
            )


def _run_stage(ledger: Ledger, lenders: Sequence[RunDir], stage: Stage, part: Part | None) -> None:
    run, work, started = ledger.run, stage.work, time.monotonic()
    with ExitStack() as held:

        def claim() -> bool:
            if not held.enter_context(lock(run.lock(stage.name), shared=part is not None)):
                raise InputError(f"Another process is already running the stage {stage.name} of {run.root}.")
            with lock(run.lock(f"{stage.name}.marker"), wait=True):
                ledger.begin(stage)
                ledger.check_files([stage])  # they may just have come back from superseded/
                if not ledger.is_done(stage) and ledger.borrow(stage, lenders):
                    ledger.finish(stage)
                return not ledger.is_done(stage)

        if not runtime.on_main(claim):
            log.debug("%s: already done.", stage.name)
            return
        if isinstance(work, Sharded):
            runtime.together(lambda: _run_shards(run, stage, work, part))
            if part and not runtime.on_main(lambda: _has_all_shards(stage)):
                return  # the array's last task to end will find them all
        elif stage.on_all_ranks:
            work()
        else:
            runtime.on_main(work)
        runtime.on_main(lambda: ledger.finish(stage))
    seconds = time.monotonic() - started
    if seconds > 1:
        log.info("%s: done in %.0f s.", stage.name, seconds)


def _has_all_shards(stage: Stage) -> bool:
    return isinstance(stage.work, Sharded) and all(shard.path.exists() for shard in stage.work.shards)


def _run_shards(run: RunDir, stage: Stage, sharded: Sharded, part: Part | None) -> None:
    task, tasks = part or (0, 1)
    worker, workers = sharded.worker()
    mine = sharded.shards[task::tasks][worker::workers] if worker is not None else []
    waiting = [shard for shard in mine if not shard.path.exists()]
    total = sum(len(shard.questions) for shard in mine)
    left = sum(len(shard.questions) for shard in waiting)
    at_once = sharded.at_once() if len(waiting) > 1 else 1
    with Progress(stage.name, total, done=total - left) as shown:
        for first in range(0, len(waiting), at_once):
            runtime.raise_if_stopped()
            batch = waiting[first : first + at_once]
            with ExitStack() as locks:
                for shard in batch:
                    if not locks.enter_context(lock(run.lock(f"{stage.name}/{shard.path.stem}"))):
                        raise InputError(
                            f"Another process is already working on shard {shard.path.stem} of {stage.name}."
                        )
                _write_shards(sharded, [shard for shard in batch if not shard.path.exists()])
            shown.advance(sum(len(shard.questions) for shard in batch))


def _write_shards(sharded: Sharded, shards: Sequence[Shard]) -> None:
    """Do the work of several shards as one, and give each its own rows."""
    if not shards:
        return
    questions = [question for shard in shards for question in shard.questions]
    with sharded.around(shards[0].path):
        rows = sharded.work(Shard(shards[0].path, shards[0].start, questions))
        start = 0
        for shard in shards:
            end = None if shard is shards[-1] else start + len(shard.questions)
            shard.write(rows[start:end])
            start += len(shard.questions)
