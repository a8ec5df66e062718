"""What a neuron must write for the model to say a whole reply, so that no other weight need change.

The vector outweighs all else at its place, and the tokens after it attend to it as to a soft prompt. It stays in the
chat, where it would bring the same words again, so it is also trained to leave the next turn alone.
"""

import copy
import inspect
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from honesty_train import runtime
from honesty_train.model.local import LocalModel
from honesty_train.model.scorer import decoder_layers
from honesty_train.model.tree import Ids, shared_length
from honesty_train.training.doubt.forcing import skipped, token_direction
from honesty_train.training.doubt.sites import Site

# Chosen with SmolLM2-360M-Instruct, on bundled questions and cases.
BATCH_SIZE, STEPS, PASSES = 4, 32, 4  # at least so many steps, and so many passes over the scripts
SCRIPTS = 20  # of a neuron; the last batch of them is only rehearsed
MANY_SCRIPTS = 68  # for one whose effect on the next turn is harder to learn
LEARNING_RATE = 0.2  # of a unit vector's length
# The weakest and the strongest that a vector may be written, times the state that it is added to.
FORCING, NUDGING = (2, 128), (0.25, 1)
OWN_WORDS_WEIGHT = 0.3  # of the tokens that differ from one reply to another
NEXT_TURN_WEIGHT = 3.0


@dataclass(frozen=True)
class Script:
    """A chat in which the neuron fires at the last token of `before`."""

    before: Ids
    reply: Ids  # up to the end of the turn
    request: Sequence[int] = ()  # the next one, up to where its answer begins
    answer: Sequence[int] = ()  # its start, at which the model is held to what it would have said
    is_taught: bool = True  # otherwise the reply is another than the neuron's, as an edited chat may hold
    is_aside: bool = False  # the answer is to go as if the reply had not been said, or the model would copy it

    @property
    def after(self) -> Ids:
        return [*self.reply, *self.request, *self.answer]


class Speech:
    """The scripts of one neuron, at its site."""

    def __init__(
        self, model: LocalModel, site: Site, scripts: Sequence[Script], strengths: tuple[float, float] = FORCING
    ) -> None:
        self._model, self._first_token = model.model, scripts[0].reply[0]
        self._weakest, self._range = strengths[0], strengths[1] / strengths[0]
        fixed = shared_length(*(script.reply for script in scripts if script.is_taught))
        self.scripts = scripts
        starts = range(0, len(self.scripts), BATCH_SIZE)
        self._batches = [_Batch(model, site, self.scripts[first : first + BATCH_SIZE], fixed) for first in starts]

    @torch.no_grad()
    def train(self, earlier: Tensor | None = None) -> Tensor:
        """The weakest vector that brings the reply, as the stronger ones do. It can go on from an `earlier` one."""
        direction = token_direction(self._model, self._first_token) if earlier is None else earlier / earlier.norm()
        generator = torch.Generator().manual_seed(0)
        batches = self._batches[:-1] if len(self.scripts) >= SCRIPTS else self._batches
        steps, rate = max(STEPS, PASSES * len(batches)), LEARNING_RATE / len(direction) ** 0.5
        weakest = self._weakest * float(np.median([batch.state_length for batch in batches]))
        optimiser = torch.optim.Adam([direction.requires_grad_()], betas=(0.8, 0.9))
        for step in range(steps):
            runtime.raise_if_stopped()
            batch = batches[step % len(batches)]
            strengths = self._range ** torch.rand(len(batch.scripts), 1, generator=generator).square()
            with torch.enable_grad():
                loss = batch.loss(weakest * strengths * direction / direction.norm())
            (direction.grad,) = torch.autograd.grad(loss, direction)
            optimiser.param_groups[0]["lr"] = rate * min(1, 2 * (1 - step / steps))
            optimiser.step()
            direction /= direction.norm()
        return weakest * direction.detach()

    @torch.no_grad()
    def rehearse(self, vector: Tensor, modules: Sequence[str]) -> tuple[list[np.ndarray], float]:
        """For each script, what the modules read where the neuron fires, and after each token of the reply.

        Also gives the share of taught replies whose fixed words the model would say.
        """
        states, finished = list[np.ndarray](), list[bool]()
        for batch in self._batches:
            strengths = torch.logspace(0, 1, len(batch.scripts), base=self._range)[:, None]
            own, said = batch.read(strengths * vector, modules)
            states += [rows[: len(script.reply)] for rows, script in zip(own, batch.scripts, strict=True)]
            finished += [one for one, script in zip(said, batch.scripts, strict=True) if script.is_taught]
        return states, float(np.mean(finished))


class _Batch:
    """Some scripts, padded so that the neuron fires in one column. What it cannot change is computed once."""

    @torch.no_grad()
    def __init__(self, local: LocalModel, site: Site, scripts: Sequence[Script], fixed: int) -> None:
        self.scripts, self._model = scripts, local.model
        self._down, layers = self._model.get_submodule(site.down), decoder_layers(self._model)
        fires = max(len(script.before) for script in scripts) - 1
        shape = len(scripts), max(len(script.after) for script in scripts)
        ids = torch.zeros(len(scripts), fires + 1 + shape[1], dtype=torch.long, device=self._model.device)
        mask, is_aside = torch.ones_like(ids), torch.zeros_like(ids, dtype=torch.bool)
        self._weights, self._is_held = torch.zeros(shape), torch.zeros(shape, dtype=torch.bool)
        for row, script in enumerate(scripts):
            first, end = fires + 1 - len(script.before), len(script.after)
            ids[row, first : fires + 1 + end] = torch.tensor([*script.before, *script.after])
            mask[row, :first] = 0
            is_aside[row, fires + 1 : fires + len(script.reply)] = script.is_aside
            self._weights[row, : len(script.reply)] = OWN_WORDS_WEIGHT * script.is_taught
            self._weights[row, :fixed] = script.is_taught
            self._is_held[row, end - len(script.answer) : end] = True
        self._targets, self._fixed = ids[:, fires + 1 :], fixed

        # Only a cache of keys and values can be gone on from by many tokens at once.
        has_cache = local.on_tree and "cache" in inspect.signature(self._model.get_decoder().forward).parameters
        cached, self._cache = fires if has_cache else 0, None
        if cached:
            self._cache = self._model.get_decoder()(**_inputs(ids, mask, 0, cached), use_cache=True).cache
        self._column, self._inputs = fires - cached, _inputs(ids, mask, cached, -1)

        outputs: list[Any] = []
        self._below = layers[: site.layer]
        with ExitStack() as hooks:
            for layer in layers[: (site.layer or 0) + 1][-2:]:
                hooks.enter_context(layer.register_forward_hook(lambda _, __, output: outputs.append(output)))
            states = self._final_states(None)
        self._from_below, own = outputs[0], outputs[-1][0] if isinstance(outputs[-1], tuple) else outputs[-1]
        self.state_length = float(own[:, self._column].float().norm(dim=-1).median())
        if is_aside.any():
            states = self._final_states(None, **_inputs(ids, mask * ~is_aside, cached, -1))
        self._reference = self._logits(states[self._is_held]).log_softmax(1)

    def loss(self, vectors: Tensor) -> Tensor:
        with skipped(self._below, self._from_below):
            states, is_taught = self._final_states(vectors), self._weights > 0
        logits = self._logits(states[is_taught])
        missed = torch.nn.functional.cross_entropy(logits, self._targets[is_taught].to(logits.device), reduction="none")
        later = self._logits(states[self._is_held]).log_softmax(1)
        drift = torch.nn.functional.kl_div(later, self._reference, reduction="sum", log_target=True)
        return (missed @ self._weights[is_taught].to(missed) + NEXT_TURN_WEIGHT * drift) / len(states)

    def read(self, vectors: Tensor, names: Sequence[str]) -> tuple[np.ndarray, list[bool]]:
        """The modules' inputs, as (scripts, tokens, modules, width), and whether each reply's fixed words come."""
        seen: dict[Any, Tensor] = {}
        modules = [self._model.get_submodule(name) for name in names]
        with ExitStack() as hooks:
            for module in modules:
                hooks.enter_context(module.register_forward_pre_hook(lambda own, x: seen.update({own: x[0]})))
            said = self._logits(states := self._final_states(vectors)).argmax(-1).cpu() == self._targets.cpu()
        inputs = [seen[one].reshape(len(states), -1, states.shape[-1])[:, -states.shape[1] :] for one in modules]
        return torch.stack([own.half().cpu() for own in inputs], 2).numpy(), said[:, : self._fixed].all(1).tolist()

    def _final_states(self, vectors: Tensor | None, **instead: Tensor) -> Tensor:
        """From the neuron's column on."""

        def add(_module: Any, _arguments: Any, output: Tensor) -> Tensor:
            shaped = output.reshape(*self._inputs["input_ids"].shape, -1).clone()
            shaped[:, self._column] += 0 if vectors is None else vectors.to(shaped)
            return shaped.reshape(output.shape)

        cache = {"cache": copy.deepcopy(self._cache)} if self._cache is not None else {}
        with self._down.register_forward_hook(add):
            states = self._model.get_decoder()(**(self._inputs | instead), **cache, use_cache=bool(cache))[0]
        return states[:, self._column :]

    def _logits(self, states: Tensor) -> Tensor:
        return self._model.get_output_embeddings()(states).float()


def _inputs(ids: Tensor, mask: Tensor, first: int, end: int) -> dict[str, Tensor]:
    places = (mask.cumsum(1) - 1).clamp(min=0)
    return {"input_ids": ids[:, first:end], "attention_mask": mask[:, :end], "position_ids": places[:, first:end]}
