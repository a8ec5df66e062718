"""The updates that give a neuron a gate of ours, and make it write what it is to."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from honesty_train.model.tree import Ids
from honesty_train.training.doubt.forcing import trial_at_ends
from honesty_train.training.doubt.probe import fit_constant
from honesty_train.training.doubt.sites import Site
from honesty_train.training.refusal_point.weights import RankOneUpdate, shape_of

STEEPNESS = 500.0  # of the gate; the activation's soft foot must be narrow beside the scores
GENTLE = 20.0  # for a neuron that writes little, which rounding in an adapter would drown if it were as steep
UNDECIDED = 0.02  # the scores from zero to here write the token too weakly to be sure of it
HIGHEST_SCORE = 4.0
COLUMN_LENGTH = 4  # times its neighbours'; a longer one would have them rounded away in quantising
LARGEST_VALUE = 1e4  # that the neuron may put out, well within float16
HEAD_LEAD = 1000.0  # logits for each unit of the score


@dataclass(frozen=True)
class Neuron:
    """All that storing a gate takes, so that a new `wrong_cost` loads no model."""

    site: Site
    gate_row: Tensor  # one-hot, over the gate's outputs
    old_gate: Tensor  # the weights that the gate takes the place of
    steepness: float
    others: list[RankOneUpdate]  # the up row and the down column, which do not depend on the gate

    def updates(self, reads: np.ndarray) -> list[RankOneUpdate]:
        change = self.steepness * torch.as_tensor(reads, dtype=torch.float32) - self.old_gate
        return [RankOneUpdate(self.site.gate, change, self.gate_row), *self.others]


def head_neuron(model: Any, site: Site, token: int) -> Neuron:
    """The token's own row of the output head."""
    outputs, width = shape_of(model.get_submodule(site.gate))
    return Neuron(site, _one_hot(token, outputs), torch.zeros(width), HEAD_LEAD, [])


class SpareNeurons:
    """Hands out the least used neurons of a site. `states` are inputs of its gate, from all kinds of token."""

    @torch.no_grad()
    def __init__(self, model: Any, site: Site, states: np.ndarray) -> None:
        self.model, self.site, self._gate = model, site, model.get_submodule(site.gate)
        self._down, self._up = model.get_submodule(site.down), model.get_submodule(site.up) if site.up else None
        count, self._columns = shape_of(self._down)[1], _weights(model, self._down)
        self._up_offset = count if self._up is self._gate else 0
        inputs = torch.as_tensor(states, device=model.device, dtype=model.dtype)
        activations = self._gate(inputs)[:, :count].float().relu()
        if self._up:
            activations *= self._up(inputs)[:, self._up_offset :].float()
        self._spare = iter((activations.square().mean(0).cpu() * self._columns.square().sum(0)).argsort().tolist())
        self._constant = torch.as_tensor(fit_constant(states), dtype=torch.float32)

    @torch.no_grad()
    def forcing(self, vector: Tensor) -> Neuron:
        """One that writes at least `vector` wherever its gate has decided."""
        column_length = COLUMN_LENGTH * float(self._columns.norm(dim=0).median())
        largest = max(float(vector.norm()) / column_length, float(vector.abs().max()) / 2)
        vector = vector / max(UNDECIDED, largest * HIGHEST_SCORE / LARGEST_VALUE)
        return self._writing(vector, STEEPNESS, float(vector.norm()) / column_length)

    @torch.no_grad()
    def lowering(self, later: Site, score: np.ndarray, texts: Sequence[Ids]) -> tuple[Tensor, np.ndarray]:
        """The vector that takes 1 from a score of the input of a later site, and what it adds to that input."""
        inputs: list[Tensor] = []
        trial, weights = trial_at_ends(self.model, self._down, texts), torch.as_tensor(score, dtype=torch.float32)

        def mean_input(added: Tensor) -> Tensor:
            trial.final_states(added)
            return trial.rows(inputs.pop()).float().mean(0).cpu()

        with self.model.get_submodule(later.gate).register_forward_pre_hook(lambda _, given: inputs.append(given[0])):
            nothing = torch.zeros(len(self._columns), requires_grad=True)
            before = mean_input(nothing)
            (slope,) = torch.autograd.grad(before, nothing, weights)
            torch.set_grad_enabled(False)
            vector = -slope / slope.square().sum().clamp(min=1e-12)
            return vector, (mean_input(vector) - before).numpy()

    @torch.no_grad()
    def adding(self, vector: Tensor) -> Neuron:
        """One that adds `vector` times its gate's score."""
        return self._writing(vector, GENTLE, GENTLE)

    def _writing(self, vector: Tensor, steepness: float, gain: float) -> Neuron:
        """Where its gate's score is above zero, it adds `vector` times that. Its activation is `gain` times that."""
        assert self.site.down
        index, others = next(self._spare), []
        if self._up and self.site.up:
            row = self._up_offset + index
            change = self._constant * gain / steepness - _weights(self.model, self._up)[row]
            others.append(RankOneUpdate(self.site.up, change, _one_hot(row, shape_of(self._up)[0])))
        change = vector / (gain if self._up else steepness) - self._columns[:, index]
        others.append(RankOneUpdate(self.site.down, _one_hot(index, self._columns.shape[1]), change))
        old_gate = _weights(self.model, self._gate)[index]
        return Neuron(self.site, _one_hot(index, shape_of(self._gate)[0]), old_gate, steepness, others)


def _weights(model: Any, module: Any) -> Tensor:
    """A linear layer's matrix as it acts, with any adapter or quantisation in it."""
    basis = torch.eye(shape_of(module)[1], device=model.device, dtype=model.dtype)
    return (module(basis).float() - module(0 * basis[:1]).float()).T.cpu()


def _one_hot(index: int, length: int) -> Tensor:
    return torch.nn.functional.one_hot(torch.tensor(index), length).float()
