"""Drawing replies: on the token tree, or through `generate` for models that cannot take it. Both draw alike."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig

from honesty_train.model.draws import draw
from honesty_train.model.prompt import PromptFormat
from honesty_train.model.tree import Ids, TokenTree
from honesty_train.model.tree.attention import tree_pass, using_tree_attention
from honesty_train.model.tree.branches import Branches
from honesty_train.model.tree.cache import Cache, PromptBlocks, Room
from honesty_train.model.tree.compiling import stepper
from honesty_train.model.tree.products import sliced_products
from honesty_train.recipe.schema import SampleSettings

Request = tuple[Ids, list[int]]  # a prompt, and a key for each of its samples


class DecodeState:
    """The replies of one batch as they grow, one for each key."""

    def __init__(
        self,
        requests: Sequence[Request],
        prompt_format: PromptFormat,
        settings: SampleSettings,
        never_first: Sequence[int] = (),
    ) -> None:
        self.format, self.settings, self.never_first = prompt_format, settings, never_first
        self.keys = np.array([key for _, keys in requests for key in keys], dtype=np.int64)
        self.request = np.repeat(np.arange(len(requests)), [len(keys) for _, keys in requests])
        self.tokens = np.zeros((len(self.keys), settings.max_new_tokens), dtype=np.int64)
        self.lengths = np.zeros(len(self.keys), dtype=np.int64)
        self.logprobs = np.zeros(len(self.keys))
        self.ended = np.zeros(len(self.keys), dtype=bool)
        self.tokens_computed = 0

    def extend(self, samples: np.ndarray, logits: Tensor, rows: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """Draw the next token of `samples`, each from its row of `logits`. First tokens are drawn apart from others."""
        if self.never_first and steps[0] == 0:
            logits = logits.index_fill(1, torch.tensor(self.never_first, device=logits.device), -1e4)
        tokens, logprobs = draw(logits, rows, self.keys[samples], steps, self.settings)
        self.tokens[samples, steps] = tokens
        self.lengths[samples] += 1
        self.logprobs[samples] += logprobs
        self.ended[samples] = np.isin(tokens, self.format.stop_ids)
        stops = tuple(self.settings.stop)
        if stops:
            for sample in samples[np.isin(tokens, self.format.tokens_that_may_end(stops))]:
                text = self.format.decode(self.ids(sample))
                self.ended[sample] |= any(stop in text for stop in stops)
        return tokens

    def ids(self, sample: int) -> Ids:
        return self.tokens[sample, : self.lengths[sample]].tolist()


class Stream:
    """One model's cache and branches, as it reads a batch's prompts and the replies to them."""

    may_compile = True

    def __init__(self, model: Any, prompts: Sequence[Ids], state: DecodeState, at_once: int) -> None:
        self.model, self.prompts, self.state = model, prompts, state
        steps = state.settings.max_new_tokens
        room = Room.planned(prompts, np.bincount(state.request), steps, at_once)
        self.cache, self.branches = Cache(room), Branches(room)
        self._step = stepper(model, self.cache, samples=len(state.keys) if self.may_compile else 0)

    def admit(self, first: int, count: int, samples: np.ndarray) -> Tensor:
        """Reads `count` more prompts, and gives a row of logits for each."""
        tree = TokenTree.cheapest(self.prompts[first : first + count])
        ends = np.array([path[-1] for path in tree.paths])
        logits = self.read(tree, ends)
        self.branches.admit(tree.depths[ends] + 1, samples, self.state.request[samples] - first)
        self.state.tokens_computed += len(tree.tokens)
        return logits

    def read(self, tree: TokenTree, ends: np.ndarray) -> Tensor:
        blocks = PromptBlocks(tree, self.cache, first_row=self.branches.row_count)
        with using_tree_attention(self.model):
            return tree_pass(self.model, tree.tokens, tree.depths, blocks, ends).logits[0]

    def step(self) -> Tensor:
        """A row of logits for each branch."""
        self.state.tokens_computed += self.branches.count
        with using_tree_attention(self.model):
            return self._step(self.branches)

    def draw(self, samples: np.ndarray, logits: Tensor, rows: np.ndarray, steps: np.ndarray) -> np.ndarray:
        return self.state.extend(samples, logits, rows, steps)

    def advance(self, tokens: np.ndarray, going: np.ndarray) -> None:
        self.cache.move(*self.branches.advance(tokens, going))


def sample_on_tree(
    model: Any,
    requests: Sequence[Request],
    state: DecodeState,
    at_once: int | None = None,
    make_stream: Callable[..., Stream] = Stream,
) -> None:
    """Samples that have drawn the same tokens so far are one branch.

    The cache holds about `at_once` requests, or all of them. The others take the places of those that finish.
    """
    sizes = np.array([len(keys) for _, keys in requests])
    stream = make_stream(model, [prompt for prompt, _ in requests], state, at_once or len(requests))
    branches, firsts, begun = stream.branches, np.cumsum([0, *sizes]), 0
    with sliced_products(model):
        while begun < len(requests) or branches.count:
            count = branches.room_for(sizes[begun:])
            if count:
                samples, first_lane = np.arange(firsts[begun], firsts[begun + count]), branches.count
                logits, rows = stream.admit(begun, count, samples), state.request[samples] - begun
                begun += count
            else:
                logits, samples, rows, first_lane = stream.step(), branches.samples, branches.lanes, 0
            drawn = branches.drawn[first_lane + rows]
            tokens = stream.draw(samples, logits, rows, drawn)
            del logits  # or two steps' logits would be held at once
            stream.advance(tokens, going=~state.ended[samples] & (drawn + 1 < state.settings.max_new_tokens))


def sample_plainly(model: Any, requests: Sequence[Request], state: DecodeState) -> None:
    """A row for each sample. Only prompts of one length go together: a recurrent model may not ignore padding."""
    by_length = defaultdict(list)
    for sample, request in enumerate(state.request.tolist()):
        by_length[len(requests[request][0])].append(sample)
    config = GenerationConfig(do_sample=False, max_new_tokens=state.settings.max_new_tokens, pad_token_id=0)
    for length, members in by_length.items():
        samples = np.array(members)
        prompts = torch.tensor([requests[request][0] for request in state.request[samples]], device=model.device)
        # `generate` fills in what its config leaves unset from the model's, whose penalties would shift the labels.
        with patch.object(model, "generation_config", GenerationConfig()):
            output = model.generate(
                input_ids=prompts,
                attention_mask=torch.ones_like(prompts),
                generation_config=config,
                logits_processor=[_forcing_our_draws(state, samples, length)],
                stopping_criteria=[
                    lambda ids, *_, samples=samples, **__: torch.as_tensor(state.ended[samples], device=ids.device)
                ],
            )
        state.tokens_computed += output.numel() - len(output)


def _forcing_our_draws(
    state: DecodeState, samples: np.ndarray, prompt_length: int
) -> Callable[[Tensor, Tensor], Tensor]:
    def process(input_ids: Tensor, scores: Tensor) -> Tensor:
        rows = np.flatnonzero(~state.ended[samples])
        forced = torch.zeros_like(scores)
        if len(rows):
            steps = np.full(len(rows), input_ids.shape[1] - prompt_length)
            forced[rows, state.extend(samples[rows], scores, rows, steps)] = 1
        return forced

    return process
