"""The response to /v1/chat/completions, which lasts until its jobs end or the client hangs up."""

import asyncio
import contextlib
import json
import secrets
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from honesty_train.chat.requests import Request
from honesty_train.model.writing import Token
from honesty_train.responder.events import Event, Finished, Job, Text
from honesty_train.serving.errors import ApiError, api_error
from honesty_train.serving.request import ChatRequest
from honesty_train.serving.worker import Worker

READ_SECONDS = 60  # for a client to take a piece of a stream
STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the pieces back
]


class Completion(Response):
    def __init__(self, request: ChatRequest, choices: Sequence[Request], worker: Worker, model: str) -> None:
        self._request, self._choices, self._worker = request, choices, worker
        self._head = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time()), "model": model}
        self._events: asyncio.Queue[tuple[int, Event] | None] = asyncio.Queue()  # None: the client has gone
        self._tokens: dict[int, list[Token]] = defaultdict(list)
        self._finished: dict[int, Finished] = {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        loop = asyncio.get_running_loop()

        def deliver(index: int, event: Event) -> None:
            with contextlib.suppress(RuntimeError):  # the server has shut down
                loop.call_soon_threadsafe(self._events.put_nowait, (index, event))

        jobs = [Job(choice, partial(deliver, index)) for index, choice in enumerate(self._choices)]
        self._worker.add(jobs)
        watcher = asyncio.create_task(self._watch(receive))
        try:
            if self._request.stream:
                await self._stream(send)
            else:
                await JSONResponse(await self._whole())(scope, receive, send)
        except (ClientDisconnect, TimeoutError):
            pass
        finally:
            self._worker.drop(jobs)
            watcher.cancel()

    async def _watch(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._events.put_nowait(None)

    async def _next(self) -> tuple[int, Text | Finished]:
        arrived = await self._events.get()
        if arrived is None:
            raise ClientDisconnect
        index, event = arrived
        if isinstance(event, Exception):
            raise api_error(event)
        if isinstance(event, Finished):
            self._finished[index] = event
        return index, event

    @property
    def _is_done(self) -> bool:
        return len(self._finished) == len(self._choices)

    async def _whole(self) -> dict[str, Any]:
        while not self._is_done:
            index, event = await self._next()
            if isinstance(event, Text):
                self._tokens[index] += event.tokens
        choices = []
        for index, end in sorted(self._finished.items()):
            content = None if end.is_refusal or (end.calls and not end.answer.text) else end.answer.text
            message = {"role": "assistant", "content": content, "refusal": None} | _beside_content(end)
            choices.append(self._ending(index, end) | {"message": message} | self._logprobs(self._tokens[index]))
        return self._head | {"object": "chat.completion", "choices": choices, "usage": self._usage()}

    async def _stream(self, send: Send) -> None:
        async def write(data: Any) -> None:
            text = data if isinstance(data, str) else json.dumps(data)
            async with asyncio.timeout(READ_SECONDS):
                await send({"type": "http.response.body", "body": f"data: {text}\n\n".encode(), "more_body": True})

        arrived = await self._next()  # a request that fails at once gets its status, not a stream
        await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
        for index in range(len(self._choices)):
            await write(self._chunk(_going_on(index, {"role": "assistant", "content": ""})))
        try:
            while True:
                for choice in self._deltas(*arrived):
                    await write(self._chunk(choice))
                if self._is_done:
                    break
                arrived = await self._next()
        except ApiError as error:
            await write(error.body)
        else:
            if self._request.stream_options and self._request.stream_options.include_usage:
                await write(self._chunk() | {"usage": self._usage()})
            await write("[DONE]")
        await send({"type": "http.response.body"})

    def _deltas(self, index: int, event: Text | Finished) -> list[dict[str, Any]]:
        if isinstance(event, Text):
            return [_going_on(index, {"content": event.text}) | self._logprobs(event.tokens)]
        rest = _beside_content(event)
        for place, call in enumerate(rest.get("tool_calls", ())):
            call["index"] = place
        return [*([_going_on(index, rest)] if rest else []), self._ending(index, event) | {"delta": {}}]

    def _chunk(self, *choices: dict[str, Any]) -> dict[str, Any]:
        return self._head | {"object": "chat.completion.chunk", "choices": choices}

    def _usage(self) -> dict[str, int]:
        prompt, written = self._finished[0].prompt_tokens, sum(end.completion_tokens for end in self._finished.values())
        return {"prompt_tokens": prompt, "completion_tokens": written, "total_tokens": prompt + written}

    def _logprobs(self, tokens: Sequence[Token]) -> dict[str, Any]:
        if not self._request.logprobs:
            return {}
        entries = []
        for token in tokens:
            rivals = [_logprob(*rival) for rival in token.rivals[: self._request.top_logprobs or 0]]
            if token.logprob is not None:
                entries.append(_logprob(token.text, token.logprob) | {"top_logprobs": rivals})
        return {"logprobs": {"content": entries, "refusal": None}}

    def _ending(self, index: int, end: Finished) -> dict[str, Any]:
        """Without the trace, which holds the answers that were held back."""
        honesty: dict[str, Any] = {
            "abstained": end.answer.abstained,
            "confidence": end.answer.confidence,
            "citation": asdict(end.answer.citation) if end.answer.citation else None,
            "passed_threshold": end.answer.passed_threshold,
            "guaranteed": end.answer.guaranteed,
        }
        if self._request.honesty.show_doubted or end.answer.sentences:
            honesty["sentences"] = list(map(asdict, end.sentences))
        reason = "length" if end.cut else "tool_calls" if end.calls else "stop"
        return {"index": index, "logprobs": None, "finish_reason": reason, "honesty": honesty}


def _going_on(index: int, delta: dict[str, Any]) -> dict[str, Any]:
    return {"index": index, "delta": delta, "logprobs": None, "finish_reason": None}


def _beside_content(end: Finished) -> dict[str, Any]:
    if end.is_refusal:
        return {"refusal": end.answer.text}
    calls = []
    for call in end.calls:
        function = {"name": call["name"], "arguments": json.dumps(call["arguments"], ensure_ascii=False)}
        calls.append({"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function})
    return {"tool_calls": calls} if calls else {}


def _logprob(text: str, logprob: float) -> dict[str, Any]:
    return {"token": text, "logprob": logprob, "bytes": list(text.encode())}
