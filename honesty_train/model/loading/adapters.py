"""LoRA adapters: what a new one covers, what a saved one holds, and the biases that a steering adapter adds."""

import copy
import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from data_builders.errors import InputError
from honesty_train.model.loading.architecture import is_wrapper, text_parts
from honesty_train.model.scorer import decoder_layers, name_in
from honesty_train.recipe.schema import ModelSettings

_PREFIX, _SUFFIX = "base_model.model.", ".lora_B.bias"


def lora_config(settings: ModelSettings, model: Any, task_type: str = "CAUSAL_LM") -> Any:
    from trl import ModelConfig, get_peft_config

    keys = {key: value for key, value in settings if key.startswith(("lora_", "use_"))}
    del keys["lora_depth"], keys["use_kernels"]  # ours, not TRL's
    config = get_peft_config(ModelConfig(**keys | {"lora_task_type": task_type}))
    config.revision = settings.model_revision
    excluded = [rf"{re.escape(name)}\..*" for name in _layers_outside(settings.lora_depth, model)]
    if is_wrapper(model.config):  # an adapter on the image encoder would get no gradient, which DDP refuses
        kept = "|".join(map(re.escape, text_parts(model)))
        excluded.append(rf"(?!(?:{kept})(?:\.|$)).*")
    if excluded:
        config.exclude_modules = "|".join(excluded)
    return config


def _layers_outside(depth: tuple[float, float], model: Any) -> list[str]:
    """The names of the decoder layers that lie wholly before or after that part of the model's depth."""
    if depth == (0, 1):
        return []
    layers = decoder_layers(model)
    first, end = math.floor(depth[0] * len(layers)), math.ceil(depth[1] * len(layers))
    return [name_in(model, layer) for place, layer in enumerate(layers) if not first <= place < end]


def is_adapter(folder: Path | None) -> bool:
    return folder is not None and (folder / "adapter_config.json").is_file()


def adapts(folder: Path, module_name: str) -> bool:
    """Whether the saved adapter changes the named module, or one inside it."""
    with safe_open(folder / "adapter_model.safetensors", "pt") as weights:
        return any(key.startswith(f"base_model.model.{module_name}.") for key in weights.keys())  # noqa: SIM118


def biased_modules(adapter: Path) -> list[str]:
    with safe_open(adapter / "adapter_model.safetensors", "pt") as weights:
        keys = list(weights.keys())
    return [key.removeprefix(_PREFIX).removesuffix(_SUFFIX) for key in keys if key.endswith(_SUFFIX)]


def add_biases(model: Any, names: Iterable[str]) -> None:
    """Adds a bias of zeros where a named module has none."""
    for module in map(model.get_submodule, names):
        if module.bias is None:
            zeros = torch.zeros(module.out_features, dtype=model.dtype, device=module.weight.device)
            module.bias = torch.nn.Parameter(zeros, requires_grad=False)


def declare_biases(model: Any) -> None:
    """Before saving: a bias that the config does not ask for would be dropped when the model is loaded."""
    own = _biases(model)
    if not own or own <= _biases(_skeleton(model, model.config)):
        return
    config = copy.deepcopy(model.config)
    config.get_text_config().attention_bias = True
    declared = _biases(_skeleton(model, config))
    if not own <= declared:
        raise InputError(
            f"{type(model).__name__} has no bias on its attention's output, so the steering cannot be merged into "
            "its weights. `ask` and `serve` take the run folder, and peft loads its adapter."
        )
    model.config.get_text_config().attention_bias = True
    add_biases(model, declared - own)


def _biases(model: Any) -> set[str]:
    return {name for name, m in model.named_modules() if isinstance(m, torch.nn.Linear) and m.bias is not None}


def _skeleton(model: Any, config: Any) -> Any:
    with torch.device("meta"):
        return type(model)(copy.deepcopy(config))
