"""Streams of the token tree that draw from changed scores. A reply's log-probability stays the model's own."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from honesty_train.model.decoding.rules import Rule, early_layers
from honesty_train.model.sampler import DecodeState, Stream
from honesty_train.model.scorer import decoder_layers, inputs_of
from honesty_train.model.tree import Ids, TokenTree


class Rescored(Stream):
    may_replay = False  # these read layers through hooks of their own

    def __init__(self, rule: Rule, model: Any, prompts: Sequence[Ids], state: DecodeState, at_once: int) -> None:
        super().__init__(model, prompts, state, at_once)
        self.rule = rule

    def scores(self, logprobs: Tensor, samples: np.ndarray) -> Tensor:
        """`samples` has one sample for each row of `logprobs`, in which implausible tokens are already -inf."""
        raise NotImplementedError

    def draw(self, samples: np.ndarray, logits: Tensor, rows: np.ndarray, steps: np.ndarray) -> np.ndarray:
        own, state = logits.float().log_softmax(1), self.state
        floor = own.amax(1, keepdim=True) + (math.log(self.rule.plausible) if self.rule.plausible else -math.inf)
        scores = self.scores(own.masked_fill(own < floor, -torch.inf), samples[np.unique(rows, return_index=True)[1]])
        before = state.logprobs[samples]
        tokens = state.extend(samples, scores, rows, steps)
        state.logprobs[samples] = before + own[rows, tokens].cpu().numpy()
        return tokens


class AgainstStream(Rescored):
    """A second stream reads the same replies: another model, or this one after other prompts."""

    def __init__(self, other: Any, other_prompts: Mapping[tuple[int, ...], Ids], rule: Rule, *stream: Any) -> None:
        super().__init__(rule, *stream)
        prompts = [other_prompts.get(tuple(prompt), prompt) for prompt in self.prompts]
        self.other = Stream(other, prompts, self.state, stream[-1])

    def admit(self, requests: np.ndarray, samples: np.ndarray, rows: np.ndarray) -> Tensor:
        self.others = self.other.admit(requests, samples, rows)
        return super().admit(requests, samples, rows)

    def decode(self) -> Tensor:
        self.others = self.other.decode()
        return super().decode()

    def advance(self, tokens: np.ndarray, running: np.ndarray) -> None:
        self.other.advance(tokens, running)
        super().advance(tokens, running)

    def scores(self, logprobs: Tensor, samples: np.ndarray) -> Tensor:
        # Models of one family pad their vocabularies to different sizes.
        width, weight = min(logprobs.shape[1], self.others.shape[1]), self.rule.weight
        others = self.others.to(logprobs.device)[:, :width].float().log_softmax(1)
        return (1 + weight) * logprobs[:, :width] - weight * others


class AgainstEarlyLayer(Rescored):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        layers, self.head = decoder_layers(self.model), self.model.get_output_embeddings()
        tied = getattr(self.model.config.get_text_config(), "tie_word_embeddings", False)
        self.layers = [layers[index] for index in early_layers(self.rule.layers, len(layers), tied=tied)]

    def prefill(self, tree: TokenTree, slots: np.ndarray) -> Tensor:
        with inputs_of(self.layers, np.array([path[-1] for path in tree.paths])) as self.states:
            self.logits = super().prefill(tree, slots)
        return self.logits

    def decode(self) -> Tensor:
        with inputs_of(self.layers, np.arange(self.branches.count)) as self.states:
            self.logits = super().decode()
        return self.logits

    def scores(self, logprobs: Tensor, samples: np.ndarray) -> Tensor:
        last, chosen = self.logits.float().log_softmax(1), torch.zeros_like(logprobs)
        widest = torch.full_like(last[:, :1], -torch.inf)
        for states in self.states:
            early = self.head(states.to(self.head.weight.device)).to(last).log_softmax(1)
            mean = torch.logaddexp(last, early) - math.log(2)
            divergence = (mean.exp() * (2 * mean - last - early)).sum(1, keepdim=True)
            chosen, widest = torch.where(divergence > widest, early, chosen), torch.maximum(divergence, widest)
        scores, penalty = logprobs - chosen, self.rule.repetition_penalty
        for row, sample in zip(scores, samples, strict=True):
            seen = [*self.prompts[self.state.request[sample]], *self.state.ids(sample)]
            row[seen] = torch.where(row[seen] < 0, row[seen] * penalty, row[seen] / penalty)
        return scores


class AgainstPromptEntropy(Rescored):
    """The entropies are worked out for the plausible tokens alone, from each prompt's stored states."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        layers = decoder_layers(self.model)
        self.layer = layers[min(round(self.rule.depth * len(layers)), len(layers) - 1)]
        self.by_prompt: dict[int, tuple[Tensor, np.ndarray]] = {}

    def admit(self, requests: np.ndarray, samples: np.ndarray, rows: np.ndarray) -> Tensor:
        live, logits = set(self.state.request[self.branches.samples]), super().admit(requests, samples, rows)
        self.by_prompt = {prompt: kept for prompt, kept in self.by_prompt.items() if prompt in live}
        self.by_prompt |= zip(requests.tolist(), self.latest, strict=True)
        return logits

    def prefill(self, tree: TokenTree, slots: np.ndarray) -> Tensor:
        with inputs_of([self.layer], np.arange(len(tree.tokens))) as states:
            logits = super().prefill(tree, slots)
        self.latest = [(states[0], path) for path in tree.paths]
        return logits

    def scores(self, logprobs: Tensor, samples: np.ndarray) -> Tensor:
        head = self.model.get_output_embeddings().weight
        for row, sample in zip(logprobs, samples, strict=True):
            (states, path), tokens = self.by_prompt[self.state.request[sample]], row.isfinite().nonzero()[:, 0]
            shares = (states[path].to(head) @ head[tokens.to(head.device)].T).to(row).softmax(0)
            row[tokens] -= self.rule.weight * torch.special.entr(shares).sum(0)
        return logprobs
