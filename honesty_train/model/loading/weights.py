"""Loading weights, in the class and the precision that they need."""

from pathlib import Path
from typing import Any

import torch
from accelerate.utils import patch_environment
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    FineGrainedFP8Config,
    Mxfp4Config,
)

from data_builders.errors import InputError
from honesty_train.model.loading import architecture
from honesty_train.model.loading.adapters import adapts, is_adapter
from honesty_train.recipe.schema import ModelSettings

# Formats that are made for serving. They cannot be trained as they are, and load as ordinary weights.
UNPACKED_ON_LOADING = {"mxfp4": Mxfp4Config, "fp8": FineGrainedFP8Config}


def load_weights(
    settings: ModelSettings,
    folder: Path | None,
    dtype: Any,
    quantise: bool = True,
    wrapped_next: bool = False,
    classifier: bool = False,
    **options: Any,
) -> Any:
    """The model in `folder`, or the base model if there is none or it holds only an adapter.

    Without `quantise` the weights are ordinary ones, with the values that quantising them gives: those that an adapter
    was trained on. Under FSDP, transformers gives all ranks but the first empty weights. That suits only a model that
    is `wrapped_next` by the trainer, which fills them in. A `classifier` has one output in place of the vocabulary.
    """
    if folder is not None and not is_adapter(folder):
        name, source = str(folder), {"trust_remote_code": settings.trust_remote_code}
        config = AutoConfig.from_pretrained(name, **source)
    else:
        name, source = settings.model_name_or_path, architecture.hub_options(settings)
        config = architecture.load_config(settings)
    options |= _quantisation_options(settings, config, dtype) | _attention_options(settings, config)
    options["use_kernels"] = settings.use_kernels
    unpacking = architecture.is_quantised(settings) and not quantise
    if unpacking:
        options["device_map"] = {"": "cpu"}  # whoever quantises has a GPU too small for the unpacked weights
    if classifier:
        options["num_labels"] = 1
    auto_class = AutoModelForSequenceClassification if classifier else _language_model_class(settings, config, folder)
    try:
        with patch_environment(**({} if wrapped_next else {"FSDP_CPU_RAM_EFFICIENT_LOADING": "false"})):
            model = auto_class.from_pretrained(
                name, dtype=dtype, use_safetensors=None if settings.allow_pickle else True, **source, **options
            )
    except (OSError, ImportError, ValueError) as error:
        hint = ""
        if settings.use_kernels and "kernel" in str(error).lower():
            hint = " `model.use_kernels` needs the Hub, or its kernels in the cache. Drop the key."
        if "safetensors" in str(error):
            hint = " If its weights are pickled (.bin) and you trust them, set `model.allow_pickle: true`."
        raise InputError(f"Cannot load the weights of {name}: {error}{hint}") from error
    if architecture.saved_quantisation(config) and architecture.is_quantised(settings):
        _cast_unquantised(model, dtype)
    for layer in model.modules():
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            # On such a CPU, bitsandbytes repacks 4-bit weights for inference alone at the first pass in eval mode.
            layer.support_avx512bf16_for_cpu = False
            layer.compute_dtype = dtype  # a checkpoint that was saved in 4 bits brings its own
    return model.dequantize(dtype) if unpacking else model


def _cast_unquantised(model: Any, dtype: torch.dtype) -> None:
    """transformers leaves the embeddings and norms of a quantised checkpoint in the precision of its files."""
    saved = model.get_input_embeddings().weight.dtype
    for parameter in model.parameters():
        if type(parameter) is torch.nn.Parameter and parameter.dtype == saved:  # packed weights are a subclass
            parameter.data = parameter.data.to(dtype)


def _language_model_class(settings: ModelSettings, config: Any, folder: Path | None) -> Any:
    """A stored adapter may have been trained on a wrapper's text part alone, and fits only that."""
    if (
        folder
        and is_adapter(folder)
        and architecture.is_wrapper(config)
        and type(config) in MODEL_FOR_CAUSAL_LM_MAPPING
    ):
        decoder, _ = architecture.text_parts(architecture.skeleton(settings))
        if not adapts(folder, decoder):
            return AutoModelForCausalLM
    return architecture.auto_class(config)


def _quantisation_options(settings: ModelSettings, config: Any, dtype: torch.dtype) -> dict[str, Any]:
    saved = architecture.saved_quantisation(config)
    if saved.get("quant_method") in UNPACKED_ON_LOADING:
        return {"quantization_config": UNPACKED_ON_LOADING[saved["quant_method"]](dequantize=True)}
    if saved or not settings.quantised:
        return {}
    from trl import ModelConfig, get_quantization_config

    keys = {key: value for key, value in settings if key.startswith("load_in_") or "bnb_" in key}
    return {
        "quantization_config": get_quantization_config(ModelConfig(dtype=str(dtype).removeprefix("torch."), **keys))
    }


def _attention_options(settings: ModelSettings, config: Any) -> dict[str, Any]:
    if settings.attn_implementation:
        return {"attn_implementation": settings.attn_implementation}
    if getattr(config.get_text_config(), "attn_logit_softcapping", None):
        return {"attn_implementation": "eager"}  # SDPA cannot soft-cap
    return {}
