"""What goes into the next pass. Owners take turns by deficit round robin (Shreedhar and Varghese, 1995).

Work is counted in tokens: the unit is what one more token with no context adds to a pass. In each round every owner
earns what a pass costs by itself, and runs when it has saved enough. So a long prompt, or many long replies of one
request, about double the time of a short request beside them, and alone they have the whole model.
"""

from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from honesty_train.model.batching import Footprint
from honesty_train.model.tree import Ids
from honesty_train.model.writing import Writing
from honesty_train.model.writing.cache import PAGE, Page, PagedCache, Span, page_keys

CPU_OVERHEAD, GPU_OVERHEAD = 16, 256  # of a pass, in tokens
TURN, STEP = 8, 32  # the most work of one owner in a pass, and of all together, in overheads
MOST_DRAWN = 4  # sequences in a pass, likewise: each has a row of logits
SHORTEST_CHUNK = 2 * PAGE
LEAST_WEIGHT_BYTES = 1 << 28  # a smaller model's pass takes no less time


class Costs(NamedTuple):
    overhead: int
    attending: float  # of one token to one earlier token
    reading: float  # one earlier token from the cache

    @classmethod
    def of(cls, model: Any) -> Self:
        config, parameters = model.config.get_text_config(), model.num_parameters()
        overhead = CPU_OVERHEAD if model.device.type == "cpu" else GPU_OVERHEAD
        weight_bytes = max(parameters * model.dtype.itemsize, LEAST_WEIGHT_BYTES)
        cached_bytes = 3 * Footprint.of(model.config, model.dtype).cache  # they are copied, and then read
        attending = 2 * config.num_hidden_layers * config.hidden_size / parameters
        return cls(overhead, attending, overhead * cached_bytes / weight_bytes)

    @property
    def turn(self) -> int:
        return TURN * self.overhead

    def chunk(self, context: int) -> int:
        """How many of a prompt's tokens make a turn."""
        return max(SHORTEST_CHUNK, int(self.turn / (1 + context * self.attending)))

    def work(self, count: int, context: int) -> float:
        return min(self.turn, count * (1 + context * self.attending) + context * self.reading)


@dataclass(eq=False)
class Sequence:
    writing: Writing
    tokens: Ids  # the prompt, and the reply so far
    read: int = 0  # of them, those whose states are in the cache
    keys: list[int] = field(default_factory=list)
    pages: list[Page] = field(default_factory=list)
    past: Any = None  # the model's own cache, where it cannot use the pages

    @property
    def missing_pages(self) -> int:
        return -(-len(self.tokens) // PAGE) - len(self.pages)


@dataclass
class _Account:
    credit: float
    running: deque[Sequence] = field(default_factory=deque)


class Scheduler:
    """Unless `paged`, the pages only count the memory in use: none is shared, and a prompt is read in one pass."""

    def __init__(self, cache: PagedCache, costs: Costs, *, paged: bool) -> None:
        self.cache, self.costs, self.paged = cache, costs, paged
        self._waiting: list[Sequence] = []  # for room in the cache
        self._accounts: dict[Hashable, _Account] = {}  # the one that ran longest ago is first

    @property
    def running(self) -> list[Sequence]:
        return [sequence for account in self._accounts.values() for sequence in account.running]

    @property
    def sequences(self) -> list[Sequence]:
        return self.running + self._waiting

    def add(self, sequence: Sequence) -> None:
        self._waiting.append(sequence)

    def schedule(self) -> list[tuple[Sequence, Span]]:
        """The spans of the next pass. They count as read from now on."""
        self._waiting = [sequence for sequence in self._waiting if not sequence.writing.is_over]
        for sequence in self.running:
            if sequence.writing.is_over:
                self._stop(sequence)
        self._grow()
        self._admit()
        spans: list[tuple[Sequence, Span]] = []
        while self._accounts and not spans:
            spans = self._round()
        return spans

    def _round(self) -> list[tuple[Sequence, Span]]:
        spans, overhead, spent = list[tuple[Sequence, Span]](), self.costs.overhead, 0.0
        for owner, account in list(self._accounts.items()):
            if spent >= STEP * overhead or len(spans) >= MOST_DRAWN * overhead:
                break
            account.credit = min(account.credit + overhead, self.costs.turn)
            turn, work = self._turn(account)
            if work <= account.credit:
                spans += [(sequence, self._take(sequence, count)) for sequence, count in turn]
                account.credit, spent = account.credit - work, spent + work
                account.running.rotate(-len(turn))
                self._accounts[owner] = self._accounts.pop(owner)
        return spans

    def _turn(self, account: _Account) -> tuple[list[tuple[Sequence, int]], float]:
        """Its next sequences with their numbers of tokens, and the work that they make."""
        turn, total = list[tuple[Sequence, int]](), 0.0
        for sequence in account.running:
            self._skip_shared(sequence)
            count = len(sequence.tokens) - sequence.read
            if self.paged:
                count = min(count, self.costs.chunk(sequence.read))
            work = self.costs.work(count if self.paged else count + self.costs.overhead, sequence.read)
            if total + work > self.costs.turn:
                break
            turn.append((sequence, count))
            total += work
        return turn, total

    def _skip_shared(self, sequence: Sequence) -> None:
        """Past what another sequence has put into its pages. The last token is always read, for its logits."""
        while sequence.read < len(sequence.tokens) - 1:
            number, offset = divmod(sequence.read, PAGE)
            filled = sequence.pages[number].filled
            if filled <= offset:
                break
            sequence.read = min(number * PAGE + filled, len(sequence.tokens) - 1)

    def _take(self, sequence: Sequence, count: int) -> Span:
        self._skip_shared(sequence)
        span = Span(sequence.tokens[sequence.read : sequence.read + count], sequence.read, sequence.pages)
        for number in range(span.start // PAGE, -(-span.end // PAGE)):
            page = sequence.pages[number]
            page.filled = max(page.filled, min(PAGE, span.end - number * PAGE))
        sequence.read = span.end
        return span

    def _grow(self) -> None:
        while sum(sequence.missing_pages for sequence in self.running) > self.cache.free:
            self._preempt(max(self.running, key=_length))
        for sequence in self.running:
            if sequence.missing_pages:
                sequence.pages += self.cache.take((), sequence.missing_pages)

    def _admit(self) -> None:
        """A much longer sequence makes way for a new one, so that long replies cannot shut others out."""
        for sequence in list(self._waiting):
            self._find_keys(sequence)
            while not self._fits(sequence) and _length(longest := self._longest(sequence)) > 2 * _length(sequence):
                self._preempt(longest)
            if self._fits(sequence):
                self._waiting.remove(sequence)
                sequence.pages = self.cache.take(sequence.keys, sequence.missing_pages)
                owner = sequence.writing.order.owner
                self._accounts.setdefault(owner, _Account(self.costs.turn)).running.append(sequence)

    def _fits(self, sequence: Sequence) -> bool:
        """With a page to spare for each owner, or it would be preempted again at once."""
        return sequence.missing_pages - self.cache.in_use(sequence.keys) + len(self._accounts) <= self.cache.free

    def _longest(self, default: Sequence) -> Sequence:
        return max(self.running, key=_length, default=default)

    def _find_keys(self, sequence: Sequence) -> None:
        if self.paged:
            sequence.keys = page_keys(sequence.tokens, sequence.keys)

    def _preempt(self, sequence: Sequence) -> None:
        self._stop(sequence)
        self._waiting.append(sequence)

    def _stop(self, sequence: Sequence) -> None:
        owner = sequence.writing.order.owner
        self._accounts[owner].running.remove(sequence)
        if not self._accounts[owner].running:
            del self._accounts[owner]
        self._find_keys(sequence)
        self.cache.release(sequence.pages, sequence.keys)
        sequence.pages, sequence.read, sequence.past = [], 0, None


def _length(sequence: Sequence) -> int:
    return len(sequence.tokens)
