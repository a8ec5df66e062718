"""One reply that a client is waiting for, the queue of them, and failures in the shape that OpenAI's clients read."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from data_builders.errors import InputError
from data_builders.records import Question
from honesty_train.chat.replies import TooLong
from honesty_train.model.server.endpoint import EndpointError
from honesty_train.responder import Answer

log = logging.getLogger(__name__)


class ApiError(Exception):
    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param

    @property
    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        if self.status == 429:
            kind = "rate_limit_error"
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


def api_error(error: Exception) -> ApiError:
    """What a client may be told. The rest, such as the address of the server behind this one, goes to the log."""
    if isinstance(error, TooLong):
        return ApiError(400, str(error), "context_length_exceeded", "messages")
    if isinstance(error, EndpointError):
        log.warning("%s", error)
        if error.status in (400, 413, 422):
            return ApiError(400, "The model's server refused the request. The conversation may be too long for it.")
        return ApiError(502, "The model's server failed, or cannot be reached.", "bad_gateway")
    if isinstance(error, InputError):
        return ApiError(400, str(error))
    log.error("A request failed.", exc_info=error)
    return ApiError(500, "The server failed on this request. Its log has the cause.")


@dataclass(frozen=True)
class Options:
    """The temperature, `top_p` and the seed shape only chat. A question of fact is answered as it was calibrated."""

    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int = 0


@dataclass(frozen=True)
class Finished:
    answer: Answer
    cut: bool
    prompt_tokens: int
    completion_tokens: int


Event = str | Finished | ApiError  # texts that add up to the answer, then one of the others


@dataclass(eq=False)
class Job:
    question: Question
    options: Options
    send: Callable[[Event], None]  # from any thread
    dropped: bool = False  # nobody waits for it any more


class JobQueue:
    """A job counts against the capacity from `add` to `drop`: while it waits, and while it is answered."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.closed = False
        self._active: set[Job] = set()
        self._waiting: dict[Job, None] = {}  # in order, and any of them is quickly removed
        self._changed = threading.Condition()

    @property
    def active(self) -> int:
        return len(self._active)

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    def check_room(self, count: int = 1) -> None:
        if self.active + count > self.capacity:
            raise ApiError(429, "The server's queue is full. Try again shortly.", "queue_full")

    def add(self, jobs: Sequence[Job]) -> None:
        with self._changed:
            self.check_room(len(jobs))
            self._active.update(jobs)
            self._waiting |= dict.fromkeys(jobs)
            self._changed.notify()

    def drop(self, jobs: Sequence[Job]) -> None:
        with self._changed:
            for job in jobs:
                job.dropped = True
                self._active.discard(job)
                self._waiting.pop(job, None)

    def wait_for(self, count: int, deadline: float | None = None) -> None:
        """Until so many are waiting. `deadline` is a time of `time.monotonic`."""
        timeout = None if deadline is None else deadline - time.monotonic()
        with self._changed:
            self._changed.wait_for(lambda: self.closed or self.waiting >= count, timeout)

    def take(self, most: int) -> list[Job]:
        with self._changed:
            jobs = list(islice(self._waiting, most))
            for job in jobs:
                del self._waiting[job]
            return jobs

    def close(self) -> None:
        with self._changed:
            self.closed = True
            self._changed.notify()
