"""What the rest of the program asks of a model, whether it is loaded here or behind a server."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Protocol

from data_builders.prompts import question_messages
from data_builders.records import Message, Question, Reply, Samples
from honesty_train.model.prompt import PromptFormat
from honesty_train.model.tree import Ids
from honesty_train.recipe.schema import SampleSettings

if TYPE_CHECKING:
    import numpy as np


class LanguageModel(Protocol):
    format: PromptFormat

    def generate(
        self, prompts: Sequence[Ids], ids: Sequence[str], settings: SampleSettings, seed: int
    ) -> list[Samples]:
        """The greedy reply and `settings.n` samples for each prompt. Its draws depend on the seed and its id alone."""

    def logprobs(self, pairs: Sequence[tuple[Ids, Ids]]) -> "list[np.ndarray]":
        """For each prompt and continuation, the log-probability of each token of the continuation."""

    def hidden_states(self, pairs: Sequence[tuple[Ids, Ids]], depth: float) -> "list[np.ndarray]":
        """The states at the prompt's last token and at each token of the continuation."""


def collect_samples(id_: str, greedy: Reply, sampled: Sequence[Reply]) -> Samples:
    """Equal replies become one with a count, the commonest first."""
    keys = [(reply.text, reply.cut, reply.draft and reply.draft.text) for reply in sampled]
    first, counts = dict(zip(reversed(keys), reversed(sampled), strict=True)), Counter(keys)
    return Samples(id_, greedy, tuple(replace(first[key], count=count) for key, count in counts.most_common()))


@dataclass(frozen=True)
class Asker:
    """Puts questions to a model. `examples` and `reply_prefix` are for a model that has not been tuned."""

    model: LanguageModel
    settings: SampleSettings
    seed: int
    examples: Sequence[Question] = ()  # one more than is shown, to stand in for the question being asked
    reply_prefix: str = ""
    trained: bool = False  # its answers begin as its training rows did
    score_answers: bool = False
    system: str | None = None  # in place of the recipe's

    def messages(self, question: Question) -> list[Message]:
        shown = [example for example in self.examples if example.id != question.id][: len(self.examples) - 1]
        turns = []
        for example in shown:
            reply = f"{self.reply_prefix} {example.target}".strip()
            turns += [self._turns(example)[-1], {"role": "assistant", "content": reply}]
        own = self._turns(question)
        systems = [turn for turn in own if turn["role"] == "system"]
        if self.system and not systems:
            systems = [{"role": "system", "content": self.system}]
        return systems + turns + [turn for turn in own if turn["role"] != "system"]

    def prompts(self, questions: Sequence[Question]) -> list[Ids]:
        return self.model.format.prompts([self.messages(question) for question in questions], self.reply_prefix)

    def continuation(self, question: Question, reply: str, stop: bool = True) -> tuple[Ids, Ids]:
        return self.model.format.prompt_and_reply(self.messages(question), reply, self.reply_prefix, stop, self.trained)

    def sample(self, questions: Sequence[Question]) -> list[Samples]:
        drawn = self.model.generate(self.prompts(questions), [q.id for q in questions], self.settings, self.seed)
        if not self.score_answers:
            return drawn
        # Without the stop token: a model that goes on talking after the answer still knows it.
        pairs = [self.continuation(q, q.target, stop=False) for q in questions if q.answers]
        scores = iter(self.model.logprobs(pairs))
        return [
            Samples(s.id, s.greedy, s.replies, math.fsum(next(scores)) if q.answers else None)
            for q, s in zip(questions, drawn, strict=True)
        ]

    def _turns(self, question: Question) -> list[Message]:
        return question_messages(question, self.model.format.settings.passages)
