"""What a model is, from its config alone: its class, its text part, its precision and its size."""

from typing import Any, Protocol

import torch
from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
)

from data_builders.errors import InputError
from honesty_train.model.scorer import name_in
from honesty_train.recipe.schema import ModelSettings, PromptSettings


class ModelSpec(Protocol):
    """Which model to load, and how it is asked. A recipe is one."""

    @property
    def model(self) -> ModelSettings: ...
    @property
    def prompt(self) -> PromptSettings: ...
    @property
    def token_tree(self) -> bool: ...


def fast_dtype() -> torch.dtype:
    if torch.cuda.is_available():
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    # Without these instructions a CPU emulates bfloat16, many times slower than float32.
    return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32


def compute_dtype(settings: ModelSettings) -> torch.dtype:
    return fast_dtype() if settings.dtype == "auto" else getattr(torch, settings.dtype)


def hub_options(settings: ModelSettings) -> dict[str, Any]:
    return {"revision": settings.model_revision, "trust_remote_code": settings.trust_remote_code}


def load_config(settings: ModelSettings) -> Any:
    try:
        return AutoConfig.from_pretrained(settings.model_name_or_path, **hub_options(settings))
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot load the model {settings.model_name_or_path}: {error}") from error


def is_wrapper(config: Any) -> bool:
    """An image-text model around a language model."""
    return config.get_text_config() is not config and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


def auto_class(config: Any) -> Any:
    """A wrapper is loaded whole, so that it is saved as the class that it came as."""
    return AutoModelForImageTextToText if is_wrapper(config) else AutoModelForCausalLM


def skeleton(settings: ModelSettings, **options: Any) -> Any:
    """The model without its weights."""
    config = load_config(settings)
    with torch.device("meta"):
        return auto_class(config).from_config(config, trust_remote_code=settings.trust_remote_code, **options)


def text_parts(model: Any) -> list[str]:
    """The names of a wrapper's language model and head. Text passes through nothing else."""
    head = model.get_output_embeddings() or model.score  # a classifier's
    return [name_in(model, model.get_decoder()), name_in(model, head)]


def saved_quantisation(config: Any) -> dict[str, Any]:
    """How the checkpoint itself is quantised, whatever the recipe says."""
    return getattr(config, "quantization_config", None) or {}


def quantised_bits(settings: ModelSettings) -> int | None:
    """Of the weights in memory, where bitsandbytes holds them: by the recipe's keys, or as they were saved."""
    saved = saved_quantisation(load_config(settings))
    if saved.get("load_in_4bit") or saved.get("load_in_8bit"):
        return 4 if saved.get("load_in_4bit") else 8
    if settings.quantised:
        return 4 if settings.load_in_4bit else 8
    return None


def is_quantised(settings: ModelSettings) -> bool:
    return quantised_bits(settings) is not None


def parameter_count(settings: ModelSettings) -> int:
    return sum(parameter.numel() for parameter in skeleton(settings).parameters())


def weight_bytes(settings: ModelSettings) -> float:
    bits = quantised_bits(settings)
    return parameter_count(settings) * (bits / 8 + 0.1 if bits else compute_dtype(settings).itemsize)
