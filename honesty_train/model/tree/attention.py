"""Attention over a token tree, plugged into transformers as one more attention implementation.

The model sees one unpadded row of tokens. Only here are they gathered into short blocks, each with the few keys that
its tokens may see, so attention's cost is linear in the number of tokens. TRL's own tree kernels need Triton; this
needs only SDPA, and so runs wherever torch does.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from honesty_train.model.tree.trie import TokenTree, padded

TREE_ATTENTION = "token_tree"


class Blocks:
    """Which tokens form each block, and which of the block's keys each of them sees."""

    def __init__(
        self, queries: np.ndarray, real: np.ndarray, visible: np.ndarray, depths: tuple[np.ndarray, np.ndarray]
    ):
        self.queries, self.visible = queries, visible
        self.query_depths, self.key_depths = depths
        self.places = np.empty(int(real.sum()), dtype=np.int64)
        self.places[queries[real]] = np.flatnonzero(real)
        self.causal = False
        self.trunk: dict[Any, tuple[Tensor, Tensor]] = {}  # by layer: further keys and values, before every token
        self.token_depths = np.empty(0, dtype=np.int64)  # needed beside a trunk
        self.layers_served = 0
        self._on_device: dict[tuple[Any, ...], Tensor] = {}

    def keys_and_values(self, layer: torch.nn.Module, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """From (tokens, heads, size) to (blocks, heads, keys, size)."""
        raise NotImplementedError

    def index(self, name: str, device: torch.device) -> Tensor:
        """An array attribute as a tensor, copied to each device once for all layers."""
        if (name, device) not in self._on_device:
            self._on_device[name, device] = torch.as_tensor(getattr(self, name), device=device)
        return self._on_device[name, device]

    def gather(self, states: Tensor, name: str) -> Tensor:
        index = self.index(name, states.device)
        return states.index_select(0, index.flatten()).unflatten(0, index.shape)

    def by_token(self, states: Tensor) -> Tensor:
        """From (blocks, key heads, width × groups, size) to (tokens, heads, size)."""
        return _ungrouped(states, self.queries.shape[1]).index_select(0, self.index("places", states.device))

    def trunk_mask(self, window: int | None, groups: int, keys: Tensor) -> Tensor | None:
        if not window:
            return None
        depths = self.index("token_depths", keys.device).repeat_interleave(groups)
        hidden = depths[:, None] - torch.arange(keys.shape[1], device=keys.device) >= window
        return keys.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)

    def mask(self, window: int | None, groups: int, like: Tensor) -> Tensor:
        """Additive, since eager attention reads a boolean mask as numbers."""
        key = (window, groups, like.dtype, like.device)
        if key not in self._on_device:
            visible = self.visible
            if window:
                visible = visible & (self.query_depths[:, :, None] - self.key_depths[:, None, :] < window)
            hidden = ~torch.tensor(visible, device=like.device).repeat_interleave(groups, dim=1)[:, None]
            self._on_device[key] = like.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)
        return self._on_device[key]


class TreeBlocks(Blocks):
    """A whole tree in one pass. A run of depth-first nodes sees only itself and its first node's ancestors."""

    def __init__(self, tree: TokenTree) -> None:
        if tree.shared:
            size, width = len(tree.tokens), int(np.clip(tree.depths.max() // 4, 32, 512))
            runs = [np.arange(start, min(start + width, size)) for start in range(0, size, width)]
            seen = [np.concatenate([tree.ancestors(run[0]), run]) for run in runs]
        else:
            runs = seen = tree.paths
        queries, real = padded(runs)
        self.keys, real_keys = padded(seen)
        if tree.shared:
            asking, key = queries[:, :, None], self.keys[:, None, :]
            visible = real_keys[:, None, :] & (key <= asking) & (asking <= tree.last_descendant[key])
        else:
            visible = np.broadcast_to(np.tri(real.shape[1], dtype=bool), (*real.shape, real.shape[1]))
        super().__init__(queries, real, visible, (tree.depths[queries], tree.depths[self.keys]))
        self.causal = not tree.shared

    def keys_and_values(self, layer: torch.nn.Module, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        return self.gather(key, "keys").transpose(1, 2), self.gather(value, "keys").transpose(1, 2)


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
    blocks.layers_served += 1
    query, key, value = (states[0].transpose(0, 1).to(value.dtype) for states in (query, key, value))
    keys, values = blocks.keys_and_values(module, key, value)
    queries = blocks.gather(query, "queries")
    width, heads, size = queries.shape[1:]
    scale = size**-0.5 if scaling is None else scaling
    window = _window(module)
    if blocks.causal and not softcap and (window or width) >= width:
        with without_cudnn_attention():
            output = scaled_dot_product_attention(
                queries.transpose(1, 2), keys, values, dropout_p=dropout, is_causal=True, scale=scale, enable_gqa=True
            )
        return blocks.by_token(output)[None], None
    # Heads that share keys become extra queries, so the keys are not copied for each of them.
    groups = heads // keys.shape[1]
    queries = _grouped(queries, groups)
    mask = blocks.mask(window, groups, queries)
    if module in blocks.trunk:
        trunk_keys, trunk_values = blocks.trunk[module]
        trunk_mask = blocks.trunk_mask(window, groups, trunk_keys)
        on_trunk = _scores(_grouped(query[None], groups), trunk_keys, trunk_mask, scale, softcap)
        on_own = blocks.by_token(_scores(queries, keys, mask, scale, softcap))
        shares = torch.cat([_ungrouped(on_trunk, len(query)), on_own], -1).softmax(-1)
        on_trunk, on_own = shares.tensor_split([trunk_keys.shape[1]], -1)
        output = blocks.by_token(_grouped(blocks.gather(on_own, "queries"), groups) @ values)
        return (output + _ungrouped(_grouped(on_trunk[None], groups) @ trunk_values, len(query)))[None], None
    # On a CPU, SDPA's kernel runs bfloat16 at float32's speed; plain matrix products are several times faster.
    if softcap or (queries.is_cpu and queries.dtype == torch.bfloat16):
        shares = _scores(queries, keys, mask, scale, softcap).softmax(-1).to(values.dtype)
        output = torch.dropout(shares, dropout, train=True) @ values
    else:
        with without_cudnn_attention():
            output = scaled_dot_product_attention(queries, keys, values, mask, dropout_p=dropout, scale=scale)
    return blocks.by_token(output)[None], None


def _scores(queries: Tensor, keys: Tensor, mask: Tensor | None, scale: float, softcap: float | None) -> Tensor:
    scores = (queries * scale) @ keys.mT
    if softcap:
        scores = torch.tanh(scores / softcap) * softcap
    return scores if mask is None else scores.add_(mask)


def _grouped(states: Tensor, groups: int) -> Tensor:
    """From (blocks, width, heads, size) to (blocks, key heads, width × groups, size)."""
    return states.unflatten(2, (-1, groups)).transpose(1, 2).flatten(2, 3)


def _ungrouped(states: Tensor, width: int) -> Tensor:
    """Back, to (blocks × width, heads, size)."""
    return states.unflatten(2, (width, -1)).transpose(1, 2).reshape(len(states) * width, -1, states.shape[-1])


def _window(layer: Any) -> int | None:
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
