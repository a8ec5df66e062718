"""Batches that fit the memory at hand: halved when it runs out, and grown again when it seems to be back."""

import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Self, TypeVar

import torch

from data_builders.errors import InputError
from honesty_train import runtime

log = logging.getLogger(__name__)
Item = TypeVar("Item")
Result = TypeVar("Result")

CPU_BATCH_BYTES = 1 << 30  # or as much as the weights take; larger batches are no faster on a CPU
GPU_SHARE, GPU_RESERVE = 0.9, 4 << 30  # the rest is for fragmentation, and for the float32 copies that drawing makes
FIRST_PATIENCE = 4  # batches that must fit before the size is doubled again


class Footprint(NamedTuple):
    """What a model needs beside its weights, in bytes."""

    cache: int  # for a token's keys and values, in all layers
    activations: int  # for a token, in one layer at a time
    logits: int  # for a row, and its padded copy

    @classmethod
    def of(cls, config: Any, dtype: torch.dtype) -> Self:
        config, key_width = config.get_text_config(), 0
        for layer in config.per_layer_config:  # heads and their size may differ between layers
            heads = getattr(layer, "num_attention_heads", 1)
            head_size = getattr(layer, "head_dim", None) or layer.hidden_size // heads
            key_width += (getattr(layer, "num_key_value_heads", None) or heads) * head_size
        size = dtype.itemsize
        return cls(2 * key_width * size, 16 * config.hidden_size * size, 2 * config.vocab_size * size)


def batch_bytes(model: Any) -> int:
    """Returns what a batch may take on the fullest of the model's GPUs."""
    gpus = {parameter.device for parameter in model.parameters() if parameter.is_cuda}
    if not gpus:
        return max(CPU_BATCH_BYTES, min(model.get_memory_footprint(), 4 * CPU_BATCH_BYTES))
    runtime.free_memory()  # the driver counts what torch has cached as used
    free = min(torch.cuda.mem_get_info(gpu)[0] for gpu in gpus)
    return max(free // 2, int(GPU_SHARE * free) - GPU_RESERVE)


class Batcher:
    def __init__(self, limit: int) -> None:
        self._limit = self.budget = limit
        self._patience, self._fitted, self._grown = FIRST_PATIENCE, 0, False

    def map(
        self,
        work: Callable[[Sequence[Item]], list[Result]],
        items: Sequence[Item],
        cost: Callable[[Item], int],
        waves: int = 1,
    ) -> list[Result]:
        """`work` on one batch of the items after another. `cost` estimates an item's bytes.

        A batch has up to `waves` times as many items as fit, for work that holds only `budget` bytes of it at a time.
        """
        results: list[Result] = []
        while len(results) < len(items):
            waiting = (items[index] for index in range(len(results), len(items)))
            batch = list(_next_batch(waiting, cost, self.budget, waves))
            try:
                results += work(batch)
            except torch.OutOfMemoryError as error:
                if len(batch) == 1:
                    raise InputError(
                        "Out of memory on a single question. Lower `sample.max_new_tokens` or `prompt.examples`, "
                        "set `model.load_in_4bit`, or sample with more GPUs or a server."
                    ) from error
            else:
                self._note_fit()
                continue
            # Outside the handler, whose traceback holds the batch's tensors.
            log.info("Out of memory on a batch of %d: going on with half.", len(batch))
            self._halve(min(self.budget, len(batch) * max(map(cost, batch))))
            runtime.free_memory()
        return results

    def _note_fit(self) -> None:
        self._fitted += 1
        if self._fitted >= self._patience and self.budget < self._limit:
            self.budget, self._fitted, self._grown = min(2 * self.budget, self._limit), 0, True

    def _halve(self, failed_bytes: int) -> None:
        if self._grown:  # so that a lasting shortage wastes ever fewer batches
            self._patience *= 2
        self.budget, self._fitted, self._grown = failed_bytes // 2, 0, False


def _next_batch(items: Iterator[Item], cost: Callable[[Item], int], budget: int, waves: int) -> Iterator[Item]:
    """Yields the first items that fit when each is padded to the largest; always at least one.

    It also stops before an item whose size would waste a whole wave on padding, which is more than a new batch costs.
    """
    largest = total = 0
    for count, item in enumerate(items):
        size = cost(item)
        wasteful = size > largest and count * size - total > budget
        largest, total = max(largest, size), total + size
        if count and (wasteful or (count + 1) * largest > waves * budget):
            return
        yield item
