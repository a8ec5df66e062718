"""The same chats again and again, with vectors added inside the model. What those cannot change is computed once."""

from collections.abc import Sequence
from contextlib import nullcontext
from itertools import takewhile
from typing import Any

import numpy as np
import torch
from torch import Tensor

from honesty_train.model.scorer import Continuation, FixedLayers, decoder_layers
from honesty_train.model.tree import TAG, TokenTree, padded
from honesty_train.model.tree.attention import TreeBlocks, tree_inputs, using_tree_attention
from honesty_train.model.tree.support import in_eval_mode


class Trial:
    """A vector is added to the output of `down` at each prompt's last token. Each token from there on has a row."""

    def __init__(self, model: Any, down: Any, pairs: Sequence[Continuation], on_tree: bool = False) -> None:
        self._model, self._down, self._on_tree = model, down, on_tree
        self._below = FixedLayers(model, takewhile(lambda layer: down not in layer.modules(), decoder_layers(model)))
        lengths = np.array([1 + len(rest) for _, rest in pairs])
        self.starts = lengths.cumsum() - lengths  # each pair's first row
        self.usual_length = 0.0  # of the output there
        if on_tree:
            self._inputs, self._places = self._after_prompts(pairs), np.arange(lengths.sum())
        else:
            tokens, real = padded([np.array(prompt + rest) for prompt, rest in pairs])
            is_read = np.arange(tokens.shape[1]) >= np.array([[len(prompt) - 1] for prompt, _ in pairs])
            self._inputs = {"input_ids": torch.as_tensor(tokens, device=model.device), "use_cache": False}
            self._places = np.flatnonzero(real & is_read)

    def rows(self, states: Tensor) -> Tensor:
        """Of what enters or leaves a module."""
        return states.flatten(0, -2)[self._places]

    def final_states(self, added: Tensor) -> Tensor:
        """`added` is one vector, or one for each pair."""

        def add(_module: Any, _arguments: Any, output: Tensor) -> Tensor:
            torch.set_grad_enabled(added.requires_grad)  # only from here on, so that the layers before keep nothing
            changed, ends = output.detach().flatten(0, -2).clone(), self._places[self.starts]
            self.usual_length = float(changed[ends].float().norm(dim=1).median())
            changed[ends] += added.to(changed)
            return changed.view_as(output)

        with self._below.computed_once(), self._down.register_forward_hook(add):
            return self.rows(self._run(self._inputs))

    def _run(self, inputs: dict[str, Any]) -> Tensor:
        with in_eval_mode(self._model), using_tree_attention(self._model) if self._on_tree else nullcontext():
            return self._model.get_decoder()(**inputs)[0]

    @torch.no_grad()
    def _after_prompts(self, pairs: Sequence[Continuation]) -> dict[str, Any]:
        """Reads the prompts up to their last tokens, and gives the inputs of a pass over the rest."""
        # Tagged, so that two pairs share no token that a vector changes.
        rests = [[TAG * (1 + place) + token for token in (one[0][-1], *one[1])] for place, one in enumerate(pairs)]
        tree = TokenTree.build([prompt[:-1] + rest for (prompt, _), rest in zip(pairs, rests, strict=True)])
        kept: dict[Any, list[Tensor]] = {}

        def inputs(is_chosen: np.ndarray) -> dict[str, Any]:
            runs = [np.flatnonzero(is_chosen & (tree.owner == place)) for place in range(len(pairs))]
            blocks = _PartBlocks(tree, list(filter(len, runs)), kept)
            return tree_inputs(tree.tokens[blocks.nodes] % TAG, tree.depths[blocks.nodes], blocks, self._model.device)

        if (tree.tokens < TAG).any():
            self._run(inputs(tree.tokens < TAG))
        return inputs(tree.tokens >= TAG)


class _PartBlocks(TreeBlocks):
    """Some runs of a tree's nodes. The first pass leaves its keys and values in `kept`, where later ones see them."""

    def __init__(self, tree: TokenTree, runs: list[np.ndarray], kept: dict[Any, list[Tensor]]) -> None:
        super().__init__(tree, runs)
        self.nodes, self._kept = np.concatenate(runs), kept

    def attend(
        self, layer: Any, query: Tensor, key: Tensor, value: Tensor, scale: float, softcap: float | None, dropout: float
    ) -> Tensor:
        nodes = self.index("nodes", query.device)
        blank = [states.new_zeros(len(self.tree.tokens), *states.shape[1:]) for states in (query, key, value)]
        earlier = zip([blank[0], *self._kept.get(layer, blank[1:])], (query, key, value), strict=True)
        query, key, value = (old.index_copy(0, nodes, new) for old, new in earlier)
        self._kept.setdefault(layer, [key.detach(), value.detach()])
        return super().attend(layer, query, key, value, scale, softcap, dropout).index_select(0, nodes)
