"""Terms that are added to the loss of any trainer of a language model."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from torch import Tensor

from honesty_train.model.tree import Ids


class Place(NamedTuple):
    """Where training is. Ranks and gradient accumulation divide a step into parts."""

    step: int
    steps_in_epoch: float
    part: int
    parts: int


class TermBatch(NamedTuple):
    pairs: list[tuple[Ids, Ids]]  # prompts and their replies
    value: Callable[[Tensor], Tensor]  # a mean, from a row of logits for each token of each reply


class Term(Protocol):
    name: str  # in the training log
    weight: float

    def batch(self, place: Place) -> TermBatch:
        """For this part of the step. It is never empty."""
