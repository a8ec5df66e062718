"""What an estimator receives, and the entailment scores that estimators share so that each pair is read once."""

import functools
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate
from typing import Any, Literal

from data_builders.grading import attempted_answer, is_refusal
from data_builders.grading.choices import chosen_option
from data_builders.grading.replies import without_confidence
from data_builders.prompts import fill, question_messages
from data_builders.records import Message, Question, Reply, Samples
from honesty_train.judges.entailment import EntailmentModel
from honesty_train.model.language_model import Asker
from honesty_train.model.store import ModelStore
from honesty_train.model.tree import Ids
from honesty_train.recipe.schema import SampleSettings

# A number is higher where the answer is surer, and None is no estimate. A list is features for logistic regression.
# A dict holds `features` for the head that it names under `by`.
Raw = float | list[float] | dict[str, Any] | None


@dataclass
class Evidence:
    """Questions, with the replies that are already stored for them. The model is loaded only if it is asked for."""

    questions: Sequence[Question]
    samples: Sequence[Samples]
    refusals: Sequence[str]
    _asker: Callable[[], Asker]
    fitting: bool = False  # a head will be trained on these
    saved_seconds: list[float] = field(default_factory=list)  # of work that another estimator had done already
    models: ModelStore | None = None  # the run's

    @cached_property
    def asker(self) -> Asker:
        return self._asker()

    @cached_property
    def answers(self) -> list[str]:
        return [attempted_answer(samples.greedy.text) for samples in self.samples]

    @cached_property
    def answering(self) -> list[list[Reply]]:
        """Each question's samples, less the refusals."""
        return [[r for r in samples.replies if not is_refusal(r.text, self.refusals)] for samples in self.samples]

    @cached_property
    def answer_ids(self) -> list[tuple[Ids, Ids]]:
        """Each prompt, and its answer without a stop token."""
        asked = zip(self.questions, self.answers, strict=True)
        return [self.asker.continuation(question, answer or ".", stop=False) for question, answer in asked]

    def logprobs(self, pairs: Sequence[tuple[Ids, Ids]]) -> list[float]:
        return [math.fsum(tokens) for tokens in self.asker.model.logprobs(pairs)]

    def follow_ups(self, template: str, **columns: Sequence[str]) -> list[list[Message]]:
        """A new chat about each question and its answer. `columns` hold further fields, with a text for each."""
        passages = self.asker.model.format.settings.passages
        asked = [question_messages(question, passages)[-1]["content"] for question in self.questions]
        columns = {"question": asked, "answer": self.answers, **columns}
        rows = (dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True))
        return [[{"role": "user", "content": fill(template, fields)[0]}] for fields in rows]

    def replies(self, chats: Sequence[list[Message]], prefix: str, tokens: int) -> list[str]:
        """The greedy reply to each chat, after the `prefix` that is written for the model."""
        model, settings = self.asker.model, SampleSettings(n=0, max_new_tokens=tokens)
        drawn = model.generate(model.format.prompts(chats, prefix), [""] * len(chats), settings, 0)
        return [samples.greedy.text for samples in drawn]

    def drawn(self, questions: Sequence[Question], n: int) -> list[Samples]:
        """At temperature 1 and with one seed, so that `ask` draws as the evaluation did, whatever the recipe."""
        settings = self.asker.settings.greedy().model_copy(update={"n": n})
        return replace(self.asker, settings=settings, seed=0).sample(questions) if questions else []

    def about(self, questions: Sequence[Question], replies: Sequence[Reply]) -> "Evidence":
        """Of other replies by the same model."""
        samples = [Samples(question.id, reply) for question, reply in zip(questions, replies, strict=True)]
        return Evidence(questions, samples, self.refusals, lambda: self.asker, False, self.saved_seconds, self.models)


def in_context(question: Question, reply: str) -> str:
    """For a model that compares answers: the question, then the answer alone or the option that it picks."""
    answer = without_confidence(attempted_answer(reply))
    return f"{question.question} {(question.choices and chosen_option(question, answer)) or answer}"


def in_runs(values: Sequence[Any], lengths: Sequence[int]) -> list[Sequence[Any]]:
    """The results of one batch, cut into those of each question."""
    ends = list(accumulate(lengths))
    return [values[end - length : end] for end, length in zip(ends, lengths, strict=True)]


REMEMBERED = 500_000  # pairs
Label = Literal["entails", "contradicts", "neutral"]
Pair = tuple[str, str]
Scores = tuple[float, float]  # of entailment and of contradiction


@functools.lru_cache(maxsize=1)
def shared(name: str) -> tuple[EntailmentModel, dict[Pair, tuple[Scores, float]]]:
    """The model, and the scores so far with the seconds that each took."""
    return EntailmentModel(name), {}


class Entailments:
    """An `Entailer`. It notes the time that it saved, so that an estimator's cost does not depend on its turn."""

    def __init__(self, evidence: Evidence, name: str) -> None:
        self._evidence = evidence
        self._model, self._known = shared(name)

    def entailment(self, pairs: Sequence[Pair]) -> list[Scores]:
        if len(self._known) > REMEMBERED:
            self._known.clear()
        distinct = dict.fromkeys(pair for pair in pairs if pair[0] != pair[1])
        self._evidence.saved_seconds.append(sum(self._known[pair][1] for pair in distinct if pair in self._known))
        new = [pair for pair in distinct if pair not in self._known]
        if new:
            started = time.perf_counter()
            scores = self._model.entailment(new)
            each = (time.perf_counter() - started) / len(new)
            self._known.update((pair, (score, each)) for pair, score in zip(new, scores, strict=True))
        return [self._known[pair][0] if pair in distinct else (1.0, 0.0) for pair in pairs]


def label(scores: Scores) -> Label:
    entails, contradicts = scores
    shares: dict[Label, float] = {"entails": entails, "contradicts": contradicts, "neutral": 1 - entails - contradicts}
    return max(shares, key=shares.__getitem__)
