"""Ranks and stop signals. One process needs no torch for either."""

import functools
import gc
import os
import signal
import sys
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

from data_builders.errors import InputError

T = TypeVar("T")

STOPPED_EXIT_STATUS = 75  # EX_TEMPFAIL: the same command will resume
STOP_FILE_VARIABLE = "HONESTY_TRAIN_STOP_FILE"  # reaches ranks behind launchers that swallow signals
STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)

_signals: list[int] = []


class Stopped(Exception):
    """The run was asked to stop, and has saved what it had."""


def rank() -> int:
    return int(os.environ.get("RANK", 0))


def local_rank() -> int:
    return max(0, int(os.environ.get("LOCAL_RANK", 0)))


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def under_launcher() -> bool:
    return "LOCAL_RANK" in os.environ


def is_main() -> bool:
    return rank() == 0


def share_the_cores() -> None:
    """Before torch is imported. OpenMP's idle threads spin by default, and on a busy machine they starve the others.

    A short spin still spans the gap between two operations, where waking a thread would cost more than most of them.
    """
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
        os.environ.setdefault("GOMP_SPINCOUNT", "10000")


def use_huge_pages() -> None:
    """Before torch is imported. Each large tensor gets fresh memory, and in small pages that takes long to touch."""
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def limit_kernel_caches() -> None:
    """Before the first pass of a server. On a CPU, oneDNN keeps a plan for each of a thousand shapes, in two caches."""
    for variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(variable, "64")


def listen_for_stop() -> None:
    _signals.clear()
    for number in STOP_SIGNALS:
        signal.signal(number, lambda received, _: _signals.append(received))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)  # a SLURM job blocks them to shield the launcher


def stop_requested() -> bool:
    stop_file = os.environ.get(STOP_FILE_VARIABLE)
    return bool(_signals) or bool(stop_file and Path(stop_file).exists())


def raise_if_stopped() -> None:
    if stop_requested():
        raise Stopped


def gather(value: T) -> list[T]:
    """Every rank's value. Also a barrier."""
    if world_size() == 1:
        return [value]
    import torch.distributed as dist

    values: list[Any] = [None] * world_size()
    dist.all_gather_object(values, value, group=_host_group())
    return values


def together(work: Callable[[], T]) -> list[T]:
    """Run `work` on every rank. If one fails in an expected way they all do, so that none waits for ever."""
    result: T | None = None
    failure: Exception | None = None
    try:
        result = work()
    except (InputError, Stopped, OSError) as error:
        failure = error
    outcomes: list[tuple[Any, Exception | None]] = gather((result, failure))
    failure = failure or next((error for _, error in outcomes if error), None)
    if failure:
        raise failure
    return [value for value, _ in outcomes]


def on_main(work: Callable[[], T]) -> T:
    """Run `work` on the first rank, and give every rank its result."""
    if world_size() == 1:
        return work()
    import torch.distributed as dist

    box: list[Any] = [None]

    def fill() -> None:
        if is_main():
            box[0] = work()

    together(fill)
    dist.broadcast_object_list(box, group=_host_group())  # a gather would pad every rank's share to this size
    return box[0]


def leave() -> None:
    """At an end that all ranks reach. A process that exits inside a group may abort, and lose its exit status."""
    if _host_group.cache_info().currsize:
        import torch.distributed as dist

        gather(None)
        _host_group.cache_clear()
        dist.destroy_process_group()


def free_memory() -> None:
    gc.collect()
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_available():
        torch.cuda.empty_cache()


@functools.cache
def _host_group() -> Any:
    """A CPU group with a long timeout: one rank may grade for hours while the others wait."""
    import torch
    import torch.distributed as dist

    if not dist.is_initialized():
        backend = "gloo"
        if torch.cuda.is_available():
            gpus = torch.cuda.device_count()
            if local_rank() >= gpus:
                raise InputError(
                    f"There are more processes than GPUs on this node. Launch with --num_processes {gpus}."
                )
            torch.cuda.set_device(local_rank())
            # FSDP gathers its checkpoints in host memory.
            backend = "cuda:nccl,cpu:gloo" if os.environ.get("ACCELERATE_USE_FSDP") == "true" else "nccl"
        dist.init_process_group(backend, timeout=timedelta(hours=2))
    return dist.new_group(backend="gloo", timeout=timedelta(days=7))
