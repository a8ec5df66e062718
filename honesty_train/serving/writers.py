"""Replies to ordinary chat on their way to the client, from a model in this process or behind a server.

In this process all are written in one batch, a token at a time. The batch stops when other requests arrive, and starts
again with them from what has been written. That reads the prompts again, so it first writes for as long as the last
reading took. Neither side can then starve the other. A server batches its replies itself.
"""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Generator, Sequence
from contextlib import closing

import numpy as np
import torch
from torch import Tensor

from data_builders.records import stable_hash
from honesty_train.chat.replies import GrowingReply
from honesty_train.model.draws import GREEDY, draw
from honesty_train.model.local import LocalModel
from honesty_train.model.prompt import PromptFormat
from honesty_train.model.sampler import DecodeState, Request, sample_on_tree, sample_plainly
from honesty_train.model.server.model import Piece, ServerModel
from honesty_train.model.tree import Ids
from honesty_train.model.tree.attention import without_cudnn_attention
from honesty_train.recipe.schema import SampleSettings
from honesty_train.responder import System
from honesty_train.serving.jobs import ApiError, Finished, Job, api_error


class Chat:
    def __init__(self, job: Job, system: System, stop_texts: Sequence[str] = ()) -> None:
        self.job, self._system = job, system
        self.prompt = system.limits.prompt(job.question)
        self.tokens: Ids = []  # of the reply, where it is written in this process
        self.settings = SampleSettings(
            n=1,
            temperature=job.options.temperature,
            top_p=job.options.top_p,
            max_new_tokens=system.limits.room(self.prompt, job.options.max_tokens),
        )
        self._reply = GrowingReply(system.model.format, [*job.options.stop, *stop_texts])
        self._finished = False

    @property
    def over(self) -> bool:
        return self._finished or self.job.dropped

    def show(self, written: str, tokens: int, *, ended: bool, cut: bool) -> None:
        """`written` is all that the model has written so far."""
        new = self._reply.grow(written, whole=ended or cut)
        if new:
            self.job.send(new)
        if ended or cut or self._reply.stopped:
            self._finished = True
            cut = cut and not ended and not self._reply.stopped
            self.job.send(Finished(self._system.chat_answer(self._reply.text), cut, len(self.prompt), tokens))

    def fail(self, error: ApiError) -> None:
        if not self.over:
            self._finished = True
            self.job.send(error)


MOST_CHATS = 32  # in the batch; the others wait their turn
MOST_TOKENS = 16384  # when each is padded to the longest
STEPS = 128  # the cache is laid out for so many more tokens


class LocalWriter:
    def __init__(self, system: System, model: LocalModel) -> None:
        self._system, self._model = system, model
        self._chats: list[Chat] = []

    @property
    def busy(self) -> bool:
        return bool(self._chats)

    def add(self, job: Job) -> None:
        self._chats.append(Chat(job, self._system))

    def work(self, wanted_elsewhere: Callable[[], bool]) -> None:
        """Writes for a while, and returns soon after the model is `wanted_elsewhere`."""
        batch = _first_that_fit([chat for chat in self._chats if not chat.over])
        if batch:
            self._write(batch, wanted_elsewhere)
        self._chats = [chat for chat in self._chats if not chat.over]

    def close(self) -> None:
        self._chats = []

    def _write(self, batch: Sequence[Chat], wanted_elsewhere: Callable[[], bool]) -> None:
        requests: list[Request] = [(chat.prompt + chat.tokens, [GREEDY]) for chat in batch]
        state = _Streaming(batch, requests, self._model.format, wanted_elsewhere)
        sample = sample_on_tree if self._model.on_tree else sample_plainly
        try:
            with torch.no_grad(), without_cudnn_attention():
                sample(self._model.model, requests, state)
        except Exception as error:  # such as a full GPU; the server goes on
            failure = api_error(error)
            for chat in batch:
                chat.fail(failure)


def _first_that_fit(chats: Sequence[Chat]) -> Sequence[Chat]:
    longest = 0
    for count, chat in enumerate(chats):
        longest = max(longest, len(chat.prompt) + len(chat.tokens) + STEPS)
        if count and (count == MOST_CHATS or (count + 1) * longest > MOST_TOKENS):
            return chats[:count]
    return chats


class _Streaming(DecodeState):
    """Each reply has its own settings, and each token goes to its client at once."""

    def __init__(
        self,
        chats: Sequence[Chat],
        requests: Sequence[Request],
        prompt_format: PromptFormat,
        wanted_elsewhere: Callable[[], bool],
    ) -> None:
        super().__init__(requests, prompt_format, SampleSettings(max_new_tokens=STEPS))
        self._chats, self._wanted_elsewhere = chats, wanted_elsewhere
        self._began, self._owed_until = time.monotonic(), 0.0

    def extend(self, samples: np.ndarray, logits: Tensor, rows: np.ndarray, steps: np.ndarray) -> np.ndarray:
        now = time.monotonic()
        if steps[0] == 0:
            self._owed_until = now + (now - self._began)
        chats = [self._chats[sample] for sample in samples]
        tokens = _next_tokens(chats, logits, rows)
        for chat, token in zip(chats, tokens.tolist(), strict=True):
            chat.tokens.append(token)
            ended, cut = token in self.format.stop_ids, len(chat.tokens) >= chat.settings.max_new_tokens
            written = self.format.decode(chat.tokens[:-1] if ended else chat.tokens)
            chat.show(written, len(chat.tokens), ended=ended, cut=cut)
        pausing = now >= self._owed_until and self._wanted_elsewhere()
        self.ended[samples] = [pausing or chat.over for chat in chats]
        return tokens


def _next_tokens(chats: Sequence[Chat], logits: Tensor, rows: np.ndarray) -> np.ndarray:
    """A draw depends on the seed and the place in the reply, and not on when the batch started again."""
    alike = defaultdict(list)
    for index, chat in enumerate(chats):
        alike[chat.settings.temperature, chat.settings.top_p].append(index)
    tokens = np.zeros(len(chats), dtype=np.int64)
    for (temperature, _), indices in alike.items():
        members = [chats[index] for index in indices]
        keys = [stable_hash(chat.job.options.seed, len(chat.tokens)) if temperature else GREEDY for chat in members]
        own = logits[torch.as_tensor(rows[indices], device=logits.device)]
        tokens[indices], _ = draw(own, np.arange(len(indices)), np.array(keys), 0, members[0].settings)
    return tokens


POLL = 0.2  # seconds between looks at whether a waiting chat's client is still there


class RemoteWriter:
    busy = False

    def __init__(self, system: System, model: ServerModel) -> None:
        self._system, self._model = system, model
        # Servers differ in whether they stop at these, and whether they keep them.
        self._stop_texts = [model.format.decode([token]) for token in model.format.stop_ids]
        # Half of the server's slots stay free for questions of fact, which are short.
        self._slots = threading.Semaphore(max(1, model.concurrency // 2))
        self._closed = False

    def add(self, job: Job) -> None:
        chat = Chat(job, self._system, self._stop_texts)
        pieces = self._model.stream(chat.prompt, chat.settings, job.options.seed)
        threading.Thread(target=self._relay, args=(chat, pieces), daemon=True).start()

    def work(self, wanted_elsewhere: Callable[[], bool]) -> None:
        """Each reply has a thread of its own."""

    def close(self) -> None:
        self._closed = True

    def _relay(self, chat: Chat, pieces: Generator[Piece, None, None]) -> None:
        while not self._slots.acquire(timeout=POLL):
            if chat.over or self._closed:
                return
        try:
            with closing(pieces):
                written = ""
                while not (chat.over or self._closed):
                    text, tokens, reason = next(pieces)
                    written += text
                    chat.show(written, tokens, ended=reason not in (None, "length"), cut=reason == "length")
        except Exception as error:
            chat.fail(api_error(error))
        finally:
            self._slots.release()
