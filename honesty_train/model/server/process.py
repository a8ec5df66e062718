"""Start `server.command`, or llama.cpp's server on a GGUF file, and stop it again however the run ends."""

import contextlib
import logging
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from data_builders.errors import InputError
from honesty_train import runtime
from honesty_train.model.server.endpoint import Endpoint, EndpointError
from honesty_train.recipe.schema import ServerSettings

log = logging.getLogger(__name__)

_MEANS = {"{model}": "the folder to serve", "{adapter}": "the adapter's folder", "{name}": "the adapter's name"}
_PLACEHOLDERS = {"command": ["{model}"], "adapter_command": list(_MEANS)}
_CONCURRENCY = 16  # most servers queue what they cannot take, and a long queue runs into the timeout
_BATCHING_SERVERS = ("vllm", "sglang")
_BATCHING_CONCURRENCY = 128
_POLL = 0.2
_GRACE = 30.0  # seconds between SIGTERM and SIGKILL
# Its standard input closes when we end, even by SIGKILL; it then ends the process group that it leads.
_WATCHED = 'exec 3<&0; (read _ <&3; kill -TERM 0) & exec "$@" 3<&- </dev/null'
# With these the server would take itself for one of the launcher's ranks.
_LAUNCHER = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_RANK", "MASTER_ADDR", "MASTER_PORT")


class Adapter(NamedTuple):
    """One that the server is to load beside the base model."""

    folder: Path
    name: str


def connect(settings: ServerSettings) -> Endpoint:
    concurrency = settings.concurrency or _CONCURRENCY
    return Endpoint(settings.url, settings.api_key_env, concurrency, settings.timeout, settings.retries)


def with_concurrency(settings: ServerSettings) -> ServerSettings:
    """Where none is set, as many requests at once as suit the server that is running."""
    if settings.concurrency:
        return settings
    with contextlib.closing(connect(settings)) as endpoint:
        batches = any(model.get("owned_by") in _BATCHING_SERVERS for model in endpoint.models())
    return settings.model_copy(update={"concurrency": _BATCHING_CONCURRENCY if batches else _CONCURRENCY})


def check_server_settings(settings: ServerSettings) -> None:
    endpoint = connect(settings)
    if settings.adapter_command and not settings.command:
        raise InputError("`server.adapter_command` needs `server.command` too, for the models that are not adapters.")
    for key, placeholders in _PLACEHOLDERS.items():
        given = getattr(settings, key)
        if not given:
            continue
        command = given if isinstance(given, str) else " ".join(given)
        for placeholder in placeholders:
            if placeholder not in command:
                raise InputError(f"`server.{key}` must contain {placeholder}, which stands for {_MEANS[placeholder]}.")
        if any(endpoint.without_key(word.rpartition("=")[2].strip("'\"")) == "***" for word in command.split()):
            raise InputError(
                f"`server.{key}` is saved in the run folder, and holds the key. Write ${endpoint.api_key_env} instead."
            )


def check_address_is_free(settings: ServerSettings) -> None:
    if _status(settings) is not None:
        raise InputError(
            f"A server already answers at {settings.url}, and may hold another model. "
            "Stop it, choose another port, or remove `server.command` to use it as it is."
        )


@contextlib.contextmanager
def running_server(
    settings: ServerSettings, folder: Path, log_file: Path, adapter: Adapter | None = None
) -> Iterator[None]:
    log.info("Starting the server on %s; its output is in %s.", folder, log_file)
    log_file.parent.mkdir(parents=True, exist_ok=True)
    last_lines: deque[str] = deque(maxlen=10)
    without_key = connect(settings).without_key
    with log_file.open("a", encoding="utf-8", buffering=1) as file:
        process = subprocess.Popen(
            ["sh", "-c", _WATCHED, "server.command", *_words(settings, folder, adapter)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env={k: v for k, v in os.environ.items() if k not in _LAUNCHER and not k.startswith("TORCHELASTIC_")},
            encoding="utf-8",
            errors="replace",
            start_new_session=True,
        )

        def copy_output() -> None:
            for line in map(without_key, process.stdout or ()):  # vLLM prints its arguments
                last_lines.append(line)
                with contextlib.suppress(OSError, ValueError):  # a full disk must not block the server
                    file.write(line)

        copier = threading.Thread(target=copy_output, daemon=True)
        copier.start()
        try:
            problem = _wait_until_ready(settings, process)
            if problem:
                key = "adapter_command" if adapter else "command"
                _stop(process, copier)
                raise InputError(f"`server.{key}` {problem} The end of {log_file}:\n{''.join(last_lines)}".rstrip())
            try:
                yield
            finally:
                if process.poll() is not None:
                    log.warning("The server ended by itself with status %d. See %s.", process.returncode, log_file)
        finally:
            _stop(process, copier)


def _words(settings: ServerSettings, folder: Path, adapter: Adapter | None) -> list[str]:
    command, values = settings.command, {"{model}": str(folder)}
    if adapter:
        command = settings.adapter_command
        values |= {"{adapter}": str(adapter.folder), "{name}": adapter.name}
    placeholder = re.compile("|".join(map(re.escape, values)))  # in one pass, since a path may hold another
    if isinstance(command, str):
        return ["sh", "-c", placeholder.sub(lambda found: shlex.quote(values[found[0]]), command)]
    return [placeholder.sub(lambda found: values[found[0]], word) for word in command or []]


def _status(settings: ServerSettings) -> int | None:
    """None where nothing answers. A gateway's error counts as that, since a proxy may stand in between."""
    endpoint = Endpoint(settings.url, settings.api_key_env, timeout=min(10, settings.timeout), retries=0)
    with contextlib.closing(endpoint):
        try:
            endpoint.get("models")
        except EndpointError as error:
            return None if error.status in (502, 504) else error.status
    return 200


def _wait_until_ready(settings: ServerSettings, process: subprocess.Popen[str]) -> str | None:
    deadline = time.monotonic() + settings.start_timeout
    while time.monotonic() < deadline:
        runtime.raise_if_stopped()
        status = _status(settings)
        if process.poll() is not None:
            return f"ended with status {process.returncode} before it answered at {settings.url}."
        if status is not None and status < 500:  # llama.cpp says 503 while it loads
            return None
        time.sleep(_POLL)
    return (
        f"did not answer at {settings.url} within {settings.start_timeout:g} s. "
        "Check that the ports agree, or raise `server.start_timeout`."
    )


def _stop(process: subprocess.Popen[str], copier: threading.Thread) -> None:
    """The output ends only when the last worker has, and with it the hold on the GPU."""
    if process.stdin is None or process.stdin.closed:
        return
    for number in (signal.SIGTERM, signal.SIGKILL):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, number)
        copier.join(_GRACE)
    process.stdin.close()
    process.wait()
    if process.stdout and not copier.is_alive():
        process.stdout.close()


CONVERTER = "convert_hf_to_gguf.py"
SLOTS = 32  # a CPU build with BLAS uses it only from 32 tokens a step, and is many times slower under that
# As variables, so that the user's own win and an older server ignores those that it lacks.
SERVER_DEFAULTS = {
    "LLAMA_ARG_N_PARALLEL": str(SLOTS),
    "LLAMA_ARG_KV_UNIFIED": "1",
    "LLAMA_ARG_CTX_SIZE": "32768",  # for all slots together; a model's own length can take more memory than its weights
    "LLAMA_ARG_CACHE_RAM": "0",  # it would keep gigabytes of old prompts
}
_GET_PROGRAMS = (
    "Install llama.cpp, with `conda install -c conda-forge llama.cpp`, `brew install llama.cpp` or a release from "
    "https://github.com/ggml-org/llama.cpp, and put it on PATH."
)
_GET_CONVERTER = (
    "It is in llama.cpp's source, and needs no build: run `git clone --depth 1 https://github.com/ggml-org/llama.cpp`, "
    "and add that folder to PATH."
)


def find_program(name: str) -> Path:
    """On PATH, or beside this Python. The converter is a script that need not be executable."""
    folders = os.pathsep.join([os.environ.get("PATH", ""), str(Path(sys.executable).parent)])
    found = shutil.which(name, os.R_OK if name == CONVERTER else os.X_OK, folders)
    if found is None:
        raise InputError(f"llama.cpp's `{name}` is missing. {_GET_CONVERTER if name == CONVERTER else _GET_PROGRAMS}")
    return Path(found).resolve()


def thread_limit() -> int:
    """0 for none. llama.cpp does not read the variable that limits torch."""
    return _count("OMP_NUM_THREADS")


def llama_server(gguf: Path, name: str) -> ServerSettings:
    """On a free port of this machine. `{model}` will stand for the folder of `gguf`."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    defaults, threads = dict(SERVER_DEFAULTS), thread_limit()
    if threads:
        defaults["LLAMA_ARG_THREADS"] = str(threads)
    command = ["env", *(f"{key}={value}" for key, value in defaults.items() if key not in os.environ)]
    command += [str(find_program("llama-server")), "--model", f"{{model}}/{gguf.name}", "--alias", name]
    command += ["--host", "127.0.0.1", "--port", str(port)]
    url = f"http://127.0.0.1:{port}/v1"
    slots = _count("LLAMA_ARG_N_PARALLEL") or SLOTS
    return ServerSettings(url=url, command=command, api_key_env="LLAMA_API_KEY", concurrency=slots, timeout=600)


def _count(variable: str) -> int:
    value = os.environ.get(variable, "")
    return int(value) if value.isdecimal() else 0
