"""The routes, and what guards them: the API key and the limits on a request."""

import asyncio
import secrets
import time
from dataclasses import dataclass, field
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from data_builders.errors import InputError
from honesty_train.responder import System
from honesty_train.serving.completion import Completion, read_request
from honesty_train.serving.jobs import ApiError, JobQueue
from honesty_train.serving.worker import Worker

BODY_SECONDS = 60  # for a client to send its request
HEALTH_SECONDS = 1.0  # for which a finding stands: anyone may ask, and each check is a request to the model's server


@dataclass
class Api:
    system: System
    worker: Worker
    queue: JobQueue
    name: str
    key: str | None
    max_request_bytes: int
    _created: int = field(default_factory=lambda: int(time.time()))
    _healthy: bool = True
    _checked: float = float("-inf")

    def app(self) -> Starlette:
        routes = [
            Route("/health", self._health),
            Route("/v1/models", self._models),
            Route("/v1/models/{name:path}", self._model),
            Route("/v1/chat/completions", self._complete, methods=["POST"]),
        ]
        handlers = dict.fromkeys([ApiError, HTTPException, ClientDisconnect], _failure)
        return Starlette(routes=routes, exception_handlers=handlers)

    async def _health(self, _: Request) -> Response:
        if time.monotonic() - self._checked > HEALTH_SECONDS:
            self._checked = time.monotonic()
            self._healthy = await asyncio.to_thread(self.worker.is_healthy)
        body = {"status": "ok" if self._healthy else "down", "queue": self.queue.active}
        return JSONResponse(body, 200 if self._healthy else 503)

    async def _models(self, request: Request) -> Response:
        self._check_key(request)
        return JSONResponse({"object": "list", "data": [self._entry()]})

    async def _model(self, request: Request) -> Response:
        self._check_key(request)
        if request.path_params["name"] != self.name:
            raise ApiError(404, f"The only model here is `{self.name}`.", "model_not_found", "model")
        return JSONResponse(self._entry())

    async def _complete(self, request: Request) -> Response:
        self._check_key(request)
        self.queue.check_room()  # before a body is read for nothing
        asked = read_request(await self._body(request))
        try:
            question = self.system.question(asked.messages)
        except InputError as error:
            raise ApiError(400, str(error), param="messages") from None
        return Completion(asked, question, self.queue, self.name)

    def _entry(self) -> dict[str, Any]:
        return {"id": self.name, "object": "model", "created": self._created, "owned_by": "honesty-train"}

    def _check_key(self, request: Request) -> None:
        if self.key is None:
            return
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not secrets.compare_digest(given.strip().encode(), self.key.encode()):
            raise ApiError(401, "The API key is missing or wrong.", "invalid_api_key")

    async def _body(self, request: Request) -> bytes:
        declared, body = request.headers.get("content-length", ""), bytearray()
        self._check_size(int(declared) if declared.isdecimal() else 0)
        try:
            async with asyncio.timeout(BODY_SECONDS):
                async for chunk in request.stream():
                    body += chunk
                    self._check_size(len(body))
        except TimeoutError:
            raise ApiError(408, f"The request was not sent within {BODY_SECONDS} seconds.") from None
        return bytes(body)

    def _check_size(self, size: int) -> None:
        if size > self.max_request_bytes:
            raise ApiError(413, f"A request may have {self.max_request_bytes:,} bytes at most.", "request_too_large")


async def _failure(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        routes = "POST /v1/chat/completions, GET /v1/models and GET /health"
        error = ApiError(error.status_code, f"{error.detail}. The routes are {routes}.")
    if not isinstance(error, ApiError):  # the client has gone
        return Response(status_code=400)
    headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(error.status)
    return JSONResponse(error.body, error.status, headers)
