"""The places in a model's weights that can hold a gate, and the updates that make a neuron write what it is to."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from honesty_train.model.loading.architecture import name_in
from honesty_train.model.scorer import decoder_layers
from honesty_train.model.tree import Ids, padded
from honesty_train.model.tree.support import in_eval_mode
from honesty_train.training.doubt.probe import fit_constant
from honesty_train.training.refusal_point.weights import RankOneUpdate, shape_of

# A dense MLP's gate, up and down projections, by their names. One of them may hold both of the first two.
MLP_NAMES = (
    ("gate_proj", "up_proj", "down_proj"),
    ("w1", "w3", "w2"),
    ("gate_up_proj", "gate_up_proj", "down_proj"),
    ("c_fc", None, "c_proj"),
    ("fc1", None, "fc2"),
    ("dense_h_to_4h", None, "dense_4h_to_h"),
)
DEPTHS = (0.47, 0.78)  # the layers between these shares of the depth know most about an answer's truth
MOST_LAYERS = 11
STEEPNESS = 500.0  # of the gate; the activation's soft foot must be narrow beside the scores
GENTLE = 20.0  # for a neuron that writes little, which rounding in an adapter would drown if it were as steep
UNDECIDED = 0.02  # the scores from zero to here write the token too weakly to be sure of it
HIGHEST_SCORE = 4.0
COLUMN_LENGTH = 4  # times its neighbours'; a longer one would have them rounded away in quantising
LARGEST_VALUE = 1e4  # that the neuron may put out, well within float16
TRIED_TEXTS = 8
HALVINGS = 7  # the most, of the strongest vector that is tried
SEARCH_STEPS = 40
SURE_LOSS = 0.02  # at which the search ends sooner
HEAD_LEAD = 1000.0  # logits for each unit of the score


@dataclass(frozen=True)
class Site:
    """Modules by name. In the output head, which serves where no MLP does, the doubt's logit is the gate."""

    layer: int | None
    gate: str
    up: str | None = None
    down: str | None = None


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


def find_sites(model: Any) -> tuple[list[Site], list[Site]]:
    """Those that read best, and those to fall back on where none of them can write the token."""
    layers = decoder_layers(model)
    first, last = (min(round(depth * len(layers)), len(layers) - 1) for depth in DEPTHS)
    numbers = sorted(set(np.linspace(first, last, MOST_LAYERS).round().astype(int).tolist()))
    middle = [site for number in numbers if (site := _dense_mlp(model, number))]
    top = _dense_mlp(model, len(layers) - 1)
    head = Site(None, name_in(model, model.get_output_embeddings()))
    return middle, [top, head] if top and top not in middle else [head]


def _dense_mlp(model: Any, number: int) -> Site | None:
    """A mixture's shared expert counts, since every token passes through it."""
    for name, module in decoder_layers(model)[number].named_modules():
        for names in MLP_NAMES if "experts." not in name else ():
            parts = [getattr(module, part, None) if part else None for part in names]
            if all(shape_of(part)[0] for part, wanted in zip(parts, names, strict=True) if wanted):
                gate, up, down = parts
                return Site(number, name_in(model, gate), up and name_in(model, up), name_in(model, down))
    return None


class SpareNeurons:
    """Hands out the least used neurons of a site. `states` are inputs of its gate, from all kinds of token."""

    @torch.no_grad()
    def __init__(self, model: Any, site: Site, states: np.ndarray) -> None:
        self.model, self.site, self._vectors = model, site, dict[int, Tensor]()
        self._gate = model.get_submodule(site.gate)
        if site.down is None:
            return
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
    def forcing(self, token: int, texts: Sequence[Ids]) -> Neuron | None:
        """One that brings `token`. None if nothing that the layer can write makes it follow the texts."""
        if self.site.down is None:
            outputs, width = shape_of(self._gate)
            return Neuron(self.site, _one_hot(token, outputs), torch.zeros(width), HEAD_LEAD, [])
        vector = _forcing_vector(self.model, self._down, token, texts, self._vectors.get(token))
        if vector is None:
            return None
        self._vectors[token] = vector
        column_length = COLUMN_LENGTH * float(self._columns.norm(dim=0).median())
        largest = max(float(vector.norm()) / column_length, float(vector.abs().max()) / 2)
        vector = vector / max(UNDECIDED, largest * HIGHEST_SCORE / LARGEST_VALUE)
        return self._writing(vector, STEEPNESS, float(vector.norm()) / column_length)

    @torch.no_grad()
    def lowering(self, later: Site, score: np.ndarray, texts: Sequence[Ids]) -> tuple[Tensor, np.ndarray]:
        """The vector that takes 1 from a score of the input of a later site, and what it adds to that input."""
        inputs: list[Tensor] = []
        trial, weights = _Trial(self.model, self._down, texts), torch.as_tensor(score, dtype=torch.float32)

        def mean_input(added: Tensor) -> Tensor:
            trial.final_states(added)
            return trial.at_ends(inputs.pop()).float().mean(0).cpu()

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


class _Trial:
    """Runs some texts with a vector added to a layer's output at their ends."""

    def __init__(self, model: Any, down: Any, texts: Sequence[Ids]) -> None:
        self.model, self.down, texts = model, down, sorted(texts[: 2 * TRIED_TEXTS], key=len)[:TRIED_TEXTS]
        self.ids = torch.as_tensor(padded([np.array(text) for text in texts])[0], device=model.device)
        self.ends = list(range(len(texts))), [len(text) - 1 for text in texts]
        self.usual_length = 0.0  # of the output there

    def at_ends(self, states: Tensor) -> Tensor:
        return states.reshape(*self.ids.shape, -1)[self.ends]

    def final_states(self, added: Tensor) -> Tensor:
        def add(_module: Any, _arguments: Any, output: Tensor) -> Tensor:
            torch.set_grad_enabled(added.requires_grad)  # only from here on, so that the layers before keep nothing
            self.usual_length = float(self.at_ends(output).detach().float().norm(dim=1).median())
            shaped = output.detach().reshape(*self.ids.shape, -1).clone()
            shaped[self.ends] += added.to(shaped)
            return shaped.reshape(output.shape)

        with self.down.register_forward_hook(add), in_eval_mode(self.model):
            return self.at_ends(self.model.get_decoder()(input_ids=self.ids, use_cache=False)[0])


def _forcing_vector(model: Any, down: Any, token: int, texts: Sequence[Ids], earlier: Tensor | None) -> Tensor | None:
    """What to add to the layer's output at a text's end. That vector, and any multiple of it, brings the token.

    The token's own embedding does in most models, or else one that served `earlier`. Otherwise one is searched for.
    """
    trial = _Trial(model, down, texts)

    def logits(added: Tensor) -> Tensor:
        return model.get_output_embeddings()(trial.final_states(added)).float()

    def brings_token(added: Tensor) -> bool:
        return bool((logits(added).argmax(1) == token).all())

    embeddings = model.get_output_embeddings().weight.detach()
    direction = (embeddings[token].float() - embeddings.mean(0).float()).cpu() if earlier is None else earlier
    logits(0 * direction)
    strong = 256 * trial.usual_length
    if not brings_token(strong * direction / direction.norm()):
        direction = torch.nn.functional.normalize(direction, dim=0).requires_grad_()
        optimiser = torch.optim.Adam([direction], lr=0.1 / len(direction) ** 0.5)
        for _ in range(SEARCH_STEPS):
            with torch.no_grad():
                with torch.enable_grad():
                    added = strong * direction / direction.norm()
                loss = -logits(added).log_softmax(1)[:, token].mean()
                if loss < SURE_LOSS:
                    break
                (direction.grad,) = torch.autograd.grad(loss, direction)
            optimiser.step()
        if not brings_token(strong * (direction / direction.norm()).detach()):
            return None
    strongest = strong * (direction / direction.norm()).detach()
    halvings = bisect_left(range(1, HALVINGS + 1), True, key=lambda count: not brings_token(strongest / 2**count))
    return strongest / 2**halvings


def _weights(model: Any, module: Any) -> Tensor:
    """A linear layer's matrix as it acts, with any adapter or quantisation in it."""
    basis = torch.eye(shape_of(module)[1], device=model.device, dtype=model.dtype)
    return (module(basis).float() - module(0 * basis[:1]).float()).T.cpu()


def _one_hot(index: int, length: int) -> Tensor:
    return torch.nn.functional.one_hot(torch.tensor(index), length).float()
