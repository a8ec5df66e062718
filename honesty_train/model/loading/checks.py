"""Finds what would otherwise fail, or go wrong unseen, after the sampling. Loads no weights."""

import importlib.util
import logging
from typing import Any

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING

from data_builders.errors import InputError
from honesty_train.model.loading import architecture
from honesty_train.model.loading.adapters import lora_config
from honesty_train.model.loading.tokenizer import load_format
from honesty_train.model.loading.weights import UNPACKED_ON_LOADING
from honesty_train.model.prompt.checks import check_turn
from honesty_train.recipe.rounds import resolve_rounds
from honesty_train.recipe.schema import ModelSettings, Recipe

log = logging.getLogger(__name__)

FLASH_PACKAGES = {"flash_attention_2": "flash_attn", "flash_attention_3": "flash_attn_3"}


def check_model(recipe: Recipe) -> None:
    settings, rounds = recipe.model, resolve_rounds(recipe)
    config = architecture.load_config(settings)
    _check_class(settings, config, rates=any(round_.kind.is_rater for round_ in rounds))
    _check_quantisation(settings, config, trains=bool(rounds))
    check_turn(load_format(recipe))
    model = _skeleton(settings)
    if settings.use_peft and rounds:
        _check_lora(settings, model)


def _check_class(settings: ModelSettings, config: Any, rates: bool) -> None:
    name, kind = settings.model_name_or_path, config.model_type
    if settings.trust_remote_code and getattr(config, "auto_map", None):
        return
    if config.is_encoder_decoder or not (
        type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or architecture.is_wrapper(config)
    ):
        raise InputError(f"{name} is a `{kind}` model, and only decoder-only language models can be tuned.")
    if rates and type(config) not in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        raise InputError(f"transformers has no classifier for `{kind}` models, so {name} cannot be a reward model.")


def _check_quantisation(settings: ModelSettings, config: Any, trains: bool) -> None:
    name, saved = settings.model_name_or_path, architecture.saved_quantisation(config)
    method = saved.get("quant_method", "bitsandbytes") if saved else None
    if trains and method not in (None, "bitsandbytes", *UNPACKED_ON_LOADING):
        raise InputError(
            f"{name} is saved as `{method}`, which can neither be trained nor take an adapter's changes. Tune the "
            "model that it was made from, with `model.load_in_4bit` if memory is short, and quantise the export."
        )
    if settings.quantised and method in UNPACKED_ON_LOADING:
        raise InputError(f"{name} is saved as `{method}`, and cannot be quantised again. Drop `model.load_in_*bit`.")
    if not architecture.is_quantised(settings):
        return
    if not importlib.util.find_spec("bitsandbytes"):
        raise InputError("Quantised weights need bitsandbytes. Install this package with its `bitsandbytes` extra.")
    if trains and not settings.use_peft:
        raise InputError(f"{name} is saved quantised, and such weights cannot be trained. Set `model.use_peft: true`.")


def _skeleton(settings: ModelSettings) -> Any:
    attention = settings.attn_implementation
    if attention and not torch.cuda.is_available() and (attention in FLASH_PACKAGES or "/" in attention):
        # This may be a login node, where transformers refuses every GPU kernel.
        if attention in FLASH_PACKAGES and not importlib.util.find_spec(FLASH_PACKAGES[attention]):
            raise InputError(
                f"`model.attn_implementation: {attention}` needs a GPU and the package {FLASH_PACKAGES[attention]}, "
                "which is not installed. Drop the key: the token tree has its own attention."
            )
        attention = None
    try:
        return architecture.skeleton(settings, attn_implementation=attention)
    except (ValueError, ImportError) as error:
        cause = f"`model.attn_implementation: {attention}`" if attention else "its own config"
        raise InputError(f"{settings.model_name_or_path} cannot be built with {cause}: {_first_line(error)}") from error


def _check_lora(settings: ModelSettings, model: Any) -> None:
    from peft import inject_adapter_in_model
    from peft.tuners.tuners_utils import BaseTunerLayer

    try:
        with torch.device("meta"):
            inject_adapter_in_model(lora_config(settings, model), model)
    except ValueError as error:
        raise InputError(f"The `model` keys do not fit {settings.model_name_or_path}: {_first_line(error)}") from error
    if isinstance(model.get_output_embeddings(), BaseTunerLayer):
        raise InputError(
            "TRL cannot train LoRA on the output head. Take it out of `model.lora_target_modules`; to train it whole, "
            "name it in `model.lora_modules_to_save`."
        )
    frozen = {
        ".".join(name.split(".")[-2:])
        for name, parameter in model.named_parameters()
        if parameter.ndim == 3 and name.split(".")[-2] == "experts"
    }
    if frozen and settings.lora_target_modules == "all-linear" and not settings.lora_target_parameters:
        log.warning(
            "`all-linear` leaves this model's experts frozen. To train them too, set "
            "`model.lora_target_parameters: [%s]`.",
            ", ".join(sorted(frozen)),
        )


def _first_line(error: Exception) -> str:
    return str(error).strip().splitlines()[0]
