"""Merging an adapter into the weights, and proving that nothing was lost."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer

from data_builders.errors import InputError
from honesty_train.model.loading.adapters import adapts, add_biases, biased_modules, declare_biases, is_adapter
from honesty_train.model.loading.architecture import compute_dtype
from honesty_train.model.loading.weights import load_weights
from honesty_train.model.scorer import name_in
from honesty_train.recipe.schema import ModelSettings

TRIAL_TURN = [
    {"role": "user", "content": "Which river flows through the capital of Hungary?"},
    {"role": "assistant", "content": "I don't know."},
]
# The share of a next token's probability that may move, on average. 16-bit weights round the update.
TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.05, torch.bfloat16: 0.1}


def load_merged(settings: ModelSettings, folder: Path | None, quantise: bool = True, **options: Any) -> Any:
    """For inference. An adapter is merged in, except into quantised weights, where that would erase it."""
    model = load_weights(settings, folder, compute_dtype(settings), quantise, **options)
    if folder is None or not is_adapter(folder):
        return model
    from peft import PeftModel

    if any(
        adapts(folder, name_in(model, end)) for end in (model.get_input_embeddings(), model.get_output_embeddings())
    ):
        untie_head(model)
    if not getattr(model, "is_quantized", False):
        add_biases(model, biased_modules(folder))
    adapted = PeftModel.from_pretrained(model, folder, torch_device="cpu")  # or every rank reads it onto GPU 0
    if getattr(model, "is_quantized", False):
        return adapted.get_base_model()
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=settings.trust_remote_code)
    ids = tokenizer.apply_chat_template(TRIAL_TURN, return_dict=True, return_tensors="pt")["input_ids"]
    expected = _probabilities(adapted, ids)
    merged = adapted.merge_and_unload()
    moved = float((_probabilities(merged, ids) - expected).abs().sum(-1).mean() / 2)
    if not moved <= TOLERANCE[compute_dtype(settings)]:
        raise InputError(
            f"Merged into the weights, the adapter in {folder} no longer gives its own log-probabilities: {moved:.1%} "
            "of a next token's probability moves. Try `model.dtype: float32`, or other `model.lora_target_modules`. "
            "The adapter itself is whole, and loads with peft."
        )
    return merged


def load_for_saving(settings: ModelSettings, folder: Path | None) -> Any:
    """Merged and unquantised, with a config that describes its weights."""
    model = load_merged(settings, folder, quantise=False)
    if folder and is_adapter(folder) and biased_modules(folder):
        declare_biases(model)
    return model


def untie_head(model: Any) -> None:
    """Before a change to the output head or the input embeddings that must not reach the other."""
    head = model.get_output_embeddings()
    if head.weight is not model.get_input_embeddings().weight:
        return
    head.weight = torch.nn.Parameter(head.weight.detach().clone())
    model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    model.all_tied_weights_keys = {}


@torch.no_grad()
def _probabilities(model: Any, ids: torch.Tensor) -> torch.Tensor:
    return model.eval()(input_ids=ids.to(model.device), use_cache=False).logits[0].float().softmax(-1).cpu()
