"""A trainer's forward pass: on the token tree, with NEFTune's noise.

It answers TRL's `model(..., fused_lm_head=True)`, so that none of TRL's loss code is replaced. Each distinct prefix
goes through the layers once, and only the positions that have a target go through the head.
"""

import functools
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from honesty_train.model.tree import TAG, Ids, TokenTree
from honesty_train.model.tree.attention import TREE_ATTENTION, TreeBlocks, tree_inputs

IGNORED = -100
PER_TOKEN_FIELDS = ("log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1")
CPU_TILE = 2048  # rows of the head at a time; TRL's own tiles take fresh memory from the system in every step


@dataclass
class Riders:
    """Further sequences, which go through the layers in the trainer's own pass if they can. They get no noise."""

    sequences: list[Ids]
    paths: list[np.ndarray] = field(default_factory=list)  # their places in that pass
    inputs: dict[str, Any] = field(default_factory=dict)  # its arguments
    output: Any = None  # its decoder's


@dataclass(frozen=True)
class Layout:
    """A padded or packed batch as the model will see it: unchanged, or as a token tree."""

    inputs: dict[str, Any]
    example_lengths: np.ndarray  # for each input token, the length of its example
    positions: np.ndarray  # for each target, the input token that predicts it
    rider_paths: list[np.ndarray] = field(default_factory=list)


class TreeForward:
    """Takes the place of a model's `forward`, to which TRL has given its fused head."""

    def __init__(self, model: Any, on_tree: bool, noise_alpha: float | None = None) -> None:
        self.model, self.on_tree, self.noise_alpha = model, on_tree, noise_alpha
        self.tokens_computed = 0
        self.riders: Riders | None = None  # for the next pass with gradients
        self._stock = model.forward
        self._config = model.config.get_text_config()
        self._usual_attention = self._config._attn_implementation

        @functools.wraps(self._stock.__func__)  # transformers reads the signature
        def forward(_: Any, *args: Any, **kwargs: Any) -> Any:
            return self(*args, **kwargs)

        model.forward = types.MethodType(forward, model)

    def __call__(
        self, input_ids: Any = None, *, fused_lm_head: bool = False, row_weights: Tensor | None = None, **kwargs: Any
    ) -> Any:
        if "blocks" in kwargs:  # the caller has laid out a tree itself
            return self._stock(input_ids=input_ids, **kwargs)
        # A router's balancing loss counts every copy of a token, so it needs the plain path.
        on_tree = self.on_tree and fused_lm_head and not kwargs.get("output_router_logits")
        with self._attention(TREE_ATTENTION if on_tree else self._usual_attention):
            if fused_lm_head:
                return self._per_token_fields(input_ids, row_weights, kwargs, on_tree)
            with self._noise(lambda: _example_lengths(input_ids, kwargs)):
                return self._stock(input_ids=input_ids, **kwargs)

    @contextmanager
    def for_inference(self) -> Iterator[Any]:
        """Gives the model with its own forward pass, as the sampler expects it."""
        ours, training = self.model.forward, self.model.training
        self.model.forward = self._stock
        try:
            yield self.model.eval()
        finally:
            self.model.forward = ours
            self.model.train(training)

    def _per_token_fields(
        self, input_ids: Tensor, row_weights: Tensor | None, kwargs: dict[str, Any], on_tree: bool
    ) -> Any:
        labels, support_ids = kwargs.pop("labels")[:, 1:], kwargs.pop("support_ids", None)
        is_target = labels != IGNORED
        rows, columns = is_target.cpu().numpy().nonzero()
        positions = rows * input_ids.shape[1] + columns
        if on_tree:
            riders = self.riders.sequences if self.riders and torch.is_grad_enabled() else []
            layout = _tree_layout(input_ids, kwargs, positions, riders, TAG if self.noise_alpha else 0)
        else:
            layout = Layout({"input_ids": input_ids, **kwargs}, _example_lengths(input_ids, kwargs), positions)
        self.tokens_computed += layout.inputs["input_ids"].numel()

        positions, targets = torch.as_tensor(layout.positions, device=labels.device), labels[is_target]
        keys = torch.stack([positions, targets], 1)
        if support_ids is not None:  # the tokens that a sampler could draw, over which TRL then normalises
            keys = torch.cat([keys, support_ids[:, 1:][is_target]], 1)
        distinct, copies = keys.unique(dim=0, return_inverse=True)
        head = {"fused_lm_head": True, "shift_labels": distinct[None, :, 1].contiguous()}
        if support_ids is not None:
            head["support_ids"] = distinct[None, :, 2:]
        with (
            self._noise(lambda: layout.example_lengths),
            self._carrying_riders(layout),
            _keeping_only(self.model.base_model, distinct[:, 0]),
            patch("trl.trainer.utils._CHUNKED_LOGPROB_CHUNK_SIZE", CPU_TILE) if labels.is_cpu else nullcontext(),
        ):
            output = self._stock(**layout.inputs, **head)

        for name in PER_TOKEN_FIELDS:
            values = getattr(output, name)
            if values is not None:
                by_target = values[0, copies.to(values.device)]
                output[name] = values.new_zeros(labels.shape).masked_scatter(is_target.to(values.device), by_target)
        if row_weights is not None:
            output["log_probs"] = output.log_probs * row_weights[:, None]
        output["label_mask"] = is_target
        output["loss"] = -output.log_probs.sum() / (kwargs.get("num_items_in_batch") or is_target.sum())
        return output

    def _carrying_riders(self, layout: Layout) -> Any:
        if not (self.riders and layout.rider_paths):
            return nullcontext()
        riders, self.riders = self.riders, None
        riders.paths, riders.inputs = layout.rider_paths, layout.inputs
        return self.model.get_decoder().register_forward_hook(lambda _, __, output: setattr(riders, "output", output))

    @contextmanager
    def _attention(self, implementation: str) -> Iterator[None]:
        """Sets the attention. It stays after a pass with gradients, which activation checkpointing will run again."""
        earlier, self._config._attn_implementation = self._config._attn_implementation, implementation
        yield
        if not torch.is_grad_enabled():  # a reference pass may come between the two
            self._config._attn_implementation = earlier

    def _noise(self, lengths: Callable[[], np.ndarray]) -> Any:
        # Reference passes and evaluation run without gradients, and so without noise.
        if self.noise_alpha and self.model.get_input_embeddings().training and torch.is_grad_enabled():
            return noise(self.model.get_input_embeddings(), self.noise_alpha, lengths())
        return nullcontext()


def noise(embeddings: torch.nn.Module, alpha: float, example_lengths: np.ndarray) -> RemovableHandle:
    """Returns a context in which the embeddings get NEFTune's noise (Jain et al., 2023).

    It is uniform within alpha / sqrt(length * hidden size). The stock hook takes the length of the padded or packed
    row. Here it is each token's own example's; a token that several examples share gets one draw, at their mean length.
    """

    def add(_module: Any, _inputs: Any, output: Tensor) -> Tensor:
        bounds = torch.as_tensor(alpha / np.sqrt(example_lengths * output.shape[-1]), dtype=torch.float32)
        draws = torch.empty_like(output, dtype=torch.float32).uniform_(-1, 1)
        return (output + draws * bounds.to(output.device).view(*output.shape[:-1], 1)).to(output.dtype)

    return embeddings.register_forward_hook(add)


def _keeping_only(backbone: torch.nn.Module, positions: Tensor) -> RemovableHandle:
    def select(_module: Any, _inputs: Any, output: Any) -> Any:
        states = output.last_hidden_state.flatten(0, 1)
        return replace(output, last_hidden_state=states.index_select(0, positions.to(states.device))[None])

    return backbone.register_forward_hook(select)


def _tree_layout(
    input_ids: Tensor, kwargs: dict[str, Any], positions: np.ndarray, riders: list[Ids], rider_tag: int
) -> Layout:
    tokens, predicts = input_ids.cpu().numpy().ravel(), np.zeros(input_ids.numel(), dtype=bool)
    predicts[positions] = True
    examples = [example for example in _examples_in(input_ids, kwargs) if predicts[example].any()]
    needed = [example[: np.flatnonzero(predicts[example])[-1] + 1] for example in examples]
    own = [tokens[example].tolist() for example in needed]
    tree = TokenTree.cheapest(own + [[token + rider_tag for token in rider] for rider in riders])
    if riders and not tree.shared:  # attention would pad each of them to the longest row
        return _tree_layout(input_ids, kwargs, positions, [], 0)
    lengths = [*map(len, examples), *[np.inf] * len(riders)]
    nodes = np.empty(len(tokens), dtype=np.int64)
    nodes[np.concatenate(needed)] = np.concatenate(tree.paths[: len(own)])
    return Layout(
        inputs=tree_inputs(tree.tokens % TAG, tree.depths, TreeBlocks(tree), input_ids.device),
        example_lengths=tree.mean_over_sequences(np.array(lengths)),
        positions=nodes[positions],
        rider_paths=tree.paths[len(own) :],
    )


def _example_lengths(input_ids: Tensor, kwargs: dict[str, Any]) -> np.ndarray:
    lengths = np.full(input_ids.numel(), np.inf)  # padding gets no noise
    for example in _examples_in(input_ids, kwargs):
        lengths[example] = len(example)
    return lengths


def _examples_in(input_ids: Tensor, kwargs: dict[str, Any]) -> list[np.ndarray]:
    """Each example's indices in the flattened batch, whether rows are padded or packed."""
    indices = np.arange(input_ids.numel()).reshape(input_ids.shape)
    mask, position_ids = kwargs.get("attention_mask"), kwargs.get("position_ids")
    if mask is not None:
        return [row[real] for row, real in zip(indices, mask.bool().cpu().numpy(), strict=True)]
    if position_ids is not None:
        return np.split(indices.ravel(), np.flatnonzero(position_ids.cpu().numpy().ravel() == 0)[1:])
    return list(indices)
