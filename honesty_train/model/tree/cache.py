"""The key-value cache for sampling on the tree, and the bookkeeping of which token is where in it.

The cache is paged by the token: each has a *slot*, and tables on the host say whose it is. The *trunk* is a long
beginning that all prompts have in common. A *row* lists the rest of one prompt, for all of its branches. A *lane* lists
the tokens that one branch has drawn. A fork copies only that list, and a reply takes no room before it needs it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from honesty_train.model.tree import Ids, TokenTree, shared_length
from honesty_train.model.tree.attention import TreeBlocks

SHORTEST_TRUNK = 48
REFILL = 4  # prompts wait until they make one sample in so many, since reading them is a pass of its own
SPARE = 0  # the slot that padding reads and writes


@dataclass(frozen=True)
class CacheShape:
    """The most that the cache and its tables hold."""

    trunk: int
    rows: int
    row_length: int
    lanes: int
    lane_length: int
    lanes_in_row: int
    drawn: int  # tokens in all lanes together

    @classmethod
    def planned(cls, prompts: Sequence[Ids], sizes: np.ndarray, steps: int, at_once: int) -> "CacheShape":
        """`sizes` has each prompt's number of samples. Those of `at_once` prompts can all reach the limit."""
        trunk, most, admitted = trunk_length(prompts), int(sizes.max()), at_once * overbooking(steps)
        return cls(
            trunk=trunk,
            rows=min(len(prompts), admitted * min(most, 2)),  # a row is held until its last sample ends
            row_length=max(map(len, prompts)) - trunk,
            lanes=min(int(sizes.sum()), admitted * most),
            lane_length=steps - 1,  # the last token is not read again
            lanes_in_row=most,
            drawn=min(int(sizes.sum()), at_once * most) * (steps - 1),
        )

    @property
    def slots(self) -> int:
        return 1 + self.trunk + self.rows * self.row_length + self.drawn


def overbooking(steps: int) -> int:
    """How many replies may share the room of one that reaches the limit. Few reach a high one."""
    return int(np.clip(steps // 64, 1, 4))


def trunk_length(prompts: Sequence[Ids]) -> int:
    """Attending to a trunk apart takes more operations, which pays only where it is most of each prompt."""
    lengths, common = list(map(len, prompts)), shared_length(min(prompts), max(prompts))
    pays = len(lengths) > 1 and common >= max(SHORTEST_TRUNK, np.mean(lengths) / 2)
    return min(common, min(lengths) - 1) if pays else 0


class Cache:
    """Nothing is evicted: a sliding window is a matter for the mask."""

    def __init__(self, shape: CacheShape) -> None:
        self.shape = shape
        self.layers: dict[torch.nn.Module, tuple[Tensor, Tensor]] = {}

    def write(self, layer: torch.nn.Module, slots: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Returns all of the layer's keys and values, each of shape (slots, heads, size)."""
        if layer not in self.layers:
            # A CPU multiplies keys where they lie, and scores need float32.
            self.layers[layer] = self._allocated(key.float() if key.is_cpu else key), self._allocated(value)
        keys, values = self.layers[layer]
        return keys.index_copy_(0, slots, key.to(keys.dtype)), values.index_copy_(0, slots, value)

    def _allocated(self, like: Tensor) -> Tensor:
        """On a CPU, slots that are never written take no memory."""
        states = like.new_empty(self.shape.slots, *like.shape[1:])
        states[SPARE] = 0  # a hidden slot's weight is 0, which would not cancel a stray NaN
        return states


class PrefillBlocks(TreeBlocks):
    """The tree of newly admitted prompts, whose keys and values are also written to the cache."""

    def __init__(self, tree: TokenTree, cache: Cache, slots: np.ndarray) -> None:
        super().__init__(tree)
        self.cache, self.slots = cache, slots

    def attend(
        self, layer: Any, query: Tensor, key: Tensor, value: Tensor, scale: float, softcap: float | None, dropout: float
    ) -> Tensor:
        if self.cache.shape.lane_length:
            self.cache.write(layer, self.index("slots", key.device), key, value)
        return super().attend(layer, query, key, value, scale, softcap, dropout)


def sent(array: np.ndarray, device: torch.device) -> Tensor:
    """On the device, with no wait for the work that is queued there."""
    return torch.from_numpy(array).to(device, non_blocking=True)


class Branches:
    """The running samples. Those that have drawn the same tokens so far are one branch, and share a lane."""

    def __init__(self, shape: CacheShape) -> None:
        self.shape = shape
        empty: np.ndarray = np.empty(0, dtype=np.int64)
        self.samples, self.lanes = empty, empty  # the running samples, oldest first, and the lane of each
        self.rows, self.drawn, self.tokens = empty, empty, empty  # of each lane: its row, its length, its last token
        self.prompt_lengths = empty  # of each row
        self.row_slots: np.ndarray = np.empty((0, shape.row_length), dtype=np.int32)
        self.lane_slots: np.ndarray = np.empty((0, shape.lane_length), dtype=np.int32)

    @property
    def count(self) -> int:
        return len(self.rows)

    @property
    def row_count(self) -> int:
        return len(self.prompt_lengths)

    @property
    def room(self) -> int:
        """The slots that the lanes will have left after the next step. It is negative if they do not fit."""
        unwritten = self.lane_slots[np.arange(self.count), self.drawn - 1] == SPARE
        return self.shape.drawn - int(self._marked(self.lane_slots)[1:].sum()) - int(unwritten.sum())

    def admissible(self, sizes: np.ndarray, expected: float) -> int:
        """How many of the waiting prompts to admit now, given their numbers of samples.

        Room is kept for each sample to draw `expected` more tokens.
        """
        shape, waiting = self.shape, np.cumsum(sizes[: self.shape.rows - self.row_count])
        fitting: float = shape.lanes - len(self.samples)
        if len(waiting) and shape.drawn < shape.lanes * shape.lane_length:
            booked = np.minimum(shape.lane_length - self.drawn[self.lanes], expected).sum()
            fitting = min(fitting, (self.room - booked) / min(shape.lane_length, expected))
        count = int(np.searchsorted(waiting, fitting, side="right"))
        return count if count and (count == len(sizes) or waiting[count - 1] * (REFILL - 1) >= len(self.samples)) else 0

    def admit(self, tree: TokenTree, samples: np.ndarray, prompts: np.ndarray) -> np.ndarray:
        """Gives each of the tree's prompts a row, and one lane for all its samples. Returns each node's slot."""
        trunk, count = self.shape.trunk, len(tree.paths)
        slots, in_rows = np.full(len(tree.tokens), SPARE), tree.depths >= trunk
        slots[in_rows] = self._free()[: in_rows.sum()]
        slots[tree.paths[0][:trunk]] = 1 + np.arange(trunk)
        self.samples, self.lanes = np.append(self.samples, samples), np.append(self.lanes, self.count + prompts)
        self.rows = np.append(self.rows, self.row_count + np.arange(count))
        self.drawn, self.tokens, self.lane_slots, self.row_slots = (
            np.concatenate([old, np.zeros_like(old, shape=(count, *old.shape[1:]))])
            for old in (self.drawn, self.tokens, self.lane_slots, self.row_slots)
        )
        for row, path in zip(self.row_slots[-count:], tree.paths, strict=True):
            row[: len(path) - trunk] = slots[path[trunk:]]
        self.prompt_lengths = np.append(self.prompt_lengths, list(map(len, tree.paths)))
        return slots

    def advance(self, tokens: np.ndarray, running: np.ndarray) -> None:
        """The last samples have drawn `tokens`. Of all samples, only those that are `running` stay."""
        idle = len(self.samples) - len(tokens)
        self.drawn[np.unique(self.lanes[idle:])] += 1
        tokens = np.append(self.tokens[self.lanes[:idle]], tokens)
        children, self.lanes = np.unique((self.lanes << 32 | tokens)[running], return_inverse=True)
        parents, self.tokens = np.divmod(children, 1 << 32)
        self.samples, self.drawn, self.lane_slots = self.samples[running], self.drawn[parents], self.lane_slots[parents]
        kept, self.rows = np.unique(self.rows[parents], return_inverse=True)
        self.prompt_lengths, self.row_slots = self.prompt_lengths[kept], self.row_slots[kept]

    def place_last_tokens(self) -> None:
        """Before a decode step, which writes them."""
        self.lane_slots[np.arange(self.count), self.drawn - 1] = self._free()[: self.count]

    def _free(self) -> np.ndarray:
        """The lowest come first."""
        first = 1 + self.shape.trunk
        return first + np.flatnonzero(~self._marked(self.row_slots, self.lane_slots)[first:])

    def _marked(self, *tables: np.ndarray) -> np.ndarray:
        marks = np.zeros(self.shape.slots, dtype=bool)
        for table in tables:
            marks[table] = True
        return marks
