"""The command line. Results go to standard output, and all else to standard error."""

import io
import logging
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from data_builders.errors import InputError
from honesty_train import progress, runtime
from honesty_train.cli.arguments import parse
from honesty_train.run_dir import RunDir

log = logging.getLogger("honesty_train")


class _Plain(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return ("Warning: " if record.levelno >= logging.WARNING else "") + record.getMessage()


def main(argv: Sequence[str] | None = None) -> int:
    runtime.share_the_cores()
    runtime.use_huge_pages()
    _set_up_logging()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    try:
        arguments = parse(sys.argv[1:] if argv is None else argv)
        if getattr(arguments, "run_dir", None):
            from honesty_train.pipeline.versions import say_if_outdated

            say_if_outdated(RunDir(Path(arguments.run_dir)))
        status = arguments.handler(arguments)
        sys.stdout.flush()
        return status or 0
    except InputError as error:
        return _fail(f"error: {error}", 2)
    except runtime.Stopped:
        return _fail("stopped before the end. The same command resumes.", runtime.STOPPED_EXIT_STATUS)
    except KeyboardInterrupt:
        return _fail("interrupted. The same command resumes a run.", 130)
    except BrokenPipeError:  # the reader, such as `head`, has what it wanted
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        return _fail(f"error: {error}. Finished work is kept, and the same command resumes.", 2)
    return 0


def _fail(message: str, status: int) -> int:
    print(f"honesty-train: {message}", file=sys.stderr)
    return status


def _set_up_logging() -> None:
    progress.quiet_libraries()
    logging.getLogger("bitsandbytes").setLevel(logging.ERROR)  # on import it warns about an optional CPU kernel
    handler = logging.StreamHandler()
    handler.setFormatter(_Plain())
    for name in ("honesty_train", "data_builders"):
        logger = logging.getLogger(name)
        logger.handlers = [handler]
        logger.setLevel(logging.INFO if runtime.is_main() else logging.ERROR)
