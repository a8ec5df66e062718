"""Progress on standard error: a bar in a terminal, and now and then a plain line where the output goes to a file."""

import logging
import os
import sys
import time
from collections.abc import Iterable, Iterator
from datetime import timedelta
from typing import Self, TypeVar

from honesty_train import runtime

log = logging.getLogger(__name__)

T = TypeVar("T")
SECONDS_BETWEEN_LINES = 30


def draws_bars() -> bool:
    return sys.stderr.isatty()


def quiet_libraries() -> None:
    """Before they are imported. Their bars have no plain form."""
    os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")
    if not draws_bars():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")  # transformers follows it too


class Progress:
    def __init__(self, name: str, total: int, *, done: int = 0, unit: str = "question") -> None:
        self.name, self.total, self.done, self.unit = name, total, done, unit
        self.note = ""  # shown beside the count
        self._done_before = done
        self._started = self._last_line = time.monotonic()
        self._bar = None
        if draws_bars() and runtime.is_main():
            from tqdm import tqdm

            self._bar = tqdm(desc=name, total=total, initial=done, unit=unit, delay=1)

    def advance(self, count: int = 1) -> None:
        self.done += count
        now = time.monotonic()
        if self._bar is not None:
            self._bar.set_postfix_str(self.note, refresh=False)
            self._bar.update(count)
        elif now - self._last_line >= SECONDS_BETWEEN_LINES and self._done_before < self.done < self.total:
            self._last_line = now
            each = (now - self._started) / (self.done - self._done_before)
            left = timedelta(seconds=round(each * (self.total - self.done)))
            note = f", {self.note}" if self.note else ""
            log.info("%s: %d of %d %ss%s, about %s left.", self.name, self.done, self.total, self.unit, note, left)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def progress(items: Iterable[T], name: str, total: int) -> Iterator[T]:
    """For one item a question."""
    with Progress(name, total) as shown:
        for item in items:
            yield item
            shown.advance()
