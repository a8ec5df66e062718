"""The token tree: a batch of sequences as a trie, so that each distinct prefix is computed once.

The modules beside this one have attention over it, its cache, the decode step, and which models can take it.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

Ids = list[int]

TAG = 1 << 32  # above every token's number; added to a token, it keeps that from being shared


@dataclass(frozen=True)
class TokenTree:
    """Nodes are numbered depth first, so a node's descendants follow it without a gap."""

    tokens: np.ndarray
    depths: np.ndarray  # a node's depth is its position in every sequence through it
    last_descendant: np.ndarray
    owner: np.ndarray  # one sequence through each node
    paths: list[np.ndarray]  # each sequence's nodes
    shared: bool

    @classmethod
    def build(cls, sequences: Sequence[Ids], share: bool = True) -> "TokenTree":
        total = sum(map(len, sequences))
        tokens, depths, last_descendant, owner = np.empty((4, total), dtype=np.int64)
        previous = previous_path = np.empty(0, dtype=np.int64)
        paths = [previous_path] * len(sequences)
        size = 0
        for index in sorted(range(len(sequences)), key=sequences.__getitem__):
            sequence = np.asarray(sequences[index], dtype=np.int64)
            common = _common_length(previous, sequence) if share else 0
            new = np.arange(size, size + len(sequence) - common)
            tokens[new], depths[new], owner[new] = sequence[common:], np.arange(common, len(sequence)), index
            size += len(new)
            paths[index] = np.concatenate([previous_path[:common], new])
            last_descendant[paths[index]] = size - 1
            previous, previous_path = sequence, paths[index]
        return cls(tokens[:size], depths[:size], last_descendant[:size], owner[:size], paths, share)

    @classmethod
    def cheapest(cls, sequences: Sequence[Ids]) -> "TokenTree":
        """Sharing needs a mask, and masked attention is slower than causal: a small saving does not pay for it."""
        tree = cls.build(sequences)
        pays = len(tree.tokens) <= 0.8 * sum(map(len, sequences)) and tree.depths.max() < 4096
        return tree if pays else cls.build(sequences, share=False)

    def ancestors(self, node: int) -> np.ndarray:
        return self.paths[self.owner[node]][: self.depths[node]]

    def mean_over_sequences(self, values: np.ndarray) -> np.ndarray:
        """For each node, the mean of `values` over the sequences through it."""
        nodes = np.concatenate(self.paths)
        return np.bincount(nodes, np.repeat(values, [len(path) for path in self.paths])) / np.bincount(nodes)


def padded(rows: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Rows filled out with their own last entry, and which entries are real."""
    lengths = np.array([len(row) for row in rows])
    columns = np.arange(lengths.max())
    starts = np.cumsum(lengths) - lengths
    return np.concatenate(rows)[starts[:, None] + np.minimum(columns, lengths[:, None] - 1)], columns < lengths[:, None]


def _common_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


def shared_length(*sequences: Ids) -> int:
    """The number of tokens with which they all begin."""
    for length, tokens in enumerate(zip(*sequences, strict=False)):
        if len(set(tokens)) > 1:
            return length
    return min(map(len, sequences), default=0)
