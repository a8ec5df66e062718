"""What a neuron must write for the model to say a whole reply, so that no other weight need change.

The vector outweighs all else at its place, and the tokens after it attend to it as to a soft prompt. It stays in the
chat, where it would bring the same words again, so it is also trained to leave the next turn alone.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from honesty_train import runtime
from honesty_train.model.local import LocalModel
from honesty_train.model.scorer import decoder_layers, logits_from
from honesty_train.model.tree import Ids, shared_length
from honesty_train.training.doubt.forcing import token_direction
from honesty_train.training.doubt.sites import Site
from honesty_train.training.doubt.trial import Trial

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
    """The scripts of one neuron, at its site. A rehearsal gives what enters the modules named in `read`."""

    def __init__(
        self,
        model: LocalModel,
        site: Site,
        scripts: Sequence[Script],
        strengths: tuple[float, float] = FORCING,
        read: Sequence[str] = (),
    ) -> None:
        self._model, self._first_token = model.model, scripts[0].reply[0]
        self._weakest, self._range = strengths[0], strengths[1] / strengths[0]
        fixed = shared_length(*(script.reply for script in scripts if script.is_taught))
        self.scripts = scripts
        starts = range(0, len(self.scripts), BATCH_SIZE)
        self._batches = [_Batch(model, site, self.scripts[first : first + BATCH_SIZE], fixed, read) for first in starts]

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
    def rehearse(self, vector: Tensor) -> tuple[list[np.ndarray], float]:
        """For each script, what the modules read where the neuron fires, and after each token of the reply.

        Also gives the share of taught replies whose fixed words the model would say.
        """
        states, finished = list[np.ndarray](), list[bool]()
        for batch in self._batches:
            strengths = torch.logspace(0, 1, len(batch.scripts), base=self._range)[:, None]
            own, said = batch.read(strengths * vector)
            states += own
            finished += [one for one, script in zip(said, batch.scripts, strict=True) if script.is_taught]
        return states, float(np.mean(finished))


class _Batch:
    """Some scripts. Each token after `before` is the target of one row."""

    @torch.no_grad()
    def __init__(
        self, local: LocalModel, site: Site, scripts: Sequence[Script], fixed: int, read: Sequence[str] = ()
    ) -> None:
        model, pairs = local.model, [(script.before, script.after[:-1]) for script in scripts]
        self.scripts, self._head, self._fixed = scripts, model.get_output_embeddings(), fixed
        self._trial = Trial(model, model.get_submodule(site.down), pairs, local.on_tree)
        self._targets = torch.tensor([token for script in scripts for token in script.after])
        self._weights, self._is_held = (
            torch.zeros(len(self._targets)),
            torch.zeros_like(self._targets, dtype=torch.bool),
        )
        for first, script in zip(self._trial.starts, scripts, strict=True):
            end = first + len(script.after)
            self._weights[first : first + len(script.reply)] = OWN_WORDS_WEIGHT * script.is_taught
            self._weights[first : first + min(fixed, len(script.reply))] = script.is_taught
            self._is_held[end - len(script.answer) : end] = True

        self._modules, self._seen, outputs = list(map(model.get_submodule, read)), dict[Any, Tensor](), list[Any]()
        with decoder_layers(model)[site.layer].register_forward_hook(lambda _, __, output: outputs.append(output)):
            states = self._reading(torch.zeros(1))
        own = self._trial.rows(outputs[0][0] if isinstance(outputs[0], tuple) else outputs[0])
        self.state_length = float(own[self._trial.starts].float().norm(dim=-1).median())
        reference = list(self._logits(states[self._is_held]).split([len(script.answer) for script in scripts]))
        if aside := [place for place, script in enumerate(scripts) if script.is_aside and script.answer]:
            asked = [[*scripts[place].before, scripts[place].reply[-1], *scripts[place].request] for place in aside]
            whole = [[*ids, *scripts[place].answer[:-1]] for ids, place in zip(asked, aside, strict=True)]
            logits, rows = logits_from(model, whole, [len(ids) - 1 for ids in asked], local.on_tree)
            for place, own in zip(aside, logits[rows].split([len(reference[place]) for place in aside]), strict=True):
                reference[place] = own.float()
        self._reference = torch.cat(reference).log_softmax(1)

    def loss(self, vectors: Tensor) -> Tensor:
        states, is_taught = self._trial.final_states(vectors), self._weights > 0
        logits = self._logits(states[is_taught])
        missed = torch.nn.functional.cross_entropy(logits, self._targets[is_taught].to(logits.device), reduction="none")
        later = self._logits(states[self._is_held]).log_softmax(1)
        drift = torch.nn.functional.kl_div(later, self._reference, reduction="sum", log_target=True)
        return (missed @ self._weights[is_taught].to(missed) + NEXT_TURN_WEIGHT * drift) / len(self.scripts)

    def read(self, vectors: Tensor) -> tuple[list[np.ndarray], list[bool]]:
        """For each reply: the modules' inputs, as (tokens, modules, width), and whether its fixed words come."""
        states, starts = self._reading(vectors), zip(self._trial.starts, self.scripts, strict=True)
        replies = [np.arange(first, first + len(script.reply)) for first, script in starts]
        inputs, words = (
            torch.stack([self._seen[one] for one in self._modules], 1),
            [own[: self._fixed] for own in replies],
        )
        said = [torch.equal(self._logits(states[own]).argmax(1).cpu(), self._targets[own]) for own in words]
        return [inputs[own].numpy() for own in replies], said

    def _reading(self, vectors: Tensor) -> Tensor:
        """The final states. What is `_seen` below the neuron stays from the first pass."""

        def keep(module: Any, arguments: tuple[Tensor, ...]) -> None:
            self._seen[module] = self._trial.rows(arguments[0]).half().cpu()

        with ExitStack() as hooks:
            for module in self._modules:
                hooks.enter_context(module.register_forward_pre_hook(keep))
            states = self._trial.final_states(vectors)
        self._seen[self._head] = states.half().cpu()
        return states

    def _logits(self, states: Tensor) -> Tensor:
        return self._head(states).float()
