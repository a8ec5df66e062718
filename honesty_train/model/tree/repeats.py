"""How many batches like the present one a process will sample in all. The choice to compile rests on it."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_repeats: ContextVar[float] = ContextVar("repeats", default=1)


@contextmanager
def repeated(times: float) -> Iterator[None]:
    """`times` includes the batches that are done, so that a resumed run makes the same choice."""
    token = _repeats.set(max(1, times))
    try:
        yield
    finally:
        _repeats.reset(token)


def repeats() -> float:
    return _repeats.get()
