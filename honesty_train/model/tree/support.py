"""Whether a model gives the same results on a token tree as on plain sequences."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from data_builders.errors import InputError
from honesty_train.model.tree import Ids, TokenTree
from honesty_train.model.tree.attention import TreeBlocks, tree_pass, using_tree_attention
from honesty_train.model.tree.cache import Branches, Cache, CacheShape
from honesty_train.model.tree.step import decode_step, prefill

log = logging.getLogger(__name__)

TRIAL_STEPS = 3  # of decoding; 16-bit rounding can be wild at any one position

# Only torch's own GPU allocator raises OutOfMemoryError. The host's, the driver and cuBLAS say it in words.
_OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|ALLOC_FAILED")


@contextmanager
def in_eval_mode(model: Any) -> Iterator[None]:
    """Turns dropout off, and then gives each module its own mode back."""
    training = [module for module in model.modules() if module.training]
    if not training:
        yield
        return
    was_training = model.training
    model.eval()
    try:
        yield
    finally:
        model.train(was_training)  # transformers also switches kernels here
        for module in model.modules():
            module.training = False
        for module in training:
            module.training = True


def takes_tree(model: Any, compare: bool = True) -> bool:
    """`compare` runs the model, which sharded weights do not allow before the trainer has wrapped them."""
    try:
        level, reason = logging.INFO, why_unfit(model) if compare else _unfit_by_design(model)
    except (TypeError, AttributeError, ValueError, LookupError, RuntimeError) as error:
        if isinstance(error, torch.OutOfMemoryError) or _OUT_OF_MEMORY.search(str(error)):
            raise InputError(
                "Out of memory on the model's first pass, of a few tokens. Free the device of other processes, "
                "set `model.load_in_4bit`, or use more GPUs."
            ) from error
        level, reason = logging.WARNING, f"a trial pass failed ({type(error).__name__}: {error})"
    if reason:
        log.log(
            level, "%s takes the plain path (ordinary batches), not the token tree: %s.", type(model).__name__, reason
        )
    return reason is None


def why_unfit(model: Any) -> str | None:
    """None if the model takes the tree. An error in the trial pass is raised."""
    return _unfit_by_design(model) or _unfit_by_comparison(model)


def _unfit_by_design(model: Any) -> str | None:
    config = model.config.get_text_config()
    if not model._supports_attention_backend or getattr(model, "_is_stateful", False):
        return "its layers take no custom attention"
    others = set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
    if others:
        return f"it has {', '.join(sorted(others))} layers"
    if getattr(config, "alibi", False) or getattr(config, "attention_chunk_size", None):
        return "its attention depends on where tokens lie in the row"
    if any(hasattr(module, "sinks") or hasattr(module, "indexer") for module in model.modules()):
        return "its attention has sinks or an indexer"
    return None


@torch.no_grad()
def _unfit_by_comparison(model: Any) -> str | None:
    config = model.config.get_text_config()
    first = config.vocab_size // 20  # past the special tokens, on which 16-bit rounding is wild
    sequence = [first + token for token in (5, 9, 7, 11, 6, 8, 12, 4)]

    def on_tree(sibling: int) -> tuple[torch.Tensor, int]:
        """The sequence's logits, when another branch lies between its first token and the rest."""
        tree = TokenTree.build([[sequence[0], *[first + sibling] * 6], sequence])
        blocks = TreeBlocks(tree)
        with using_tree_attention(model):
            return tree_pass(model, tree.tokens, tree.depths, blocks, tree.paths[1]).logits[0], blocks.layers_served

    with in_eval_mode(model):
        plain = model(input_ids=torch.tensor([sequence], device=model.device), use_cache=False).logits[0]
        (logits, layers), (beside_another, _) = on_tree(1), on_tree(2)
    if layers != config.num_hidden_layers or logits.shape != plain.shape:
        return "not all of its layers use attention"
    exact = model.dtype == torch.float32 and not getattr(model, "is_quantized", False)
    # Rounding blurs the comparison with the plain pass, but hardly that between two trees of one shape.
    if not logit_distance(logits, beside_another) <= (1e-4 if exact else 0.05):
        return "its branches see each other"
    tolerance = 1e-3 if exact else 0.3
    if not logit_distance(logits, plain) <= tolerance:
        return "a trial pass gave other logits"
    if not logit_distance(_decoded(model, sequence), plain[-TRIAL_STEPS:]) <= tolerance:
        return "a trial decode step gave other logits"
    return None


def _decoded(model: Any, sequence: Ids) -> torch.Tensor:
    """The logits after each of the sequence's last tokens, when these are read one at a time as in sampling."""
    prompt, only = sequence[:-TRIAL_STEPS], np.array([0])
    shape = CacheShape.planned([prompt], sizes=np.array([1]), steps=TRIAL_STEPS + 1, at_once=1)
    cache, branches, logits = Cache(shape), Branches(shape), []
    with in_eval_mode(model):
        tree = TokenTree.build([prompt])
        prefill(model, cache, tree, branches.admit(tree, samples=only, prompts=only))
        for token in sequence[-TRIAL_STEPS:]:
            branches.advance(np.array([token]), running=np.array([True]))
            branches.place_last_tokens()
            logits.append(decode_step(model, cache, branches))
    return torch.cat(logits)


def logit_distance(logits: torch.Tensor, others: torch.Tensor) -> float:
    """In units of the logits' spread, at the median position."""
    return float(((logits.float() - others.float()).abs().mean(1) / others.float().std(1)).median())
