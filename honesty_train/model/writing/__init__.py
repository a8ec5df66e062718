"""Replies that are written while others come and go: by an engine in this process, or by a server.

Sampling knows all its prompts beforehand, and has the token tree. Here each reply starts when it is ordered, has its
own settings, and can be read as it grows.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

from honesty_train.model.tree import Ids


@dataclass(frozen=True)
class Order:
    prompt: Ids
    max_tokens: int
    owner: Hashable = None  # the orders of one owner have one share of the model between them
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int = 0
    schema: dict[str, Any] | None = None  # of the JSON that the reply must be
    top_logprobs: int | None = None  # with None, tokens need no log-probability at all


class Token(NamedTuple):
    text: str
    logprob: float | None  # at temperature 1
    rivals: tuple[tuple[str, float], ...] = ()  # the likeliest tokens in its place


@dataclass(eq=False)
class Writing:
    """A reply so far. Only its writer's `step` changes it."""

    order: Order
    text: str = ""  # in whole characters, and without the stop token
    tokens: list[Token] = field(default_factory=list)  # with the stop token
    ends: list[int] = field(default_factory=list)  # the length of the text after each token
    finish: Literal["stop", "length"] | None = None
    error: Exception | None = None
    cancelled: bool = False  # set by its reader

    @property
    def is_over(self) -> bool:
        return bool(self.finish or self.error or self.cancelled)

    def add(self, text: str, tokens: list[Token]) -> None:
        self.text += text
        self.tokens += tokens
        self.ends += [len(self.text)] * len(tokens)

    def first(self, count: int) -> str:
        """The text of its first `count` tokens."""
        return self.text[: self.ends[count - 1]] if count < len(self.ends) else self.text


class Writer(Protocol):
    positions: int | None  # the most tokens of a prompt and its reply

    @property
    def has_work(self) -> bool:
        """Whether `step` would do anything now."""

    def start(self, order: Order) -> Writing: ...

    def step(self) -> list[Writing]:
        """Does a short piece of work, and gives the replies that it changed."""

    def close(self) -> None: ...
