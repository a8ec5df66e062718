"""A model behind an OpenAI-compatible server, and the journal of its finished responses."""

import contextlib
import hashlib
import json
import logging
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from data_builders.records import Reply, Samples, stable_hash
from honesty_train import runtime
from honesty_train.model.language_model import LanguageModel, collect_samples
from honesty_train.model.server.dialect import (
    FINISHED,
    GARBLED,
    Body,
    Dialect,
    can_force,
    can_score,
    check_sampling,
    is_llama_cpp,
    streamed_tokens,
)
from honesty_train.model.server.endpoint import Endpoint, EndpointError, Garbled, Post
from honesty_train.model.tree import Ids
from honesty_train.model.writing import Order, Token
from honesty_train.recipe.schema import SampleSettings

log = logging.getLogger(__name__)


class Journal:
    """Keeps the responses within a shard that is not yet whole, so that a failure costs none of them."""

    def __init__(self) -> None:
        self._path: Path | None = None
        self._kept: dict[str, Any] = {}
        self._writing = threading.Lock()

    @contextlib.contextmanager
    def beside(self, shard: Path) -> Iterator[None]:
        """The file is in the stage's folder, and so is set aside with it; hidden, it is in no fingerprint."""
        self._path = path = shard.with_name(f".{shard.stem}.unfinished")
        for line in path.read_bytes().splitlines() if path.exists() else []:
            with contextlib.suppress(ValueError):  # a line cut short by a kill
                self._kept |= json.loads(line)
        try:
            yield
            path.unlink(missing_ok=True)
        finally:
            self._path, self._kept = None, {}

    def result(self, request: dict[str, Any], fetch: Callable[[], Any]) -> Any:
        """The kept result of this request, or else a new one."""
        if self._path is None:
            return fetch()
        # The server may come back under another name; the stage's fingerprint already says which model it holds.
        key = hashlib.sha256(json.dumps(request | {"model": None}, sort_keys=True).encode()).hexdigest()
        if key not in self._kept:
            result = fetch()
            with self._writing:
                self._path.parent.mkdir(parents=True, exist_ok=True)
                with self._path.open("a", encoding="utf-8") as file:
                    file.write("\n" + json.dumps({key: result}))
                self._kept[key] = result
        return self._kept[key]


LISTED_TOKENS = 2000  # a token that cannot be forced, and is not among so many, counts as the last of them

Job = tuple[Ids, str, range | None]  # a prompt, its id, and which of its samples; None is the greedy reply


class Piece(NamedTuple):
    """Of a streamed reply."""

    text: str
    tokens: list[Token]
    finish: Literal["stop", "length"] | None


class ServerModel:
    """`load_local` gives the same model in this process, for what the server cannot do."""

    def __init__(
        self, endpoint: Endpoint, dialect: Dialect, journal: Journal, load_local: Callable[[], LanguageModel]
    ) -> None:
        self.format = dialect.format
        self.endpoint, self.dialect, self.journal, self._load_local = endpoint, dialect, journal, load_local
        self._per_request: dict[str, int] = {}
        self._stop_texts = [self.format.decode([token]) for token in self.format.stop_ids]

    def generate(
        self,
        prompts: Sequence[Ids],
        ids: Sequence[str],
        settings: SampleSettings,
        seed: int,
        never_first: Sequence[int] = (),
    ) -> list[Samples]:
        """A server can only keep the tokens of `never_first` out of the whole greedy reply."""
        banned = {"logit_bias": {str(token): -100 for token in never_first}} if never_first else {}
        greedy = settings.model_copy(update={"temperature": 0.0, "top_p": 1.0, "top_k": 0})
        parts: list[range | None] = [None]
        if settings.n and settings.temperature:
            step = self._samples_per_request(settings)
            parts += [range(start, start + step) for start in range(0, settings.n, step)]

        def draw(post: Post, job: Job) -> list[Reply]:
            prompt, id_, part = job
            if part is None:
                return self._replies(post, prompt, self.dialect.sampling(prompt, greedy, 0) | banned)
            replies: list[Reply] = []
            while len(replies) < len(part):  # after too few choices, the rest are asked for again
                missing = part[len(replies) :]
                body = self.dialect.sampling(prompt, settings, stable_hash(seed, id_, missing[0]), len(missing))
                replies += self._replies(post, prompt, body)
            return replies

        jobs = [(prompt, id_, part) for prompt, id_ in zip(prompts, ids, strict=True) for part in parts]
        drawn = iter(self._each(draw, jobs))
        samples = []
        for id_ in ids:
            first, *sampled = (reply for _ in parts for reply in next(drawn))
            samples.append(collect_samples(id_, first, sampled if settings.temperature else [first] * settings.n))
        return samples

    def logprobs(self, pairs: Sequence[tuple[Ids, Ids]]) -> list[np.ndarray]:
        if not self._scores:
            return self._forced_logprobs(pairs) if self._forces else self._local.logprobs(pairs)

        def score(post: Post, pair: tuple[Ids, Ids]) -> np.ndarray:
            ids = pair[0] + pair[1]
            body = self.dialect.scoring(ids)
            read = partial(self.dialect.scores, ids, body)
            return np.array(self.journal.result(body, lambda: post("completions", body, read)[len(pair[0]) - 1 :]))

        return self._each(score, pairs)

    def likeliest_tokens(self, pairs: Sequence[tuple[Ids, Ids]], count: int) -> list[tuple[np.ndarray, np.ndarray]]:
        return self._local.likeliest_tokens(pairs, count)

    def hidden_states(self, pairs: Sequence[tuple[Ids, Ids]], depth: float) -> list[np.ndarray]:
        return self._local.hidden_states(pairs, depth)

    def first_tokens(self, prompts: Sequence[Ids], count: int) -> list[dict[int, float]]:
        """For each prompt, the likeliest next tokens with their log-probabilities. Only llama.cpp names them by id."""

        return self._each(partial(self._first_tokens, count), prompts)

    def stream(self, order: Order) -> Generator[Piece, None, None]:
        """One reply as it is written. Any thread may read it, and closing it ends the server's work."""
        body = self.dialect.streaming(order, llama_cpp=self._is_llama_cpp)
        with closing(self.endpoint.stream("completions", body)) as events:
            for choice in (choice for event in events for choice in event.get("choices") or []):
                whole, reason = choice.get("text") or "", choice.get("finish_reason")
                if reason and reason not in FINISHED:
                    break
                text = whole
                for stop in self._stop_texts:  # servers differ in whether they stop at these, and keep them
                    text = text.partition(stop)[0]
                tokens = streamed_tokens(choice, text)
                if reason or text != whole:
                    yield Piece(text, tokens, "length" if reason == "length" and text == whole else "stop")
                    return
                yield Piece(text, tokens, None)
        raise EndpointError(f"The server at {self.endpoint.url} broke off its reply.")

    @property
    def can_score(self) -> bool:
        """Whether the server itself gives the log-probabilities of given tokens."""
        return self._scores or self._forces

    @property
    def gives_logprobs(self) -> bool:
        return self.dialect.logprobs

    @property
    def concurrency(self) -> int:
        return self.endpoint.concurrency

    def is_up(self) -> bool:
        return self.endpoint.is_up()

    def _first_tokens(self, count: int, post: Post, prompt: Ids) -> dict[int, float]:
        return post("completions", self.dialect.first_tokens(prompt, count), partial(self.dialect.likeliest, prompt))

    def _forced_logprobs(self, pairs: Sequence[tuple[Ids, Ids]]) -> list[np.ndarray]:
        """A request for each token. They follow each other, so the server's cache holds all that came before."""
        tokens = {token for _, continuation in pairs for token in continuation}
        partial_characters = {token for token in tokens if GARBLED.text in self.format.decode([token])}

        def score(post: Post, pair: tuple[Ids, Ids]) -> np.ndarray:
            logprobs = []
            for index, token in enumerate(pair[1]):
                prompt = pair[0] + pair[1][:index]
                if token in partial_characters:
                    listed = self._first_tokens(LISTED_TOKENS, post, prompt)
                    logprobs.append(listed.get(token, min(listed.values())))
                else:
                    read = partial(self.dialect.forced, prompt, token)
                    logprobs.append(post("completions", self.dialect.forcing(prompt, token), read))
            return np.array(logprobs)

        return self._each(score, pairs)

    @cached_property
    def _is_llama_cpp(self) -> bool:
        return is_llama_cpp(self.endpoint)

    @cached_property
    def _scores(self) -> bool:
        return can_score(self.endpoint, self.dialect)

    @cached_property
    def _forces(self) -> bool:
        return can_force(self.endpoint, self.dialect)

    @cached_property
    def _local(self) -> LanguageModel:
        log.info("This step needs scores or hidden states that the server does not give: loading the model here too.")
        return self._load_local()

    def _samples_per_request(self, settings: SampleSettings) -> int:
        key = settings.model_dump_json(exclude={"decoding"})
        if key not in self._per_request:
            self._per_request[key] = check_sampling(self.endpoint, self.dialect, settings)
        return self._per_request[key]

    def _replies(self, post: Post, prompt: Ids, body: Body) -> list[Reply]:
        def fetch() -> list[dict[str, Any]]:
            try:
                replies = post("completions", body, partial(self.dialect.replies, prompt, body))
            except Garbled:  # one such choice fails them all, so then they are asked for one at a time
                replies = self._replies(post, prompt, body | {"n": 1}) if body.get("n", 1) > 1 else [GARBLED]
            return [reply.to_json() for reply in replies]

        return [Reply(**row) for row in self.journal.result(body, fetch)]

    def _each(self, work: Callable[[Post, Any], Any], items: Sequence[Any]) -> list[Any]:
        def unless_stopped(post: Post, item: Any) -> Any:
            runtime.raise_if_stopped()
            return work(post, item)

        try:
            return self.endpoint.map(unless_stopped, items)
        except EndpointError:
            runtime.raise_if_stopped()  # a scheduler's signal reaches the server too
            raise
