"""One forward pass over given sequences, read at chosen positions and layers."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from honesty_train.model.tree import Ids, TokenTree, padded
from honesty_train.model.tree.attention import TreeBlocks, tree_inputs, using_tree_attention

Continuation = tuple[Ids, Ids]  # a prompt, and the tokens to score after it


class _Reached(Exception):
    """Ends a pass at the last layer that is read."""


def decoder_layers(model: Any) -> Any:
    count = model.config.get_text_config().num_hidden_layers
    return next(m for m in model.get_decoder().modules() if isinstance(m, torch.nn.ModuleList) and len(m) == count)


def name_in(model: Any, module: Any) -> str:
    return next(name for name, candidate in model.named_modules() if candidate is module)


@contextmanager
def inputs_of(modules: Sequence[torch.nn.Module], places: np.ndarray, *, stop: bool = False) -> Iterator[list[Tensor]]:
    """Gives a list that a pass fills with the states that enter each module. With `stop`, it goes no further."""
    states, seen = list[Tensor](), dict[Any, Tensor]()

    def keep(module: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        seen[module] = (arguments[0] if arguments else keywords["hidden_states"]).flatten(0, -2)[places]
        if seen.keys() == set(modules):
            states[:] = map(seen.__getitem__, modules)
            if stop:
                raise _Reached

    with ExitStack() as hooks, suppress(_Reached):
        for module in modules:
            hooks.enter_context(module.register_forward_pre_hook(keep, with_kwargs=True))
        yield states


class FixedLayers:
    """The first layers of a model, for passes whose input never changes. Only the first pass computes them."""

    def __init__(self, model: Any, layers: Iterable[Any]) -> None:
        shares_keys = getattr(model.config.get_text_config(), "num_kv_shared_layers", 0)  # which later layers then read
        self._layers, self._output = [] if shares_keys else list(layers), list[Any]()

    @contextmanager
    def computed_once(self) -> Iterator[None]:
        with ExitStack() as undo:
            if self._output:
                for layer in self._layers:
                    undo.callback(setattr, layer, "forward", layer.forward)
                    layer.forward = lambda *_, **__: self._output[0]
            elif self._layers:
                undo.enter_context(self._layers[-1].register_forward_hook(lambda _, __, own: self._output.append(own)))
            yield


def continuation_logprobs(model: Any, pairs: Sequence[Continuation], on_tree: bool) -> list[np.ndarray]:
    """The log-probability of each token of each continuation."""
    sequences = [prompt + continuation[:-1] for prompt, continuation in pairs]
    logits, rows = logits_from(model, sequences, [len(prompt) - 1 for prompt, _ in pairs], on_tree)
    return token_logprobs(logits, rows, pairs)


def token_logprobs(logits: Tensor, rows: Any, pairs: Sequence[Continuation]) -> list[np.ndarray]:
    totals = torch.cat([part.float().logsumexp(1) for part in logits.split(64)])
    targets = torch.tensor([token for _, continuation in pairs for token in continuation], device=logits.device)
    logprobs = (logits[rows, targets].float() - totals[rows]).cpu().numpy()
    return np.split(logprobs, np.cumsum([len(continuation) for _, continuation in pairs])[:-1])


def likeliest_tokens(
    model: Any, pairs: Sequence[Continuation], on_tree: bool, count: int
) -> list[tuple[np.ndarray, np.ndarray]]:
    """At each position of each continuation, the likeliest tokens and their log-probabilities."""
    sequences = [prompt + continuation[:-1] for prompt, continuation in pairs]
    logits, rows = logits_from(model, sequences, [len(prompt) - 1 for prompt, _ in pairs], on_tree)
    ends = np.cumsum([len(continuation) for _, continuation in pairs])[:-1]
    return list(zip(*(np.split(part[rows].cpu().numpy(), ends) for part in top_tokens(logits, count)), strict=True))


def top_tokens(logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Each row's likeliest tokens, and their log-probabilities."""
    tops = [part.float().log_softmax(1).topk(count) for part in logits.split(64)]
    return torch.cat([top.indices for top in tops]), torch.cat([top.values for top in tops])


def logits_from(model: Any, sequences: Sequence[Ids], starts: Sequence[int], on_tree: bool) -> tuple[Tensor, Tensor]:
    """Distinct rows of logits, and the row for each position of each sequence from its start on."""
    with _laid_out(model, sequences, starts, on_tree) as (inputs, places):
        wanted, rows = np.unique(places, return_inverse=True)
        if on_tree:  # an array, for the reason that `tree_pass` gives
            logits = model(**inputs, logits_to_keep=wanted).logits[0]
        else:
            logits = model(**inputs).logits.flatten(0, 1)[wanted]
    return logits, torch.as_tensor(rows, device=logits.device)


def module_inputs(model: Any, pairs: Sequence[Continuation], on_tree: bool, modules: Sequence[Any]) -> list[Tensor]:
    """What enters each module, at each prompt's last token and at each token of its continuation."""
    with _whole(model, pairs, on_tree) as (inputs, places), inputs_of(modules, places, stop=True) as found:
        model(**inputs)
    return found


def hidden_states(model: Any, pairs: Sequence[Continuation], on_tree: bool, depth: float) -> Tensor:
    """At the same tokens, `depth` of the way through the layers."""
    with _whole(model, pairs, on_tree) as (inputs, places):
        states = model(**inputs, output_hidden_states=True, **{"logits_to_keep": 1} if on_tree else {}).hidden_states
    return states[round(depth * (len(states) - 1))].flatten(0, 1)[places]


def by_pair(states: Tensor, pairs: Sequence[Continuation]) -> list[np.ndarray]:
    return np.split(states.cpu().numpy(), np.cumsum([1 + len(continuation) for _, continuation in pairs])[:-1])


def inner_layer(model: Any, on_tree: bool, depth: float) -> Any:
    """The layer at which a pass for hidden states can stop. None where it must run whole, and keep every layer's."""
    layers = decoder_layers(model) if on_tree else ()
    index = round(depth * len(layers))
    return layers[index] if index < len(layers) else None


def _whole(model: Any, pairs: Sequence[Continuation], on_tree: bool) -> Any:
    return _laid_out(
        model, [prompt + rest for prompt, rest in pairs], [len(prompt) - 1 for prompt, _ in pairs], on_tree
    )


@contextmanager
def _laid_out(
    model: Any, sequences: Sequence[Ids], starts: Sequence[int], on_tree: bool
) -> Iterator[tuple[dict[str, Any], np.ndarray]]:
    """Gives the keywords of a pass, and the places in it of each sequence's tokens from its start on."""
    if on_tree:
        tree = TokenTree.cheapest(sequences)
        places = np.concatenate([path[start:] for path, start in zip(tree.paths, starts, strict=True)])
        with using_tree_attention(model):
            yield tree_inputs(tree.tokens, tree.depths, TreeBlocks(tree), model.device), places
    else:
        tokens, real = padded([np.array(sequence) for sequence in sequences])  # on the right, where no token sees it
        places = np.flatnonzero(real & (np.arange(tokens.shape[1]) >= np.array(starts)[:, None]))
        yield {"input_ids": torch.as_tensor(tokens, device=model.device), "use_cache": False}, places
