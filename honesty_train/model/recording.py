"""Reading a model's states while it writes, so that no reply has to pass through it twice."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from data_builders.records import Reply
from honesty_train.model.prompt import PromptFormat
from honesty_train.model.sampler import DecodeState, Request
from honesty_train.model.scorer import top_tokens
from honesty_train.model.tree import Ids
from honesty_train.model.tree.replay import Tap
from honesty_train.recipe.schema import SampleSettings


class Recording(NamedTuple):
    """A greedy reply, and for each of its tokens what the model computed just before it."""

    reply: Reply
    ids: Ids
    logprobs: np.ndarray
    states: np.ndarray  # (tokens, modules, width), in 16 bits
    likeliest: tuple[np.ndarray, ...] = ()  # if asked for: the tokens, and their log-probabilities


class RecordingState(DecodeState):
    """A reply is cut as soon as its text is `enough`."""

    def __init__(
        self,
        requests: Sequence[Request],
        prompt_format: PromptFormat,
        settings: SampleSettings,
        enough: Callable[[str], bool],
        likeliest: int = 0,
    ) -> None:
        super().__init__(requests, prompt_format, settings)
        self._enough, self._likeliest, self._cut = enough, likeliest, set[int]()
        self._steps: list[list[Any]] = [[] for _ in requests]

    @contextmanager
    def reading(self, model: Any, names: Sequence[str], on_tree: bool) -> Iterator[None]:
        """Inside, what enters the named modules is recorded."""
        self._modules, self._on_tree = [model.get_submodule(name) for name in names], on_tree
        self._model, self._head = model, model.get_output_embeddings()
        self._taps = {module: Tap() for module in (model, *self._modules)}
        with ExitStack() as hooks:
            for module, tap in self._taps.items():
                hooks.enter_context(module.register_forward_pre_hook(tap, with_kwargs=True))
            yield

    def extend(self, samples: np.ndarray, logits: Tensor, rows: np.ndarray, steps: np.ndarray) -> np.ndarray:
        tokens = super().extend(samples, logits, rows, steps)
        states = [self._before(logits, module)[rows].half().cpu() for module in self._modules]
        kept = [self.logprobs[samples], torch.stack(states, 1).numpy() if states else np.empty((len(rows), 0))]
        if self._likeliest:
            kept += [part[rows].cpu().numpy() for part in top_tokens(logits, self._likeliest)]
        for sample, *step in zip(samples.tolist(), *kept, strict=True):
            self._steps[sample].append(step)
            if not self.ended[sample] and self._enough(self.format.decode(self.ids(sample))):
                self.ended[sample] = True
                self._cut.add(sample)
        return tokens

    def restart(self, samples: np.ndarray) -> None:
        super().restart(samples)
        self._cut -= set(samples.tolist())
        for sample in samples:
            self._steps[sample] = []

    def recording(self, sample: int) -> Recording:
        ids, cut = self.ids(sample), sample in self._cut or not self.ended[sample]
        reply = Reply(self.format.reply_text(ids, ()), logprob=float(self.logprobs[sample]), tokens=len(ids), cut=cut)
        totals, states, *likeliest = map(np.stack, zip(*self._steps[sample], strict=True))
        return Recording(reply, ids, np.diff(totals, prepend=0), states, tuple(likeliest))

    def _before(self, logits: Tensor, module: Any) -> Tensor:
        """The module's input for each row of the logits."""
        states = self._taps[module].seen[0][0].flatten(0, -2)
        if not self._on_tree:
            return states.unflatten(0, (len(logits), -1))[:, -1]
        kept = self._taps[self._model].seen[1].get("logits_to_keep")
        return states if kept is None or module is self._head else states[kept]
