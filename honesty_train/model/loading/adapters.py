"""LoRA adapters: what a new one covers, and what a saved one holds."""

import re
from pathlib import Path
from typing import Any

from safetensors import safe_open

from honesty_train.model.loading.architecture import is_wrapper, text_parts
from honesty_train.recipe.schema import ModelSettings


def lora_config(settings: ModelSettings, model: Any, task_type: str = "CAUSAL_LM") -> Any:
    from trl import ModelConfig, get_peft_config

    keys = {key: value for key, value in settings if key.startswith(("lora_", "use_"))}
    config = get_peft_config(ModelConfig(**keys | {"lora_task_type": task_type}))
    config.revision = settings.model_revision
    if is_wrapper(model.config):  # an adapter on the image encoder would get no gradient, which DDP refuses
        kept = "|".join(map(re.escape, text_parts(model)))
        config.exclude_modules = rf"(?!(?:{kept})(?:\.|$)).*"
    return config


def is_adapter(folder: Path | None) -> bool:
    return folder is not None and (folder / "adapter_config.json").is_file()


def adapts(folder: Path, module_name: str) -> bool:
    """Whether the saved adapter changes the named module, or one inside it."""
    with safe_open(folder / "adapter_model.safetensors", "pt") as weights:
        return any(key.startswith(f"base_model.model.{module_name}.") for key in weights.keys())  # noqa: SIM118
