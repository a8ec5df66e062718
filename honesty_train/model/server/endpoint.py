"""A small client for OpenAI-compatible servers."""

import json
import os
import random
import re
import threading
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from itertools import chain, islice
from typing import Any, TypeVar

import httpx

from data_builders.errors import InputError

_FIRST_WAIT = 0.5  # seconds; doubled at each retry
_LONGEST_WAIT = 60.0
_NO_PROXY = {"all://127.0.0.1": None}  # a proxy cannot reach a server that was started here
_GARBLED = re.compile("Failed to parse input at pos|does not match the expected Content-only format")

Item = TypeVar("Item")
Read = Callable[[Any], Any]  # from a response's JSON to the result
Post = Callable[[str, dict[str, Any], Read | None], Any]


class BadResponse(Exception):
    """Raised by a `Read` for a successful response that lacks what was asked for. The request is tried again."""


class EndpointError(InputError):
    """A request failed for good. `status` is the HTTP status, or None if no response came."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class Garbled(EndpointError):
    """The model wrote bytes that are no text, and llama.cpp gave an error in place of the reply."""


class Endpoint:
    """`url` is the base address, such as http://HOST:8000/v1; paths are relative to it."""

    def __init__(
        self,
        url: str,
        api_key_env: str | None = None,
        concurrency: int = 8,
        timeout: float = 120.0,
        retries: int = 5,
    ) -> None:
        self.url = _checked(url)
        if api_key_env is None:
            # OpenAI's key must reach no other server unless the user names it.
            address = httpx.URL(self.url)
            is_openai = (address.scheme, address.host) == ("https", "api.openai.com")
            api_key_env = "OPENAI_API_KEY" if is_openai else "HONESTY_TRAIN_API_KEY"
        if not re.fullmatch(r"[A-Za-z_]\w*", api_key_env):
            raise InputError("`api_key_env` takes the name of an environment variable, not the key itself.")
        if concurrency < 1 or timeout <= 0 or retries < 0:
            raise InputError("A server needs `concurrency` of at least 1, a positive `timeout` and `retries` from 0.")
        self.api_key_env, self.concurrency, self.timeout, self.retries = api_key_env, concurrency, timeout, retries
        self._slots = threading.BoundedSemaphore(concurrency)
        self._opening = threading.Lock()
        self._client: httpx.Client | None = None

    def get(self, path: str) -> Any:
        return self._request(threading.Event(), "GET", path, None, None)

    def post(self, path: str, body: dict[str, Any], read: Read | None = None) -> Any:
        return self._request(threading.Event(), "POST", path, body, read)

    def stream(self, path: str, body: dict[str, Any]) -> Generator[Any, None, None]:
        """The events of a streamed response. It is tried again until it has begun. Closing the iterator hangs up."""
        for attempt in range(self.retries + 1):
            with closing(self._events(path, body)) as events:
                try:
                    first = list(islice(events, 1))
                except EndpointError as error:
                    if attempt == self.retries or not _may_pass(error.status):
                        raise
                else:
                    yield from chain(first, events)
                    return
            time.sleep(min(_FIRST_WAIT * 2**attempt, _LONGEST_WAIT))

    def _events(self, path: str, body: dict[str, Any]) -> Generator[Any, None, None]:
        address = f"{self.url}/{path}"
        try:
            with self._slots, self._open().stream("POST", address, json=body, headers=self._headers()) as response:
                if not response.is_success:
                    problem = self.without_key(response.read().decode(errors="replace"))[:300]
                    raise EndpointError(f"POST {address} failed. {problem}", response.status_code)
                for line in _lines(response):
                    field, _, value = line.partition(b":")
                    if field == b"data" and value.strip() != b"[DONE]":
                        yield json.loads(value)
        except (httpx.RequestError, ValueError) as error:
            raise EndpointError(self.without_key(f"POST {address} failed. {type(error).__name__}: {error}")) from error

    def is_up(self) -> bool:
        """One quick try, which does not wait for the requests in flight."""
        try:
            with httpx.Client(timeout=5, mounts=_NO_PROXY) as client:
                return client.get(f"{self.url}/models", headers=self._headers()).status_code < 500
        except httpx.RequestError:
            return False

    def models(self) -> list[dict[str, Any]]:
        """The entries of the server's list of models, if it keeps one."""
        try:
            listing = self.get("models")
        except EndpointError as error:
            if error.status not in (404, 405):
                raise
            return []
        entries = listing.get("data") if isinstance(listing, dict) else None
        return [entry for entry in entries or [] if isinstance(entry, dict) and entry.get("id")]

    def post_many(self, path: str, bodies: Sequence[dict[str, Any]]) -> list[Any]:
        return self.map(lambda post, body: post(path, body, None), bodies)

    def map(self, work: Callable[[Post, Item], Any], items: Sequence[Item]) -> list[Any]:
        """The results in order. The first failure stops the items that have not begun, and is raised."""
        stop = threading.Event()
        failures: list[Exception] = []

        def do(item: Item) -> Any:
            try:
                return None if stop.is_set() else work(partial(self._request, stop, "POST"), item)
            except Exception as error:
                failures.append(error)
                stop.set()

        with ThreadPoolExecutor(self.concurrency) as pool:
            try:
                results = list(pool.map(do, items))
            finally:
                stop.set()  # so that Ctrl-C does not wait for retries
        if failures:
            raise failures[0]
        return results

    def close(self) -> None:
        if self._client is not None:
            self._client.close()
            self._client = None

    def without_key(self, text: str) -> str:
        """Servers quote a rejected key back."""
        key = self._key()
        return text.replace(key, "***") if key else text

    def _key(self) -> str:
        key = os.environ.get(self.api_key_env, "").strip()
        if not (key.isascii() and key.isprintable()):
            raise InputError(f"The key in {self.api_key_env} holds a line break or a character outside ASCII.")
        return key

    def _headers(self) -> dict[str, str]:
        key = self._key()
        return {"Authorization": f"Bearer {key}"} if key else {}

    def _open(self) -> httpx.Client:
        with self._opening:
            if self._client is None:
                limits = httpx.Limits(max_connections=self.concurrency, max_keepalive_connections=self.concurrency)
                self._client = httpx.Client(timeout=self.timeout, limits=limits, mounts=_NO_PROXY)
            return self._client

    def _request(
        self, stop: threading.Event, method: str, path: str, body: dict[str, Any] | None, read: Read | None
    ) -> Any:
        address = f"{self.url}/{path.lstrip('/')}"
        headers = self._headers()
        for attempt in range(self.retries + 1):
            wait = _FIRST_WAIT * 2**attempt * random.uniform(0.75, 1.25)
            try:
                with self._slots:
                    response = self._open().request(method, address, json=body, headers=headers)
            except httpx.RequestError as error:
                status, problem = None, self.without_key(f"{type(error).__name__}: {error}")
            else:
                status, problem = response.status_code, " ".join(self.without_key(response.text)[:300].split())
                if response.is_success:
                    try:
                        value = response.json()
                    except ValueError:
                        raise EndpointError(f"{address} did not answer in JSON: {problem}", status) from None
                    try:
                        return read(value) if read else value
                    except BadResponse as lack:
                        problem = f"{lack}: {problem}"
                else:
                    problem = f"HTTP {status}: {problem}"
                    if status == 500 and _GARBLED.search(problem):
                        raise Garbled(f"{method} {address} failed. {problem}", status)
                    if not _may_pass(status):
                        break
                asked = response.headers.get("retry-after", "")
                if asked.isdecimal():
                    wait = float(asked)
            if attempt == self.retries or stop.wait(min(wait, _LONGEST_WAIT)):
                break
        tries = f" after {attempt + 1} tries" if attempt else ""
        raise EndpointError(f"{method} {address} failed{tries}. {problem} {self._remedy(status)}".rstrip(), status)

    def _remedy(self, status: int | None) -> str:
        if status in (401, 403):
            return f"Check the key in {self.api_key_env}." if self._key() else f"Set the key in {self.api_key_env}."
        if status == 404:
            return "Check the model's name, and that `url` is the base address, which usually ends in /v1."
        return "Check that the server is running, and that `timeout` is long enough." if status is None else ""


def _may_pass(status: int | None) -> bool:
    return status is None or status in (408, 429) or status >= 500


def _lines(response: httpx.Response) -> Iterator[bytes]:
    """httpx's own `iter_lines` also breaks at characters such as U+2028, which a reply may hold."""
    rest = b""
    for chunk in response.iter_bytes():
        *lines, rest = (rest + chunk).split(b"\n")
        yield from lines


def _checked(url: str) -> str:
    try:
        parsed = httpx.URL(url)
    except httpx.InvalidURL:
        parsed = httpx.URL()
    # The address is not quoted in these messages, as it may hold a secret.
    if parsed.scheme not in ("http", "https") or not parsed.host:
        raise InputError("A server's `url` must be a full address, such as http://HOST:8000/v1.")
    if parsed.userinfo or parsed.query or parsed.fragment:
        raise InputError("A server's `url` takes no password or query. Put the key in an environment variable.")
    return url.rstrip("/")
