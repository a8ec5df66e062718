"""How the launcher divides the model between ranks, and what cannot work that way."""

import os
from typing import Literal

import torch
from accelerate.utils import DeepSpeedPlugin, parse_flag_from_env

from data_builders.errors import InputError
from honesty_train.model.loading import is_quantised
from honesty_train.recipe.schema import ModelSettings

Sharding = Literal["none", "zero2", "zero3", "fsdp"]  # ZeRO-1 counts as ZeRO-2: both keep the weights whole


def launched_sharding() -> Sharding:
    if parse_flag_from_env("ACCELERATE_USE_DEEPSPEED"):
        return "zero3" if DeepSpeedPlugin().zero_stage == 3 else "zero2"
    return "fsdp" if parse_flag_from_env("ACCELERATE_USE_FSDP") else "none"


def check_quantisation(settings: ModelSettings, sharding: Sharding) -> None:
    if sharding not in ("zero3", "fsdp") or not (settings.quantised or is_quantised(settings)):
        return
    flag = f"--model.load_in_{4 if settings.load_in_4bit else 8}bit=false"
    raise InputError(
        f"Quantised weights cannot be divided between ranks by {'FSDP' if sharding == 'fsdp' else 'ZeRO-3'}. "
        "Use configs/ddp.yaml or configs/zero2.yaml, which keep a quantised copy on each GPU; or keep this launcher "
        f"and train LoRA on 16-bit weights, with {flag if settings.quantised else 'the unquantised checkpoint'}."
    )


def check_launch(settings: ModelSettings) -> None:
    """Each of these would otherwise show only after the training, or never."""
    sharding = launched_sharding()
    check_quantisation(settings, sharding)
    if sharding == "zero3" and not DeepSpeedPlugin().zero3_save_16bit_model and not settings.use_peft:
        raise InputError(
            "ZeRO-3 would save no weights. Set `zero3_save_16bit_model: true`, as configs/zero3.yaml does."
        )
    if sharding == "fsdp" and os.environ.get("FSDP_STATE_DICT_TYPE") != "FULL_STATE_DICT":
        raise InputError(
            "FSDP would save no model. Set `fsdp_state_dict_type: FULL_STATE_DICT`, as configs/fsdp2.yaml does."
        )
    if sharding == "fsdp" and not torch.cuda.is_available():
        raise InputError(
            "FSDP needs GPUs, and would run here as plain DDP. Use configs/ddp.yaml or configs/zero3.yaml."
        )
