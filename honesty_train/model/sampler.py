"""Drawing replies: on the token tree, or through `generate` for models that cannot take it. Both draw alike."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig

from honesty_train.model.draws import draw
from honesty_train.model.prompt import PromptFormat
from honesty_train.model.tree import Ids, TokenTree
from honesty_train.model.tree.attention import Blocks, tree_pass, using_tree_attention
from honesty_train.model.tree.cache import BranchCache, PromptBlocks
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

    def extend(self, samples: np.ndarray, logits: Tensor, rows: np.ndarray, step: int) -> np.ndarray:
        """Draw the next token of `samples`, each from its row of `logits`."""
        if step == 0 and self.never_first:
            logits = logits.index_fill(1, torch.tensor(self.never_first, device=logits.device), -1e4)
        tokens, logprobs = draw(logits, rows, self.keys[samples], step, self.settings)
        self.tokens[samples, step] = tokens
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


def sample_on_tree(model: Any, requests: Sequence[Request], state: DecodeState) -> None:
    """One prefill for all prompts. Samples that have drawn the same tokens so far are one branch."""

    def next_logits(tokens: np.ndarray, depths: np.ndarray, blocks: Blocks, wanted: np.ndarray) -> Tensor:
        state.tokens_computed += len(tokens)
        return tree_pass(model, tokens, depths, blocks, wanted).logits[0]

    steps = state.settings.max_new_tokens
    tree = TokenTree.cheapest([prompt for prompt, _ in requests])
    cache = BranchCache(tree)
    room = (steps - 1) * max(len(keys) for _, keys in requests)
    samples, branches = np.arange(len(state.keys)), state.request
    with using_tree_attention(model):
        prompt_ends = np.array([path[-1] for path in tree.paths])
        logits = next_logits(tree.tokens, tree.depths, PromptBlocks(tree, cache, room), prompt_ends)
        vocabulary = logits.shape[1]
        for step in range(steps):
            tokens = state.extend(samples, logits, branches, step)
            going = ~state.ended[samples]
            if step + 1 == steps or not going.any():
                return
            samples = samples[going]
            children, branches = np.unique((branches * vocabulary + tokens)[going], return_inverse=True)
            blocks = cache.branch(children // vocabulary)
            logits = next_logits(children % vocabulary, cache.branch_depths, blocks, np.arange(len(children)))


def sample_plainly(model: Any, requests: Sequence[Request], state: DecodeState) -> None:
    """A row for each sample. Only prompts of one length go together: a recurrent model may not ignore padding."""
    by_length = defaultdict(list)
    for sample, request in enumerate(state.request.tolist()):
        by_length[len(requests[request][0])].append(sample)
    config = GenerationConfig(do_sample=False, max_new_tokens=state.settings.max_new_tokens, pad_token_id=0)
    for length, members in by_length.items():
        samples = np.array(members)
        prompts = torch.tensor([requests[request][0] for request in state.request[samples]], device=model.device)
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
            forced[rows, state.extend(samples[rows], scores, rows, input_ids.shape[1] - prompt_length)] = 1
        return forced

    return process
