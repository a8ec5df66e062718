"""File locks. The kernel drops them when their process ends, however it ends."""

import errno
import fcntl
import functools
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

log = logging.getLogger(__name__)


@contextmanager
def lock(path: Path, *, shared: bool = False, wait: bool = False) -> Iterator[bool]:
    """Gives whether the lock was taken."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a+") as file:
        try:
            fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB))
            taken = True
        except BlockingIOError:
            taken = False
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):  # as on Lustre without `flock`
                raise
            _warn_once()
            taken = True
        yield taken


@functools.cache
def _warn_once() -> None:
    log.warning("This file system has no locks, so nothing keeps a second process off this run. Do not start one.")
