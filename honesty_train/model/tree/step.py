"""The two passes of sampling on the tree: the prefill of new prompts, and the decode step of the running branches.

In a decode step a token attends to the trunk, to its prompt's row and to its own lane apart. The parts are merged by
their log-sum-exps, as in FlashDecoding (Dao et al., 2023).
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from honesty_train.model.tree import TokenTree
from honesty_train.model.tree.attention import grouped, scores, tree_pass, ungrouped, using_tree_attention, window_of
from honesty_train.model.tree.cache import Branches, Cache, CacheShape, PrefillBlocks, sent

HIDDEN = -1e30  # finite, since a window can hide the whole of one part
MULTIPLE = 8  # of a step's sizes, since matrix libraries prepare each new shape
KEYS_AT_ONCE = 1 << 19  # numbers, on a CPU; their float32 copy then stays in its cache, and needs no fresh pages


def prefill(model: Any, cache: Cache, tree: TokenTree, first_row: int) -> Tensor:
    """Writes the tree's prompts to the cache from `first_row` on, and returns the next logits of each."""
    ends = np.array([path[-1] for path in tree.paths])
    with using_tree_attention(model):
        return tree_pass(model, tree.tokens, tree.depths, PrefillBlocks(tree, cache, first_row), ends).logits[0]


def decode_step(model: Any, cache: Cache, branches: Branches) -> Tensor:
    """Writes each branch's last token to the cache, and returns its next logits."""
    return planned_step(model, cache, Plan.of(branches, model.device))[: branches.count]


def planned_step(model: Any, cache: Cache, plan: "Plan") -> Tensor:
    tokens, slots, prompt_lengths, _ = plan.lanes
    positions, blocks = prompt_lengths + slots, StepBlocks(cache, plan)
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

    lanes: Tensor  # (4, lanes): each one's token, its slot in the lane, its prompt's length, and its place in `grid`
    grid: Tensor  # (rows, lanes in a row): the lanes of each row
    slots: Tensor  # as many as are read in each lane

    @classmethod
    def of(cls, branches: Branches, device: torch.device, sizes: Sizes | None = None) -> "Plan":
        sizes = sizes or Sizes.needed(branches).rounded().within(branches.shape)
        count, (lane_count, lane_length, row_count, lanes_in_row) = branches.count, sizes
        order = np.argsort(branches.rows, kind="stable")
        rows = branches.rows[order]
        places = np.empty_like(order)
        places[order] = rows * lanes_in_row + np.arange(count) - np.searchsorted(rows, rows)
        lanes = np.zeros((4, lane_count), dtype=np.int64)
        lanes[:, :count] = branches.tokens, branches.drawn - 1, branches.prompt_lengths[branches.rows], places
        grid = np.zeros((row_count, lanes_in_row), dtype=np.int64)
        grid.flat[places] = np.arange(count)
        return cls(sent(lanes, device), sent(grid, device), torch.arange(lane_length, device=device))

    @property
    def sizes(self) -> Sizes:
        return Sizes(self.lanes.shape[1], len(self.slots), *self.grid.shape)


class StepBlocks:
    def __init__(self, cache: Cache, plan: Plan) -> None:
        self.cache, self.plan = cache, plan
        self._masks: dict[tuple[Any, ...], tuple[Tensor, Tensor, Tensor]] = {}

    def attend(
        self, layer: Any, query: Tensor, key: Tensor, value: Tensor, scale: float, softcap: float | None, dropout: float
    ) -> Tensor:
        keys, values = self.cache.layers[layer]
        lanes, grid = self.plan.lanes.to(query.device), self.plan.grid.to(query.device)
        count, groups, length = len(query), query.shape[1] // key.shape[1], len(self.plan.slots)
        (rows, width), each = grid.shape, torch.arange(count, device=query.device)
        keys.lanes[each, :, lanes[1]] = key
        values.lanes[each, :, lanes[1]] = value
        on_trunk, on_rows, on_lanes = self._masks_for(window_of(layer), groups, query.device)
        query = query.float() * scale

        own = keys.lanes[:count, :, :length], values.lanes[:count, :, :length]
        output, total = _attend(grouped(query[:, None], groups), *own, on_lanes, softcap)
        merged = output.flatten(1, 2), total.flatten(1, 2)

        by_row = query.index_select(0, grid.flatten()).unflatten(0, (rows, width))
        output, total = _attend(grouped(by_row, groups), keys.rows[:rows], values.rows[:rows], on_rows, softcap)
        output, total = (ungrouped(states, width).index_select(0, lanes[3]) for states in (output, total))
        merged = _merged(*merged, output, total)

        if self.cache.shape.trunk:
            output, total = _attend(grouped(query[None], groups), keys.trunk, values.trunk, on_trunk, softcap)
            merged = _merged(*merged, ungrouped(output, count), ungrouped(total, count))
        return merged[0]

    def _masks_for(self, window: int | None, groups: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
        """Made on the device, once for all layers of a kind."""
        if (window, groups, device) not in self._masks:
            shape, grid = self.cache.shape, self.plan.grid.to(device)
            _, slots, prompt_lengths, _ = self.plan.lanes.to(device)[:, :, None]
            position, in_prompt = prompt_lengths + slots, torch.arange(shape.trunk + shape.row_length, device=device)
            behind = position - in_prompt, slots - self.plan.slots.to(device)
            hidden = [in_prompt >= prompt_lengths, behind[1] < 0]
            if window:
                hidden = [one | (distance >= window) for one, distance in zip(hidden, behind, strict=True)]
            prompt, own = (one * HIDDEN for one in hidden)
            self._masks[window, groups, device] = (
                prompt[:, : shape.trunk].repeat_interleave(groups, 0),
                prompt[:, shape.trunk :][grid].repeat_interleave(groups, 1)[:, None],
                own[:, None, None],
            )
        return self._masks[window, groups, device]


def _attend(
    queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, softcap: float | None
) -> tuple[Tensor, Tensor]:
    """The output, and the log-sum-exp of the scores."""
    count = max(1, KEYS_AT_ONCE // keys[0].numel())
    if queries.device.type == "cpu" and len(queries) > count:
        parts = zip(*(whole.split(count) for whole in (queries, keys, values, mask)), strict=True)
        outputs, totals = zip(*(_attend(q, k, v, hidden, softcap) for q, k, v, hidden in parts), strict=True)
        return torch.cat(outputs), torch.cat(totals)
    masked = scores(queries, keys, softcap) + mask
    shares = masked.softmax(-1)
    # Not `logsumexp`, which takes several times as long on a CPU.
    total = masked.amax(-1, keepdim=True) - shares.amax(-1, keepdim=True).log()
    return shares.to(values.dtype) @ values, total


def _merged(output: Tensor, total: Tensor, other: Tensor, others_total: Tensor) -> tuple[Tensor, Tensor]:
    share = torch.sigmoid(others_total - total).to(output.dtype)
    return torch.lerp(output, other, share), torch.logaddexp(total, others_total)
