"""Attention over a token tree, plugged into transformers as one more attention implementation.

The model sees one unpadded row of tokens. Only here are they gathered into short blocks, each with the few keys that
its tokens may see, so attention's cost is linear in the number of tokens. TRL's own tree kernels need Triton; this
needs only SDPA, and so runs wherever torch does.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from honesty_train.model.tree import TokenTree, padded

TREE_ATTENTION = "token_tree"


class Blocks(Protocol):
    """How the tokens of one forward pass find their keys."""

    def attend(
        self, layer: Any, query: Tensor, key: Tensor, value: Tensor, scale: float, softcap: float | None, dropout: float
    ) -> Tensor:
        """All four tensors are (tokens, heads, size)."""


class TreeBlocks:
    """A whole tree in one pass. A run of depth-first nodes sees only itself and its first node's ancestors."""

    def __init__(self, tree: TokenTree, runs: list[np.ndarray] | None = None) -> None:
        if runs is None and tree.shared:
            size, width = len(tree.tokens), int(np.clip(tree.depths.max() // 4, 32, 512))
            runs = [np.arange(start, min(start + width, size)) for start in range(0, size, width)]
        runs = runs or tree.paths
        seen = [np.concatenate([tree.ancestors(run[0]), run]) for run in runs]
        self.queries, real = padded(runs)
        self.keys, self.real_keys = padded(seen)
        self.tree = tree
        self.places = np.zeros(len(tree.tokens), dtype=np.int64)
        self.places[self.queries[real]] = np.flatnonzero(real)
        self.layers_served = 0
        self._on_device: dict[tuple[Any, ...], Tensor] = {}

    def attend(
        self, layer: Any, query: Tensor, key: Tensor, value: Tensor, scale: float, softcap: float | None, dropout: float
    ) -> Tensor:
        self.layers_served += 1
        keys, values = self.gather(key, "keys").transpose(1, 2), self.gather(value, "keys").transpose(1, 2)
        queries = self.gather(query, "queries")
        width, window = queries.shape[1], window_of(layer)
        if not self.tree.shared and not softcap and (window or width) >= width:
            options = {"is_causal": True, "scale": scale, "enable_gqa": True}
            return self._by_token(_sdpa(queries.transpose(1, 2), keys, values, None, dropout_p=dropout, **options))
        groups = queries.shape[2] // keys.shape[1]
        queries = grouped(queries, groups)
        mask = self._mask(window, groups, queries)
        if softcap:  # which SDPA cannot apply
            shares = scores(queries.float() * scale, keys, softcap).add_(mask).softmax(-1).to(values.dtype)
            return self._by_token(torch.dropout(shares, dropout, train=True) @ values)
        return self._by_token(_sdpa(queries, keys, values, mask, dropout_p=dropout, scale=scale))

    def index(self, name: str, device: torch.device) -> Tensor:
        """An array attribute as a tensor, copied to each device once for all layers."""
        if (name, device) not in self._on_device:
            self._on_device[name, device] = torch.as_tensor(getattr(self, name), device=device)
        return self._on_device[name, device]

    def gather(self, states: Tensor, name: str) -> Tensor:
        index = self.index(name, states.device)
        return states.index_select(0, index.flatten()).unflatten(0, index.shape)

    def _by_token(self, states: Tensor) -> Tensor:
        return ungrouped(states, self.queries.shape[1]).index_select(0, self.index("places", states.device))

    def _mask(self, window: int | None, groups: int, like: Tensor) -> Tensor:
        """Additive, since eager attention reads a boolean mask as numbers."""
        key = (window, groups, like.dtype, like.device)
        if key not in self._on_device:
            asking, seen = self.queries[:, :, None], self.keys[:, None, :]
            visible = self.real_keys[:, None, :] & (seen <= asking) & (asking <= self.tree.last_descendant[seen])
            if window:
                visible &= self.tree.depths[asking] - self.tree.depths[seen] < window
            hidden = ~torch.tensor(visible, device=like.device).repeat_interleave(groups, dim=1)[:, None]
            self._on_device[key] = like.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)
        return self._on_device[key]


def tree_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    blocks: Blocks,
    scaling: float | None = None,
    dropout: float = 0.0,
    softcap: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    query, key, value = (states[0].transpose(0, 1).to(value.dtype) for states in (query, key, value))
    scale = query.shape[2] ** -0.5 if scaling is None else scaling
    return blocks.attend(module, query, key, value, scale, softcap, dropout)[None], None


def _sdpa(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **options: Any) -> Tensor:
    if query.is_cpu and any(one.requires_grad for one in (query, key, value)):  # in 16 bits, backward is far slower
        mask = None if mask is None else mask.float()
        with torch.autocast("cpu", enabled=False):
            attended = scaled_dot_product_attention(query.float(), key.float(), value.float(), mask, **options)
        return attended.to(value.dtype)
    with without_cudnn_attention():
        return scaled_dot_product_attention(query, key, value, mask, **options)


def scores(queries: Tensor, keys: Tensor, softcap: float | None) -> Tensor:
    """In float32, as SDPA forms them. Where keys have large biases, as Qwen2's do, 16 bits lose their differences."""
    with torch.autocast(queries.device.type, enabled=False):
        return capped(queries.float() @ keys.float().mT, softcap)


def capped(products: Tensor, softcap: float | None) -> Tensor:
    return torch.tanh(products / softcap) * softcap if softcap else products


def shares_of(masked: Tensor) -> tuple[Tensor, Tensor]:
    """The softmax of the scores, and their log-sum-exp. `logsumexp` takes several times as long on a CPU."""
    shares = masked.softmax(-1)
    return shares, masked.amax(-1, keepdim=True) - shares.amax(-1, keepdim=True).log()


def grouped(states: Tensor, groups: int) -> Tensor:
    """From (blocks, width, heads, size) to (blocks, key heads, width × groups, size).

    Heads that share keys become extra queries, so the keys are not copied for each of them.
    """
    return states.unflatten(2, (-1, groups)).transpose(1, 2).flatten(2, 3)


def ungrouped(states: Tensor, width: int) -> Tensor:
    """Back, to (blocks × width, heads, size)."""
    return states.unflatten(2, (width, -1)).transpose(1, 2).reshape(len(states) * width, -1, states.shape[-1])


def window_of(layer: Any) -> int | None:
    config = layer.config
    kinds = getattr(config, "layer_types", None)
    if kinds:
        return config.sliding_window if kinds[layer.layer_idx] == "sliding_attention" else None
    return getattr(config, "sliding_window", None) if getattr(config, "use_sliding_window", True) else None


def tree_inputs(tokens: np.ndarray, depths: np.ndarray, blocks: Blocks, device: torch.device) -> dict[str, Any]:
    """The keyword arguments of a forward pass."""
    return {
        "input_ids": torch.as_tensor(tokens, device=device)[None],
        "position_ids": torch.as_tensor(depths, device=device)[None],
        "blocks": blocks,
        "use_cache": False,
    }


def tree_pass(
    model: Any, tokens: np.ndarray, depths: np.ndarray, blocks: Blocks, wanted: np.ndarray, **options: Any
) -> Any:
    """The model's output, with the logits of the `wanted` tokens alone."""
    # As an array. Where the model is spread over devices, accelerate's hook would move a tensor to the first one,
    # from where it cannot index the states on the last.
    return model(**tree_inputs(tokens, depths, blocks, model.device), logits_to_keep=wanted, **options)


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """On recent GPUs SDPA prefers cuDNN, which builds and keeps a plan for each new shape. Ours seldom repeat."""
    enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(enabled)


@contextmanager
def using_tree_attention(model: Any) -> Iterator[None]:
    config = model.config.get_text_config()
    usual, config._attn_implementation = config._attn_implementation, TREE_ATTENTION
    try:
        yield
    finally:
        config._attn_implementation = usual


AttentionInterface.register(TREE_ATTENTION, tree_attention)
