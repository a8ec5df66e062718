"""Which adapters a server can load beside the base model, so that no merged copy need be written."""

import logging
from pathlib import Path

from safetensors import safe_open

from data_builders.files import read_json
from honesty_train.recipe.schema import ModelSettings

log = logging.getLogger(__name__)

_LORA_FACTORS = (".lora_A.weight", ".lora_B.weight")


def can_be_loaded(settings: ModelSettings, adapter: Path, base: Path) -> bool:
    reason = _why_merged(settings, adapter, base)
    if reason:
        log.info("The adapter in %s is merged for the server: %s.", adapter, reason)
    return reason is None


def _why_merged(settings: ModelSettings, adapter: Path, base: Path) -> str | None:
    """None for plain LoRA on a text model's layers. Servers refuse the rest, or load a part of it without a word."""
    if settings.quantised:
        return "it was trained on weights that were quantised on loading"
    if "text_config" in read_json(base / "config.json"):
        return "the base model is an image-text model"
    if read_json(adapter / "adapter_config.json").get("target_parameters"):
        return "it changes the experts"
    with safe_open(adapter / "adapter_model.safetensors", "np") as weights:
        names = weights.keys()
    for name in names:
        if not name.endswith(_LORA_FACTORS) or ".lm_head." in name:
            return f"it holds `{name}`, which is not plain LoRA on a layer"
    return None
