"""A reply that someone waits for, and what they are sent of it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from data_builders.records import Passage, Step
from honesty_train.chat.requests import Request
from honesty_train.model.prompt.tools import Call
from honesty_train.model.writing import Token


@dataclass(frozen=True)
class Sentence:
    text: str  # with the space before it
    confidence: float | None
    doubted: bool  # by the model or the threshold, so that only a client who asks is shown it


@dataclass(frozen=True)
class Answer:
    text: str
    abstained: bool
    confidence: float | None  # that the attempted answer is right; None without an attempt, or without an estimate
    citation: Passage | None = None
    trace: tuple[Step, ...] = ()  # of the way of answering, if there is one
    guaranteed: bool = False  # it is one of the answers that the run's guaranteed error rate is about
    passed_threshold: bool = False  # there is a threshold, and the answer's confidence reached it
    sentences: tuple[Sentence, ...] = ()  # of the text, where the model's doubt neuron gives each a confidence


class Text(NamedTuple):
    """A piece of a reply, with its tokens where their log-probabilities are wanted."""

    text: str
    tokens: Sequence[Token] = ()


@dataclass(frozen=True)
class Finished:
    answer: Answer
    cut: bool
    prompt_tokens: int
    completion_tokens: int
    calls: Sequence[Call] = ()
    sentences: Sequence[Sentence] = ()
    is_refusal: bool = False  # the answer stands in place of JSON, and was not sent as text


Event = Text | Finished | Exception  # texts that add up to the answer, then one of the others


@dataclass(eq=False)
class Job:
    request: Request
    send: Callable[[Event], None]  # from the model's thread
    dropped: bool = False  # nobody waits for it any more
