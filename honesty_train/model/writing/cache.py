"""A paged key-value cache with shared prefixes, as in vLLM (Kwon et al., 2023), and attention over it."""

from collections import OrderedDict, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from data_builders.records import stable_hash
from honesty_train.model.tree import Ids, padded
from honesty_train.model.tree.attention import grouped, scores, ungrouped, window_of
from honesty_train.model.tree.cache import sent

PAGE = 16  # tokens
MULTIPLE = 8  # of a pass's sizes, since matrix libraries prepare each new shape


@dataclass(eq=False)
class Page:
    number: int
    key: int | None = None  # stands for its tokens and all before them. A page without one is not shared
    filled: int = 0
    users: int = 0


def page_keys(tokens: Ids, known: Sequence[int] = ()) -> list[int]:
    """Of each whole page of these tokens. `known` holds the first ones."""
    keys = list(known)
    for start in range(len(keys) * PAGE, len(tokens) - PAGE + 1, PAGE):
        keys.append(stable_hash(keys[-1:], tokens[start : start + PAGE]))
    return keys


class PagedCache:
    """Pages that nobody uses keep their content until they are needed again.

    The first `resident` pages are in memory from the start. The rest are touched only when all others are in use, so on
    a CPU the cache's memory follows the load, and not the number of requests so far.
    """

    def __init__(self, pages: int, resident: int) -> None:
        self.size, self._resident = pages, min(resident, pages)
        self._idle = OrderedDict.fromkeys(map(Page, range(self._resident)))  # the first is the next to be taken
        self._untouched = self._resident
        self._by_key: dict[int, Page] = {}
        self._layers: dict[torch.nn.Module, tuple[Tensor, Tensor]] = {}

    @property
    def free(self) -> int:
        return len(self._idle) + self.size - self._untouched

    def filled(self, keys: Sequence[int]) -> list[int]:
        """The first of these keys, for as long as their pages are here and full."""
        return list(takewhile(lambda key: key in self._by_key and self._by_key[key].filled == PAGE, keys))

    def in_use(self, keys: Sequence[int]) -> int:
        return sum(key in self._by_key and self._by_key[key].users > 0 for key in keys)

    def take(self, keys: Sequence[int], count: int) -> list[Page]:
        """`count` pages, of which the first have these keys. Those may be filled already."""
        found = {key: self._use(self._by_key[key]) for key in keys if key in self._by_key}  # before any is evicted
        pages = [found.get(key) or self._blank(key) for key in keys]
        return pages + [self._blank(None) for _ in range(count - len(keys))]

    def release(self, pages: Sequence[Page], keys: Sequence[int] = ()) -> None:
        """With `keys`, pages that a reply has filled become shared too: the next turn's prompt begins with them."""
        for page, key in zip(pages, keys, strict=False):
            if page.key is None and page.filled == PAGE and key not in self._by_key:
                page.key, self._by_key[key] = key, page
        for page in reversed(pages):  # a prefix's end is evicted before its beginning
            page.users -= 1
            if not page.users:
                self._idle[page] = None
                self._idle.move_to_end(page, last=page.key is not None)

    def states(self, layer: torch.nn.Module, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """A layer's keys and values, each of shape (slots, heads, size)."""
        if layer not in self._layers:
            self._layers[layer] = self._allocated(key), self._allocated(value)
        return self._layers[layer]

    def _allocated(self, like: Tensor) -> Tensor:
        states = like.new_empty(self.size * PAGE, *like.shape[1:])
        states[: self._resident * PAGE] = 0
        return states

    def _use(self, page: Page) -> Page:
        self._idle.pop(page, None)
        page.users += 1
        return page

    def _blank(self, key: int | None) -> Page:
        if self._idle:
            page = next(iter(self._idle))
        else:
            page, self._untouched = Page(self._untouched), self._untouched + 1
        if page.key is not None:
            del self._by_key[page.key]
        page.key, page.filled = key, 0
        if key is not None:
            self._by_key[key] = page
        return self._use(page)


class Span(NamedTuple):
    """Tokens of one sequence that go through the model in a pass. All before them are in its pages."""

    tokens: Ids
    start: int
    pages: Sequence[Page]

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    def slots(self) -> np.ndarray:
        """Where in the cache each of the sequence's tokens is, up to the span's last."""
        numbers = np.array([page.number for page in self.pages[: -(-self.end // PAGE)]])
        return (numbers[:, None] * PAGE + np.arange(PAGE)).ravel()[: self.end]


class _Group(NamedTuple):
    """Spans of like sizes, which attend in one call."""

    queries: Tensor  # (spans, width): places in the pass's row
    slots: Tensor  # (spans, keys)
    behind: Tensor  # (spans, width, keys): how far each key lies before each query


class PagedBlocks:
    """The spans of one pass, packed into one row. Each layer writes all their states before any is read."""

    def __init__(self, cache: PagedCache, spans: Sequence[Span]) -> None:
        self.cache = cache
        self.offsets = np.cumsum([0, *(len(span.tokens) for span in spans)])
        count = int(self.offsets[-1])
        padding = (0, -count % MULTIPLE if count > MULTIPLE else 0)
        self.tokens = np.pad(np.concatenate([span.tokens for span in spans]), padding, mode="edge")
        self.positions = np.pad(np.concatenate([np.arange(span.start, span.end) for span in spans]), padding, "edge")
        self._slots = [span.slots() for span in spans]
        self._written = np.concatenate([slots[span.start :] for slots, span in zip(self._slots, spans, strict=True)])
        alike = defaultdict(list)
        for index, span in enumerate(spans):
            alike[(len(span.tokens) - 1).bit_length(), max(span.end, 64).bit_length()].append(index)
        self._members = list(alike.values())
        self._plans: dict[torch.device, tuple[Tensor, list[_Group], Tensor]] = {}
        self._masks: dict[tuple[Any, ...], Tensor] = {}

    def attend(
        self, layer: Any, query: Tensor, key: Tensor, value: Tensor, scale: float, softcap: float | None, dropout: float
    ) -> Tensor:
        written, plan, places = self._plan(query.device)
        stored = self.cache.states(layer, key, value)
        for states, new in zip(stored, (key, value), strict=True):
            states.index_copy_(0, written, new[: len(written)])
        groups, outputs = query.shape[1] // key.shape[1], []
        for group in plan:
            keys, values = (_gathered(states, group.slots).transpose(1, 2) for states in stored)
            queries = grouped(_gathered(query, group.queries), groups)
            mask = self._mask(group, window_of(layer), groups, query.dtype)
            if softcap:  # which SDPA cannot apply
                output = scores(queries.float() * scale, keys, softcap).add_(mask).softmax(-1).to(values.dtype) @ values
            else:
                output = scaled_dot_product_attention(queries, keys, values, mask, scale=scale)
            outputs.append(ungrouped(output, group.queries.shape[1]))
        return torch.cat(outputs).index_select(0, places)

    def _plan(self, device: torch.device) -> tuple[Tensor, list[_Group], Tensor]:
        """The slots to write, the groups, and each token's place among the groups' outputs."""
        if device not in self._plans:
            plan, places, taken = [], np.zeros(len(self.tokens), dtype=np.int64), 0
            for members in self._members:
                queries, real = padded([np.arange(*self.offsets[index : index + 2]) for index in members])
                # Padding repeats a slot that is filled: a hidden slot's weight is 0, which would not cancel a NaN.
                slots, _ = padded([self._slots[index] for index in members])
                slots = np.pad(slots, [(0, 0), (0, -slots.shape[1] % PAGE)], mode="edge")
                places[queries[real]] = taken + np.flatnonzero(real)
                taken += queries.size
                asking = torch.as_tensor(self.positions[queries], device=device, dtype=torch.int32)
                behind = asking[:, :, None] - torch.arange(slots.shape[1], device=device, dtype=torch.int32)
                plan.append(_Group(sent(queries, device), sent(slots, device), behind))
            self._plans[device] = sent(self._written, device), plan, sent(places, device)
        return self._plans[device]

    def _mask(self, group: _Group, window: int | None, groups: int, dtype: torch.dtype) -> Tensor:
        key = id(group), window, groups, dtype
        if key not in self._masks:
            hidden = (group.behind < 0) | (group.behind >= window) if window else group.behind < 0
            mask = torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)
            self._masks[key] = mask.repeat_interleave(groups, dim=1)[:, None]
        return self._masks[key]


def _gathered(states: Tensor, index: Tensor) -> Tensor:
    return states.index_select(0, index.flatten()).unflatten(0, index.shape)
