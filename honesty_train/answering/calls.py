"""A way of answering is a generator that yields model calls. Here those of many questions are made together."""

import functools
from collections import defaultdict
from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar, cast

from data_builders.plugins import Spec
from data_builders.records import Question, Samples
from honesty_train.confidence import Evidence, Raw, find_estimator
from honesty_train.judges.reward_model import RewardModel
from honesty_train.model.language_model import Asker, Decoder, LanguageModel
from honesty_train.model.tree import Ids
from honesty_train.recipe.schema import SampleSettings

T = TypeVar("T")


@dataclass(frozen=True)
class Generate:
    model: LanguageModel
    prompt: Ids
    key: str  # decides its draws
    settings: SampleSettings
    decoder: Decoder | None = None
    bare: Ids | None = None  # for the decoder: the question alone


@dataclass(frozen=True)
class Score:
    model: LanguageModel
    pair: tuple[Ids, Ids]


@dataclass(frozen=True)
class Rate:
    model: RewardModel
    pair: tuple[Question, str]


@dataclass(frozen=True)
class Estimate:
    """Gives an estimator's raw score, and the tokens that it had the model read."""

    asker: Asker
    estimator: Spec
    question: Question
    samples: Samples
    refusals: Sequence[str]
    fitting: bool

    @property
    def model(self) -> LanguageModel:
        return self.asker.model


Call = Generate | Score | Rate | Estimate
Steps = Generator[Sequence[Call], list[Any], T]


def run_together(ways: Sequence[Steps[T]], seed: int) -> list[T]:
    results: dict[int, T] = {}
    ready: dict[int, Any] = dict.fromkeys(range(len(ways)))
    while ready:
        waiting = {}
        for index, answers in ready.items():
            try:
                waiting[index] = ways[index].send(answers)
            except StopIteration as end:
                results[index] = end.value
        made = iter(_make([call for calls in waiting.values() for call in calls], seed))
        ready = {index: [next(made) for _ in calls] for index, calls in waiting.items()}
    return [results[index] for index in range(len(ways))]


def _make(calls: Sequence[Call], seed: int) -> list[Any]:
    groups: dict[Any, dict[int, Any]] = defaultdict(dict)
    for place, call in enumerate(calls):
        options = (str(getattr(call, name, "")) for name in ("settings", "estimator", "fitting"))
        groups[type(call), id(call.model), id(getattr(call, "decoder", None)), *options][place] = call
    results: dict[int, Any] = {}
    for (kind, *_), members in groups.items():
        batch = list(members.values())
        model = batch[0].model
        if kind is Generate:
            prompts, asked = [c.prompt for c in batch], ([c.key for c in batch], batch[0].settings, seed)
            decoder, bare = batch[0].decoder, [call.bare for call in batch]
            made = decoder.generate(prompts, bare, *asked) if decoder else model.generate(prompts, *asked)
        elif kind is Estimate:
            made = _estimates(batch)
        else:
            made = (model.logprobs if kind is Score else model.rate)([call.pair for call in batch])
        results.update(zip(members, made, strict=True))
    return [results[place] for place in range(len(calls))]


def _estimates(calls: Sequence[Estimate]) -> list[tuple[Raw, int]]:
    first, metered = calls[0], cast(Any, Metered(calls[0].model))
    questions, samples = [call.question for call in calls], [call.samples for call in calls]
    evidence = Evidence(questions, samples, first.refusals, lambda: replace(first.asker, model=metered), first.fitting)
    raws = find_estimator(first.estimator)(evidence)
    return [(raw, metered.tokens // len(calls)) for raw in raws]


class Metered:
    """A `LanguageModel` that counts the tokens read and written through it."""

    def __init__(self, model: LanguageModel) -> None:
        self.model, self.format, self.tokens = model, model.format, 0

    def generate(self, prompts: Sequence[Ids], *rest: Any) -> list[Samples]:
        drawn = self.model.generate(prompts, *rest)
        for prompt, samples in zip(prompts, drawn, strict=True):
            self.tokens += sum(r.count * (len(prompt) + r.tokens) for r in (samples.greedy, *samples.replies))
        return drawn

    def __getattr__(self, name: str) -> Any:
        """The other methods take pairs of a prompt and its continuation."""
        method = getattr(self.model, name)

        @functools.wraps(method)
        def counted(pairs: Sequence[tuple[Ids, Ids]], *rest: Any) -> Any:
            self.tokens += sum(len(prompt) + len(continuation) for prompt, continuation in pairs)
            return method(pairs, *rest)

        return counted


def relative_size(model: LanguageModel, own: LanguageModel) -> float:
    """By parameters. A model behind a server counts as one of the same size."""
    sizes = [getattr(one, "parameter_count", None) for one in (model, own)]
    return round(sizes[0] / sizes[1], 3) if sizes[0] and sizes[1] else 1.0
