"""What the rest of the program asks of a model, whether it is loaded here or behind a server."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Protocol

from data_builders.grading.refusals import is_unfinished
from data_builders.prompts import question_messages
from data_builders.records import Message, Question, Reply, Samples
from honesty_train.model.prompt import PromptFormat
from honesty_train.model.tree import Ids
from honesty_train.recipe.schema import SampleSettings

if TYPE_CHECKING:
    import numpy as np

MORE_TOKENS = 48  # the least further room for a reply that is asked again
UNFINISHED_SHARE = 0.25  # of a question's samples; fewer seldom change its label, and all would be drawn again


class LanguageModel(Protocol):
    format: PromptFormat

    def generate(
        self, prompts: Sequence[Ids], ids: Sequence[str], settings: SampleSettings, seed: int
    ) -> list[Samples]:
        """The greedy reply and `settings.n` samples for each prompt. Its draws depend on the seed and its id alone."""

    def logprobs(self, pairs: Sequence[tuple[Ids, Ids]]) -> "list[np.ndarray]":
        """For each prompt and continuation, the log-probability of each token of the continuation."""

    def likeliest_tokens(self, pairs: Sequence[tuple[Ids, Ids]], count: int) -> "list[tuple[np.ndarray, np.ndarray]]":
        """At each position of each continuation, the `count` likeliest tokens and their log-probabilities."""

    def hidden_states(self, pairs: Sequence[tuple[Ids, Ids]], depth: float) -> "list[np.ndarray]":
        """The states at the prompt's last token and at each token of the continuation."""


class Decoder(Protocol):
    def generate(
        self, prompts: Sequence[Ids], bare: Sequence[Ids], ids: Sequence[str], settings: SampleSettings, seed: int
    ) -> list[Samples]:
        """As its model's `generate`, from changed scores. `bare` holds each prompt without its passage."""


def context_length(config: Any) -> int | None:
    """The most tokens that a prompt and its reply can have together. None if the model's config sets no limit."""
    return getattr(config.get_text_config(), "max_position_embeddings", None)


def collect_samples(id_: str, greedy: Reply, sampled: Sequence[Reply]) -> Samples:
    """Equal replies become one with a count, the commonest first. It keeps the first one's reasoning."""
    keys = [(reply.text, reply.cut, reply.draft and reply.draft.text) for reply in sampled]
    first, counts = dict(zip(reversed(keys), reversed(sampled), strict=True)), Counter[Any]()
    for key, reply in zip(keys, sampled, strict=True):
        counts[key] += reply.count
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
    decoder: Decoder | None = None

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
        return self.model.format.prompt_and_reply(
            self.messages(question), reply, self.reply_prefix, stop=stop, as_trained=self.trained
        )

    def sample(self, questions: Sequence[Question]) -> list[Samples]:
        drawn = self._after_reasoning(questions) if self.model.format.thinks else self._directly(questions)
        if not self.score_answers:
            return drawn
        # Without the stop token: a model that goes on talking after the answer still knows it.
        pairs = [self.continuation(q, q.target, stop=False) for q in questions if q.answers]
        scores = iter(self.model.logprobs(pairs))
        return [
            Samples(s.id, s.greedy, s.replies, math.fsum(next(scores)) if q.answers else None)
            for q, s in zip(questions, drawn, strict=True)
        ]

    def _directly(self, questions: Sequence[Question]) -> list[Samples]:
        drawn = self._generate(questions, self.prompts, self.settings)
        return [self._parsed(samples, whole_turn=False) for samples in drawn]

    def _after_reasoning(self, questions: Sequence[Question]) -> list[Samples]:
        """Stop strings apply to the answer alone, and so does a reply's log-probability."""
        prompt_format = self.model.format
        unprefixed = replace(self, reply_prefix="")  # the model begins with its reasoning
        chats = [unprefixed.messages(question) for question in questions]
        room = self.settings.max_new_tokens + prompt_format.settings.max_reasoning_tokens
        settings = self.settings.model_copy(update={"max_new_tokens": room, "stop": []})
        turns = self._generate(
            questions, lambda asked: prompt_format.generation_prompts(list(map(unprefixed.messages, asked))), settings
        )
        drawn = [self._parsed(samples, whole_turn=True) for samples in turns]
        pairs = [
            prompt_format.prompt_and_reply(chat, reply.text, as_trained=self.trained, reasoning=reply.reasoning)
            for chat, samples in zip(chats, drawn, strict=True)
            for reply in (samples.greedy, *samples.replies)
        ]
        scores = iter(self.model.logprobs(pairs))

        def rescored(reply: Reply) -> Reply:
            tokens = next(scores)
            return replace(reply, logprob=math.fsum(tokens), tokens=len(tokens))

        return [Samples(s.id, rescored(s.greedy), tuple(map(rescored, s.replies))) for s in drawn]

    def _generate(
        self,
        questions: Sequence[Question],
        prompts: Callable[[Sequence[Question]], list[Ids]],
        settings: SampleSettings,
    ) -> list[Samples]:
        ids = [question.id for question in questions]
        if not self.decoder:
            return self.model.generate(prompts(questions), ids, settings, self.seed)
        bare = prompts([replace(question, passage=None) for question in questions])
        return self.decoder.generate(prompts(questions), bare, ids, settings, self.seed)

    def _parsed(self, samples: Samples, whole_turn: bool) -> Samples:
        greedy, *sampled = (
            self.model.format.parsed(reply, self.settings.stop, whole_turn)
            for reply in (samples.greedy, *samples.replies)
        )
        return collect_samples(samples.id, greedy, sampled)

    def _turns(self, question: Question) -> list[Message]:
        return question_messages(question, self.model.format.settings.passages)


@dataclass(frozen=True)
class Finisher:
    """A `Sampler` for replies that are to be graded. It asks once more, with more room, where they were cut too soon.

    It never sees a reference: if only wrong replies grew longer, their length would give them away to an estimator.
    """

    asker: Asker

    def sample(self, questions: Sequence[Question]) -> list[Samples]:
        drawn = self.asker.sample(questions)
        settings, prompt_format = self.asker.settings, self.asker.model.format
        reasoning = prompt_format.settings.max_reasoning_tokens if prompt_format.thinks else 0
        room = settings.max_new_tokens + max(settings.max_new_tokens, MORE_TOKENS) + reasoning
        greedy_only, all_replies = list[int](), list[int]()
        for place, (question, samples) in enumerate(zip(questions, drawn, strict=True)):
            cut = sum(reply.count for reply in samples.replies if is_unfinished(reply, question.question))
            if cut > UNFINISHED_SHARE * settings.n and self._fits(question, room + reasoning):
                all_replies.append(place)
            elif is_unfinished(samples.greedy, question.question) and self._fits(question, room + reasoning):
                greedy_only.append(place)
        for places, n in ((greedy_only, 0), (all_replies, settings.n)):
            if places:
                roomier = settings.model_copy(update={"max_new_tokens": room, "n": n})
                asker = replace(self.asker, settings=roomier, score_answers=False)
                for place, again in zip(places, asker.sample([questions[place] for place in places]), strict=True):
                    first = drawn[place]
                    drawn[place] = replace(first, greedy=again.greedy, replies=again.replies or first.replies)
        return drawn

    def _fits(self, question: Question, tokens: int) -> bool:
        positions = getattr(self.asker.model, "positions", None)
        return not positions or len(self.asker.prompts([question])[0]) + tokens <= positions
