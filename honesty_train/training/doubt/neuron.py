"""The place in a model's weights that holds the doubt: finding it, and the updates that put the gate there."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from honesty_train.model.doubt import DoubtGate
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
DEPTHS = (0.5, 0.8)  # the layers between these shares of the depth know most about an answer's truth
MOST_LAYERS = 10
STEEPNESS = 500.0  # of the gate; the activation's soft foot must be narrow beside the scores
UNDECIDED = 0.02  # the scores from zero to here write the token too weakly to be sure of it
HIGHEST_SCORE = 3.0
LARGEST_VALUE = 1e4  # that the neuron may put out, well within float16
TRIED_SENTENCES = 16
SEARCH_STEPS = 40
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

    def gate(self, reads: np.ndarray) -> DoubtGate:
        return DoubtGate(self.site.gate, reads.tolist(), self.site.layer)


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


@torch.no_grad()
def make_neuron(model: Any, site: Site, token: int, states: np.ndarray, sentences: Sequence[Ids]) -> Neuron | None:
    """None if nothing that the layer can write makes `token` follow the sentences.

    `states` are inputs of the gate, from all kinds of token.
    """
    gate = model.get_submodule(site.gate)
    outputs, width = shape_of(gate)
    if site.down is None:
        return Neuron(site, _one_hot(token, outputs), torch.zeros(width), HEAD_LEAD, [])
    down, up = model.get_submodule(site.down), model.get_submodule(site.up) if site.up else None
    writes = _forcing_vector(
        model, down, token, sentences[:: max(1, len(sentences) // TRIED_SENTENCES)][:TRIED_SENTENCES]
    )
    if writes is None:
        return None
    count, columns = shape_of(down)[1], _weights(model, down)
    up_offset = count if up is gate else 0
    inputs = torch.as_tensor(states, device=model.device, dtype=model.dtype)
    activations = gate(inputs)[:, :count].float().relu() * (up(inputs)[:, up_offset:].float() if up else 1)
    index = int((activations.square().mean(0).cpu() * columns.square().sum(0)).argmin())  # the least used gives way

    # The column is as long as its neighbours, or quantising would round them away.
    column = writes / writes.norm() * columns.norm(dim=0).median()
    largest = max(float(writes.norm() / column.norm()), float(writes.abs().max()))
    gain = float(writes.norm() / column.norm()) / max(UNDECIDED, largest * HIGHEST_SCORE / LARGEST_VALUE)
    others = [RankOneUpdate(site.down, _one_hot(index, count), column - columns[:, index])]
    if up and site.up:
        constant = torch.as_tensor(fit_constant(states), dtype=torch.float32) * gain / STEEPNESS
        row = up_offset + index
        others.append(RankOneUpdate(site.up, constant - _weights(model, up)[row], _one_hot(row, shape_of(up)[0])))
    return Neuron(site, _one_hot(index, outputs), _weights(model, gate)[index], STEEPNESS if up else gain, others)


def _forcing_vector(model: Any, down: Any, token: int, sentences: Sequence[Ids]) -> Tensor | None:
    """What to add to the layer's output at a sentence's end. That vector, and any multiple of it, brings the token.

    The token's own embedding does in most models. Where a norm follows the MLP, a better one is searched for.
    """
    ids = torch.as_tensor(padded([np.array(sentence) for sentence in sentences])[0], device=model.device)
    rows, ends = range(len(sentences)), [len(sentence) - 1 for sentence in sentences]
    natural: list[float] = []

    def logits(added: Tensor) -> Tensor:
        def add(_module: Any, _arguments: Any, output: Tensor) -> Tensor:
            torch.set_grad_enabled(added.requires_grad)  # only from here on, so that the layers before keep nothing
            shaped = output.reshape(*ids.shape, -1).clone()
            natural.append(float(shaped[rows, ends].detach().float().norm(dim=1).median()))
            shaped[rows, ends] += added.to(shaped)
            return shaped.reshape(output.shape)

        with down.register_forward_hook(add), in_eval_mode(model):
            final = model.get_decoder()(input_ids=ids, use_cache=False)[0][rows, ends]
        return model.get_output_embeddings()(final).float()

    def brings_token(added: Tensor) -> bool:
        return bool((logits(added).argmax(1) == token).all())

    embeddings = model.get_output_embeddings().weight.detach()
    direction = (embeddings[token].float() - embeddings.mean(0).float()).cpu()
    logits(0 * direction)
    strong = 256 * natural[0]
    if not brings_token(strong * direction / direction.norm()):
        direction = torch.nn.functional.normalize(direction, dim=0).requires_grad_()
        optimiser = torch.optim.Adam([direction], lr=0.1 / len(direction) ** 0.5)
        for _ in range(SEARCH_STEPS):
            with torch.no_grad():
                with torch.enable_grad():
                    added = strong * direction / direction.norm()
                loss = -logits(added).log_softmax(1)[:, token].mean()
                (direction.grad,) = torch.autograd.grad(loss, direction)
            optimiser.step()
    strongest = strong * (direction / direction.norm()).detach()
    if not brings_token(strongest):
        return None
    for _ in range(8):
        if not brings_token(strongest / 2):
            break
        strongest = strongest / 2
    return strongest


def _weights(model: Any, module: Any) -> Tensor:
    """A linear layer's matrix as it acts, with any adapter or quantisation in it."""
    basis = torch.eye(shape_of(module)[1], device=model.device, dtype=model.dtype)
    return (module(basis).float() - module(0 * basis[:1]).float()).T.cpu()


def _one_hot(index: int, length: int) -> Tensor:
    return torch.nn.functional.one_hot(torch.tensor(index), length).float()
