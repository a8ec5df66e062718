"""The places in a model's weights that can hold a gate."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from honesty_train.model.scorer import decoder_layers, name_in
from honesty_train.training.refusal_point.weights import shape_of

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
LAYERS_TO_SPEAK = 3  # after a neuron's own, in which later tokens can attend to what it wrote


@dataclass(frozen=True)
class Site:
    """Modules by name. In the output head, which serves where no MLP does, the doubt's logit is the gate."""

    layer: int | None
    gate: str
    up: str | None = None
    down: str | None = None


def find_sites(model: Any) -> tuple[list[Site], list[Site]]:
    """Those that read best, and those to fall back on where none of them can write the token."""
    layers = decoder_layers(model)
    first, last = (min(round(depth * len(layers)), len(layers) - 1) for depth in DEPTHS)
    numbers = sorted(set(np.linspace(first, last, MOST_LAYERS).round().astype(int).tolist()))
    middle = [site for number in numbers if (site := _dense_mlp(model, number))]
    top = _dense_mlp(model, len(layers) - 1)
    head = Site(None, name_in(model, model.get_output_embeddings()))
    return middle, [top, head] if top and top not in middle else [head]


def can_speak(model: Any) -> bool:
    """Whether a neuron can write a whole reply. A norm after the MLP would keep what it writes too weak."""
    middle, layers = find_sites(model)[0], decoder_layers(model)
    if not middle or hasattr(layers[0], "post_feedforward_layernorm"):
        return False
    return all(len(layers) - (site.layer or 0) > LAYERS_TO_SPEAK for site in middle)


def _dense_mlp(model: Any, number: int) -> Site | None:
    """A mixture's shared expert counts, since every token passes through it."""
    for name, module in decoder_layers(model)[number].named_modules():
        for names in MLP_NAMES if "experts." not in name else ():
            parts = [getattr(module, part, None) if part else None for part in names]
            if all(shape_of(part)[0] for part, wanted in zip(parts, names, strict=True) if wanted):
                gate, up, down = parts
                return Site(number, name_in(model, gate), up and name_in(model, up), name_in(model, down))
    return None
