"""A model in this process: batches sized to the memory at hand, for sampling and scoring."""

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, Self, TypeVar

import numpy as np
import torch

from data_builders.errors import InputError
from data_builders.records import Reply, Samples, stable_hash
from honesty_train.model import scorer
from honesty_train.model.batching import Batcher, Footprint, batch_bytes
from honesty_train.model.doubt import DoubtGate
from honesty_train.model.draws import GREEDY
from honesty_train.model.language_model import collect_samples, context_length
from honesty_train.model.prompt import PromptFormat
from honesty_train.model.recording import Recording, RecordingState
from honesty_train.model.sampler import DecodeState, Request, Stream, sample_on_tree, sample_plainly
from honesty_train.model.tree import Ids
from honesty_train.model.tree.attention import without_cudnn_attention
from honesty_train.model.tree.cache import overbooking
from honesty_train.model.tree.support import in_eval_mode, takes_tree
from honesty_train.recipe.schema import PromptSettings, SampleSettings

Result = TypeVar("Result")

SAMPLES_PER_ROW = 16  # so that one question's many samples need not all be in the cache at once
WAVES = 16  # a batch on the tree has so many times the questions that its cache holds


class LocalModel:
    """Samples and scores with a transformers model. Between calls the model is as its owner left it."""

    def __init__(self, model: Any, prompt_format: PromptFormat, token_tree: bool = True) -> None:
        self.model, self.format = model, prompt_format
        self.on_tree = token_tree and takes_tree(model)
        self.tokens_computed = 0
        self.doubt: DoubtGate | None = None
        self.positions = context_length(model.config)
        self._bytes = Footprint.of(model.config, model.dtype)
        self._batcher = Batcher(batch_bytes(model))

    @classmethod
    def wrap(
        cls, model: Any, tokenizer: Any, *, system: str | None = None, template_kwargs: Mapping[str, Any] | None = None
    ) -> Self:
        """Wraps a model that its caller has loaded, with or without an adapter. Neither it nor the tokenizer changes.

        `system` is the system message of chats that have none, and `template_kwargs` go to the chat template.
        """
        adapted = hasattr(model, "get_base_model")
        if adapted:
            if model.active_peft_config.is_prompt_learning:
                raise InputError(
                    "An adapter of virtual tokens is not supported. Use one that changes weights, as LoRA."
                )
            model = model.get_base_model()  # the adapter's layers are inside it
        if not (hasattr(model, "can_generate") and model.can_generate()):
            raise InputError(
                f"A {type(model).__name__} cannot write replies. Load the model with `AutoModelForCausalLM`."
            )
        eos_ids = []
        for config in (model.config.get_text_config(), model.generation_config):
            declared = getattr(config, "eos_token_id", None)
            if declared is not None:
                eos_ids += declared if isinstance(declared, list) else [declared]
        settings = PromptSettings(system=system, template_kwargs=dict(template_kwargs or {}))
        tokenizer = copy.deepcopy(getattr(tokenizer, "tokenizer", tokenizer))  # a processor holds one
        return cls(model, PromptFormat(tokenizer, settings, eos_ids, lora=adapted))

    @cached_property
    def parameter_count(self) -> int:
        return self.model.num_parameters()

    def generate(
        self,
        prompts: Sequence[Ids],
        ids: Sequence[str],
        settings: SampleSettings,
        seed: int,
        never_first: Sequence[int] = (),
        stream: Callable[..., Stream] = Stream,
    ) -> list[Samples]:
        """No reply begins with a token of `never_first`."""
        self._check_lengths([len(prompt) + settings.max_new_tokens for prompt in prompts])
        draws = settings.n if settings.temperature else 0
        requests, owners = [], []
        for owner, (prompt, id_) in enumerate(zip(prompts, ids, strict=True)):
            keys = [GREEDY, *(stable_hash(seed, id_, index) for index in range(draws))]
            for start in range(0, len(keys), SAMPLES_PER_ROW):
                requests.append((prompt, keys[start : start + SAMPLES_PER_ROW]))
                owners.append(owner)

        cost = partial(self._sampling_cost, settings)

        def work(batch: Sequence[Request]) -> list[list[Reply]]:
            return self._draw(batch, DecodeState(batch, self.format, settings, never_first), stream)

        replies: list[list[Reply]] = [[] for _ in prompts]
        drawn = self._batched(requests, cost, work, WAVES if self.on_tree else 1)
        for owner, own in zip(owners, drawn, strict=True):
            replies[owner] += own
        return [
            collect_samples(id_, greedy, sampled if settings.temperature else [greedy] * settings.n)
            for id_, (greedy, *sampled) in zip(ids, replies, strict=True)
        ]

    def record(
        self,
        prompts: Sequence[Ids],
        names: Sequence[str],
        max_new_tokens: int,
        enough: Callable[[str], bool],
        likeliest: int = 0,
    ) -> list[Recording]:
        """Greedy replies, with what enters the named modules as they are written, and their `likeliest` tokens."""
        self._check_lengths([len(prompt) + max_new_tokens for prompt in prompts])
        settings = SampleSettings(n=0, max_new_tokens=max_new_tokens, stop=[])

        def work(batch: Sequence[Request]) -> list[Recording]:
            state = RecordingState(batch, self.format, settings, enough, likeliest)
            with state.reading(self.model, names, self.on_tree):
                self._draw(batch, state, Stream)
            return list(map(state.recording, range(len(batch))))

        requests = [(prompt, [GREEDY]) for prompt in prompts]
        return self._batched(requests, partial(self._sampling_cost, settings), work, WAVES if self.on_tree else 1)

    def logprobs(self, pairs: Sequence[scorer.Continuation]) -> list[np.ndarray]:
        self._check_lengths([len(prompt) + len(continuation) for prompt, continuation in pairs])
        return self._batched(
            pairs, self._scoring_cost, lambda batch: scorer.continuation_logprobs(self.model, batch, self.on_tree)
        )

    def likeliest_tokens(self, pairs: Sequence[scorer.Continuation], count: int) -> list[tuple[np.ndarray, np.ndarray]]:
        return self._batched(
            pairs, self._scoring_cost, lambda batch: scorer.likeliest_tokens(self.model, batch, self.on_tree, count)
        )

    def module_inputs(
        self, pairs: Sequence[scorer.Continuation], names: Sequence[str], dtype: torch.dtype = torch.float32
    ) -> list[tuple[np.ndarray, ...]]:
        """For each pair, what enters each named module: at the prompt's last token, and at each later one."""
        modules = list(map(self.model.get_submodule, names))

        def read(batch: Sequence[scorer.Continuation]) -> list[tuple[np.ndarray, ...]]:
            found = self._module_inputs(batch, modules)
            return list(zip(*(scorer.by_pair(states.to(dtype), batch) for states in found), strict=True))

        return self._batched(pairs, lambda pair: 2 * sum(map(len, pair)) * self._bytes.activations, read)

    def hidden_states(self, pairs: Sequence[scorer.Continuation], depth: float) -> list[np.ndarray]:
        if layer := scorer.inner_layer(self.model, self.on_tree, depth):
            return [states for (states,) in self.module_inputs(pairs, [scorer.name_in(self.model, layer)])]

        def read(batch: Sequence[scorer.Continuation]) -> list[np.ndarray]:
            return scorer.by_pair(scorer.hidden_states(self.model, batch, self.on_tree, depth).float(), batch)

        return self._batched(pairs, lambda pair: 4 * self._scoring_cost(pair), read)

    def _module_inputs(self, pairs: Sequence[scorer.Continuation], modules: Sequence[Any]) -> list[torch.Tensor]:
        return scorer.module_inputs(self.model, pairs, self.on_tree, modules)

    def _draw(
        self, requests: Sequence[Request], state: DecodeState, stream: Callable[..., Stream]
    ) -> list[list[Reply]]:
        if self.on_tree:
            at_once = self._batcher.budget // max(self._sampling_cost(state.settings, one) for one in requests)
            sample_on_tree(self.model, requests, state, max(1, at_once), stream)
        else:
            sample_plainly(self.model, requests, state)
        self.tokens_computed += state.tokens_computed
        replies: list[list[Reply]] = [[] for _ in requests]
        for sample, request in enumerate(state.request):
            ids = state.ids(sample)
            text = self.format.reply_text(ids, state.settings.stop)
            logprob = float(state.logprobs[sample])
            replies[request].append(Reply(text, logprob=logprob, tokens=len(ids), cut=not state.ended[sample]))
        return replies

    def _sampling_cost(self, settings: SampleSettings, request: Request) -> int:
        prompt, samples = len(request[0]), len(request[1])
        # On the tree a request's samples share its prompt, and the cache has up to two rows for each request.
        prompts = min(samples, 2) if self.on_tree else samples
        prefill = prompt * (1 if self.on_tree else samples) * self._bytes.activations
        passing = max(prefill + self._bytes.logits, samples * (self._bytes.activations + self._bytes.logits))
        cached = self._bytes.cache
        if self.on_tree and self.model.device.type == "cpu":  # where its keys are in float32
            cached = cached // 2 + 2 * cached // self.model.dtype.itemsize
        admitted = overbooking(settings.max_new_tokens) if self.on_tree else 1
        return admitted * (prompts * prompt * cached + passing) + samples * (settings.max_new_tokens - 1) * cached

    def _scoring_cost(self, pair: scorer.Continuation) -> int:
        length = len(pair[0]) + len(pair[1])
        return 2 * length * self._bytes.activations + (len(pair[1]) if self.on_tree else length) * self._bytes.logits

    def _check_lengths(self, lengths: Sequence[int]) -> None:
        longest = max(lengths, default=0)
        if self.positions and longest > self.positions:
            raise InputError(
                f"A prompt and its reply need {longest} tokens, and the model has {self.positions} positions. "
                "Shorten the longest question or passage, or lower `prompt.examples` or `sample.max_new_tokens`."
            )

    @torch.no_grad()
    def _batched(
        self,
        items: Sequence[Any],
        cost: Callable[[Any], int],
        work: Callable[[Sequence[Any]], list[Result]],
        waves: int = 1,
    ) -> list[Result]:
        """Items begin with their prompt."""
        # Like lengths waste little padding, and like beginnings share the most.
        order = sorted(range(len(items)), key=lambda index: (len(items[index][0]).bit_length(), items[index][0]))
        with (
            in_eval_mode(self.model),
            without_cudnn_attention(),
        ):  # the plain path's shapes change as often as the tree's
            results = self._batcher.map(work, [items[index] for index in order], cost, waves)
        return [results[place] for place in np.argsort(order)]
