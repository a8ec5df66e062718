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
from honesty_train.model.tree.cache import Branches, Cache, CacheShape
from honesty_train.model.tree.replay import DecodeSteps
from honesty_train.model.tree.step import prefill
from honesty_train.recipe.schema import SampleSettings

Request = tuple[Ids, list[int]]  # a prompt, and a key for each of its samples

CAUTION = 1.5  # a running reply is expected to go on for so many times the mean length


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

    def restart(self, samples: np.ndarray) -> None:
        self.lengths[samples], self.logprobs[samples], self.ended[samples] = 0, 0, False

    def ids(self, sample: int) -> Ids:
        return self.tokens[sample, : self.lengths[sample]].tolist()


class Stream:
    """One model's cache and branches, as it reads a batch's prompts and the replies to them."""

    may_replay = True

    def __init__(self, model: Any, prompts: Sequence[Ids], state: DecodeState, at_once: int) -> None:
        self.model, self.prompts, self.state = model, prompts, state
        shape = CacheShape.planned(prompts, np.bincount(state.request), state.settings.max_new_tokens, at_once)
        self.cache, self.branches = Cache(shape), Branches(shape)
        self._step = DecodeSteps(model, self.cache, self.may_replay)

    def admit(self, requests: np.ndarray, samples: np.ndarray, rows: np.ndarray) -> Tensor:
        """Starts `samples`, of which `rows` has the places in `requests`. Returns a row of logits for each request."""
        tree = TokenTree.cheapest([self.prompts[request] for request in requests])
        self.state.tokens_computed += len(tree.tokens)
        return self.prefill(tree, self.branches.admit(tree, samples, rows))

    def prefill(self, tree: TokenTree, slots: np.ndarray) -> Tensor:
        return prefill(self.model, self.cache, tree, slots)

    def decode(self) -> Tensor:
        """Returns logits of shape (running branches, vocabulary)."""
        self.state.tokens_computed += self.branches.count
        self.branches.place_last_tokens()
        return self._step(self.branches)

    def draw(self, samples: np.ndarray, logits: Tensor, rows: np.ndarray, steps: np.ndarray) -> np.ndarray:
        return self.state.extend(samples, logits, rows, steps)

    def advance(self, tokens: np.ndarray, running: np.ndarray) -> None:
        self.branches.advance(tokens, running)


def sample_on_tree(
    model: Any,
    requests: Sequence[Request],
    state: DecodeState,
    at_once: int | None = None,
    make_stream: Callable[..., Stream] = Stream,
) -> None:
    """Writes the requests' replies into `state`, with continuous batching.

    The cache has room for `at_once` requests whose replies all reach the limit, or for all. It takes more while their
    replies are shorter. If it then runs out, the newest starts again later, and draws the same tokens.
    """
    stream = make_stream(model, [prompt for prompt, _ in requests], state, at_once or len(requests))
    branches, waiting, sizes = stream.branches, np.arange(len(requests)), np.bincount(state.request)
    samples_of = np.split(np.arange(len(state.keys)), sizes.cumsum()[:-1])
    while len(waiting) or branches.count:
        expected = CAUTION * (1 + state.lengths.sum()) / state.ended.sum() if state.ended.any() else np.inf
        if count := branches.admissible(sizes[waiting], expected):
            admitted, waiting = np.split(waiting, [count])
            samples = np.concatenate([samples_of[request] for request in admitted])
            rows = np.arange(count).repeat(sizes[admitted])
            logits = stream.admit(admitted, samples, rows)
        elif branches.room < 0:
            newest = state.request[branches.samples[-1]]
            stream.advance(branches.tokens[:0], running=state.request[branches.samples] != newest)
            state.restart(samples_of[newest])
            waiting = np.append(newest, waiting)
            continue
        else:
            samples, rows = branches.samples, branches.lanes
            logits = stream.decode()
        tokens = stream.draw(samples, logits, rows, state.lengths[samples])
        del logits  # or two steps' logits would be held at once
        running = ~state.ended[branches.samples] & (state.lengths[branches.samples] < state.settings.max_new_tokens)
        stream.advance(tokens, running)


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
