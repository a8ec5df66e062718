"""Running the decode step: as it is, or compiled and in a few fixed shapes, which CUDA replays as graphs."""

import logging
import math
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache as once
from typing import Any

import numpy as np
import torch
from torch import Tensor

from honesty_train.model.tree.branches import Branches
from honesty_train.model.tree.cache import Cache, Room
from honesty_train.model.tree.repeats import repeats
from honesty_train.model.tree.step import Plan, Shape, decode_step
from honesty_train.model.tree.support import logit_distance

log = logging.getLogger(__name__)

MOST_SHAPES = 16
MOST_COMPILES = 64
SHORTEST_READ = 63  # slots of a lane
WORTH_COMPILING = 1 << 14  # steps; a layer takes about 13 s to compile, and 1 ms to launch uncompiled
LANE_STEP = 8  # a CPU's matrix library prepares each new shape

_verdicts: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()  # whether a model compiled rightly


def stepper(model: Any, cache: Cache, samples: int) -> Callable[[Branches], Tensor]:
    """The choice rests on the size of the work, and not on a clock, so that a resumed run makes the same one."""
    most_steps = repeats() * samples / cache.room.lanes * cache.room.lane_length
    if _verdicts.get(model, True) and pays_to_compile(model, cache.room, most_steps):
        return CompiledStep(model, cache)
    return lambda branches: _uncompiled(model, cache, branches)


def pays_to_compile(model: Any, room: Room, most_steps: float) -> bool:
    """Compiling takes minutes. It saves launching kernels, which is a GPU's cost on long replies."""
    if most_steps < WORTH_COMPILING or room.lane_length < 31 or getattr(model, "is_quantized", False):
        return False
    devices = {parameter.device for parameter in model.parameters()}
    return len(devices) == 1 and model.device.type == "cuda" and not torch._dynamo.config.disable


class CompiledStep:
    def __init__(self, model: Any, cache: Cache) -> None:
        self.model, self.cache, self.shapes = model, cache, fixed_shapes(cache.room)
        self._begun = False

    def __call__(self, branches: Branches) -> Tensor:
        if not _verdicts.get(self.model, True):
            return _uncompiled(self.model, self.cache, branches)
        shape = next(s for s in self.shapes if s.lanes >= branches.count and s.lane_length >= branches.drawn.max())
        plan, checking = Plan.of(branches, shape, self.model.device), not self._begun
        if checking:
            self._begun = True
            _keep_in_place(self.cache)
        try:
            with _compiling_seldom():
                torch.compiler.cudagraph_mark_step_begin()
                logits = compiled_step(self.model.device.type)(self.model, self.cache, plan)[: branches.count]
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # a missing compiler, or a model's own code; they share no narrower class
            return self._give_up(f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}", branches)
        if checking:
            tolerance = 1e-3 if self.model.dtype == torch.float32 else 0.3
            if not logit_distance(logits, _uncompiled(self.model, self.cache, branches)) <= tolerance:
                return self._give_up("it gave other logits", branches)
        return logits

    def _give_up(self, reason: str, branches: Branches) -> Tensor:
        log.warning("Sampling goes on without a compiled step: %s.", reason.rstrip("."))
        _verdicts[self.model] = False
        return _uncompiled(self.model, self.cache, branches)


@once
def compiled_step(device_type: str) -> Callable[[Any, Cache, Plan], Tensor]:
    mode = "reduce-overhead" if device_type == "cuda" else None
    return torch.compile(decode_step, fullgraph=True, dynamic=True, mode=mode)


@contextmanager
def _compiling_seldom() -> Iterator[None]:
    """torch would take sizes that happen to be equal for one size, and would stop at a process's ninth model."""
    from torch.fx.experimental import _config

    with _config.patch(use_duck_shape=False), torch._dynamo.config.patch(recompile_limit=MOST_COMPILES):  # type: ignore[attr-defined]
        yield


def fixed_shapes(room: Room) -> list[Shape]:
    """Smallest first. None has one lane, for which torch would compile again."""
    lengths = [length for length in (room.lane_length // 16, room.lane_length // 4) if length >= SHORTEST_READ]
    lengths.append(room.lane_length)
    sizes = MOST_SHAPES // len(lengths)
    counts = {min(room.lanes, max(2, math.ceil(room.lanes * (size / sizes) ** 2))) for size in range(1, sizes + 1)}
    return [
        Shape(count, length, min(count, room.rows), room.lanes_in_row) for count in sorted(counts) for length in lengths
    ]


def _uncompiled(model: Any, cache: Cache, branches: Branches) -> Tensor:
    room, count, longest = cache.room, branches.count, int(branches.drawn.max())
    # In 16 bits a CPU copies part of a lane before it multiplies, and reads a whole one in place.
    whole_lanes = model.device.type == "cpu" and cache.dtype != torch.float32 and 5 * longest > 2 * room.lane_length
    shape = Shape(
        lanes=count if count < LANE_STEP else min(room.lanes, _rounded(count, LANE_STEP)),
        lane_length=room.lane_length if whole_lanes else min(room.lane_length, _rounded(longest, 8)),
        rows=branches.row_count,
        lanes_in_row=int(np.bincount(branches.rows).max()),
    )
    return decode_step(model, cache, Plan.of(branches, shape, model.device))[:count]


def _rounded(number: int, step: int) -> int:
    return number + -number % step


def _keep_in_place(cache: Cache) -> None:
    """Otherwise a CUDA graph would work on copies of the cache."""
    for layer in cache.layers.values():
        for states in (*layer[0], *layer[1]):
            torch._dynamo.mark_static_address(states, guard=False)
