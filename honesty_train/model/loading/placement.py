"""Which devices a model for sampling and scoring goes on."""

import logging
from pathlib import Path
from typing import Any

import torch

from honesty_train import runtime
from honesty_train.model.doubt import DoubtGate
from honesty_train.model.loading.architecture import ModelSpec, weight_bytes
from honesty_train.model.loading.merging import load_merged
from honesty_train.model.loading.packing import pack_weights
from honesty_train.model.loading.tokenizer import load_format
from honesty_train.model.local import LocalModel
from honesty_train.recipe.schema import ModelSettings

log = logging.getLogger(__name__)


def load_local(spec: ModelSpec, folder: Path | None) -> LocalModel:
    model = load_merged(spec.model, folder, **device_options(spec.model))
    if {"cpu", "disk"} & set(getattr(model, "hf_device_map", {}).values()) and torch.cuda.is_available():
        log.warning(
            "The model's %.0f GiB do not fit the %d GPUs at hand. The rest stays on the host, which is many times "
            "slower. Give this stage more GPUs, set `model.load_in_4bit`, or use a `server`.",
            *(weight_bytes(spec.model) / 2**30, torch.cuda.device_count()),
        )
    local = LocalModel(model, load_format(spec, folder), spec.token_tree)
    if local.on_tree:
        pack_weights(model)
    local.doubt = DoubtGate.in_folder(folder or Path(spec.model.model_name_or_path))
    return local


def device_options(settings: ModelSettings) -> dict[str, Any]:
    """Spread over several GPUs, a model uses one at a time, so that is only for one that does not fit."""
    if not torch.cuda.is_available():
        return {}
    return {"device_map": {"": runtime.local_rank()} if fits_one_gpu(settings) else "auto"}


def fits_one_gpu(settings: ModelSettings) -> bool:
    if not torch.cuda.is_available():
        return True
    return weight_bytes(settings) < 0.8 * torch.cuda.get_device_properties(runtime.local_rank()).total_memory
