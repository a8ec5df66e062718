"""One module for each trainer. It holds `KIND`, and is imported when a round uses it."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from honesty_train.training.kinds.kind import Kind


def find_kind(trainer: str) -> "Kind":
    """`trainer` is a name in `data_builders.trainers.TRAINERS`."""
    return importlib.import_module(f"{__name__}.{trainer}").KIND
