"""Faults in a site's settings that would otherwise show only after the wait in the queue."""

import logging
import re
from collections.abc import Sequence

from data_builders.errors import InputError
from honesty_train.cluster.jobs import Job
from honesty_train.cluster.launch_config import check_processes, find_config, sharding_of
from honesty_train.cluster.site import Site
from honesty_train.recipe.schema import Recipe
from honesty_train.training.sharding import check_quantisation

log = logging.getLogger(__name__)

SIGNAL_MAY_BE_EARLY_BY = 60  # seconds, says sbatch's manual


def check_jobs(jobs: Sequence[Job], site: Site, recipe: Recipe) -> None:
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
