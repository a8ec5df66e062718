"""The one thread that uses the model. It takes what is waiting, answers the questions together, and writes chat."""

import threading
import time
from collections.abc import Sequence
from dataclasses import replace

from honesty_train.model.local import LocalModel
from honesty_train.model.server.endpoint import EndpointError
from honesty_train.model.server.model import ServerModel
from honesty_train.responder import Answer, System
from honesty_train.serving.jobs import Finished, Job, JobQueue, api_error
from honesty_train.serving.writers import LocalWriter, RemoteWriter

BATCH = 64  # or as many as a server behind this one takes at once
PATIENCE = 0.15  # of the time that the last batch took


class Worker:
    def __init__(self, system: System, queue: JobQueue, *, facts_only: bool) -> None:
        self._system, self._queue, self._facts_only = system, queue, facts_only
        model = system.model
        self._writer: LocalWriter | RemoteWriter
        if isinstance(model, ServerModel):
            self._writer, self._batch = RemoteWriter(system, model), max(BATCH, model.concurrency)
        else:
            assert isinstance(model, LocalModel)
            self._writer, self._batch = LocalWriter(system, model), BATCH
        self._thread = threading.Thread(target=self._run, name="model", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._queue.close()
        self._thread.join()
        self._writer.close()

    def is_healthy(self) -> bool:
        model = self._system.model
        return self._thread.is_alive() and (not isinstance(model, ServerModel) or model.is_up())

    def _run(self) -> None:
        queue = self._queue
        while not queue.closed:
            if not self._writer.busy:
                queue.wait_for(1)
            began = time.monotonic()
            questions = self._sort(queue.take(self._batch))
            self._answer(questions)
            if self._writer.busy:
                self._writer.work(lambda: queue.closed or queue.waiting > 0)
            else:
                # Those who were just answered often ask again. Starting without them would halve every batch.
                now = time.monotonic()
                queue.wait_for(min(self._batch, queue.waiting + len(questions)), now + PATIENCE * (now - began))

    def _sort(self, jobs: Sequence[Job]) -> dict[Job, int]:
        """Hands chat to the writer, and gives the questions of fact with the lengths of their prompts."""
        system, questions = self._system, {}
        for job in jobs:
            try:
                if self._facts_only or system.is_fact(job.question):
                    (prompt,) = system.asker.prompts([job.question])
                    system.limits.check(prompt, system.asker.settings.max_new_tokens)
                    questions[job] = len(prompt)
                else:
                    self._writer.add(job)
            except Exception as error:
                job.send(api_error(error))
        return questions

    def _answer(self, questions: dict[Job, int]) -> None:
        jobs = [job for job in questions if not job.dropped]
        try:
            answers = self._system.answer([job.question for job in jobs])
            finished = [self._limited(job, *answer, questions[job]) for job, answer in zip(jobs, answers, strict=True)]
        except Exception as error:
            outage = isinstance(error, EndpointError) and error.status not in (400, 413, 422)
            if len(jobs) == 1 or outage:
                failure = api_error(error)
                for job in jobs:
                    job.send(failure)
                return
        else:
            for job, end in zip(jobs, finished, strict=True):
                job.send(end.answer.text)
                job.send(end)
            return
        # One client's question must not fail the others'.
        for half in (jobs[: len(jobs) // 2], jobs[len(jobs) // 2 :]):
            self._answer({job: questions[job] for job in half})

    def _limited(self, job: Job, answer: Answer, cut: bool, prompt_tokens: int) -> Finished:
        """The client's limits apply after the threshold. The guarantee is not about a part of an answer."""
        prompt_format, text = self._system.model.format, answer.text
        for stop in job.options.stop:
            text = text.partition(stop)[0].rstrip()
        cut = cut and text == answer.text
        ids = prompt_format.tokenizer.encode(text, add_special_tokens=False)
        if job.options.max_tokens and len(ids) > job.options.max_tokens:
            ids, cut = ids[: job.options.max_tokens], True
            text = prompt_format.decode(ids).rstrip("\ufffd")
        if text != answer.text:
            answer = replace(answer, text=text, guaranteed=False)
        return Finished(answer, cut, prompt_tokens, len(ids))
