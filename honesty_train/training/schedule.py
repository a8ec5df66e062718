"""How long a round trains. It imports no torch, so that a dry run can say."""

import math
from typing import NamedTuple

SMALLEST_BATCH = 16  # over all ranks; a batch is not halved to less
SMALLEST_ON_DEVICE = 2  # KTO compares the rows of a device's batch


class Schedule(NamedTuple):
    batch_size: int  # on each device
    epochs: float
    steps: int


def plan_schedule(
    rows: int,
    *,
    batch_size: int,
    accumulation: int = 1,
    ranks: int = 1,
    epochs: float = 1,
    max_steps: int = -1,
    min_steps: int = 0,
    generations: int = 1,
    may_shrink: bool = True,
) -> Schedule:
    """Returns the batch size and epochs with which a round takes at least `min_steps` optimiser steps.

    A few steps leave a model between its old and its new behaviour, whatever the data. So a large batch is halved
    first, which repeats no row, and then whole epochs are added. `max_steps`, where it is above 0, is obeyed.

    A trainer that draws replies has `generations` of them in its batches for each row. Those batches must keep their
    groups whole, so it does not set `may_shrink`.
    """
    if max_steps > 0:
        return Schedule(batch_size, epochs, max_steps)

    def steps_in_epoch(size: int) -> int:
        global_batch = size * accumulation * ranks
        if generations > 1:  # TRL drops an epoch's last, partial batch
            return max(1, rows * generations // global_batch)
        return max(1, math.ceil(rows / global_batch))

    while may_shrink and math.ceil(epochs * steps_in_epoch(batch_size)) < min_steps:
        half = batch_size // 2
        if half < SMALLEST_ON_DEVICE or half * accumulation * ranks < SMALLEST_BATCH:
            break
        batch_size = half
    if math.ceil(epochs * steps_in_epoch(batch_size)) < min_steps:
        epochs = math.ceil(min_steps / steps_in_epoch(batch_size))
    return Schedule(batch_size, epochs, math.ceil(epochs * steps_in_epoch(batch_size)))
