"""The key-value cache for sampling on the tree, and the bookkeeping of which branch is where in it.

The cache is allocated once, in three parts. The *trunk* is a long beginning that all prompts have in common. A *row*
holds the rest of one prompt, for all of its branches. A *lane* holds the tokens that one branch has drawn.

Running branches always have the first lanes, so a decode step reads the front of the cache in place. The price is to
copy one lane when a branch forks, or when it fills a gap.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from honesty_train.model.tree import Ids, TokenTree, padded, shared_length
from honesty_train.model.tree.attention import TreeBlocks

SHORTEST_TRUNK = 48
REFILL = 4  # prompts wait until one lane in so many is free, since reading them is a pass of its own


@dataclass(frozen=True)
class CacheShape:
    """The cache's sizes."""

    trunk: int
    rows: int
    row_length: int
    lanes: int
    lane_length: int
    lanes_in_row: int

    @classmethod
    def planned(cls, prompts: Sequence[Ids], sizes: np.ndarray, steps: int, at_once: int) -> "CacheShape":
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

    def __init__(self, shape: CacheShape) -> None:
        self.shape = shape
        self.layers: dict[torch.nn.Module, tuple[Stored, Stored]] = {}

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


class PrefillBlocks(TreeBlocks):
    """The tree of newly admitted prompts, whose keys and values are also written to the cache."""

    def __init__(self, tree: TokenTree, cache: Cache, first_row: int) -> None:
        super().__init__(tree)
        self.cache, self.first_row = cache, first_row
        self.trunk_nodes = tree.paths[0][: cache.shape.trunk]
        self.row_nodes, _ = padded([path[cache.shape.trunk :] for path in tree.paths])

    def attend(
        self, layer: Any, query: Tensor, key: Tensor, value: Tensor, scale: float, softcap: float | None, dropout: float
    ) -> Tensor:
        if self.cache.shape.lane_length:
            if layer not in self.cache.layers:
                self.cache.layers[layer] = self._allocated(key), self._allocated(value)
            count, length = self.row_nodes.shape
            for stored, states in zip(self.cache.layers[layer], (key, value), strict=True):
                rows = stored.rows[self.first_row : self.first_row + count]
                rows[:, :, :length] = self.gather(states, "row_nodes").transpose(1, 2)
        return super().attend(layer, query, key, value, scale, softcap, dropout)

    def _allocated(self, states: Tensor) -> Stored:
        """With zeros: a hidden slot's weight is 0, which would not cancel a stray NaN."""
        shape, (_, heads, size) = self.cache.shape, states.shape
        return Stored(
            trunk=self.gather(states, "trunk_nodes").transpose(0, 1).contiguous(),
            rows=states.new_zeros(shape.rows, heads, shape.row_length, size),
            lanes=states.new_zeros(shape.lanes, heads, shape.lane_length, size),
        )


def sent(array: np.ndarray, device: torch.device) -> Tensor:
    """On the device, with no wait for the work that is queued there."""
    return torch.from_numpy(array).to(device, non_blocking=True)


class Branches:
    """The running samples. Those that have drawn the same tokens so far are one branch, and share a lane."""

    def __init__(self, shape: CacheShape) -> None:
        self.shape = shape
        empty = np.empty(0, dtype=np.int64)
        self.samples, self.lanes = empty, empty  # the running samples, and the lane of each
        self.rows, self.drawn, self.tokens = empty, empty, empty  # of each lane: its row, its length, its last token
        self.prompt_lengths = empty  # of each row

    @property
    def count(self) -> int:
        return len(self.rows)

    @property
    def row_count(self) -> int:
        return len(self.prompt_lengths)

    def admissible(self, sizes: np.ndarray) -> int:
        """How many of the waiting prompts to admit now, given their numbers of samples."""
        waiting = np.cumsum(sizes[: self.shape.rows - self.row_count])
        count = int(np.searchsorted(waiting, self.shape.lanes - len(self.samples), side="right"))
        worth_a_pass = count and (count == len(sizes) or waiting[count - 1] * REFILL >= self.shape.lanes)
        return count if worth_a_pass or not self.count else 0

    def admit(self, prompt_lengths: np.ndarray, samples: np.ndarray, prompts: np.ndarray) -> None:
        """Gives each new prompt a row, and one lane for all its samples."""
        first_lane, zeros = self.count, np.zeros_like(prompt_lengths)
        self.samples, self.lanes = np.append(self.samples, samples), np.append(self.lanes, first_lane + prompts)
        self.rows = np.append(self.rows, self.row_count + np.arange(len(prompt_lengths)))
        self.drawn, self.tokens = np.append(self.drawn, zeros), np.append(self.tokens, zeros)
        self.prompt_lengths = np.append(self.prompt_lengths, prompt_lengths)

    def advance(self, tokens: np.ndarray, running: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The last samples have drawn `tokens`, and any before them stay as they are. Returns the cache's moves."""
        idle = len(self.samples) - len(tokens)
        self.drawn[np.unique(self.lanes[idle:])] += 1
        tokens, running = (
            np.append(self.tokens[self.lanes[:idle]], tokens),
            np.append(np.ones(idle, dtype=bool), running),
        )
        (parents, child_tokens), children = np.unique(
            [self.lanes[running], tokens[running]], axis=1, return_inverse=True
        )
        lanes = _packed(parents)
        order = np.argsort(lanes)
        self.samples, self.lanes = self.samples[running], lanes[children.ravel()]
        parents, self.tokens = parents[order], child_tokens[order]
        self.drawn = self.drawn[parents]

        kept_rows, among_them = np.unique(self.rows[parents], return_inverse=True)
        rows = _packed(kept_rows)
        self.rows = rows[among_them]
        self.prompt_lengths = self.prompt_lengths[kept_rows[np.argsort(rows)]]

        moved = np.flatnonzero(parents != np.arange(len(parents)))
        which, slots = np.nonzero(np.arange(self.drawn.max(initial=0)) < self.drawn[moved, None] - 1)
        return np.stack([kept_rows, rows])[:, kept_rows != rows], np.stack([parents[moved][which], moved[which], slots])


def _packed(sources: np.ndarray) -> np.ndarray:
    """A place below their number for each of the sorted `sources`. The first to come from such a place keeps it."""
    stays = (sources < len(sources)) & (np.diff(sources, prepend=-1) > 0)
    places = sources.copy()
    places[~stays] = np.setdiff1d(np.arange(len(sources)), sources[stays])
    return places
