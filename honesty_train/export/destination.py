"""The folder that an export goes into. It may be a mount point, and its owner may save files in it meanwhile."""

import contextlib
import itertools
import logging
import shutil
from collections.abc import Iterator
from pathlib import Path

from data_builders.errors import InputError
from data_builders.files import sync_folder

log = logging.getLogger(__name__)

SCRATCH = ".export.part"  # inside the folder, so that it is on the same file system


def check_destination(out: Path) -> None:
    if out.exists() and (not out.is_dir() or {path.name for path in out.iterdir()} - {SCRATCH, "lost+found"}):
        raise InputError(f"{out} already exists and is not empty. Export to a new folder.")


@contextlib.contextmanager
def filling(out: Path) -> Iterator[Path]:
    """A scratch folder, whose files go into `out` once all are whole."""
    scratch, existed = out / SCRATCH, out.exists()
    shutil.rmtree(scratch, ignore_errors=True)  # a killed export's
    scratch.mkdir(parents=True)
    try:
        yield scratch
        sync_folder(scratch)
        # Without its config, a half-filled folder does not load.
        for path in sorted(scratch.iterdir(), key=lambda path: path.name == "config.json"):
            _set_aside(out / path.name)
            path.rename(out / path.name)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
        if not existed and not any(out.iterdir()):
            out.rmdir()


def _set_aside(path: Path) -> None:
    if not path.exists():
        return
    names = (path.with_name(f"{path.name}.yours-{number}") for number in itertools.count(1))
    kept = path.rename(next(name for name in names if not name.exists()))
    log.warning("%s was saved during the export, which has a file of that name. Yours is now %s.", path, kept.name)
