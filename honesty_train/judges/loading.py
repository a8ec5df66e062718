"""Load a judging model: safetensors only, no remote code, on the GPU if there is one."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from data_builders.errors import InputError


def load_judge(name: str, auto_class: str) -> tuple[Any, Any]:
    """The model, as the named `transformers` class, and its tokenizer."""
    import torch
    import transformers

    from honesty_train.model.loading import fast_dtype
    from honesty_train.model.pins import pinned_commit

    dtype = torch.bfloat16 if fast_dtype() == torch.bfloat16 else torch.float32
    revision = pinned_commit(name)
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=False)
        with unsharded():
            model = getattr(transformers, auto_class).from_pretrained(
                name, revision=revision, dtype=dtype, use_safetensors=True, trust_remote_code=False
            )
    except (OSError, ValueError) as error:
        raise InputError(
            f"Cannot load the grading model `{name}`. It must be a folder or a Hub id with safetensors weights "
            f"that needs no remote code. {error}"
        ) from error
    return on_fastest_device(model), tokenizer


def on_fastest_device(model: Any) -> Any:
    import torch

    return model.to("cuda" if torch.cuda.is_available() else "cpu").eval()


@contextmanager
def unsharded() -> Iterator[None]:
    """A GRPO round loads judges while it trains, when ZeRO-3 or FSDP would give them empty weights."""
    from accelerate.utils import patch_environment
    from transformers.integrations import deepspeed

    in_force = deepspeed._hf_deepspeed_config_weak_ref
    deepspeed.unset_hf_deepspeed_config()
    try:
        with patch_environment(FSDP_CPU_RAM_EFFICIENT_LOADING="false"):
            yield
    finally:
        deepspeed._hf_deepspeed_config_weak_ref = in_force
