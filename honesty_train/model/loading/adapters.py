"""LoRA adapters: what a new one covers, and what a saved one holds."""

import math
import re
from pathlib import Path
from typing import Any

from safetensors import safe_open

from honesty_train.model.layers import decoder_layers
from honesty_train.model.loading.architecture import is_wrapper, name_in, text_parts
from honesty_train.recipe.schema import ModelSettings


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
