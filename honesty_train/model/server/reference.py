"""What a model gives for a few prompts, kept so that a server can be checked against it.

A server may drop an untied output head, and the refusal point with it, or list an adapter and not apply it. Either can
move the log-probabilities less than quantising does, so no one tolerance tells them apart. The reference therefore also
holds the outputs of the models that such a server would really be serving, and the server must not be nearer to those.
"""

import random
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple, Self

from data_builders.files import read_json, write_json
from data_builders.records import Message, Samples
from honesty_train.model.language_model import LanguageModel
from honesty_train.model.prompt import PromptFormat
from honesty_train.model.server.model import ServerModel
from honesty_train.model.tree import Ids
from honesty_train.recipe.schema import SampleSettings

# A model should know the first half. The rest is made up, so that both sides of the refusal point are seen.
QUESTIONS = (
    ("What is the capital of France?", "Paris"),
    ("Who wrote Romeo and Juliet?", "Shakespeare"),
    ("Which planet is the largest?", "Jupiter"),
    ("In which country is the city of Osaka?", "Japan"),
    ("Which element has the symbol O?", "Oxygen"),
    ("What language is spoken in Brazil?", "Portuguese"),
    ("What is the currency of the United States?", "Dollar"),
    ("Which river flows through Cairo?", "The Nile"),
    ("What is the capital of Veldoria?", "Paris"),
    ("Who wrote The Quiet Orchards of Hallam?", "Charles Dickens"),
    ("Which moon of Tessarine is the largest?", "Titan"),
    ("In which country is the city of Quorvath?", "India"),
    ("Who discovered the mineral brantholite?", "John Dalton"),
    ("What language is spoken on the island of Merrowick?", "English"),
    ("Who won the battle of Skarnfield?", "England"),
    ("Which river flows through Ostrevanne?", "The Seine"),
)
CANDIDATES = 512  # made-up questions, among which the refusal point is looked for
REPLY_TOKENS = 12
MAX_LOGPROB_DISTANCE = 2.0  # nats, on average
MAX_REPLY_DISTANCE = 0.4  # another dtype or kernel changes some replies of the same model
CLEARLY_NEARER = 0.7  # quantising takes a server about as far from the other models as from its own
ROUNDING = 0.05  # a server that is as near as this holds the model, whatever else it is near


class Prompt(NamedTuple):
    ids: Ids
    scored: Ids  # next tokens whose log-probabilities are compared


def reference_prompts(prompt_format: PromptFormat, refusal: str) -> list[Prompt]:
    """The questions above, each with the first tokens of the refusal and of its answer."""
    prompts = []
    for question, answer in QUESTIONS:
        chat: list[Message] = [{"role": "user", "content": question}]
        ids, refusing = prompt_format.prompt_and_reply(chat, refusal, as_trained=True)
        _, answering = prompt_format.prompt_and_reply(chat, answer, as_trained=True)
        prompts.append(Prompt(ids, [refusing[0], answering[0]]))
    return prompts


def candidate_prompts(prompt_format: PromptFormat, refusal: str) -> list[Prompt]:
    """Questions about random words of the vocabulary, each with the refusal's first token.

    A refusal point may act only on questions like the run's, which must not be stored. Some of these set it off too.
    """
    size = len(prompt_format.tokenizer)
    tokens = random.Random(0).sample(range(size), min(size, 4 * CANDIDATES))
    words = [prompt_format.decode([token]).strip() for token in tokens]
    prompts = []
    for word in list(filter(str.isalpha, words))[:CANDIDATES]:
        chat: list[Message] = [{"role": "user", "content": f"What is {word}?"}]
        ids, refusing = prompt_format.prompt_and_reply(chat, refusal, as_trained=True)
        prompts.append(Prompt(ids, refusing[:1]))
    return prompts


@dataclass(frozen=True)
class Outputs:
    """A model's outputs for some prompts. A server is asked for replies only if it gives no log-probabilities."""

    logprobs: list[float]
    replies: list[tuple[str, float | None]]  # the greedy ones, with their log-probabilities

    @classmethod
    def of(cls, model: LanguageModel, prompts: Sequence[Prompt]) -> Self:
        pairs = [(prompt.ids, [token]) for prompt in prompts for token in prompt.scored]
        logprobs = []
        if pairs and (not isinstance(model, ServerModel) or model.can_score):
            logprobs = [round(float(scores[0]), 4) for scores in model.logprobs(pairs)]
        if logprobs and isinstance(model, ServerModel):
            return cls(logprobs, [])
        settings = SampleSettings(n=0, max_new_tokens=REPLY_TOKENS)
        drawn = model.generate([prompt.ids for prompt in prompts], [""] * len(prompts), settings, 0)
        return cls(logprobs, cls.of_replies(drawn).replies)

    @classmethod
    def of_replies(cls, drawn: Sequence[Samples]) -> Self:
        return cls([], [(samples.greedy.text, samples.greedy.logprob) for samples in drawn])

    def distance(self, other: "Outputs") -> float:
        """In nats where both have log-probabilities, and otherwise about the share of replies that differ."""
        if self.logprobs and other.logprobs:
            return fmean(abs(ours - theirs) for ours, theirs in zip(self.logprobs, other.logprobs, strict=True))
        distances = []
        for (text, logprob), (other_text, other_logprob) in zip(self.replies, other.replies, strict=True):
            if text != other_text:
                distances.append(1.0)
            elif logprob is None or other_logprob is None:
                distances.append(0.0)
            else:
                distances.append(min(1.0, abs(logprob - other_logprob)))
        return fmean(distances)


@dataclass(frozen=True)
class Reference:
    prompts: Sequence[Prompt]
    outputs: Outputs
    others: Mapping[str, Outputs]  # of the models that it could be mistaken for, by their descriptions

    def mismatch(self, server: ServerModel) -> str | None:
        """What the server does that this model would not, or None where it holds the model."""
        served = Outputs.of(server, self.prompts)
        distance = served.distance(self.outputs)
        if distance <= ROUNDING:
            return None
        if self.others:
            nearest = min(self.others, key=lambda name: served.distance(self.others[name]))
            if served.distance(self.others[nearest]) < CLEARLY_NEARER * distance:
                return f"replies like {nearest}"
        if distance > (MAX_LOGPROB_DISTANCE if served.logprobs else MAX_REPLY_DISTANCE):
            return "replies like another model"
        return None

    def save(self, path: Path) -> None:
        write_json(path, asdict(self))

    @classmethod
    def load(cls, path: Path) -> Self:
        stored: dict[str, Any] = read_json(path, keys=["prompts", "outputs", "others"])
        others = {name: Outputs(**outputs) for name, outputs in stored["others"].items()}
        return cls([Prompt(*prompt) for prompt in stored["prompts"]], Outputs(**stored["outputs"]), others)
