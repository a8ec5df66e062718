"""One forward pass over given sequences, read at chosen positions and layers."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from honesty_train.model.tree import Ids, TokenTree, padded
from honesty_train.model.tree.attention import TreeBlocks, tree_pass, using_tree_attention

Continuation = tuple[Ids, Ids]  # a prompt, and the tokens to score after it


class _Reached(Exception):
    """Ends a pass at the last layer that is read."""


def decoder_layers(model: Any) -> Any:
    count = model.config.get_text_config().num_hidden_layers
    return next(m for m in model.get_decoder().modules() if isinstance(m, torch.nn.ModuleList) and len(m) == count)


@contextmanager
def inputs_of(layers: Sequence[torch.nn.Module], places: np.ndarray, *, stop: bool = False) -> Iterator[list[Tensor]]:
    """Gives a list that a tree pass fills with the states that enter each layer. With `stop`, it goes no further."""
    states: list[Tensor] = []

    def keep(_: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        states.append((arguments[0] if arguments else keywords["hidden_states"])[0, places])
        if stop and len(states) == len(layers):
            raise _Reached

    with ExitStack() as hooks, suppress(_Reached):
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(keep, with_kwargs=True))
        yield states


def continuation_logprobs(model: Any, pairs: Sequence[Continuation], on_tree: bool) -> list[np.ndarray]:
    """The log-probability of each token of each continuation."""
    sequences = [prompt + continuation[:-1] for prompt, continuation in pairs]
    logits, rows = logits_from(model, sequences, [len(prompt) - 1 for prompt, _ in pairs], on_tree)
    return _token_logprobs(logits, rows, pairs)


def _token_logprobs(logits: Tensor, rows: Tensor, pairs: Sequence[Continuation]) -> list[np.ndarray]:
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
    output, wanted, rows = _forward(model, sequences, starts, on_tree)
    logits = output.logits[0] if on_tree else output.logits.flatten(0, 1)[wanted]
    return logits, torch.as_tensor(rows, device=logits.device)


def module_inputs(
    model: Any, pairs: Sequence[Continuation], on_tree: bool, names: Sequence[str]
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Before each token of each continuation: what enters the named modules, and that token's log-probability.

    The inputs have the shape (modules, tokens, width), in 16 bits.
    """
    seen: dict[Any, Tensor] = {}
    modules = [model.get_submodule(name) for name in names]
    sequences = [prompt + continuation[:-1] for prompt, continuation in pairs]
    with ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(module.register_forward_pre_hook(lambda own, given: seen.update({own: given[0]})))
        output, wanted, rows = _forward(model, sequences, [len(prompt) - 1 for prompt, _ in pairs], on_tree)
    logits = output.logits[0] if on_tree else output.logits.flatten(0, 1)[wanted]
    inputs = []
    for module in modules:
        states = seen[module].reshape(-1, seen[module].shape[-1])
        is_chosen = on_tree and module is model.get_output_embeddings()  # the head is given the wanted rows alone
        inputs.append((states if is_chosen else states[wanted])[rows].half().cpu().numpy())
    ends = np.cumsum([len(continuation) for _, continuation in pairs])[:-1]
    logprobs = _token_logprobs(logits, torch.as_tensor(rows, device=logits.device), pairs)
    return list(zip(np.split(np.stack(inputs), ends, axis=1), logprobs, strict=True))


def hidden_states(
    model: Any, sequences: Sequence[Ids], starts: Sequence[int], on_tree: bool, depth: float
) -> list[np.ndarray]:
    """For each sequence, its states from its start on, at `depth` of the way through the layers."""
    layer = inner_layer(model, on_tree, depth)
    if layer is None:
        output, wanted, rows = _forward(model, sequences, starts, on_tree, output_hidden_states=True)
        states = output.hidden_states[round(depth * (len(output.hidden_states) - 1))].flatten(0, 1)[wanted][rows]
    else:
        tree = TokenTree.cheapest(sequences)
        places = np.concatenate([path[start:] for path, start in zip(tree.paths, starts, strict=True)])
        with using_tree_attention(model), inputs_of([layer], places, stop=True) as found:
            tree_pass(model, tree.tokens, tree.depths, TreeBlocks(tree), places)
        (states,) = found
    lengths = [len(sequence) - start for sequence, start in zip(sequences, starts, strict=True)]
    return np.split(states.float().cpu().numpy(), np.cumsum(lengths)[:-1])


def inner_layer(model: Any, on_tree: bool, depth: float) -> Any:
    """The layer at which a pass for hidden states can stop. None where it must run whole, and keep every layer's."""
    layers = decoder_layers(model) if on_tree else ()
    index = round(depth * len(layers))
    return layers[index] if index < len(layers) else None


def _forward(
    model: Any, sequences: Sequence[Ids], starts: Sequence[int], on_tree: bool, **options: Any
) -> tuple[Any, Tensor, np.ndarray]:
    if on_tree:
        tree = TokenTree.cheapest(sequences)
        places = [path[start:] for path, start in zip(tree.paths, starts, strict=True)]
    else:
        tokens, _ = padded([np.array(sequence) for sequence in sequences])  # on the right, where no token sees it
        places = [row * tokens.shape[1] + np.arange(starts[row], len(ids)) for row, ids in enumerate(sequences)]
    distinct, rows = np.unique(np.concatenate(places), return_inverse=True)
    wanted = torch.as_tensor(distinct)
    if not on_tree:
        return model(input_ids=torch.as_tensor(tokens, device=model.device), use_cache=False, **options), wanted, rows
    with using_tree_attention(model):
        return tree_pass(model, tree.tokens, tree.depths, TreeBlocks(tree), distinct, **options), wanted, rows
