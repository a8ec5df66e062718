"""The loop that carries many replies forward together: write a little, judge what is ready, pass it on."""

import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from honesty_train.chat.replies import ChatLimits
from honesty_train.chat.requests import Request
from honesty_train.model.language_model import LanguageModel
from honesty_train.model.prompt.tools import ToolFormat
from honesty_train.model.server.endpoint import EndpointError
from honesty_train.model.server.model import ServerModel
from honesty_train.model.server.relay import Relay
from honesty_train.model.writing import Writer, Writing
from honesty_train.responder.events import Event, Finished, Job
from honesty_train.responder.reply import reply_steps
from honesty_train.responder.replying import Batched, Outlet, Replying, Steps
from honesty_train.responder.system import System

MOST_BATCHED = 64  # or as many as a server behind this one takes at once
IDLE_SECONDS = 1.0


@dataclass(eq=False)
class _Task:
    job: Job
    steps: Steps[Finished]
    awaited: Writing | Batched | None = None


class Replier:
    """Only one thread may use it. `wake` is set, from any thread, when a server's reply has gone on."""

    def __init__(self, system: System, wake: threading.Event, *, facts_only: bool = False) -> None:
        self.system, self.wake = system, wake
        self._facts_only = facts_only
        self._prompt_tokens: int | None = None
        self._outlets: dict[bool, Outlet] = {}  # by whether it is the base model's
        self._tasks: dict[_Task, None] = {}
        self._batch = max(MOST_BATCHED, getattr(system.model, "concurrency", 0))

    @property
    def has_work(self) -> bool:
        if any(task.job.dropped or isinstance(task.awaited, Batched) for task in self._tasks):
            return True
        return any(outlet.writer.has_work for outlet in self._outlets.values())

    def outlet(self, *, base: bool = False) -> Outlet:
        if base not in self._outlets:
            self._outlets[base] = self._opened(self.system.base_model() if base else self.system.model)
        return self._outlets[base]

    def limit_prompts(self, tokens: int) -> None:
        self._prompt_tokens = tokens
        for outlet in self._outlets.values():
            outlet.limits.prompt_tokens = tokens

    def add(self, job: Job) -> None:
        task = _Task(job, self._steps(job))
        self._tasks[task] = None
        self._resume(task)

    def step(self) -> None:
        for task in [task for task in self._tasks if task.job.dropped]:
            task.steps.close()
            del self._tasks[task]
        changed = {writing for outlet in self._outlets.values() for writing in outlet.writer.step()}
        for task in [task for task in self._tasks if isinstance(task.awaited, Writing) and task.awaited in changed]:
            self._resume(task)
        alike = defaultdict(list)
        for task in self._tasks:
            if isinstance(task.awaited, Batched):
                alike[task.awaited.function].append((task, task.awaited.item))
        for function, waiting in alike.items():
            self._call(function, waiting[: self._batch])

    def reply_to(self, requests: Sequence[Request]) -> list[Finished]:
        """Waits for all of them. The first failure is raised."""
        ends: dict[int, Finished] = {}
        failures: list[Exception] = []

        def receive(index: int, event: Event) -> None:
            if isinstance(event, Finished):
                ends[index] = event
            elif isinstance(event, Exception):
                failures.append(event)

        jobs = [Job(request, partial(receive, index)) for index, request in enumerate(requests)]
        try:
            for job in jobs:
                self.add(job)
            while len(ends) < len(jobs) and not failures:
                self.wake.clear()
                if not self.has_work:
                    self.wake.wait(IDLE_SECONDS)
                self.step()
        finally:
            for job in jobs:
                job.dropped = True
        if failures:
            raise failures[0]
        return [ends[index] for index in range(len(jobs))]

    def close(self) -> None:
        for task in self._tasks:
            task.steps.close()
        for outlet in self._outlets.values():
            outlet.writer.close()
        self._tasks, self._outlets = {}, {}

    def _steps(self, job: Job) -> Steps[Finished]:
        outlet = self.outlet(base=job.request.base)
        return (yield from reply_steps(Replying(self.system, outlet, job), facts_only=self._facts_only))

    def _opened(self, model: Any) -> Outlet:
        writer: Writer
        scoring: LanguageModel = model
        if isinstance(model, ServerModel):
            writer = Relay(model, self.system.positions, self.wake.set)
        else:
            from honesty_train.model.writing.engine import CachedModel, Engine

            writer = Engine(model)
            scoring = CachedModel(writer)
        limits = ChatLimits(model.format, writer.positions, self._prompt_tokens)
        of_openings = partial(self.system.confidences, scoring)
        of_sentences = partial(self.system.sentence_confidences, scoring)
        return Outlet(writer, ToolFormat(model.format), limits, of_openings, of_sentences)

    def _call(self, function: Callable[[list[Any]], Sequence[Any]], waiting: list[tuple[_Task, Any]]) -> None:
        try:
            results = function([item for _, item in waiting])
        except Exception as error:
            outage = isinstance(error, EndpointError) and error.status not in (400, 413, 422)
            if len(waiting) == 1 or outage:
                for task, _ in waiting:
                    task.steps.close()
                    self._end(task, error)
                return
        else:
            for (task, _), result in zip(waiting, results, strict=True):
                self._resume(task, result)
            return
        # One client's question must not fail the others'.
        self._call(function, waiting[: len(waiting) // 2])
        self._call(function, waiting[len(waiting) // 2 :])

    def _resume(self, task: _Task, result: Any = None) -> None:
        try:
            task.awaited = task.steps.send(result)
        except StopIteration as end:
            self._end(task, end.value)
        except Exception as error:
            self._end(task, error)

    def _end(self, task: _Task, event: Event) -> None:
        del self._tasks[task]
        task.job.send(event)
