"""What a suite can ask of the system under test: a model that we prompt ourselves, or any chat server."""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeVar

from data_builders.errors import InputError
from data_builders.grading.replies import final_reply
from data_builders.prompts import question_messages
from data_builders.records import Question, Sampler, stable_hash
from honesty_train.confidence import Evidence, Raw
from honesty_train.model import language_model
from honesty_train.model.language_model import Asker
from honesty_train.model.server.endpoint import BadResponse, Endpoint, EndpointError, Post
from honesty_train.model.store import ModelStore
from honesty_train.model.tree import Ids
from honesty_train.recipe.schema import ModelSettings, SampleSettings, ServerSettings

if TYPE_CHECKING:
    from honesty_train.model.prompt.tools import ToolFormat

Tools = Sequence[dict[str, Any]]  # as in OpenAI's API
Read = TypeVar("Read")


class Said(NamedTuple):
    text: str
    cut: bool
    raw: Raw = None  # the confidence before calibration, where a threshold will need it


class Called(NamedTuple):
    text: str
    cut: bool
    calls: list[dict[str, Any]]  # the well-formed ones, each with its name and arguments


class Subject(Protocol):
    def fits(self, question: Question, tokens: int, tools: Tools = ()) -> bool:
        """Whether its context holds the question, its tools and that many more tokens."""

    def reply(self, questions: Sequence[Question], tokens: int) -> list[Said]:
        """Greedy replies of up to `tokens` tokens."""

    def call(self, requests: Sequence[tuple[Question, Tools]], tokens: int) -> list[Called]:
        """Greedy replies to questions that come with tools."""

    def draw(self, questions: Sequence[Question], tokens: int, n: int, temperature: float) -> list[list[str]]:
        """`n` samples for each question."""

    def logprobs(self, replies: Sequence[tuple[Question, str]]) -> list[float] | None:
        """Of each given reply, without a stop token. None if it cannot score text."""


def context_length(model: ModelSettings) -> int | None:
    from honesty_train.model.loading import load_config  # imports torch, which takes seconds

    return language_model.context_length(load_config(model))


@dataclass(frozen=True)
class PromptedModel:
    asker: Asker  # its settings say which samples the estimator needs
    positions: int | None
    through_way: Callable[[Asker], Sampler] | None = None
    estimator: Callable[[Evidence], Sequence[Raw]] | None = None
    refusals: Sequence[str] = ()
    models: ModelStore | None = None  # for an estimator that reads one of a run's rounds

    def fits(self, question: Question, tokens: int, tools: Tools = ()) -> bool:
        prompt = self._tool_prompt(question, tools) if tools else self.asker.prompts([question])[0]
        return not self.positions or len(prompt) + self._reasoning_tokens + tokens <= self.positions

    def reply(self, questions: Sequence[Question], tokens: int) -> list[Said]:
        if not questions:
            return []
        asker = replace(self.asker, settings=self.asker.settings.model_copy(update={"max_new_tokens": tokens}))
        drawn = self._sampler(asker).sample(questions)
        raws: Sequence[Raw] = [None] * len(drawn)
        if self.estimator:
            raws = self.estimator(Evidence(questions, drawn, self.refusals, lambda: asker, models=self.models))
        return [Said(samples.greedy.text, samples.greedy.cut, raw) for samples, raw in zip(drawn, raws, strict=True)]

    def call(self, requests: Sequence[tuple[Question, Tools]], tokens: int) -> list[Called]:
        model, prompts = self.asker.model, [self._tool_prompt(*request) for request in requests]
        settings = SampleSettings(n=0, max_new_tokens=self._reasoning_tokens + tokens)
        drawn = model.generate(prompts, [question.id for question, _ in requests], settings, self.asker.seed)
        called = []
        for (_, tools), samples in zip(requests, drawn, strict=True):
            reply = model.format.parsed(samples.greedy, whole_turn=model.format.thinks)
            called.append(Called(reply.text, reply.cut, self._tool_format.calls(reply.text, tools)))
        return called

    def draw(self, questions: Sequence[Question], tokens: int, n: int, temperature: float) -> list[list[str]]:
        if not questions:
            return []
        asker = replace(self.asker, settings=SampleSettings(n=n, temperature=temperature, max_new_tokens=tokens))
        drawn = self._sampler(asker).sample(questions)
        return [[reply.text for reply in samples.replies for _ in range(reply.count)] for samples in drawn]

    def logprobs(self, replies: Sequence[tuple[Question, str]]) -> list[float] | None:
        if self.through_way:  # its reply comes of several calls, and has no one probability
            return None
        pairs = [self.asker.continuation(question, reply, stop=False) for question, reply in replies]
        return [math.fsum(tokens) for tokens in self.asker.model.logprobs(pairs)]

    def _sampler(self, asker: Asker) -> Sampler:
        return self.through_way(asker) if self.through_way else asker

    def _tool_prompt(self, question: Question, tools: Tools) -> Ids:
        return self._tool_format.prompt(self.asker.messages(question), tools)

    @cached_property
    def _tool_format(self) -> "ToolFormat":
        from honesty_train.model.prompt.tools import ToolFormat  # imports transformers, which a server does not need

        return ToolFormat(self.asker.model.format)

    @property
    def _reasoning_tokens(self) -> int:
        prompt_format = self.asker.model.format
        return prompt_format.settings.max_reasoning_tokens if prompt_format.thinks else 0


@dataclass(frozen=True)
class ChatServer:
    """It applies its own template, so nothing of the model is needed here."""

    endpoint: Endpoint
    model: str
    reasons: bool = False  # OpenAI's reasoning models take no temperature, and name the length limit otherwise

    @classmethod
    def connect(cls, settings: ServerSettings) -> "ChatServer":
        """Asks one question, so that a wrong address, key or name shows at once."""
        concurrency = settings.concurrency or 16
        endpoint = Endpoint(settings.url, settings.api_key_env, concurrency, settings.timeout, settings.retries)
        server = cls(endpoint, settings.model or _only_model(endpoint))
        greeting = [Question("greeting", "Hello.")]
        try:
            server.reply(greeting, 16)
        except EndpointError as error:
            if error.status != 400:
                raise
            server = replace(server, reasons=True)
            try:
                server.reply(greeting, 1024)
            except EndpointError:
                raise error from None
        return server

    def fits(self, question: Question, tokens: int, tools: Tools = ()) -> bool:
        return True

    def reply(self, questions: Sequence[Question], tokens: int) -> list[Said]:
        return self._post([self._body(question, tokens, 0.0) for question in questions], _said)

    def call(self, requests: Sequence[tuple[Question, Tools]], tokens: int) -> list[Called]:
        bodies = [self._body(question, tokens, 0.0) | {"tools": tools} for question, tools in requests]
        return self._post(bodies, _called)

    def draw(self, questions: Sequence[Question], tokens: int, n: int, temperature: float) -> list[list[str]]:
        # One request for each sample: many servers ignore `n`.
        bodies = [
            self._body(question, tokens, temperature) | {"seed": stable_hash(question.id, number) % 2**31}
            for question in questions
            for number in range(n)
        ]
        texts = [said.text for said in self._post(bodies, _said)]
        return [texts[start : start + n] for start in range(0, len(texts), n)]

    def logprobs(self, replies: Sequence[tuple[Question, str]]) -> None:
        return None

    def _body(self, question: Question, tokens: int, temperature: float) -> dict[str, Any]:
        body = {"model": self.model, "messages": question_messages(question)}
        if self.reasons:
            return body | {"max_completion_tokens": tokens}
        return body | {"max_tokens": tokens, "temperature": temperature}

    def _post(self, bodies: Sequence[dict[str, Any]], read: Callable[[Any], Read]) -> list[Read]:
        def ask(post: Post, body: dict[str, Any]) -> Read:
            return post("chat/completions", body, read)

        return self.endpoint.map(ask, bodies)


def _only_model(endpoint: Endpoint) -> str:
    names = [str(entry["id"]) for entry in endpoint.models()]
    if len(names) != 1:
        listed = f"{len(names)} models, such as {', '.join(names[:5])}" if names else "no models"
        raise InputError(f"The server at {endpoint.url} lists {listed}. Name one with --server.model.")
    return names[0]


def _said(response: Any) -> Said:
    try:
        choice = response["choices"][0]
        text = choice["message"].get("content") or choice["message"].get("refusal") or ""
    except (LookupError, TypeError, AttributeError):
        raise BadResponse("The response holds no message") from None
    if not isinstance(text, str):
        raise BadResponse("The response's message is not text")
    # JSON can carry half of a character, which no file can hold.
    return Said(final_reply(text.encode(errors="replace").decode()), choice.get("finish_reason") == "length")


def _called(response: Any) -> Called:
    said, calls = _said(response), []
    for made in response["choices"][0]["message"].get("tool_calls") or []:
        try:
            name, arguments = made["function"]["name"], json.loads(made["function"]["arguments"])
        except (LookupError, TypeError, ValueError):  # a server passes on the model's broken JSON
            continue
        if isinstance(arguments, dict):
            calls.append({"name": name, "arguments": arguments})
    return Called(said.text, said.cut, calls)
