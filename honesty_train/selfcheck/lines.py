"""A check as a line of output, and running such lines in step on every rank."""

import io
import logging
import textwrap
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from datetime import timedelta
from typing import Literal, NamedTuple

import torch.distributed as dist

from data_builders.errors import InputError
from honesty_train import runtime

PATIENCE = timedelta(minutes=2)  # of a rank that has failed, for those that may be waiting for it inside the line
LONGEST_LINE = timedelta(hours=2)  # a named model may be downloading
NAME_WIDTH = 12


class Failed(Exception):
    """A check ran, and its result is wrong."""


class Skipped(Exception):
    """This machine lacks what a check needs."""


@dataclass(frozen=True)
class Line:
    name: str
    check: Callable[[], str]  # says what it measured
    remedy: str
    needs: tuple[str, ...] = ()  # lines that must have passed
    rank: int | None = None  # the only one that runs it


class Result(NamedTuple):
    status: Literal["ok", "skipped", "FAILED"]
    detail: str
    alone: bool = False  # the other ranks are stuck, so no further line can run


def run_lines(lines: Sequence[Line], log: io.StringIO) -> Iterator[tuple[Line, Result]]:
    """All that the checks and their libraries print goes to `log`."""
    runtime.gather(None)  # joins the ranks
    # Of its own, so that a rank that leaves a line early cannot be mistaken for one that is still inside it.
    meeting = dist.new_group(backend="gloo", timeout=LONGEST_LINE) if runtime.world_size() > 1 else None
    passed: set[str] = set()
    for line in lines:
        with _captured(log):
            print(f"---- {line.name} ----")
            result = _attempt(line, passed)
        if meeting is not None:
            result = _agreed(line, result, meeting)
        if result.status == "ok":
            passed.add(line.name)
        yield line, result


def shown(line: Line, result: Result) -> str:
    text = f"{result.status:<8} {line.name:<{NAME_WIDTH}} {' '.join(result.detail.split())}"
    if result.status != "FAILED":
        return text
    indent = " " * (10 + NAME_WIDTH)
    return text + "\n" + textwrap.fill(line.remedy, 120, initial_indent=indent, subsequent_indent=indent)


def _attempt(line: Line, passed: set[str]) -> Result:
    missing = [name for name in line.needs if name not in passed]
    if missing:
        return Result("skipped", f"it needs the line `{missing[0]}` to pass")
    if line.rank not in (None, runtime.rank()):
        return Result("ok", "")
    try:
        return Result("ok", line.check())
    except Skipped as reason:
        return Result("skipped", str(reason))
    except Exception as error:  # whatever it is, it is this line's finding
        traceback.print_exc()
        explained = isinstance(error, Failed | InputError)
        return Result("FAILED", str(error) if explained else f"{type(error).__name__}: {str(error)[:300]}")


def _agreed(line: Line, own: Result, meeting: dist.ProcessGroup) -> Result:
    """The first failure on any rank, or else the result of the rank that ran the line."""
    arrived = dist.barrier(group=meeting, async_op=True)
    try:
        arrived.wait(PATIENCE if own.status == "FAILED" and line.rank is None else LONGEST_LINE)
    except RuntimeError:
        if own.status == "FAILED" and not arrived.is_completed():
            return Result("FAILED", f"on rank {runtime.rank()} alone: {own.detail}", alone=True)
        return Result("FAILED", f"rank {runtime.rank()} lost touch with another rank", alone=True)
    results = runtime.gather(own)
    for rank, result in enumerate(results):
        if result.status == "FAILED":
            return Result("FAILED", f"on rank {rank}: {result.detail}") if rank else result
    return results[line.rank or 0]


@contextmanager
def _captured(log: io.StringIO) -> Iterator[None]:
    with ExitStack() as held:
        held.enter_context(redirect_stdout(log))
        held.enter_context(redirect_stderr(log))
        for name in ("honesty_train", "data_builders"):
            logger = logging.getLogger(name)
            held.callback(setattr, logger, "handlers", logger.handlers)
            logger.handlers = [logging.StreamHandler(log)]
        yield
