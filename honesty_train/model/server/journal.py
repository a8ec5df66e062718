"""A server's finished responses within a shard that is not yet whole, so that a failure costs none of them."""

import contextlib
import hashlib
import json
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any


class Journal:
    def __init__(self) -> None:
        self._path: Path | None = None
        self._kept: dict[str, Any] = {}
        self._writing = threading.Lock()

    @contextlib.contextmanager
    def beside(self, shard: Path) -> Iterator[None]:
        """The file is in the stage's folder, and so is set aside with it; hidden, it is in no fingerprint."""
        self._path = path = shard.with_name(f".{shard.stem}.unfinished")
        for line in path.read_bytes().splitlines() if path.exists() else []:
            with contextlib.suppress(ValueError):  # a line cut short by a kill
                self._kept |= json.loads(line)
        try:
            yield
            path.unlink(missing_ok=True)
        finally:
            self._path, self._kept = None, {}

    def result(self, request: dict[str, Any], fetch: Callable[[], Any]) -> Any:
        """The kept result of this request, or else a new one."""
        if self._path is None:
            return fetch()
        # The server may come back under another name; the stage's fingerprint already says which model it holds.
        key = hashlib.sha256(json.dumps(request | {"model": None}, sort_keys=True).encode()).hexdigest()
        if key not in self._kept:
            result = fetch()
            with self._writing:
                self._path.parent.mkdir(parents=True, exist_ok=True)
                with self._path.open("a", encoding="utf-8") as file:
                    file.write("\n" + json.dumps({key: result}))
                self._kept[key] = result
        return self._kept[key]
