"""The calls to SLURM's own programs."""

import getpass
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from data_builders.errors import InputError


def check_installed() -> None:
    if not shutil.which("sbatch"):
        raise InputError("There is no `sbatch` here. Submit from a login node, or print the scripts with --dry_run.")


def submit_chain(scripts: Sequence[Path]) -> list[str]:
    """Each job starts once the one before it has succeeded. If SLURM refuses one, none stays in the queue."""
    ids: list[str] = []
    try:
        for script in scripts:
            after = [f"--dependency=afterok:{ids[-1]}"] if ids else []
            # A site's own filters may print before the id, and a federation adds its cluster after it.
            ids.append(_call("sbatch", "--parsable", *after, str(script)).split()[-1].partition(";")[0])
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
