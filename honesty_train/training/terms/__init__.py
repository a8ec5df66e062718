"""Terms that are added to the loss of any trainer of a language model."""

from typing import Any, NamedTuple, Protocol

from torch import Tensor


class Place(NamedTuple):
    """Where training is. Ranks and gradient accumulation divide a step into parts."""

    step: int
    steps_in_epoch: float
    part: int
    parts: int


class Term(Protocol):
    name: str  # in the training log
    weight: float

    def __call__(self, model: Any, place: Place) -> Tensor:
        """A mean, for this part of the step. It makes as many forward passes on every rank."""
