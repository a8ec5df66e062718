"""`honesty-train serve`: check the settings, load the model, and listen until told to stop."""

import contextlib
import importlib.util
import ipaddress
import logging
import os
import signal
import socket
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from data_builders.errors import InputError
from honesty_train.export_dir import open_run_or_export

if TYPE_CHECKING:
    import uvicorn

    from honesty_train.responder import System

log = logging.getLogger(__name__)

GRACE_SECONDS = 30  # for the requests in hand, after a signal to stop


@dataclass(frozen=True)
class ServeSettings:
    host: str
    port: int
    api_key_env: str | None
    max_queue: int
    max_request_bytes: int
    facts_only: bool


def serve(source: str, settings: ServeSettings, **asking: Any) -> None:
    """`asking` holds the options of `Responder`."""
    if not all(map(importlib.util.find_spec, ("starlette", "uvicorn"))):
        raise InputError('`serve` needs the extra of that name. Install it with `pip install ".[serve]"`.')
    open_run_or_export(source)
    key = _key(settings.api_key_env)
    with _bound(settings.host, settings.port) as listener:
        if key is None and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
            log.warning("Anyone who reaches this machine can use the model. To require a key, add --api_key_env.")
        with contextlib.ExitStack() as stack:
            with contextlib.redirect_stdout(sys.stderr):  # libraries print as they load
                from honesty_train.responder import System

                system = stack.enter_context(contextlib.closing(System(source, **asking)))
                _try_out(system)
            server = stack.enter_context(http_server(system, settings, key, Path(source).resolve().name))
            log.info(_promise(system))
            _listen(server, listener)


def _key(variable: str | None) -> str | None:
    if variable is None:
        return None
    key = os.environ.get(variable, "").strip()
    if not key:  # the name is not quoted: it may be the key itself
        raise InputError("--api_key_env takes the name of an environment variable that holds the key. None is set.")
    if not (key.isascii() and key.isprintable()):
        raise InputError(f"The key in {variable} holds a line break or a character outside ASCII.")
    return key


def _bound(host: str, port: int) -> socket.socket:
    """Before the model is loaded, so that a port in use is reported at once. It takes no connection yet."""
    listener = None
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        if listener:
            listener.close()
        raise InputError(f"Cannot listen on {host}, port {port}: {error}. Choose another --host or --port.") from error
    return listener


def _try_out(system: "System") -> None:
    """What a way of answering loads on first use is loaded now, where a failure reaches whoever starts the server."""
    question = system.question("What is the capital of Peru?")
    system.is_fact(question)
    system.answer([question])


@contextlib.contextmanager
def http_server(system: "System", settings: ServeSettings, key: str | None, name: str) -> Iterator["uvicorn.Server"]:
    """Yet to be run, with the model's thread started."""
    import uvicorn

    from honesty_train.serving.app import Api
    from honesty_train.serving.jobs import JobQueue
    from honesty_train.serving.worker import Worker

    queue = JobQueue(settings.max_queue)
    worker = Worker(system, queue, facts_only=settings.facts_only)
    app = Api(system, worker, queue, name, key, settings.max_request_bytes).app()
    config = uvicorn.Config(
        app, log_level="error", lifespan="off", ws="none", server_header=False, timeout_graceful_shutdown=GRACE_SECONDS
    )
    worker.start()
    try:
        yield uvicorn.Server(config)
    finally:
        worker.stop()


def _listen(server: "uvicorn.Server", listener: socket.socket) -> None:
    # After its clean stop uvicorn raises the signal again, which would end the process before the model is closed.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, server.handle_exit)
    listener.listen(server.config.backlog)
    host, port = listener.getsockname()[:2]
    print(f"http://{f'[{host}]' if ':' in host else host}:{port}/v1", flush=True)
    server.run([listener])


def _promise(system: "System") -> str:
    if system.policy.threshold is None:
        return "Ready. The run has no threshold, so the model alone decides when to decline."
    held = f"Ready. Answers to questions of fact are held back under a confidence of {system.policy.threshold:.2f}"
    guarantee = system.policy.guarantee
    if not (guarantee and system.policy.is_certified):
        return f"{held}. No error rate is guaranteed."
    return f"{held}, which guarantees an error rate of at most {100 * guarantee.max_error_rate:g}%."
