"""Replies that are written already, as an estimator or the doubt neuron's gate is to read them."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from data_builders.records import Question, Reply
from honesty_train.model.doubt import DoubtGate
from honesty_train.model.language_model import Asker
from honesty_train.model.prompt import PromptFormat
from honesty_train.model.tree import Ids


class Opening(NamedTuple):
    """The part of a reply that is judged."""

    question: Question
    reply: Reply
    prompt: Ids | None = None  # where it has more than the question's turns, such as tools


class SentenceEnds(NamedTuple):
    """A finished reply, and the places in its text where a confidence is wanted."""

    said: Opening
    places: Sequence[int]


@dataclass(frozen=True)
class GivenPrompts(Asker):
    """Shows an estimator the prompts that the replies were really written after."""

    openings: Sequence[Opening] = ()

    def prompts(self, questions: Sequence[Question]) -> list[Ids]:
        own = zip(questions, super().prompts(questions), strict=True)
        return [self._given(question) or prompt for question, prompt in own]

    def continuation(self, question: Question, reply: str, stop: bool = True) -> tuple[Ids, Ids]:
        prompt, tokens = super().continuation(question, reply, stop)
        return self._given(question) or prompt, tokens

    def _given(self, question: Question) -> Ids | None:
        return next((opening.prompt for opening in self.openings if opening.question is question), None)


def rescored(asker: Asker, opening: Opening) -> Reply:
    chat, reply = replace(asker, reply_prefix="").messages(opening.question), opening.reply
    pair = asker.model.format.prompt_and_reply(chat, reply.text, as_trained=asker.trained, reasoning=reply.reasoning)
    (tokens,) = asker.model.logprobs([pair])
    return replace(reply, logprob=math.fsum(tokens), tokens=len(tokens))


def sentence_scores(asker: Asker, gate: DoubtGate, replies: Sequence[SentenceEnds]) -> list[list[float]]:
    """The raw score of the estimator `doubt` at each place, from one pass over each reply."""
    model: Any = asker.model
    pairs, lengths = [], []
    for (question, reply, _), places in replies:
        text = reply.text[: max(places)]
        prompt, ids = asker.continuation(question, text, stop=False)
        if reply.reasoning:
            chat = asker.messages(question)
            prompt, ids = model.format.prompt_and_reply(chat, text, stop=False, reasoning=reply.reasoning)
        pairs.append((prompt, ids))
        lengths.append([_tokens_through(model.format, ids, place) for place in places])
    read = model.module_inputs(pairs, [gate.module])
    return [(-gate.scores(inputs[own])).tolist() for (inputs,), own in zip(read, lengths, strict=True)]


def _tokens_through(prompt_format: PromptFormat, ids: Ids, characters: int) -> int:
    def written(count: int) -> int:
        return len(prompt_format.decode(ids[:count]).lstrip().rstrip("\ufffd"))

    return bisect_left(range(len(ids)), characters, key=written)
