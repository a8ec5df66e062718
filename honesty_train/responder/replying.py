"""What the steps of one reply share. The steps are generators: they yield what they wait for."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

from data_builders.records import Reply
from honesty_train.chat.replies import ChatLimits
from honesty_train.model.prompt.tools import ToolFormat
from honesty_train.model.tree import Ids
from honesty_train.model.writing import Order, Writer, Writing
from honesty_train.responder.events import Job
from honesty_train.responder.system import System
from honesty_train.responder.written import Opening, SentenceEnds

Result = TypeVar("Result")

LONGEST_SENTENCE = 128  # tokens that are written for a sentence to be judged, whatever the client's limit


class Batched(NamedTuple):
    """A call that is made once for all the replies that wait for it, with the list of their items."""

    function: Callable[[list[Any]], Sequence[Any]]
    item: Any


Steps = Generator[Writing | Batched, Any, Result]


@dataclass(frozen=True)
class Outlet:
    """A model that writes replies."""

    writer: Writer
    tools: ToolFormat
    limits: ChatLimits
    confidences: Callable[[list[Opening]], list[float | None]]
    sentence_confidences: Callable[[list[SentenceEnds]], list[list[float | None]]]


class Replying:
    """A request, and the model that writes its reply."""

    def __init__(self, system: System, outlet: Outlet, job: Job) -> None:
        self.system, self.outlet, self.send = system, outlet, job.send
        self.request, self.format = job.request, outlet.tools.format
        self.wanted = outlet.limits.wanted(job.request.max_tokens)
        thresholds = [system.policy.threshold, job.request.threshold]
        self.threshold = max((threshold for threshold in thresholds if threshold is not None), default=None)
        self.holds_the_rest = self.threshold is not None and not system.judges_itself  # after a refusal
        self.may_doubt = bool(system.recipe.doubt) and not job.request.base
        self.holds_sentences = self.may_doubt and not job.request.show_doubted
        self.prompt_tokens = 0  # of the latest prompt

    def prompt(self) -> Ids:
        return self.outlet.tools.prompt(self.request.turns, self.request.tools)

    @property
    def tokens_to_pass_on(self) -> int:
        """The sentence that the client's limit cuts is written to its end, to see whether a doubt follows."""
        return self.wanted + LONGEST_SENTENCE * self.holds_sentences

    @contextmanager
    def writing(
        self, prompt: Ids, tokens: int, *, judged: bool = False, schema: dict[str, Any] | None = None
    ) -> Iterator[Writing]:
        request, self.prompt_tokens = self.request, len(prompt)
        room = self.outlet.limits.room(prompt, tokens)
        top_logprobs = (request.top_logprobs or 0) if judged and self.system.reads_logprobs else request.top_logprobs
        order = Order(prompt, room, request.owner, request.temperature, request.top_p, request.seed)
        writing = self.outlet.writer.start(replace(order, schema=schema, top_logprobs=top_logprobs))
        try:
            yield writing
        finally:
            writing.cancelled = True

    def in_words(self, writing: Writing) -> Reply:
        """What is written so far, without reasoning or calls."""
        words = self.outlet.tools.words(writing.text) if self.request.tools else writing.text
        written = Reply(words, tokens=len(writing.tokens), cut=writing.finish != "stop")
        return self.format.parsed(written, whole_turn=self.format.thinks)

    def encoded(self, text: str) -> Ids:
        return self.format.tokenizer.encode(text, add_special_tokens=False)


def more(writing: Writing) -> Steps[None]:
    if not writing.error:
        yield writing
    if writing.error:
        raise writing.error
