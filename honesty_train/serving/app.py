"""The routes, and what guards them: the API key and the limits on a request."""

import asyncio
import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import FileResponse, JSONResponse, Response
from starlette.routing import Route

from data_builders.grading import ENOUGH
from honesty_train.responder import System
from honesty_train.serving.completion import Completion
from honesty_train.serving.errors import ApiError
from honesty_train.serving.request import ChatRequest
from honesty_train.serving.worker import Worker

PAGE = Path(__file__).with_name("page")
PAGE_FILES = {"/": "index.html", "/page.js": "page.js", "/page.css": "page.css"}
PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
}
DRAINED = 16  # times the largest request: a client that is cut off while it sends gets a reset, and not the error
BODY_SECONDS = 60  # for a client to send its request
HEALTH_SECONDS = 1.0  # for which a finding stands: anyone may ask, and each check is a request to the model's server


@dataclass
class Api:
    system: System
    worker: Worker
    name: str
    key: str | None
    max_request_bytes: int
    origins: Sequence[str]
    _created: int = field(default_factory=lambda: int(time.time()))
    _healthy: bool = True
    _checked: float = float("-inf")

    def app(self) -> Starlette:
        routes = [
            *(Route(path, _page) for path in PAGE_FILES),
            Route("/health", self._health),
            Route("/v1/models", self._models),
            Route("/v1/models/{name:path}", self._model),
            Route("/v1/chat/completions", self._complete, methods=["POST"]),
        ]
        handlers = dict.fromkeys([ApiError, HTTPException, ClientDisconnect], _failure)
        cors = Middleware(
            CORSMiddleware, allow_origins=self.origins, allow_methods=["GET", "POST"], allow_headers=["*"]
        )
        return Starlette(routes=routes, middleware=[cors], exception_handlers=handlers)

    async def _health(self, _: Request) -> Response:
        if time.monotonic() - self._checked > HEALTH_SECONDS:
            self._checked = time.monotonic()
            self._healthy = await asyncio.to_thread(self.worker.is_healthy)
        body = {"status": "ok" if self._healthy else "down", "queue": self.worker.active}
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
        self.worker.check_room()  # before a body is read for nothing
        asked = ChatRequest.read(await self._body(request))
        return Completion(asked, asked.choices(self.system), self.worker, self.name)

    def _entry(self) -> dict[str, Any]:
        entry = {"id": self.name, "object": "model", "created": self._created, "owned_by": "honesty-train"}
        system = self.system
        honesty = {"threshold": system.policy.threshold, "refusal": system.recipe.refusals[0], "enough": ENOUGH}
        return entry | {"honesty": honesty | {"has_confidence": system.has_confidence, "has_base": system.has_base}}

    def _check_key(self, request: Request) -> None:
        if self.key is None:
            return
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not secrets.compare_digest(given.strip().encode(), self.key.encode()):
            raise ApiError(401, "The API key is missing or wrong.", "invalid_api_key")

    async def _body(self, request: Request) -> bytes:
        body, size = bytearray(), 0
        try:
            async with asyncio.timeout(BODY_SECONDS):
                async for chunk in request.stream():
                    size += len(chunk)
                    if size <= self.max_request_bytes:
                        body += chunk
                    elif size > DRAINED * self.max_request_bytes:
                        break
        except TimeoutError:
            raise ApiError(408, f"The request was not sent within {BODY_SECONDS} seconds.") from None
        if size > self.max_request_bytes:
            raise ApiError(413, f"A request may have {self.max_request_bytes:,} bytes at most.", "request_too_large")
        return bytes(body)


async def _page(request: Request) -> Response:
    return FileResponse(PAGE / PAGE_FILES[request.scope["path"]], headers=PAGE_HEADERS)


async def _failure(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        routes = "POST /v1/chat/completions, GET /v1/models and GET /health"
        error = ApiError(error.status_code, f"{error.detail}. The routes are {routes}.")
    if not isinstance(error, ApiError):  # the client has gone
        return Response(status_code=400)
    headers = {401: {"WWW-Authenticate": "Bearer"}, 408: {"Connection": "close"}, 429: {"Retry-After": "1"}}.get(
        error.status
    )
    return JSONResponse(error.body, error.status, headers)
