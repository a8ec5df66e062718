"""`honesty-train serve`: check the settings, load the model, and listen until told to stop."""

import contextlib
import ipaddress
import logging
import os
import re
import signal
import socket
import sys
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from data_builders.errors import InputError
from honesty_train import runtime
from honesty_train.export_dir import open_run_or_export

if TYPE_CHECKING:
    import uvicorn

    from honesty_train.responder import System

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ServeSettings:
    host: str
    port: int
    api_key_env: str | None
    max_queue: int
    max_request_bytes: int
    max_prompt_tokens: int
    allow_origin: Sequence[str]
    facts_only: bool


def serve(source: str, settings: ServeSettings, **asking: Any) -> None:
    """`asking` holds the options of `Responder`."""
    runtime.limit_kernel_caches()
    _check_origins(settings.allow_origin)
    open_run_or_export(source)
    key = _key(settings.api_key_env)
    with _bound(settings.host, settings.port) as listener:
        if key is None and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
            log.warning("Anyone who reaches this machine can use the model. To require a key, add --api_key_env.")
        with contextlib.ExitStack() as stack:
            with contextlib.redirect_stdout(sys.stderr):  # libraries print as they load
                from honesty_train.responder import System

                system = stack.enter_context(contextlib.closing(System(source, **asking)))
                server = stack.enter_context(http_server(system, settings, key, Path(source).resolve().name))
            log.info(_promise(system))
            _listen(server, listener)


def _check_origins(origins: Sequence[str]) -> None:
    for origin in origins:
        if not re.fullmatch(r"\*|[a-z][\w+.-]*://[^/\s*]+", origin):
            raise InputError("--allow_origin takes a scheme and a host with no path, such as https://chat.example.org.")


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


@contextlib.contextmanager
def http_server(system: "System", settings: ServeSettings, key: str | None, name: str) -> Iterator["uvicorn.Server"]:
    """Yet to be run, with the model's thread started."""
    from honesty_train.responder.replier import Replier
    from honesty_train.serving.app import Api
    from honesty_train.serving.connections import Server
    from honesty_train.serving.worker import Worker

    replier = Replier(system, threading.Event(), facts_only=settings.facts_only)
    # What is loaded on first use is loaded now, where a failure reaches whoever starts the server.
    trial = system.request(system.trial_question(), is_fact=True, max_tokens=1)
    if not system.judges_itself:
        system.is_fact(trial.question)
    replier.reply_to([trial])
    replier.limit_prompts(settings.max_prompt_tokens)
    worker = Worker(replier, settings.max_queue)
    app = Api(system, worker, name, key, settings.max_request_bytes, settings.allow_origin).app()
    worker.start()
    try:
        yield Server(app, worker)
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
    threshold, guarantee = system.policy.threshold, system.policy.guarantee
    held = "A first sentence that the model doubts is withheld" if system.judges_itself else ""
    if threshold is None:
        return f"Ready. {held or 'The run has no threshold, so the model alone decides when to decline'}."
    held = f"{held}, and so is one" if held else "Answers to questions of fact are withheld"
    held = f"Ready. {held} under a confidence of {threshold:.2f}."
    if not (guarantee and system.policy.is_certified):
        return f"{held} No error rate is guaranteed."
    rate = f"{100 * guarantee.max_error_rate:g}%"
    return f"{held} For questions like those of its calibration, that was certified to keep errors within {rate}."
