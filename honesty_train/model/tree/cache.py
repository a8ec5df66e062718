"""Keys and values for sampling on the tree, allocated once and in three parts.

The *trunk* is a long beginning that all prompts have in common. A *row* holds the rest of one prompt, for all of its
branches. A *lane* holds the tokens that one branch has drawn.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from honesty_train.model.tree.attention import TreeBlocks
from honesty_train.model.tree.trie import Ids, TokenTree, padded, shared_length

SHORTEST_TRUNK = 48


@dataclass(frozen=True)
class Room:
    """The cache's sizes."""

    trunk: int
    rows: int
    row_length: int
    lanes: int
    lane_length: int
    lanes_in_row: int

    @classmethod
    def planned(cls, prompts: Sequence[Ids], sizes: np.ndarray, steps: int, at_once: int) -> "Room":
        """`sizes` has each prompt's number of samples, any of which may come to need a lane of its own."""
        trunk, most = trunk_length(prompts), int(sizes.max())
        return cls(
            trunk=trunk,
            rows=min(len(prompts), at_once * min(most, 2)),  # a row is held until its last sample ends
            row_length=max(map(len, prompts)) - trunk,
            lanes=min(int(sizes.sum()), at_once * most),
            lane_length=steps - 1,  # the last token is not read again
            lanes_in_row=most,
        )


def trunk_length(prompts: Sequence[Ids]) -> int:
    """Attending to a trunk apart takes more operations, which pays only where it is most of each prompt."""
    lengths, common = list(map(len, prompts)), shared_length(min(prompts), max(prompts))
    pays = len(lengths) > 1 and common >= max(SHORTEST_TRUNK, np.mean(lengths) / 2)
    return min(common, min(lengths) - 1) if pays else 0


class Stored(NamedTuple):
    """One layer's keys, or its values."""

    trunk: Tensor  # (heads, tokens, size)
    rows: Tensor  # (rows, heads, tokens, size)
    lanes: Tensor  # (lanes, heads, tokens, size)


class Cache:
    """Nothing is evicted: a sliding window is a matter for the mask."""

    def __init__(self, room: Room) -> None:
        self.room = room
        self.layers: dict[torch.nn.Module, tuple[Stored, Stored]] = {}

    @property
    def dtype(self) -> torch.dtype:
        return next(iter(self.layers.values()))[0].lanes.dtype

    def move(self, rows: np.ndarray, slots: np.ndarray) -> None:
        """`rows` holds sources and destinations. `slots` holds those of lanes, and a place in them."""
        if not rows.size and not slots.size:
            return
        on_device: dict[torch.device, tuple[Tensor, Tensor]] = {}
        for layer in self.layers.values():
            device = layer[0].rows.device
            if device not in on_device:
                on_device[device] = sent(rows, device), sent(slots, device)
            (from_row, to_row), (from_lane, to_lane, slot) = on_device[device]
            for stored in layer:
                if rows.size:
                    stored.rows.index_copy_(0, to_row, stored.rows.index_select(0, from_row))
                if slots.size:
                    stored.lanes[to_lane, :, slot] = stored.lanes[from_lane, :, slot]


class PromptBlocks(TreeBlocks):
    """The tree of newly admitted prompts, whose keys and values are also written to the cache."""

    def __init__(self, tree: TokenTree, cache: Cache, first_row: int) -> None:
        super().__init__(tree)
        self.cache, self.first_row = cache, first_row
        self.trunk_nodes = tree.paths[0][: cache.room.trunk]
        self.row_nodes, _ = padded([path[cache.room.trunk :] for path in tree.paths])

    def attend(
        self, layer: Any, query: Tensor, key: Tensor, value: Tensor, scale: float, softcap: float | None, dropout: float
    ) -> Tensor:
        if self.cache.room.lane_length:
            if layer not in self.cache.layers:
                self.cache.layers[layer] = self._allocated(key), self._allocated(value)
            count, length = self.row_nodes.shape
            for stored, states in zip(self.cache.layers[layer], (key, value), strict=True):
                rows = stored.rows[self.first_row : self.first_row + count]
                rows[:, :, :length] = self.gather(states, "row_nodes").transpose(1, 2)
        return super().attend(layer, query, key, value, scale, softcap, dropout)

    def _allocated(self, states: Tensor) -> Stored:
        """With zeros: a hidden slot's weight is 0, which would not cancel a stray NaN."""
        room, (_, heads, size) = self.cache.room, states.shape
        return Stored(
            trunk=self.gather(states, "trunk_nodes").transpose(0, 1).contiguous(),
            rows=states.new_zeros(room.rows, heads, room.row_length, size),
            lanes=states.new_zeros(room.lanes, heads, room.lane_length, size),
        )


def sent(array: np.ndarray, device: torch.device) -> Tensor:
    """On the device, with no wait for the work that is queued there."""
    return torch.from_numpy(array).to(device, non_blocking=True)
