"""Answers TRL's `model(..., fused_lm_head=True)` from the token tree, so that none of its loss code is replaced.

Each distinct prefix goes through the layers once, and only the positions that have a target go through the head.
"""

import functools
import types
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.modeling_outputs import CausalLMOutput
from trl.trainer.utils import FusedCausalLMOutput

from honesty_train.model.tree import Ids
from honesty_train.model.tree.attention import TREE_ATTENTION
from honesty_train.training.forward.layout import Layout, example_lengths, examples_in, plain_layout, tree_layout
from honesty_train.training.forward.logprobs import with_statistics
from honesty_train.training.forward.neftune import noise

IGNORED = -100
WHOLE_LOGITS_LIMIT = 1 << 27  # without its GPU kernel TRL's chunked head is slow, and below this it saves nothing
LONGEST_HOST = 256  # tokens in an example; attention may pad each guest to as many
PER_TOKEN_FIELDS = ("log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1")


@dataclass
class Guests:
    """Replies whose logits are wanted beside a batch's loss."""

    pairs: Sequence[tuple[Ids, Ids]]  # prompts and their replies
    logits: Tensor | None = None  # a row for each token of each reply, if the batch's pass took them along


class TreeForward:
    def __init__(self, model: Any, on_tree: bool, noise_alpha: float | None = None, whole_logits: bool = False) -> None:
        self.whole_logits = whole_logits
        self.model, self.on_tree, self.noise_alpha = model, on_tree, noise_alpha
        self.tokens_computed = 0
        self.temperature = 1.0  # as TRL's fused head was given it
        self._guests: Guests | None = None
        self._stock = model.forward
        self._config = model.config.get_text_config()
        self._usual_attention = self._config._attn_implementation

        @functools.wraps(self._stock.__func__)  # transformers reads the signature
        def forward(_: Any, *args: Any, **kwargs: Any) -> Any:
            return self(*args, **kwargs)

        model.forward = types.MethodType(forward, model)

    def __call__(
        self,
        input_ids: Any = None,
        *,
        fused_lm_head: bool = False,
        target_logits: bool = False,
        row_weights: Tensor | None = None,
        **kwargs: Any,
    ) -> Any:
        if target_logits:
            return self._target_logits(input_ids, kwargs)
        # A router's balancing loss counts every copy of a token, so it needs the plain path.
        on_tree = self.on_tree and fused_lm_head and not kwargs.get("output_router_logits")
        with self._attention(TREE_ATTENTION if on_tree else self._usual_attention):
            if fused_lm_head:
                return self._per_token_fields(input_ids, row_weights, kwargs, on_tree)
            with self._noise(lambda: example_lengths(input_ids, kwargs)):
                return self._stock(input_ids=input_ids, **kwargs)

    def _target_logits(self, input_ids: Tensor, kwargs: dict[str, Any]) -> Any:
        """A row of logits for each label, with no noise. It follows the trainer's own pass, and takes its path."""
        rows, columns = (kwargs.pop("labels")[:, 1:] != IGNORED).cpu().numpy().nonzero()
        on_tree = self._config._attn_implementation == TREE_ATTENTION
        lay_out = tree_layout if on_tree else plain_layout
        layout = lay_out(input_ids, kwargs, rows * input_ids.shape[1] + columns)
        self.tokens_computed += layout.inputs["input_ids"].numel()
        places = torch.as_tensor(layout.places)
        if on_tree:
            return CausalLMOutput(logits=self._stock(**layout.inputs, logits_to_keep=places).logits.squeeze(0))
        with _keeping_only(self.model.base_model, places):
            logits = self._stock(**layout.inputs).logits.flatten(0, 1)
        # Some models, such as OPT, go round their base model, and so give logits for every token.
        return CausalLMOutput(logits=logits if len(logits) == len(places) else logits[places])

    def _per_token_fields(
        self, input_ids: Tensor, row_weights: Tensor | None, kwargs: dict[str, Any], on_tree: bool
    ) -> Any:
        labels = kwargs.pop("labels")[:, 1:]
        is_target = labels != IGNORED
        rows, columns = is_target.cpu().numpy().nonzero()
        places, targets = rows * input_ids.shape[1] + columns, labels[is_target].cpu().numpy()
        guests = self._guests_to_take(len(targets), input_ids, kwargs) if on_tree else None
        if on_tree:
            layout = tree_layout(input_ids, kwargs, places, guests.pairs if guests else ())
        else:
            layout = plain_layout(input_ids, kwargs, places)
        self.tokens_computed += layout.inputs["input_ids"].numel()
        with self._noise(lambda: layout.example_lengths):
            if guests or (on_tree and self.whole_logits and self._few(len(targets))):
                output = self._from_whole_logits(layout, targets, guests)
            else:
                output = self._from_fused_head(layout, targets)
        for name, values in _present_fields(output).items():
            output[name] = values.new_zeros(labels.shape).masked_scatter(is_target.to(values.device), values)
        if row_weights is not None:
            output["log_probs"] = output.log_probs * row_weights[:, None]
        output["label_mask"] = is_target
        output["loss"] = -output.log_probs.sum() / (kwargs.get("num_items_in_batch") or is_target.sum())
        return output

    @contextmanager
    def hosting(self, guests: Guests | None) -> Iterator[None]:
        """A small batch takes the guests into its tree, since much of a small pass's time is a fixed cost."""
        self._guests = guests
        try:
            yield
        finally:
            self._guests = None

    @contextmanager
    def for_inference(self) -> Iterator[Any]:
        """The model with its own forward pass, as the sampler expects it."""
        ours, training = self.model.forward, self.model.training
        self.model.forward = self._stock
        try:
            yield self.model.eval()
        finally:
            self.model.forward = ours
            self.model.train(training)

    @contextmanager
    def _attention(self, implementation: str) -> Iterator[None]:
        """Kept after a pass with gradients, whose layers activation checkpointing runs again in the backward pass."""
        earlier, self._config._attn_implementation = self._config._attn_implementation, implementation
        yield
        if not torch.is_grad_enabled():  # a reference pass may come between the two
            self._config._attn_implementation = earlier

    def _from_fused_head(self, layout: Layout, targets: np.ndarray) -> Any:
        """One value of each field for each target."""
        distinct, copies = np.unique([layout.places, targets], axis=1, return_inverse=True)
        places, tokens = torch.as_tensor(distinct, device=layout.inputs["input_ids"].device)
        with _keeping_only(self.model.base_model, places):
            output = self._stock(**layout.inputs, shift_labels=tokens[None], fused_lm_head=True)
        for name, values in _present_fields(output).items():
            output[name] = values[0, torch.as_tensor(copies.ravel(), device=values.device)]
        return output

    def _from_whole_logits(self, layout: Layout, targets: np.ndarray, guests: Guests | None) -> Any:
        places, rows = np.unique(layout.places, return_inverse=True)
        output = self._stock(**layout.inputs, logits_to_keep=torch.as_tensor(places))
        logits = output.logits.squeeze(0)  # indexing would copy the gradient
        own_rows, guests_rows, tokens = (
            torch.as_tensor(array, device=logits.device) for array in (*np.split(rows, [len(targets)]), targets)
        )
        if guests:
            guests.logits = logits.index_select(0, guests_rows)
        return FusedCausalLMOutput(**with_statistics(logits, own_rows, tokens, self.temperature))

    def _few(self, targets: int) -> bool:
        return targets * self._config.vocab_size <= WHOLE_LOGITS_LIMIT

    def _guests_to_take(self, targets: int, input_ids: Tensor, kwargs: dict[str, Any]) -> Guests | None:
        """Guests get no noise, so they cannot share tokens that do."""
        guests = self._guests
        if not guests or self.noise_alpha or max(map(len, examples_in(input_ids, kwargs))) > LONGEST_HOST:
            return None
        return guests if self._few(targets + sum(len(reply) for _, reply in guests.pairs)) else None

    def _noise(self, lengths: Callable[[], np.ndarray]) -> Any:
        # Reference passes and evaluation run without gradients, and so without noise.
        if self.noise_alpha and self.model.training and torch.is_grad_enabled():
            return noise(self.model.get_input_embeddings(), self.noise_alpha, lengths())
        return nullcontext()


def _present_fields(output: Any) -> dict[str, Tensor]:
    return {name: getattr(output, name) for name in PER_TOKEN_FIELDS if getattr(output, name) is not None}


@contextmanager
def _keeping_only(backbone: torch.nn.Module, places: Tensor) -> Iterator[None]:
    def select(_module: Any, _inputs: Any, output: Any) -> None:
        states = output.last_hidden_state
        output["last_hidden_state"] = states.flatten(0, 1).index_select(0, places.to(states.device))[None]

    with backbone.register_forward_hook(select):
        yield
