"""Continuous batching for a model in this process: schedule, run one pass, draw."""

import inspect
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from honesty_train.model import scorer
from honesty_train.model.batching import Footprint, batch_bytes
from honesty_train.model.draws import GREEDY, draw
from honesty_train.model.local import LocalModel
from honesty_train.model.prompt import PromptFormat
from honesty_train.model.tree.attention import tree_pass, using_tree_attention, without_cudnn_attention
from honesty_train.model.writing import Order, Token, Writing
from honesty_train.model.writing.cache import PAGE, PagedBlocks, PagedCache, Span, page_keys
from honesty_train.model.writing.grammar import Grammar, vocabulary
from honesty_train.model.writing.scheduler import Costs, Scheduler, Sequence
from honesty_train.recipe.schema import SampleSettings

CPU_CACHE_BYTES, CPU_RESIDENT_BYTES = 4 << 30, 1 << 27
MOST_CACHED, MOST_RESIDENT = 1 << 19, 1 << 14  # tokens
LONGEST_REREAD = 4096  # tokens in one pass for an estimator; more are left to the model, which batches them
LONGEST_SHARE = 0.75  # of the cache, for one sequence


@dataclass(eq=False)
class _Reply(Sequence):
    grammar: Grammar | None = None
    decoded: tuple[int, int] = (0, 0)  # where the last tokens that became text begin and end, counted in the reply

    def new_text(self, prompt_format: PromptFormat) -> str:
        """A token is decoded after the ones before it, for its leading space, and only once its character is whole."""
        start, end = self.decoded
        tokens = self.tokens[len(self.writing.order.prompt) + start :]
        text = prompt_format.decode(tokens)
        if text.endswith("\ufffd"):
            return ""
        self.decoded = end, start + len(tokens)
        return text[len(prompt_format.decode(tokens[: end - start])) :]


class Engine:
    """A `Writer`. A model that cannot take the token tree keeps its own cache, and has a pass for each sequence."""

    def __init__(self, model: LocalModel) -> None:
        self.model, self.steps = model, 0
        # These rotary embeddings follow the longest sequence in a pass, so each sequence must have its own.
        rope = str(getattr(model.model.config.get_text_config(), "rope_parameters", None))
        self._paged = model.on_tree and "longrope" not in rope and "dynamic" not in rope
        token_bytes = Footprint.of(model.model.config, model.model.dtype).cache
        on_cpu = model.model.device.type == "cpu"
        room = CPU_CACHE_BYTES if on_cpu else batch_bytes(model.model) // 2  # estimators and helpers have the rest
        cached = min(MOST_CACHED, room // token_bytes)
        resident = min(MOST_RESIDENT, CPU_RESIDENT_BYTES // token_bytes) if on_cpu else cached
        self._pages = cached // PAGE, resident // PAGE
        self.positions: int | None = min(model.positions or cached, int(LONGEST_SHARE * cached))
        self._reset()

    @property
    def has_work(self) -> bool:
        return bool(self._scheduler.sequences)

    def start(self, order: Order) -> Writing:
        grammar = None if order.schema is None else Grammar(self._vocabulary, order.schema)
        reply = _Reply(Writing(order), list(order.prompt), grammar=grammar)
        self._scheduler.add(reply)
        return reply.writing

    @torch.no_grad()
    def step(self) -> list[Writing]:
        scheduled = self._scheduler.schedule()
        if not scheduled:
            return []
        self.steps += 1
        ready: list[Any] = [sequence for sequence, _ in scheduled if sequence.read == len(sequence.tokens)]
        try:
            logits = self._packed_pass(scheduled) if self._paged else self._plain_passes(scheduled)
            self._draw(ready, logits)
        except Exception as error:  # such as a full GPU. Pages may be half written, so nothing in them is kept
            failed = [sequence.writing for sequence in self._scheduler.sequences]
            for writing in failed:
                writing.error = error
            self._reset()
            return failed
        return [reply.writing for reply in ready]

    def close(self) -> None:
        self._reset()

    @contextmanager
    def after_cached_prompts(self, pairs: list[scorer.Continuation]) -> Iterator[list[Span] | None]:
        """For each pair, the span that is left to read after the pages of its prompt. None where that is long."""
        cache, sequences = self._scheduler.cache, [prompt + continuation for prompt, continuation in pairs]
        shared = [cache.filled(page_keys(prompt[:-1])) for prompt, _ in pairs]
        missing = [-(-len(tokens) // PAGE) - len(keys) for tokens, keys in zip(sequences, shared, strict=True)]
        needed = sum(missing) + sum(len(keys) - cache.in_use(keys) for keys in shared)
        if not self._paged or not 0 < sum(missing) * PAGE <= LONGEST_REREAD or needed > cache.free:
            yield None
            return
        held = [cache.take(keys, len(keys)) for keys in shared]  # all of them, before any page is evicted
        spans = []
        for tokens, count, pages in zip(sequences, missing, held, strict=True):
            start = len(pages) * PAGE
            pages += cache.take((), count)
            spans.append(Span(tokens[start:], start, pages))
        try:
            yield spans
        finally:
            for pages in held:
                cache.release(pages)

    def run(self, blocks: PagedBlocks, wanted: np.ndarray) -> Any:
        """One packed pass. The output has logits for the `wanted` places alone."""
        model = self.model.model
        self.model.tokens_computed += int(blocks.offsets[-1])
        with torch.no_grad(), using_tree_attention(model), without_cudnn_attention():
            return tree_pass(model, blocks.tokens, blocks.positions, blocks, wanted)

    def blocks(self, spans: list[Span]) -> PagedBlocks:
        return PagedBlocks(self._scheduler.cache, spans)

    def _reset(self) -> None:
        self._scheduler = Scheduler(PagedCache(*self._pages), Costs.of(self.model.model), paged=self._paged)

    @cached_property
    def _vocabulary(self) -> Any:
        return vocabulary(self.model.format)

    def _packed_pass(self, scheduled: list[tuple[Sequence, Span]]) -> Tensor:
        blocks = self.blocks([span for _, span in scheduled])
        ready = [sequence.read == len(sequence.tokens) for sequence, _ in scheduled]
        return self.run(blocks, blocks.offsets[1:][ready] - 1).logits[0]

    def _plain_passes(self, scheduled: list[tuple[Sequence, Span]]) -> Tensor:
        model, rows = self.model.model, []
        takes = inspect.signature(model.forward).parameters
        cache = "cache" if "cache" in takes else "past_key_values"
        options = {"logits_to_keep": 1} if "logits_to_keep" in takes else {}
        for sequence, span in scheduled:
            self.model.tokens_computed += len(span.tokens)
            tokens = torch.tensor([span.tokens], device=model.device)
            with without_cudnn_attention():
                output = model(input_ids=tokens, use_cache=True, **options, **{cache: sequence.past})
            sequence.past = output[cache]
            rows.append(output.logits[0, -1])
        return torch.stack(rows)

    def _draw(self, replies: list[_Reply], logits: Tensor) -> None:
        """A draw depends on the order's seed and the place in the reply, and not on what else is in the pass."""
        alike = defaultdict(list)
        for row, reply in enumerate(replies):
            alike[reply.writing.order.temperature, reply.writing.order.top_p].append(row)
            if reply.grammar:
                reply.grammar.mask(logits[row])
        for (temperature, top_p), rows in alike.items():
            writings = [replies[row].writing for row in rows]
            keys = np.array([writing.order.seed if temperature else GREEDY for writing in writings])
            steps = np.array([len(writing.tokens) for writing in writings])
            settings = SampleSettings(n=int(temperature > 0), temperature=temperature, top_p=top_p)
            tokens, logprobs = draw(logits[rows], np.arange(len(rows)), keys, steps, settings)
            for row, token, logprob in zip(rows, tokens.tolist(), logprobs.tolist(), strict=True):
                self._append(replies[row], token, logprob, logits[row])

    def _append(self, reply: _Reply, token: int, logprob: float, logits: Tensor) -> None:
        writing, prompt_format, rivals = reply.writing, self.model.format, []
        if writing.order.top_logprobs:
            top = logits.float().log_softmax(0).topk(writing.order.top_logprobs)
            likeliest = zip(top.indices.tolist(), top.values.tolist(), strict=True)
            rivals = [(prompt_format.decode([rival]), value) for rival, value in likeliest if value > -np.inf]
        reply.tokens.append(token)
        stops = token in prompt_format.stop_ids
        text = "" if stops else reply.new_text(prompt_format)
        writing.add(text, [Token(text, logprob, tuple(rivals))])
        if reply.grammar and not stops:
            writing.error = reply.grammar.advance(token)
        if stops or len(writing.tokens) >= writing.order.max_tokens:
            writing.finish = "stop" if stops else "length"


class CachedModel(LocalModel):
    """An engine's model for estimators: to score a reply, it does not read again what the engine has cached."""

    def __init__(self, engine: Engine) -> None:
        vars(self).update(vars(engine.model))
        self._engine = engine

    def logprobs(self, pairs: Any) -> list[np.ndarray]:
        with self._engine.after_cached_prompts(pairs) as spans:
            if spans is None:
                return super().logprobs(pairs)
            blocks = self._engine.blocks(spans)
            places = np.concatenate([places[:-1] for places in _from_prompts_end(pairs, blocks)])
            logits = self._engine.run(blocks, places).logits[0]
        return scorer.token_logprobs(logits, range(len(places)), pairs)

    def _module_inputs(self, pairs: Any, modules: Any) -> list[Tensor]:
        with self._engine.after_cached_prompts(pairs) as spans:
            if spans is None:
                return super()._module_inputs(pairs, modules)
            blocks = self._engine.blocks(spans)
            with scorer.inputs_of(modules, np.concatenate(_from_prompts_end(pairs, blocks)), stop=True) as found:
                self._engine.run(blocks, np.arange(blocks.offsets[-1]))
        return found


def _from_prompts_end(pairs: list[scorer.Continuation], blocks: PagedBlocks) -> list[np.ndarray]:
    """For each pair, the places in the pass of its prompt's last token and of its continuation."""
    return [np.arange(end - len(tokens) - 1, end) for (_, tokens), end in zip(pairs, blocks.offsets[1:], strict=True)]
