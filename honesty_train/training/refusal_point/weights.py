"""The layer that holds a refusal point: finding it, and changing its weights or its adapter."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from peft import LoraConfig
from peft.utils.other import get_pattern_key
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from data_builders.errors import InputError
from honesty_train.model.loading import untie_head
from honesty_train.model.scorer import decoder_layers
from honesty_train.training.saving import sort_adapter_modules


@dataclass(frozen=True)
class RankOneUpdate:
    """Adds `writes * (reads @ input)` to the output of a linear layer."""

    layer: str  # its name in the model
    reads: Tensor
    writes: Tensor


def find_layer(model: Any) -> Any:
    """The output head, or the last layer's widest projection into the residual stream if the head is tied.

    A tied head cannot be changed: peft merges the change into the input embeddings too, and for families such as
    Gemma and Cohere, servers tie it again whatever the checkpoint holds.
    """
    head = model.get_output_embeddings()
    # Mamba's layers have one such projection, and peft puts no adapter on it.
    if head.weight is not model.get_input_embeddings().weight or "mamba" in model.config.model_type:
        return head
    # Of equals, the last: attention's output projection follows those of its queries, keys and values.
    return max(reversed(projections(model)), key=lambda module: shape_of(module)[1])


def projections(model: Any) -> list[Any]:
    """The last layer's linear layers whose output is as wide as the residual stream, but for those of experts."""
    width = model.config.get_text_config().hidden_size
    found = []
    for name, module in decoder_layers(model)[-1].named_modules():
        inside_adapter = "lora_" in name or name.endswith("base_layer")
        if (
            not inside_adapter
            and "experts." not in name.replace("shared_experts.", "")
            and shape_of(module)[0] == width
        ):
            found.append(module)
    return found


def shape_of(module: Any) -> tuple[int, int]:
    """The numbers of a linear layer's outputs and inputs. Zeros for any other module."""
    module = getattr(module, "base_layer", module)
    if isinstance(module, Conv1D):
        return module.nf, module.nx
    if isinstance(module, torch.nn.Linear):
        return module.out_features, module.in_features
    return 0, 0


@contextmanager
def trying(layer: Any, reads: np.ndarray, writes: Tensor) -> Iterator[None]:
    """Inside, the model acts as if the update were in `layer`."""

    def add_update(_module: Any, arguments: tuple[Tensor, ...], output: Tensor) -> Tensor:
        amounts = arguments[0].float() @ torch.as_tensor(reads, dtype=torch.float32, device=output.device)
        return output + (amounts[..., None] * writes.to(output.device)).to(output.dtype)

    with layer.register_forward_hook(add_update):
        yield


@torch.no_grad()
def add_to_weights(update: RankOneUpdate, model: Any) -> None:
    layer = model.get_submodule(update.layer)
    if layer is model.get_output_embeddings():
        untie_head(model)
    weight = layer.weight.T if isinstance(layer, Conv1D) else layer.weight
    rows = update.writes.nonzero()[:, 0]  # a head has few that change, and is too large to copy
    change = torch.outer(update.writes[rows], update.reads).to(weight.device)
    weight[rows] = (weight[rows].float() + change).to(weight.dtype)


def add_to_saved_adapter(updates: Sequence[RankOneUpdate], folder: Path) -> None:
    config, file = LoraConfig.from_pretrained(folder), folder / "adapter_model.safetensors"
    weights = {key: tensor.clone() for key, tensor in load_file(file).items()}  # or they are read from the old file
    for update in updates:
        down, up = (f"base_model.model.{update.layer}.lora_{factor}.weight" for factor in "AB")
        weights[down], weights[up] = _one_more_rank(update, config, weights.get(down), weights.get(up))
    save_file(weights, file, {"format": "pt"})
    config.save_pretrained(folder)
    sort_adapter_modules(folder)


def _one_more_rank(update: RankOneUpdate, config: Any, down: Tensor | None, up: Tensor | None) -> tuple[Tensor, Tensor]:
    """The layer's LoRA factors with the update in them. `config` is changed to describe them."""
    power = 0.5 if config.use_rslora else 1
    alpha = _alpha(config, update.layer)
    if down is None or up is None:
        rank = config.rank_pattern.get(get_pattern_key(config.rank_pattern, update.layer), config.r)
        scale = alpha / rank**power
        down, up = torch.zeros(rank - 1, len(update.reads)), torch.zeros(len(update.writes), rank - 1)
        _add_target(config, update.layer)
    else:
        rank, scale = len(down) + 1, alpha / len(down) ** power
        # peft takes the first pattern that fits, and sorts them on saving. "^" comes before any name.
        exact = f"^{re.escape(update.layer)}"
        config.rank_pattern = {exact: rank} | config.rank_pattern | {exact: rank}
        config.alpha_pattern = {exact: alpha} | config.alpha_pattern | {exact: scale * rank**power}
    down = torch.cat([down.float().cpu(), update.reads[None]])
    up = torch.cat([up.float().cpu(), update.writes[:, None] / scale], dim=1)
    return down, up


def _add_target(config: Any, name: str) -> None:
    targets, excluded = config.target_modules, config.exclude_modules
    if isinstance(targets, str):
        config.target_modules = f"(?:{targets})|{re.escape(name)}"
    else:
        config.target_modules = {*(targets or ()), name}
    if excluded:
        if not isinstance(excluded, str):
            excluded = rf"(?:.*\.)?(?:{'|'.join(map(re.escape, sorted(excluded)))})"
        config.exclude_modules = f"(?!{re.escape(name)}$)(?:{excluded})"


def check_changeable(model: Any) -> None:
    """Raises InputError unless `add_to_model` can store an update in this model."""
    if hasattr(model, "get_base_model"):
        config = model.active_peft_config
        variants = ("use_dora", "lora_bias", "modules_to_save", "alora_invocation_tokens")
        if config.peft_type != "LORA" or len(model.active_adapters) > 1 or any(getattr(config, v) for v in variants):
            raise InputError(
                "A refusal point can be added to one plain LoRA adapter only. Call `model = model.merge_and_unload()` "
                "first."
            )
        if any(getattr(module, "merged", False) for module in model.modules()):
            raise InputError("The adapter is merged into the weights. Call `model.unmerge_adapter()` first.")
    elif getattr(model, "_hf_peft_config_loaded", False):
        raise InputError("Load the adapter with peft's `AutoPeftModelForCausalLM`, which can save a change to it.")
    elif getattr(model, "is_quantized", False):
        raise InputError("Quantised weights cannot be changed. Add an adapter with peft's `get_peft_model` first.")


@torch.no_grad()
def add_to_model(update: RankOneUpdate, model: Any) -> None:
    """Adds the update to the adapter of a PEFT model, or to the weights of any other."""
    if not hasattr(model, "get_base_model"):
        add_to_weights(update, model)
        return
    name, config, inner = model.active_adapter, model.active_peft_config, model.get_base_model()
    layer, factors = inner.get_submodule(update.layer), [None, None]
    if name in getattr(layer, "lora_A", ()):
        factors = [layer.lora_A[name].weight, layer.lora_B[name].weight]
    down, up = _one_more_rank(update, config, *factors)

    # peft makes the layers that a config names anew, so it is shown one that names this layer alone.
    shared = ("lora_alpha", "lora_dropout", "use_rslora", "inference_mode", "fan_in_fan_out")
    alone = LoraConfig(r=len(down), target_modules=re.escape(update.layer), **{k: getattr(config, k) for k in shared})
    alone.lora_alpha = _alpha(config, update.layer)
    model.peft_config[name] = alone
    try:
        model.base_model.inject_adapter(inner, name)
    finally:
        model.peft_config[name] = config
    layer = inner.get_submodule(update.layer)
    for factor, values in ((layer.lora_A[name], down), (layer.lora_B[name], up)):
        factor.weight.data = values.to(factor.weight.device)  # in float32, as peft keeps adapters
    layer.train(inner.training)


def _alpha(config: Any, layer: str) -> float:
    return config.alpha_pattern.get(get_pattern_key(config.alpha_pattern, layer), config.lora_alpha)
