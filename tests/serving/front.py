"""`honesty-train serve` for tests: in a thread, or as the command itself."""

import socket
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager

import httpx
import openai

from honesty_train.responder import System
from honesty_train.serving.server import ServeSettings, http_server

SETTINGS = {"api_key_env": None, "max_queue": 512, "max_request_bytes": 1 << 18, "facts_only": False}
SETTINGS |= {"max_prompt_tokens": 1 << 15, "allow_origin": []}


class Front:
    def __init__(self, url, key=None, system=None, process=None):
        self.url, self.system, self.process = url, system, process
        self.client = openai.OpenAI(base_url=url, api_key=key or "none", max_retries=0, timeout=120)

    def whole(self, *turns, **options):
        return self.client.chat.completions.create(model="any", messages=messages(*turns), **options).choices[0]

    def pieces(self, *turns, **options):
        return self.client.chat.completions.create(model="any", messages=messages(*turns), stream=True, **options)

    def streamed(self, *turns, **options):
        """The text, and the last choice."""
        choices = [chunk.choices[0] for chunk in self.pieces(*turns, **options)]
        return "".join(choice.delta.content or "" for choice in choices), choices[-1]

    def health(self):
        return httpx.get(self.url.removesuffix("v1") + "health")

    def wait_for_queue(self, length):
        wait_until(lambda: self.health().json()["queue"] == length)


def messages(*turns):
    return [{"role": "assistant" if place % 2 else "user", "content": turn} for place, turn in enumerate(turns)]


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@contextmanager
def in_a_thread(source, key=None, server=None, trust_remote_code=False, like_calibration=False, **settings):
    settings = ServeSettings("127.0.0.1", 0, **SETTINGS | settings)
    options = {"server": server, "trust_remote_code": trust_remote_code, "like_calibration": like_calibration}
    with (
        socket.create_server(("127.0.0.1", 0), backlog=512) as listener,
        closing(System(source, **options)) as system,
        http_server(system, settings, key, "tiny") as http,
    ):
        front = Front(f"http://127.0.0.1:{listener.getsockname()[1]}/v1", key, system)
        front.http = http
        thread = threading.Thread(target=http.run, args=([listener],))
        thread.start()
        try:
            yield front
        finally:
            front.client.close()
            http.should_exit = True
            thread.join()


@contextmanager
def as_a_command(source, *flags, key=None, **options):
    words = [sys.executable, "-m", "honesty_train", "serve", str(source), "--port=0", *flags]
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True, **options) as process:
        try:
            url = process.stdout.readline().strip()
            assert url.startswith("http://127.0.0.1:")
            yield Front(url, key, process=process)
        finally:
            process.terminate()
