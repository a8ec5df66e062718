"""llama.cpp's server as a peer, with the real model's weights in our dtype. Put a build for this CPU on PATH."""

import contextlib
import socket
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import httpx
import torch
from huggingface_hub import snapshot_download

from benchmarks.speed.workload import NEW_TOKENS, REAL_MODEL, SAMPLES
from data_builders.errors import InputError
from honesty_train.export.gguf import programs
from honesty_train.model.loading import fast_dtype
from honesty_train.model.server.process import find_program

SETTINGS = [
    {"slots": 132, "flash_attention": "on", "unified_cache": True},
    {"slots": 66, "flash_attention": "on", "unified_cache": True},
    {"slots": 33, "flash_attention": "on", "unified_cache": True},
    {"slots": 22, "flash_attention": "off", "unified_cache": True},
]
SLOT_TOKENS = 512
FILE_TYPES = {torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}


def is_installed():
    try:
        programs.check_programs()
    except InputError:
        return False
    return True


class Sampler:
    """`prepare` starts the server, so that starting is not timed."""

    def __init__(self, kind):
        self.kind, self.setting = kind, None
        self.folder, self.server = tempfile.TemporaryDirectory(), contextlib.ExitStack()
        self.file = Path(self.folder.name, "model.gguf")
        source = snapshot_download(REAL_MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
        with mock.patch.object(programs, "UNQUANTISED", tuple(FILE_TYPES.values())):  # `export` does not offer F32
            programs.convert(Path(source), self.file, FILE_TYPES[fast_dtype()], "peer")

    def prepare(self, **setting):
        if setting != self.setting:
            self.server.close()
            self.setting, self.url = setting, self.server.enter_context(_server(self.file, **setting))

    def close(self):
        self.server.close()
        self.folder.cleanup()

    def __call__(self, items, slots, **_):
        def ask(item):
            body = {"prompt": item.prompts[self.kind], "n_predict": NEW_TOKENS[self.kind], "n_cmpl": SAMPLES + 1}
            body |= {"samplers": ["temperature"], "temperature": 1.0}  # no top-k or top-p, which would sort
            response = client.post(f"{self.url}/completion", json=body)
            if response.is_error:  # httpx's own error cannot be sent to the parent process
                raise RuntimeError(f"llama-server answered {response.status_code}: {response.text}")
            return len(response.json())

        with httpx.Client(timeout=None, trust_env=False) as client, ThreadPoolExecutor(slots) as pool:
            return sum(pool.map(ask, items))


@contextlib.contextmanager
def _server(file, slots, flash_attention, unified_cache):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    words = [find_program("llama-server"), "--model", file, "--port", port, "--threads", torch.get_num_threads()]
    words += ["--parallel", slots, "--ctx-size", slots * SLOT_TOKENS, "--flash-attn", flash_attention]
    words += ["--kv-unified" if unified_cache else "--no-kv-unified", "--cache-ram", 0]
    url = f"http://127.0.0.1:{port}"
    with subprocess.Popen(list(map(str, words)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            while not _answers(url):
                if process.poll() is not None:
                    raise RuntimeError(f"llama-server ended with status {process.returncode}")
                time.sleep(0.2)
            yield url
        finally:
            process.terminate()


def _answers(url):
    try:
        return httpx.get(f"{url}/health", trust_env=False).is_success
    except httpx.TransportError:
        return False
