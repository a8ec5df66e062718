"""Adding a direction to rows of the output head, in an adapter or in whole weights."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from data_builders.files import read_json, write_json
from honesty_train.model.loading import load_weights, untie_head
from honesty_train.model.loading.architecture import name_in
from honesty_train.recipe.schema import Recipe


@dataclass(frozen=True)
class Shift:
    tokens: list[int]
    direction: torch.Tensor  # added to each token's row of the output head


def fold_into_adapter(shift: Shift, folder: Path, model: Any) -> None:
    """As a rank-one LoRA on the output head."""
    head = model.get_output_embeddings()
    name = name_in(model, head)
    config, weights = read_json(folder / "adapter_config.json"), load_file(folder / "adapter_model.safetensors")
    rank = config["r"]
    down, up = torch.zeros(rank, head.in_features), torch.zeros(head.out_features, rank)
    down[0] = shift.direction
    up[shift.tokens, 0] = (math.sqrt(rank) if config["use_rslora"] else rank) / config["lora_alpha"]
    weights |= {f"base_model.model.{name}.lora_A.weight": down, f"base_model.model.{name}.lora_B.weight": up}
    targets = config["target_modules"]
    config["target_modules"] = f"(?:{targets})|{name}" if isinstance(targets, str) else [*targets, name]
    unmapped = {key: tensor.clone() for key, tensor in weights.items()}  # they are read from the file that is replaced
    save_file(unmapped, folder / "adapter_model.safetensors", {"format": "pt"})
    write_json(folder / "adapter_config.json", config)


def fold_into_weights(shift: Shift, recipe: Recipe, source: Path, folder: Path) -> None:
    model = load_weights(recipe.model, source, "auto", quantise=False)
    untie_head(model)
    weight = model.get_output_embeddings().weight.data
    weight[shift.tokens] = (weight[shift.tokens].float() + shift.direction).to(weight.dtype)
    for old in folder.glob("model*.safetensors*"):
        old.unlink()
    model.save_pretrained(folder)
