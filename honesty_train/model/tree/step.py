"""The two passes of sampling on the tree: the prefill of new prompts, and the decode step of the running branches.

In a decode step a token attends to the trunk, to its prompt's row and to its own lane apart. The parts are merged by
their log-sum-exps, as in FlashDecoding (Dao et al., 2023). A CPU reads the row and the lane as one part.
"""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from honesty_train.model.tree import TokenTree
from honesty_train.model.tree.attention import (
    grouped,
    scores,
    shares_of,
    tree_pass,
    ungrouped,
    using_tree_attention,
    window_of,
)
from honesty_train.model.tree.cache import Branches, Cache, CacheShape, PrefillBlocks, sent
from honesty_train.model.tree.sparse import SparseAttention

HIDDEN = -1e30  # finite, since a window can hide the whole of one part
MULTIPLE = 8  # of a step's sizes, since matrix libraries prepare each new shape
KEYS_AT_ONCE = 1 << 27  # numbers that are copied out of the cache
SPARSE_DEVICES = ("cpu",)


def prefill(model: Any, cache: Cache, tree: TokenTree, slots: np.ndarray) -> Tensor:
    """Writes the tree's nodes to these slots of the cache, and returns the next logits of each prompt."""
    ends = np.array([path[-1] for path in tree.paths])
    with using_tree_attention(model):
        return tree_pass(model, tree.tokens, tree.depths, PrefillBlocks(tree, cache, slots), ends).logits[0]


def decode_step(model: Any, cache: Cache, branches: Branches) -> Tensor:
    """Writes each branch's last token to the cache, and returns its next logits."""
    return planned_step(model, cache, Plan.of(branches, model.device))[: branches.count]


def planned_step(model: Any, cache: Cache, plan: "Plan") -> Tensor:
    tokens, earlier, prompt_lengths = plan.lanes[:3]
    positions, blocks = prompt_lengths + earlier, StepBlocks(cache, plan)
    with using_tree_attention(model):
        return model(input_ids=tokens[None], position_ids=positions[None], blocks=blocks, use_cache=False).logits[0]


class Sizes(NamedTuple):
    """How much of the cache a step reads."""

    lanes: int
    lane_length: int
    rows: int
    lanes_in_row: int

    @classmethod
    def needed(cls, branches: Branches) -> "Sizes":
        lanes_in_row = int(np.bincount(branches.rows).max())
        return cls(branches.count, int(branches.drawn.max()), branches.row_count, lanes_in_row)

    def rounded(self) -> "Sizes":
        lanes = self.lanes if self.lanes < MULTIPLE else self.lanes + -self.lanes % MULTIPLE
        return self._replace(lanes=lanes, lane_length=self.lane_length + -self.lane_length % MULTIPLE)

    def within(self, shape: CacheShape) -> "Sizes":
        return Sizes(*(min(size, getattr(shape, name)) for name, size in self._asdict().items()))


class Plan(NamedTuple):
    """All that a decode step needs from the host. Lanes beyond the running branches are padding."""

    # (5, lanes): each one's token, the number before it in the lane, its prompt's length, its place in `grid`, its slot
    lanes: Tensor
    grid: Tensor  # (rows, lanes in a row): the lanes of each row
    lane_slots: Tensor
    row_slots: Tensor

    @classmethod
    def of(cls, branches: Branches, device: torch.device, sizes: Sizes | None = None) -> "Plan":
        sizes = sizes or Sizes.needed(branches).rounded().within(branches.shape)
        count, (lane_count, lane_length, row_count, lanes_in_row) = branches.count, sizes
        order = np.argsort(branches.rows, kind="stable")
        rows = branches.rows[order]
        places = np.empty_like(order)
        places[order] = rows * lanes_in_row + np.arange(count) - np.searchsorted(rows, rows)
        lanes, earlier = np.zeros((5, lane_count), dtype=np.int64), branches.drawn - 1
        written = branches.lane_slots[np.arange(count), earlier]
        lanes[:, :count] = branches.tokens, earlier, branches.prompt_lengths[branches.rows], places, written
        grid = np.zeros((row_count, lanes_in_row), dtype=np.int64)
        grid.flat[places] = np.arange(count)
        lane_slots = np.pad(branches.lane_slots[:, :lane_length], [(0, lane_count - count), (0, 0)])
        row_slots = np.pad(branches.row_slots, [(0, row_count - branches.row_count), (0, 0)])
        return cls(*(sent(array, device) for array in (lanes, grid, lane_slots, row_slots)))

    @property
    def sizes(self) -> Sizes:
        return Sizes(*self.lane_slots.shape, *self.grid.shape)


class StepBlocks:
    def __init__(self, cache: Cache, plan: Plan) -> None:
        self.cache, self.plan = cache, plan
        self._readings: dict[tuple[Any, ...], _Reading] = {}

    def attend(
        self, layer: Any, query: Tensor, key: Tensor, value: Tensor, scale: float, softcap: float | None, dropout: float
    ) -> Tensor:
        kind = window_of(layer), query.shape[1], key.shape[1], query.device
        if kind not in self._readings:
            self._readings[kind] = _Reading(self.cache.shape, self.plan, *kind)
        reading = self._readings[kind]
        keys, values = self.cache.write(layer, reading.plan.lanes[4], key, value)
        query = query.float() * scale
        merged = (reading.in_place if query.device.type in SPARSE_DEVICES else reading.copied)(
            query, keys, values, softcap
        )
        if self.cache.shape.trunk:
            merged = _merged(*merged, *reading.trunk(query, keys, values, softcap))
        return merged[0]


class _Reading:
    """What the layers of one kind read in a step. Its methods give an output, and the log-sum-exp of its scores."""

    def __init__(
        self, shape: CacheShape, plan: Plan, window: int | None, heads: int, key_heads: int, device: torch.device
    ) -> None:
        self.plan = plan = Plan(*(tensor.to(device) for tensor in plan))
        self._trunk, self._key_heads, self._groups = shape.trunk, key_heads, heads // key_heads
        earlier, prompt_lengths = plan.lanes[1:3, :, None]
        in_prompt = torch.arange(shape.trunk + shape.row_length, device=device)
        behind = prompt_lengths + earlier - in_prompt, earlier - torch.arange(plan.sizes.lane_length, device=device)
        hidden = [in_prompt >= prompt_lengths, behind[1] < 0]
        if window:
            hidden = [one | (distance >= window) for one, distance in zip(hidden, behind, strict=True)]
        self._trunk_mask = (hidden[0][:, : shape.trunk] * HIDDEN).repeat_interleave(self._groups, 0)
        self._hidden = hidden[0][:, shape.trunk :], hidden[1]
        self._sparse: SparseAttention | None = None

    def trunk(self, query: Tensor, keys: Tensor, values: Tensor, softcap: float | None) -> tuple[Tensor, Tensor]:
        keys, values = (states[1 : 1 + self._trunk].transpose(0, 1) for states in (keys, values))
        shares, total = shares_of(scores(grouped(query[None], self._groups), keys, softcap) + self._trunk_mask)
        return ungrouped(shares.to(values.dtype) @ values, len(query)), ungrouped(total, len(query))

    def in_place(self, query: Tensor, keys: Tensor, values: Tensor, softcap: float | None) -> tuple[Tensor, Tensor]:
        """Each token reads its row and its lane as one."""
        if not self._sparse:
            plan = self.plan
            slots = torch.cat([plan.row_slots[plan.lanes[3] // plan.sizes.lanes_in_row], plan.lane_slots], 1)
            self._sparse = SparseAttention(slots.numpy(), ~torch.cat(self._hidden, 1).numpy(), query.shape[1], keys)
        return self._sparse(query, keys, values, softcap)

    def copied(self, query: Tensor, keys: Tensor, values: Tensor, softcap: float | None) -> tuple[Tensor, Tensor]:
        """A row is read once, for all of its lanes."""
        (on_rows, on_lanes), grid, places = self._copies, self.plan.grid, self.plan.lanes[3]
        own = _attend(grouped(query[:, None], self._groups), keys, values, *on_lanes, softcap)
        by_row = query.index_select(0, grid.flatten()).unflatten(0, grid.shape)
        rows = _attend(grouped(by_row, self._groups), keys, values, *on_rows, softcap)
        return _merged(
            *(states.flatten(1, 2) for states in own),
            *(ungrouped(states, grid.shape[1]).index_select(0, places) for states in rows),
        )

    @cached_property
    def _copies(self) -> list[tuple[Tensor, Tensor]]:
        """For the rows and for the lanes: where each head's keys lie, and the mask."""
        plan, (in_row, in_lane) = self.plan, (hidden * HIDDEN for hidden in self._hidden)
        heads = torch.arange(self._key_heads, device=in_row.device)[:, None]
        masks = in_row[plan.grid].repeat_interleave(self._groups, 1)[:, None], in_lane[:, None, None]
        tables = plan.row_slots, plan.lane_slots
        return [(slots[:, None] * len(heads) + heads, mask) for slots, mask in zip(tables, masks, strict=True)]


def _attend(
    queries: Tensor, keys: Tensor, values: Tensor, places: Tensor, mask: Tensor, softcap: float | None
) -> tuple[Tensor, Tensor]:
    count = max(1, KEYS_AT_ONCE // (places[0].numel() * keys.shape[2]))
    if len(queries) > count:
        parts = zip(*(whole.split(count) for whole in (queries, places, mask)), strict=True)
        outputs, totals = zip(*(_attend(q, keys, values, at, own, softcap) for q, at, own in parts), strict=True)
        return torch.cat(outputs), torch.cat(totals)
    keys, values = (
        one.flatten(0, 1).index_select(0, places.flatten()).unflatten(0, places.shape) for one in (keys, values)
    )
    shares, total = shares_of(scores(queries, keys, softcap) + mask)
    return shares.to(values.dtype) @ values, total


def _merged(output: Tensor, total: Tensor, other: Tensor, others_total: Tensor) -> tuple[Tensor, Tensor]:
    share = torch.sigmoid(others_total - total).to(output.dtype)
    return torch.lerp(output, other, share), torch.logaddexp(total, others_total)
