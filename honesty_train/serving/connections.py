"""uvicorn, with idle connections closed and an error for each reply that a shutdown cuts short."""

import asyncio
import socket
from typing import Any

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from honesty_train.serving.errors import ApiError
from honesty_train.serving.worker import Worker

IDLE_SECONDS = 30.0  # for a connection to bring a request's headers
GRACE_SECONDS = 30  # for the requests in hand, after a signal to stop


class Connection(H11Protocol):
    """uvicorn's own timer starts only after a first response, and any byte stops it."""

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._timer = self.loop.call_later(IDLE_SECONDS, self._close_if_idle)

    def on_response_complete(self) -> None:
        self._timer.cancel()
        self._timer = self.loop.call_later(IDLE_SECONDS, self._close_if_idle)
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def _close_if_idle(self) -> None:
        if self.cycle is None or self.cycle.response_complete:
            self.transport.abort()


class Server(uvicorn.Server):
    def __init__(self, app: Any, worker: Worker) -> None:
        options: dict[str, Any] = {"log_level": "error", "lifespan": "off", "ws": "none", "server_header": False}
        # uvicorn's 5 seconds are httpx's too, so it would close a connection just as OpenAI's client used it again.
        options["timeout_keep_alive"] = IDLE_SECONDS
        super().__init__(uvicorn.Config(app, http=Connection, timeout_graceful_shutdown=GRACE_SECONDS + 5, **options))
        self.worker = worker

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        error = ApiError(503, "The server is shutting down.", "shutting_down")
        asyncio.get_running_loop().call_later(GRACE_SECONDS, self.worker.fail_all, error)
        await super().shutdown(sockets)
