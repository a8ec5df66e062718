"""The models that a trainer starts from: the policy, its adapter and any reference."""

from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from transformers import set_seed

from data_builders.trainers import TrainerKind
from honesty_train.model.loading import compute_dtype, is_adapter, is_quantised, load_weights, lora_config
from honesty_train.model.loading.architecture import is_wrapper, text_parts
from honesty_train.recipe.schema import ModelSettings
from honesty_train.training.sharding import launched_sharding


def trainer_models(settings: ModelSettings, kind: TrainerKind, start: Path | None, arguments: Any) -> dict[str, Any]:
    """As a trainer's keywords. A LoRA run keeps one adapter through all its rounds, so there is never a stack."""
    dtype = _weights_dtype(settings, arguments)
    options: dict[str, Any] = {"device_map": {"": arguments.device}} if is_quantised(settings) else {}
    set_seed(arguments.seed)  # a classifier's head is drawn as it loads
    model = load_weights(settings, start, dtype, wrapped_next=True, classifier=kind.is_rater, **options)
    if is_adapter(start):
        upcast = launched_sharding() != "zero3"  # as TRL makes a new adapter: ZeRO-3 cannot gather mixed precisions
        # Unless told, peft reads the adapter onto the first GPU, on every rank.
        adapted = PeftModel.from_pretrained(
            model, start, is_trainable=True, autocast_adapter_dtype=upcast, torch_device="cpu"
        )
        return {"model": adapted}
    if settings.use_peft:
        return {
            "model": model,
            "peft_config": lora_config(settings, model, "SEQ_CLS" if kind.is_rater else "CAUSAL_LM"),
        }
    if is_wrapper(model.config):
        _freeze_all_but_text(model)
    if kind.has_reference and not arguments.precompute_ref_log_probs:
        return {"model": model, "ref_model": load_weights(settings, start, dtype)}
    return {"model": model}


def _weights_dtype(settings: ModelSettings, arguments: Any) -> torch.dtype:
    """Small updates vanish in 16-bit weights, and the gradient scaler refuses float16 ones."""
    if settings.use_peft or arguments.deepspeed_plugin:  # DeepSpeed keeps a 32-bit copy of its own
        return compute_dtype(settings)
    return torch.float32 if settings.dtype in ("auto", "float16") else compute_dtype(settings)


def _freeze_all_but_text(model: Any) -> None:
    """The image encoder would get no gradient, which DDP refuses."""
    model.requires_grad_(False)
    for name in text_parts(model):
        model.get_submodule(name).requires_grad_(True)
