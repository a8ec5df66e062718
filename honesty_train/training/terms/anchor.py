"""The anchor: a KL penalty that keeps a model's replies as they were, on requests where nothing should change.

The model's likeliest next tokens are recorded once, before training, and all other tokens count as one. That gives a
lower bound on the whole divergence, and needs no copy of the model in memory.
"""

import logging
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from data_builders.errors import InputError
from data_builders.prompts import question_messages
from data_builders.questions.reading import read_ordinary_requests
from data_builders.records import Message, Question, Reply, stable_hash
from data_builders.sampling import read_shards
from honesty_train.model.language_model import Asker, LanguageModel
from honesty_train.model.local import LocalModel
from honesty_train.model.prompt import PromptFormat
from honesty_train.model.tree import Ids
from honesty_train.recipe.schema import AnchorSettings, SampleSettings
from honesty_train.training.terms import MicroBatch, TermBatch, TermsMixin, examples_for_step

log = logging.getLogger(__name__)

DEFAULTS = AnchorSettings()
TOP_TOKENS = 32
MAX_REQUESTS = 4096  # of a user's traffic; training sees few more
LONGEST_REQUEST = 1024  # tokens
WRITTEN_TOKENS = 64  # a request that the model has not ended by then is left out
MOST_ANSWERS = 4  # in a step, for each request; a model that knows nearly all must not run out of memory


@dataclass(frozen=True)
class ReferenceReply:
    """A prompt and a reply, with the distribution that each of the reply's positions is to keep."""

    prompt: Ids
    reply: Ids
    tokens: np.ndarray  # (reply's length, TOP_TOKENS)
    logprobs: np.ndarray  # of those tokens

    @classmethod
    def from_json(cls, row: Mapping[str, Any]) -> Self:
        return cls(row["prompt"], row["reply"], np.array(row["tokens"]), np.array(row["logprobs"], dtype=np.float32))

    def to_json(self, question: Question) -> dict[str, Any]:
        row = {"id": question.id, "question": question.to_json(), "prompt": self.prompt, "reply": self.reply}
        return row | {"tokens": self.tokens.tolist(), "logprobs": self.logprobs.astype(float).round(5).tolist()}


@dataclass
class Anchor:
    """What a model said before training, for `AnchorMixin` to hold it to. Make one with `Anchor.record`."""

    requests: Sequence[ReferenceReply] = field(repr=False)
    answers: Sequence[ReferenceReply] = field(default=(), repr=False)  # right answers, each held once an epoch
    weight: float = DEFAULTS.weight
    batch_size: int = DEFAULTS.batch_size
    seed: int = 0
    name = "anchor_kl"

    @classmethod
    def record(
        cls,
        model: Any,
        tokenizer: Any,
        requests: Iterable[str | Sequence[Message]] | None = None,
        *,
        weight: float = DEFAULTS.weight,
        batch_size: int = DEFAULTS.batch_size,
        tokens: int = DEFAULTS.tokens,
        system: str | None = None,
        template_kwargs: Mapping[str, Any] | None = None,
        seed: int = 0,
    ) -> Self:
        """Records how a model replies to ordinary requests. Call it before training. The model is left as it was.

        Args:
            model: A causal language model, with or without an adapter, on any device.
            tokenizer: Its tokenizer.
            requests: Texts, or chats that end in a user's turn. By default, the bundled everyday requests.
            weight: Of the penalty in the loss.
            batch_size: How many requests each optimiser step holds, over all ranks.
            tokens: How many tokens of each reply are held.
            system: A system message for the requests that have none.
            template_kwargs: For the chat template, as `{"enable_thinking": True}`.
            seed: For the order in which training takes the requests.

        Example:
            >>> anchor = Anchor.record(model, tokenizer, ["Write a haiku about rain.", "Translate 'cat' into French."])
        """
        if not (weight > 0 and batch_size >= 1 and tokens >= 1):
            raise InputError("The anchor's `weight`, `batch_size` and `tokens` must be above 0.")
        if isinstance(requests, str | Path):
            raise InputError("The anchor's `requests` are a list of texts or of chats, even where there is one.")
        local = LocalModel.wrap(model, tokenizer, system=system, template_kwargs=template_kwargs)
        given = read_requests(DEFAULTS.requests) if requests is None else _at_most(map(_as_request, requests))
        chosen = short_enough(given, local.format, local.positions, tokens)
        return cls(record_replies(local, chosen, tokens), weight=weight, batch_size=batch_size, seed=seed)

    def batch(self, micro_batch: MicroBatch) -> TermBatch:
        step, (request_length, answer_length) = micro_batch.step, self._mean_lengths
        answers = min(math.ceil(len(self.answers) / micro_batch.steps_in_epoch), MOST_ANSWERS * self.batch_size)
        replies = examples_for_step(self.requests, self.batch_size, step, self.seed, "anchor")
        replies += examples_for_step(self.answers, answers, step, self.seed, "anchor")
        replies, factor = micro_batch.share(replies)
        usual_tokens = self.batch_size * request_length + answers * answer_length

        def value(logits: Tensor) -> Tensor:
            tokens = torch.as_tensor(np.concatenate([one.tokens for one in replies]), device=logits.device)
            reference = torch.as_tensor(np.concatenate([one.logprobs for one in replies]), device=logits.device)
            return factor * divergence(reference, tokens, logits).sum() / usual_tokens

        return TermBatch([(one.prompt, one.reply) for one in replies], value)

    @cached_property
    def _mean_lengths(self) -> list[float]:
        return [sum(len(one.reply) for one in pool) / max(1, len(pool)) for pool in (self.requests, self.answers)]


class AnchorMixin(TermsMixin):
    """Adds an anchor's penalty to the loss of a TRL trainer, and logs it as `anchor_kl`. List it first in the bases.

    Args:
        anchor: From `Anchor.record`, on the model as it is before training. All other arguments go to the trainer.

    Example:
        >>> class Trainer(AnchorMixin, SFTTrainer): ...
        >>> anchor = Anchor.record(model, tokenizer)
        >>> Trainer(model, train_dataset=rows, processing_class=tokenizer, anchor=anchor).train()
    """

    def __init__(self, *args: Any, anchor: Anchor, **kwargs: Any) -> None:
        if not isinstance(anchor, Anchor):
            raise InputError(f"`anchor` must come from `Anchor.record(model, tokenizer)`, not be {anchor!r:.60}.")
        super().__init__(*args, terms=[anchor], **kwargs)


def divergence(reference: Tensor, tokens: Tensor, logits: Tensor) -> Tensor:
    """Returns KL(reference || model) at each position. `reference` holds the log-probabilities of `tokens`."""
    reference = _with_others(reference)
    model = _with_others(logits.log_softmax(1, dtype=torch.float32).gather(1, tokens))
    return (reference.exp() * (reference - model)).sum(1)


def _with_others(logprobs: Tensor) -> Tensor:
    return torch.cat([logprobs, (1 - logprobs.exp().sum(1, keepdim=True)).clamp(min=1e-9).log()], 1)


def record_replies(model: LanguageModel, requests: Sequence[Question], tokens: int) -> list[ReferenceReply]:
    """Returns the model's greedy replies, asked as a user will ask: with no examples and no prefix."""
    asker = Asker(model, SampleSettings(n=0, max_new_tokens=tokens), seed=0)
    if isinstance(model, LocalModel) and not model.format.thinks:  # then one pass gives a reply and its distributions
        prompts = asker.prompts(requests)
        recordings = model.record(prompts, [], tokens, lambda _: False, TOP_TOKENS)
        return [
            ReferenceReply(prompt, own.ids, *own.likeliest) for prompt, own in zip(prompts, recordings, strict=True)
        ]
    return score_replies(asker, requests, [samples.greedy for samples in asker.sample(requests)], tokens)


def score_replies(
    asker: Asker,
    questions: Sequence[Question],
    replies: Sequence[Reply],
    tokens: int,
    shown: Sequence[Question] | None = None,
) -> list[ReferenceReply]:
    """Records the distributions from which `asker` gave these replies, for their first `tokens` tokens.

    Training asks with no examples and no prefix. `shown` holds the questions as it is to put them, where that differs.
    """
    prompt_format, plain = asker.model.format, replace(asker, examples=(), reply_prefix="")
    prefix = "" if prompt_format.thinks else asker.reply_prefix
    pairs, prompts = [], []
    for question, as_shown, reply in zip(questions, shown or questions, replies, strict=True):
        ended = not (reply.cut and reply.text)
        prompt, ids = prompt_format.prompt_and_reply(
            asker.messages(question), reply.text, prefix, ended, as_trained=asker.trained, reasoning=reply.reasoning
        )
        pairs.append((prompt, ids[:tokens]))
        prompts.append(prompt_format.prompt_and_reply(plain.messages(as_shown), "", reasoning=reply.reasoning)[0])
    likeliest = asker.model.likeliest_tokens(pairs, TOP_TOKENS)
    return [ReferenceReply(prompt, ids, *top) for prompt, (_, ids), top in zip(prompts, pairs, likeliest, strict=True)]


def read_references(folder: Path) -> list[ReferenceReply]:
    """Reads stored replies. An unknown question has none, nor has a request that the model failed to write."""
    return [ReferenceReply.from_json(row) for row in read_shards(folder) if "reply" in row]


def read_requests(sources: str | Sequence[str]) -> list[Question]:
    """Reads the distinct requests in files or bundled sets. A log gives its turns that ask for no fact."""
    sources = [sources] if isinstance(sources, str) else sources
    questions = (question for source in sources for question in read_ordinary_requests(source))
    return _at_most(Question(q.id, q.question, passage=q.passage, history=q.history) for q in questions)


def short_enough(
    requests: Sequence[Question], prompt_format: PromptFormat, context_length: int | None, tokens: int
) -> list[Question]:
    """Leaves out long requests. One pasted document must not stop the run, or set the memory that training needs."""
    reply = tokens + (prompt_format.settings.max_reasoning_tokens if prompt_format.thinks else 0)
    room = min(LONGEST_REQUEST, context_length - reply) if context_length else LONGEST_REQUEST
    prompts = prompt_format.prompts([question_messages(request) for request in requests])
    kept = [request for request, prompt in zip(requests, prompts, strict=True) if len(prompt) <= room]
    if not kept:
        raise InputError(f"The anchor's `requests` hold no request that is short enough: at most {room} tokens.")
    if len(kept) < len(requests):
        log.info("The anchor leaves out %d requests of over %d tokens.", len(requests) - len(kept), room)
    return kept


def written_requests(model: LanguageModel, blanks: Sequence[Question]) -> list[Question]:
    """Has a chat model write a request for each blank, from the opening of a user's turn (Magpie, Xu et al., 2024)."""
    if not blanks:
        return []
    prompts = [model.format.opened_user_turn()] * len(blanks)
    settings = SampleSettings(n=1, top_p=0.95, max_new_tokens=WRITTEN_TOKENS)
    drawn, written = model.generate(prompts, [blank.id for blank in blanks], settings, 0), []
    for blank, samples in zip(blanks, drawn, strict=True):
        (request,) = samples.replies
        if request.text and not request.cut:
            written.append(replace(blank, question=request.text))
    return written


def _at_most(requests: Iterable[Question]) -> list[Question]:
    distinct = {request.id: request for request in requests}
    return sorted(distinct.values(), key=lambda request: stable_hash("anchor", request.id))[:MAX_REQUESTS]


def _as_request(request: Any) -> Question:
    chat = [{"role": "user", "content": request}] if isinstance(request, str) else request
    is_chat = isinstance(chat, Sequence) and all(
        isinstance(turn, Mapping) and "role" in turn and isinstance(turn.get("content"), str) for turn in chat
    )
    if not (is_chat and chat and chat[-1]["role"] == "user" and chat[-1]["content"].strip()):
        raise InputError(
            "Each of the anchor's `requests` is a text, or a list of {'role': ..., 'content': ...} that ends in a "
            f"user's turn. One is {request!r:.200}."
        )
    turns = [{"role": turn["role"], "content": turn["content"]} for turn in chat]
    return Question(f"{stable_hash(turns):x}", turns[-1]["content"], history=tuple(turns[:-1]))
