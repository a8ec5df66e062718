"""A plan's unfinished stages as a chain of batch scripts."""

import shlex
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from data_builders.errors import InputError
from honesty_train.cluster.site import Resources, Site
from honesty_train.pipeline.engine.stage import Sharded
from honesty_train.pipeline.material import PINNED_VARIABLE
from honesty_train.pipeline.plan import Plan
from honesty_train.recipe.loading import shipped
from honesty_train.run_dir import RunDir

COMMON_PART = "# From here on the script is the same on every site"
OFFLINE = {"HF_HUB_OFFLINE": "1", PINNED_VARIABLE: "1"}


@dataclass(frozen=True)
class Job:
    command: str
    round: str | None
    tasks: int = 1

    @property
    def name(self) -> str:
        return f"{self.round}.{self.command}" if self.round else self.command


def jobs_left(plan: Plan, site: Site) -> list[Job]:
    ledger, jobs = plan.ledger, []
    for stage in plan.stages:
        if stage.command != "run" and not ledger.is_done(stage):  # `submit` itself records the questions
            shards = len(stage.work.shards) if stage.command == "sample" and isinstance(stage.work, Sharded) else 1
            jobs.append(Job(stage.command, stage.round, min(shards, site.sample.array)))
    return list(dict.fromkeys(jobs))


def script(job: Job, site: Site, run: RunDir) -> str:
    """slurm/job.sbatch with the site's own beginning. Only `setup` is shell code; all else is quoted."""
    folder = run.jobs.resolve()
    if "\\" in str(folder):  # sbatch reads a backslash in a log's name as a switch, and drops it
        raise InputError(f"SLURM cannot write its logs under {folder}. Use an `output_dir` without a backslash.")
    log_name = f"{job.name}-%A_%a.log" if job.tasks > 1 else f"{job.name}-%j.log"
    options = {
        "job-name": f"{run.root.resolve().name}.{job.name}",
        "output": f"{str(folder).replace('%', '%%')}/{log_name}",
        "chdir": Path.cwd(),
        "ntasks-per-node": 1,
        "array": f"0-{job.tasks - 1}" if job.tasks > 1 else None,
        "requeue": True,
        "open-mode": "append",
        "signal": f"B:USR1@{site.save_seconds}",
        "kill-on-invalid-dep": "yes",  # after a failure, the rest of the chain would wait for ever
    } | site.options(job.command)
    python = site.python or ("python" if site.container or "container-image" in site.srun else sys.executable)
    common = (shipped("slurm") / "job.sbatch").read_text(encoding="utf-8")
    lines = [
        "#!/bin/bash -l" if site.modules else "#!/bin/bash",  # `module` is defined in login shells
        *(f"#SBATCH {_directive(flag)}" for flag in _flags(options)),
        "",
        "set -e",
        *(f"module load {shlex.quote(module)}" for module in site.modules),
        *site.setup.splitlines(),
        "set +e",
        *(f"export {name}={shlex.quote(value)}" for name, value in (OFFLINE | site.env).items()),
        f"python=({shlex.join([*site.container, python])})",
        f"srun_options=({shlex.join(_flags(site.srun))})",
        f"shared_folder={shlex.quote(str(folder))}",
        f"set -- {_arguments(job, site.resources(job.command), run)}",
        "",
        common[common.index(COMMON_PART) :],
    ]
    return "\n".join(lines)


def _arguments(job: Job, resources: Resources, run: RunDir) -> str:
    words = _flags({"config_file": resources.config_file, "processes_per_node": resources.processes_per_node})
    words += [job.command, *_flags({"config": run.root, "round": job.round})]
    part = f' "--part=$SLURM_ARRAY_TASK_ID/{job.tasks}"' if job.tasks > 1 else ""
    return shlex.join(words) + part


def _flags(options: Mapping[str, Any]) -> list[str]:
    given = ((name, value) for name, value in options.items() if value is not None and value is not False)
    return [f"--{name}" if value is True else f"--{name}={value}" for name, value in given]


def _directive(flag: str) -> str:
    """sbatch reads quotes as a shell does, but a backslash escapes even inside them, and a directive is one line."""
    if "\n" in flag:
        raise InputError(f"SLURM cannot take a line break in {flag!r}.")
    name, equals, value = flag.partition("=")
    return name + equals + (shlex.quote(value.replace("\\", "\\\\")) if equals else "")
