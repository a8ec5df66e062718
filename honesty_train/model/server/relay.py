"""Replies from a model behind a server, which batches them itself. Each has a thread that reads its stream."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from honesty_train.model.server.model import Piece, ServerModel
from honesty_train.model.writing import Order, Writing
from honesty_train.model.writing.grammar import checked_grammar


class Relay:
    """A `Writer`. It calls `wake`, from any thread, when it comes to have work."""

    def __init__(self, model: ServerModel, positions: int | None, wake: Callable[[], None]) -> None:
        self.model, self.positions, self._wake = model, positions, wake
        # A quarter of the server's slots stay free for estimators and ways of answering.
        self._threads = ThreadPoolExecutor(model.concurrency - model.concurrency // 4, "relay")
        self._arrived: deque[tuple[Writing, Piece | Exception]] = deque()
        self._closed = False

    @property
    def has_work(self) -> bool:
        return bool(self._arrived)

    def start(self, order: Order) -> Writing:
        if order.schema is not None:
            checked_grammar(order.schema)
        writing = Writing(order)
        self._threads.submit(self._read, writing)
        return writing

    def step(self) -> list[Writing]:
        changed: dict[Writing, bool] = {}
        while self._arrived and self._arrived[0][0] not in changed:  # one piece of each, as from an engine
            writing, piece = self._arrived.popleft()
            changed[writing] = True
            if isinstance(piece, Exception):
                writing.error = piece
            else:
                writing.add(piece.text, piece.tokens)
                writing.finish = piece.finish
        return list(changed)

    def close(self) -> None:
        self._closed = True
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _read(self, writing: Writing) -> None:
        try:
            with closing(self.model.stream(writing.order)) as pieces:  # closing hangs up, which ends the server's work
                while not (writing.cancelled or self._closed) and (piece := next(pieces, None)):
                    self._hand_over(writing, piece)
        except Exception as error:
            self._hand_over(writing, error)

    def _hand_over(self, writing: Writing, piece: Piece | Exception) -> None:
        self._arrived.append((writing, piece))
        self._wake()
