"""Load a judging model (safetensors only, no remote code, on the GPU if there is one), and run it in batches."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from data_builders.errors import InputError

BATCH_TOKENS = {"cpu": 1024, "cuda": 16384}

TextPair = tuple[str, str]


def load_model(name: str, auto_class: str) -> tuple[Any, Any]:
    """The model, as the named `transformers` class, and its tokenizer."""
    import torch
    import transformers

    from honesty_train.model.hub import pinned_commit
    from honesty_train.model.loading import fast_dtype

    dtype = torch.bfloat16 if fast_dtype() == torch.bfloat16 else torch.float32
    revision = pinned_commit(name)
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=False)
        with unsharded():
            model = getattr(transformers, auto_class).from_pretrained(
                name, revision=revision, dtype=dtype, use_safetensors=True, use_kernels=False, trust_remote_code=False
            )
    except (OSError, ValueError) as error:
        raise InputError(
            f"Cannot load the grading model `{name}`. It must be a folder or a Hub id with safetensors weights "
            f"that needs no remote code. {error}"
        ) from error
    return on_fastest_device(model), tokenizer


def on_fastest_device(model: Any) -> Any:
    import torch

    from honesty_train.model.tree.attention import without_cudnn_attention

    model.forward = without_cudnn_attention()(model.forward)  # each batch has a new shape
    return model.to("cuda" if torch.cuda.is_available() else "cpu").eval()


def in_batches(
    model: Any, items: Sequence[Any], tokens: Callable[[Any], int], run: Callable[[list[Any]], list[Any]]
) -> list[Any]:
    """`run`'s result for each item. Equal items are run once, and those of like length together."""
    import torch

    waiting, results = sorted(set(items), key=lambda item: (tokens(item), item)), dict[Any, Any]()
    while waiting:
        size = max(1, BATCH_TOKENS[model.device.type] // tokens(waiting[-1]))
        waiting, batch = waiting[:-size], waiting[-size:]
        with torch.inference_mode():
            results.update(zip(batch, run(batch), strict=True))
    return [results[item] for item in items]


def on_pairs(
    model: Any, tokenizer: Any, pairs: Sequence[TextPair], max_tokens: int, read: Callable[..., list[Any]]
) -> list[Any]:
    """A cross-encoder's result for each pair. `read` takes a batch's pairs, its tokens and the model's output."""

    def run(batch: list[TextPair]) -> list[Any]:
        first, second = map(list, zip(*batch, strict=True))
        inputs = tokenizer(first, second, padding=True, truncation=True, max_length=max_tokens, return_tensors="pt")
        return read(batch, inputs, model(**inputs.to(model.device)))

    # Characters stand in for tokens, so that only one batch is tokenised at a time.
    return in_batches(model, pairs, lambda pair: min(max_tokens, len("".join(pair)) // 4 + 4), run)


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
