"""Loading weights and tokenizers: the device, a dtype that is fast on it, quantisation and adapters."""

import contextlib
import importlib.util
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import patch_environment
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    BitsAndBytesConfig,
    GenerationConfig,
)

from data_builders.errors import InputError
from honesty_train import runtime
from honesty_train.model.local import LocalModel
from honesty_train.model.prompt import PromptFormat
from honesty_train.recipe.schema import ModelSettings, Recipe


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


def load_format(recipe: Recipe) -> PromptFormat:
    """Always from the base model's tokenizer, so that the recipe's defaults are written into the template once."""
    name, options = recipe.model.model_name_or_path, hub_options(recipe.model)
    declared = [getattr(load_config(recipe.model).get_text_config(), "eos_token_id", None)]
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, **options)
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot load the tokenizer of {name}: {error}") from error
    with contextlib.suppress(OSError):  # a model need not have a generation config
        declared.append(GenerationConfig.from_pretrained(name, revision=options["revision"]).eos_token_id)
    eos_ids = [token for ids in declared for token in (ids if isinstance(ids, list) else [ids]) if token is not None]
    return PromptFormat(tokenizer, recipe.prompt, eos_ids, lora=recipe.model.use_peft)


def check_model(recipe: Recipe) -> None:
    """Finds what would otherwise fail at the first training, after the sampling. Loads no weights."""
    settings = recipe.model
    load_format(recipe)
    if settings.quantised and not importlib.util.find_spec("bitsandbytes"):
        raise InputError("Quantised weights need bitsandbytes. Install this package with its `bitsandbytes` extra.")
    try:
        model = _skeleton(settings)
        if settings.use_peft:
            from peft import inject_adapter_in_model

            with torch.device("meta"):
                inject_adapter_in_model(lora_config(settings), model)
    except ValueError as error:
        raise InputError(
            f"The `model` keys do not fit {settings.model_name_or_path}: {str(error).splitlines()[0]}"
        ) from error


def lora_config(settings: ModelSettings) -> Any:
    from trl import ModelConfig, get_peft_config

    keys = {key: value for key, value in settings if key.startswith(("lora_", "use_"))}
    config = get_peft_config(ModelConfig(**keys))
    config.revision = settings.model_revision
    return config


def is_adapter(folder: Path | None) -> bool:
    return folder is not None and (folder / "adapter_config.json").is_file()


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

    Under FSDP, transformers gives all ranks but the first empty weights. That suits only a model that is
    `wrapped_next` by the trainer, which fills them in. A `classifier` has one output in place of the vocabulary.
    """
    own_weights = folder is not None and not is_adapter(folder)
    source = {"trust_remote_code": settings.trust_remote_code} if own_weights else hub_options(settings)
    if quantise and settings.quantised:
        options["quantization_config"] = _quantisation(settings, dtype)
    if settings.attn_implementation:
        options["attn_implementation"] = settings.attn_implementation
    elif getattr(load_config(settings).get_text_config(), "attn_logit_softcapping", None):
        options["attn_implementation"] = "eager"  # SDPA cannot soft-cap
    auto_class = AutoModelForSequenceClassification if classifier else AutoModelForCausalLM
    options |= {"num_labels": 1} if classifier else {}
    name = str(folder) if own_weights else settings.model_name_or_path
    try:
        with patch_environment(**({} if wrapped_next else {"FSDP_CPU_RAM_EFFICIENT_LOADING": "false"})):
            model = auto_class.from_pretrained(
                name, dtype=dtype, use_safetensors=None if settings.allow_pickle else True, **source, **options
            )
    except OSError as error:
        hint = " If its weights are pickled (.bin) and you trust them, set `model.allow_pickle: true`."
        raise InputError(f"Cannot load the weights of {name}: {error}{hint * ('safetensors' in str(error))}") from error
    for layer in model.modules():
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            # On such a CPU, bitsandbytes repacks 4-bit weights for inference alone at the first pass in eval mode.
            layer.support_avx512bf16_for_cpu = False
    return model


def load_merged(settings: ModelSettings, folder: Path | None, quantise: bool = True, **options: Any) -> Any:
    """For inference. An adapter is merged in, except into quantised weights, where that would erase it."""
    model = load_weights(settings, folder, compute_dtype(settings), quantise, **options)
    if not is_adapter(folder):
        return model
    from peft import PeftConfig, PeftModel

    head = model.get_output_embeddings()
    if any(
        module is head
        for name, module in model.named_children()
        if name in PeftConfig.from_pretrained(folder).target_modules
    ):
        untie_head(model)
    adapted = PeftModel.from_pretrained(model, folder)
    return adapted.get_base_model() if quantise and settings.quantised else adapted.merge_and_unload()


def untie_head(model: Any) -> None:
    """Before a change to the output head that must not reach the input embeddings."""
    head = model.get_output_embeddings()
    head.weight = torch.nn.Parameter(head.weight.detach().clone())
    model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    model.all_tied_weights_keys = {}


def load_local(recipe: Recipe, folder: Path | None) -> LocalModel:
    """A lone process spreads the model over every GPU that it sees; a rank keeps to its own."""
    options: dict[str, Any] = {}
    if torch.cuda.is_available():
        options["device_map"] = "auto"
        if runtime.world_size() > 1 and fits_one_gpu(recipe.model):
            options["device_map"] = {"": runtime.local_rank()}
    return LocalModel(load_merged(recipe.model, folder, **options), load_format(recipe), recipe.token_tree)


def parameter_count(settings: ModelSettings) -> int:
    return sum(parameter.numel() for parameter in _skeleton(settings).parameters())


def weight_bytes(settings: ModelSettings) -> float:
    size = 0.6 if settings.load_in_4bit else 1.1 if settings.load_in_8bit else compute_dtype(settings).itemsize
    return parameter_count(settings) * size


def fits_one_gpu(settings: ModelSettings) -> bool:
    if not torch.cuda.is_available():
        return True
    return weight_bytes(settings) < 0.8 * torch.cuda.get_device_properties(runtime.local_rank()).total_memory


def _skeleton(settings: ModelSettings) -> Any:
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(load_config(settings), trust_remote_code=settings.trust_remote_code)


def _quantisation(settings: ModelSettings, dtype: torch.dtype) -> Any:
    if settings.load_in_8bit:
        return BitsAndBytesConfig(load_in_8bit=True)
    return BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_compute_dtype=dtype,
        bnb_4bit_quant_type=settings.bnb_4bit_quant_type,
        bnb_4bit_use_double_quant=settings.use_bnb_nested_quant,
        bnb_4bit_quant_storage=settings.bnb_4bit_quant_storage,
    )
