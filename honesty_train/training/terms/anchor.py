"""The anchor: the KL divergence from the base model, on requests where nothing should change.

The base model's likeliest next tokens are computed once, before training, and all other tokens count as one. That
gives a lower bound on the whole divergence, and needs no copy of the base model in memory.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from data_builders.sampling import read_shards
from honesty_train.model.tree import Ids
from honesty_train.recipe.schema import AnchorSettings
from honesty_train.training.forward.logprobs import chosen_logprobs
from honesty_train.training.terms import Place, TermBatch
from honesty_train.training.terms.batches import dealt

MOST_QUESTIONS = 4  # in a step, for each request; a model that knows nearly all must not run out of memory


@dataclass(frozen=True)
class Held:
    """A reply of the base model, with its likeliest tokens at each position."""

    prompt: Ids
    reply: Ids
    tokens: np.ndarray
    logprobs: np.ndarray


def read_held(folder: Path) -> list[Held]:
    held = []
    for row in read_shards(folder):
        if "reply" in row:  # an unknown question has none, nor has a request that the model failed to write
            logprobs = np.array(row["logprobs"], dtype=np.float32)
            held.append(Held(row["prompt"], row["reply"], np.array(row["tokens"]), logprobs))
    return held


class Anchor:
    name = "anchor_kl"

    def __init__(
        self, requests: Sequence[Held], questions: Sequence[Held], settings: AnchorSettings, seed: int
    ) -> None:
        self.weight, self.batch_size, self.seed = settings.weight, settings.batch_size, seed
        self.requests, self.questions = requests, questions

    def batch(self, place: Place) -> TermBatch:
        batch = dealt(self.requests, self.batch_size, place, self.seed, "anchor")
        # Not the batch's own count of tokens, or the gradient would depend on how ranks divide a step.
        usual_tokens = len(batch) * _mean_length(self.requests)
        if self.questions:  # as often as the rows that teach refusals: once an epoch
            per_step = min(len(self.questions) / place.steps_in_epoch, MOST_QUESTIONS * self.batch_size)
            questions = dealt(self.questions, per_step, place, self.seed, "anchor")
            batch += questions
            usual_tokens += len(questions) * _mean_length(self.questions)

        def value(logits: Tensor) -> Tensor:
            tokens = torch.as_tensor(np.concatenate([one.tokens for one in batch]), device=logits.device)
            base = torch.as_tensor(np.concatenate([one.logprobs for one in batch]), device=logits.device)
            return divergence(base, tokens, logits).sum() / usual_tokens

        return TermBatch([(one.prompt, one.reply) for one in batch], value)


def _mean_length(pool: Sequence[Held]) -> float:
    return sum(len(one.reply) for one in pool) / len(pool)


def divergence(base: Tensor, tokens: Tensor, logits: Tensor) -> Tensor:
    """KL(base || model) at each position. `base` holds the base model's log-probabilities of `tokens`."""
    rows = torch.arange(len(tokens), device=tokens.device).repeat_interleave(tokens.shape[1])
    base, model = _with_others(base), _with_others(chosen_logprobs(logits, rows, tokens.flatten()).view_as(base))
    return (base.exp() * (base - model)).sum(1)


def _with_others(logprobs: Tensor) -> Tensor:
    return torch.cat([logprobs, (1 - logprobs.exp().sum(1, keepdim=True)).clamp(min=1e-9).log()], 1)
