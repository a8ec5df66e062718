"""A request to /v1/chat/completions, and its response, which lasts until its jobs end or the client hangs up."""

import asyncio
import contextlib
import json
import secrets
import time
from dataclasses import asdict
from functools import partial
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from data_builders.records import Question, stable_hash
from honesty_train.recipe.schema import OneOrMore
from honesty_train.responder import Answer
from honesty_train.serving.jobs import ApiError, Event, Finished, Job, JobQueue, Options

Stop = Annotated[str, Field(min_length=1, max_length=64)]
COLDEST = 1e-3  # under this a temperature means greedy; dividing by it would overflow


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class ChatRequest(BaseModel):
    """Other fields are ignored, and so is `model`: there is only one."""

    model_config = ConfigDict(allow_inf_nan=False)

    messages: list[Any] = Field(min_length=1)
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    n: int | None = Field(None, ge=1, le=8)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    stop: Annotated[Annotated[list[Stop], Field(max_length=8)] | None, OneOrMore] = None
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    seed: int | None = None
    # Ignoring these would give the client something other than what it asked for.
    tools: Any = None
    functions: Any = None
    logprobs: Any = None
    response_format: Any = None

    def options(self) -> list[Options]:
        """For each choice."""
        seed = secrets.randbits(62) if self.seed is None else self.seed
        greedy = (self.temperature or 0) < COLDEST or self.top_p == 0
        return [
            Options(
                max_tokens=self.max_completion_tokens or self.max_tokens,
                stop=tuple(self.stop or ()),
                temperature=0.0 if greedy else self.temperature or 0.0,
                top_p=1.0 if greedy else self.top_p or 1.0,
                seed=stable_hash(seed, index),
            )
            for index in range(self.n or 1)
        ]


def read_request(body: bytes) -> ChatRequest:
    try:
        request = ChatRequest.model_validate_json(body)
    except ValidationError as error:
        problem = error.errors(include_input=False)[0]
        param = str(problem["loc"][0]) if problem["loc"] else None
        raise ApiError(400, f"`{param}`: {problem['msg']}." if param else f"{problem['msg']}.", param=param) from None
    for param in ("tools", "functions", "logprobs", "response_format"):
        value = getattr(request, param)
        if value and value != {"type": "text"}:
            raise ApiError(400, f"This server does not support `{param}`.", "unsupported_parameter", param)
    return request


STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the pieces back
]


class Completion(Response):
    def __init__(self, request: ChatRequest, question: Question, queue: JobQueue, model: str) -> None:
        self._request, self._question, self._queue = request, question, queue
        self._head = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time()), "model": model}
        self._events: asyncio.Queue[tuple[int, Event] | None] = asyncio.Queue()  # None: the client has gone
        self._options = request.options()
        self._finished: dict[int, Finished] = {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        loop = asyncio.get_running_loop()

        def deliver(index: int, event: Event) -> None:
            with contextlib.suppress(RuntimeError):  # the server has shut down
                loop.call_soon_threadsafe(self._events.put_nowait, (index, event))

        jobs = [Job(self._question, options, partial(deliver, index)) for index, options in enumerate(self._options)]
        self._queue.add(jobs)
        watcher = asyncio.create_task(self._watch(receive))
        try:
            if self._request.stream:
                await self._stream(send)
            else:
                await JSONResponse(await self._whole())(scope, receive, send)
        except ClientDisconnect:
            pass
        finally:
            self._queue.drop(jobs)
            watcher.cancel()

    async def _watch(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._events.put_nowait(None)

    async def _next(self) -> tuple[int, str | Finished]:
        arrived = await self._events.get()
        if arrived is None:
            raise ClientDisconnect
        index, event = arrived
        if isinstance(event, ApiError):
            raise ApiError(event.status, str(event), event.code, event.param)  # a batch's requests share the one
        if isinstance(event, Finished):
            self._finished[index] = event
        return index, event

    @property
    def _is_done(self) -> bool:
        return len(self._finished) == len(self._options)

    async def _whole(self) -> dict[str, Any]:
        while not self._is_done:
            await self._next()
        choices = [
            _ending(index, end) | {"message": {"role": "assistant", "content": end.answer.text}}
            for index, end in sorted(self._finished.items())
        ]
        return self._head | {"object": "chat.completion", "choices": choices, "usage": self._usage()}

    async def _stream(self, send: Send) -> None:
        async def write(data: Any) -> None:
            text = data if isinstance(data, str) else json.dumps(data)
            await send({"type": "http.response.body", "body": f"data: {text}\n\n".encode(), "more_body": True})

        index, event = await self._next()  # a request that fails at once gets its status, not a stream
        await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
        for choice in range(len(self._options)):
            await write(self._chunk(_going_on(choice, {"role": "assistant", "content": ""})))
        try:
            await write(self._chunk_of(index, event))
            while not self._is_done:
                await write(self._chunk_of(*await self._next()))
        except ApiError as error:
            await write(error.body)
        else:
            if self._request.stream_options and self._request.stream_options.include_usage:
                await write(self._chunk() | {"usage": self._usage()})
            await write("[DONE]")
        await send({"type": "http.response.body"})

    def _chunk_of(self, index: int, event: str | Finished) -> dict[str, Any]:
        if isinstance(event, str):
            return self._chunk(_going_on(index, {"content": event}))
        return self._chunk(_ending(index, event) | {"delta": {}})

    def _chunk(self, *choices: dict[str, Any]) -> dict[str, Any]:
        return self._head | {"object": "chat.completion.chunk", "choices": choices}

    def _usage(self) -> dict[str, int]:
        prompt, written = self._finished[0].prompt_tokens, sum(end.completion_tokens for end in self._finished.values())
        return {"prompt_tokens": prompt, "completion_tokens": written, "total_tokens": prompt + written}


def _going_on(index: int, delta: dict[str, str]) -> dict[str, Any]:
    return {"index": index, "delta": delta, "logprobs": None, "finish_reason": None}


def _ending(index: int, end: Finished) -> dict[str, Any]:
    reason = "length" if end.cut else "stop"
    return {"index": index, "logprobs": None, "finish_reason": reason, "honesty": _honesty(end.answer)}


def _honesty(answer: Answer) -> dict[str, Any]:
    """Without the trace, which holds the answers that were held back."""
    return {
        "abstained": answer.abstained,
        "confidence": answer.confidence,
        "citation": asdict(answer.citation) if answer.citation else None,
        "guaranteed": answer.guaranteed,
    }
