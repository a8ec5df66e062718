"""The one thread that uses the model, and the queue of its jobs."""

import threading
from collections import deque
from collections.abc import Sequence

from honesty_train.model.server.model import ServerModel
from honesty_train.responder.events import Job
from honesty_train.responder.replier import Replier
from honesty_train.serving.errors import ApiError

ADDED_AT_ONCE = 64


class Worker:
    """A job counts against the capacity from `add` to `drop`: while it waits, and while it is answered."""

    def __init__(self, replier: Replier, capacity: int) -> None:
        self.replier, self.capacity = replier, capacity
        self._active: set[Job] = set()  # of the server's own thread
        self._waiting: deque[Job] = deque()
        self._stopping = False
        self._thread = threading.Thread(target=self._run, name="model", daemon=True)

    @property
    def active(self) -> int:
        return len(self._active)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._stopping = True
        self.replier.wake.set()
        self._thread.join()
        self.replier.close()

    def is_healthy(self) -> bool:
        model = self.replier.system.model
        return self._thread.is_alive() and (not isinstance(model, ServerModel) or model.is_up())

    def check_room(self, count: int = 1) -> None:
        if self.active + count > self.capacity:
            raise ApiError(429, "The server's queue is full. Try again shortly.", "queue_full")

    def add(self, jobs: Sequence[Job]) -> None:
        self.check_room(len(jobs))
        self._active.update(jobs)
        self._waiting += jobs
        self.replier.wake.set()

    def drop(self, jobs: Sequence[Job]) -> None:
        for job in jobs:
            job.dropped = True
        self._active.difference_update(jobs)
        self.replier.wake.set()

    def fail_all(self, error: ApiError) -> None:
        for job in self._active:
            job.send(error)

    def _run(self) -> None:
        replier = self.replier
        while True:
            replier.wake.clear()
            if self._stopping:
                return
            for _ in range(min(len(self._waiting), ADDED_AT_ONCE)):
                job = self._waiting.popleft()
                if not job.dropped:
                    replier.add(job)
            if replier.has_work:
                replier.step()
            elif not self._waiting:
                replier.wake.wait()
