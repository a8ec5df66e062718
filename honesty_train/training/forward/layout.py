"""A padded or packed batch as the model will see it: unchanged, or as a token tree."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from honesty_train.model.tree import Ids, TokenTree
from honesty_train.model.tree.attention import TreeBlocks, tree_inputs


@dataclass(frozen=True)
class Layout:
    inputs: dict[str, Any]
    example_lengths: np.ndarray  # for each input token, the length of its example
    places: np.ndarray  # for each target, the input token that predicts it


def plain_layout(input_ids: Tensor, kwargs: dict[str, Any], places: np.ndarray) -> Layout:
    return Layout({"input_ids": input_ids, **kwargs}, example_lengths(input_ids, kwargs), places)


def tree_layout(
    input_ids: Tensor, kwargs: dict[str, Any], places: np.ndarray, guests: Sequence[tuple[Ids, Ids]] = ()
) -> Layout:
    """`guests` are further prompts and replies. Their replies' tokens are the last targets."""
    tokens, predicts = input_ids.cpu().numpy().ravel(), np.zeros(input_ids.numel(), dtype=bool)
    predicts[places] = True
    examples = [example for example in examples_in(input_ids, kwargs) if predicts[example].any()]
    needed = [example[: np.flatnonzero(predicts[example])[-1] + 1] for example in examples]
    further = [prompt + reply for prompt, reply in guests]
    tree = TokenTree.cheapest([tokens[example].tolist() for example in needed] + [ids[:-1] for ids in further])
    nodes = np.empty(len(tokens), dtype=np.int64)
    nodes[np.concatenate(needed)] = np.concatenate(tree.paths[: len(needed)])
    of_guests = [path[len(prompt) - 1 :] for path, (prompt, _) in zip(tree.paths[len(needed) :], guests, strict=True)]
    return Layout(
        inputs=tree_inputs(tree.tokens, tree.depths, TreeBlocks(tree), input_ids.device),
        example_lengths=tree.mean_over_sequences(np.array([*map(len, examples), *map(len, further)])),
        places=np.concatenate([nodes[places], *of_guests]),
    )


def example_lengths(input_ids: Tensor, kwargs: dict[str, Any]) -> np.ndarray:
    lengths = np.full(input_ids.numel(), np.inf)  # padding gets no noise
    for example in examples_in(input_ids, kwargs):
        lengths[example] = len(example)
    return lengths


def examples_in(input_ids: Tensor, kwargs: dict[str, Any]) -> list[np.ndarray]:
    """Each example's places in the flattened batch, whether rows are padded or packed."""
    places = np.arange(input_ids.numel()).reshape(input_ids.shape)
    mask, positions = kwargs.get("attention_mask"), kwargs.get("position_ids")
    if mask is not None:
        return [row[real] for row, real in zip(places, mask.bool().cpu().numpy(), strict=True)]
    if positions is not None:
        return np.split(places.ravel(), np.flatnonzero(positions.cpu().numpy().ravel() == 0)[1:])
    return list(places)
