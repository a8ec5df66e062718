"""Handing a run to SLURM: check the site's settings, pin what the run needs, and queue what is left of it."""

import getpass
import logging
import re
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from data_builders.errors import InputError
from data_builders.files import read_json, write_json, write_text
from honesty_train.cluster.jobs import Job, jobs_left, script
from honesty_train.cluster.node import check_processes, find_config, sharding_of
from honesty_train.cluster.site import Site
from honesty_train.pipeline.commands import run_plan
from honesty_train.pipeline.engine.locks import lock
from honesty_train.pipeline.plan import Plan
from honesty_train.pipeline.resolving import helping_models
from honesty_train.recipe.schema import Recipe
from honesty_train.training.sharding import check_quantisation

log = logging.getLogger(__name__)


SIGNAL_MAY_BE_EARLY_BY = 60  # seconds, says sbatch's manual


def scripts(plan: Plan, site: Site) -> dict[Job, str]:
    """In the order in which they run. Fetches no weights and writes nothing."""
    if plan.unworded:
        raise InputError(
            "A model must write or reword questions before the jobs can be planned. Run `honesty-train pilot` with "
            "this recipe once, where the model can be loaded."
        )
    jobs = jobs_left(plan, site)
    check_jobs(jobs, site, plan.recipe)
    return {job: script(job, site, plan.run) for job in jobs}


def submit(plan: Plan, site: Site) -> Sequence[tuple[Job, str]]:
    """Each job with its id. The jobs read the recipe and the questions from the run folder, not from their sources."""
    check_installed()
    run, texts = plan.run, scripts(plan, site)
    if texts:
        plan.models.fetch(helping_models(plan.recipe, plan.rounds))  # compute nodes often reach no network
    with lock(run.lock("submit"), wait=True):
        queued = still_queued(read_json(run.job_ids)) if run.job_ids.exists() else []
        if queued:
            raise InputError(f"{run.root} still has jobs in the queue. Wait for them, or `scancel {' '.join(queued)}`.")
        run_plan(plan, [stage for stage in plan.stages if stage.command == "run"])
        paths = [run.job_script(job.name).resolve() for job in texts]
        for path, text in zip(paths, texts.values(), strict=True):
            write_text(path, text)
        ids = submit_chain(paths)
        write_json(run.job_ids, ids)
    return list(zip(texts, ids, strict=True))


def check_jobs(jobs: Sequence[Job], site: Site, recipe: Recipe) -> None:
    """Finds mistakes that would otherwise show only after the wait in the queue."""
    for command in dict.fromkeys(job.command for job in jobs):
        resources, options = site.resources(command), site.options(command)
        config = find_config(resources.config_file)
        check_quantisation(recipe.model, sharding_of(config))
        nodes = str(options.get("nodes", 1))
        check_processes(config, (int(nodes) if nodes.isdecimal() else 1) * (resources.processes_per_node or 1))
        if 0 < _seconds(options.get("time") or "") <= site.save_seconds + SIGNAL_MAY_BE_EARLY_BY:
            raise InputError(
                f"The time limit of `{command}` leaves no time to work before the warning to save, which comes "
                f"{site.save_seconds} s before it. Raise `time`, or lower `save_seconds`."
            )
        if command == "train" and not any(name.startswith(("gpus", "gres")) for name in options):
            log.warning("The training jobs ask for no GPU. Set `train.sbatch.gpus-per-node` in the site settings.")


def _seconds(limit: str) -> int:
    """0 for no limit, and for text that is left to sbatch to judge."""
    found = re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", limit)
    if not found:
        return 0
    parts = [int(part) for part in found[2].split(":")]
    units = (3600, 60, 1) if found[1] or len(parts) == 3 else (60, 1)
    return 86400 * int(found[1] or 0) + sum(part * unit for part, unit in zip(parts, units, strict=False))


def check_installed() -> None:
    if not shutil.which("sbatch"):
        raise InputError("There is no `sbatch` here. Submit from a login node, or print the scripts with --dry_run.")


def submit_chain(paths: Sequence[Path]) -> list[str]:
    """Each job starts once the one before it has succeeded. If SLURM refuses one, none stays in the queue."""
    ids: list[str] = []
    try:
        for path in paths:
            after = [f"--dependency=afterok:{ids[-1]}"] if ids else []
            # A site's own filters may print before the id, and a federation adds its cluster after it.
            ids.append(_call("sbatch", "--parsable", *after, str(path)).split()[-1].partition(";")[0])
    except BaseException:
        if ids:
            subprocess.run(["scancel", *ids], check=False)
        raise
    return ids


def still_queued(ids: Sequence[str]) -> list[str]:
    # Without --all, squeue leaves out hidden partitions.
    queued = set(_call("squeue", "--all", "--noheader", f"--user={getpass.getuser()}", "--format=%F").split())
    return [id_ for id_ in ids if id_ in queued]


def _call(*words: str) -> str:
    done = subprocess.run(words, capture_output=True, text=True, check=False)
    if done.returncode:
        raise InputError(f"`{' '.join(words)}` failed: {' '.join(done.stderr.split())}")
    return done.stdout
