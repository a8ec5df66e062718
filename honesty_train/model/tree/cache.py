"""Keys and values for sampling on the tree: a row per prompt, which all of that prompt's branches share.

A long beginning that all prompts have in common, the trunk, is kept once and not in each row.
"""

import numpy as np
import torch
from torch import Tensor

from honesty_train.model.tree.attention import Blocks, TreeBlocks
from honesty_train.model.tree.trie import TokenTree, padded

GROWTH = 32  # slots; branching is far below its worst case, so room is added as it is needed
SHORTEST_TRUNK = 48


class BranchCache:
    """Nothing is evicted: a sliding window is a matter for the mask."""

    def __init__(self, tree: TokenTree) -> None:
        self.trunk_length = _trunk_length(tree)
        self.trunk: dict[torch.nn.Module, tuple[Tensor, Tensor]] = {}  # keys and values, each (heads, tokens, size)
        # `visible` has a line for each live branch.
        self.prompt_nodes, self.visible = padded([path[self.trunk_length :] for path in tree.paths])
        self.depths = tree.depths[self.prompt_nodes]
        self.filled = self.visible.sum(1)
        self.branch_rows = np.arange(len(tree.paths))
        self.branch_depths = self.trunk_length + self.filled - 1
        self.layers: dict[torch.nn.Module, list[Tensor]] = {}  # keys and values, each (rows, heads, slots, size)

    def branch(self, parents: np.ndarray) -> "StepBlocks":
        """Replace the live branches by one child for each entry of `parents`, which is sorted."""
        self.branch_rows, self.branch_depths = self.branch_rows[parents], self.branch_depths[parents] + 1
        self._drop_finished_rows()
        rows = self.branch_rows
        counts = np.bincount(rows, minlength=len(self.filled))
        firsts = np.cumsum(counts) - counts
        slots = self.filled[rows] + np.arange(len(rows)) - firsts[rows]
        self.filled = self.filled + counts
        extra = ((0, 0), (0, max(0, self.filled.max() - self.depths.shape[1])))
        self.visible, self.depths = np.pad(self.visible[parents], extra), np.pad(self.depths, extra)
        self.visible[np.arange(len(rows)), slots] = True
        self.depths[rows, slots] = self.branch_depths
        columns = np.arange(counts.max())
        real = columns < counts[:, None]
        return StepBlocks(self, np.where(real, firsts[:, None] + columns, 0), real, slots)

    def _drop_finished_rows(self) -> None:
        live, renumbered = np.unique(self.branch_rows, return_inverse=True)
        if len(live) > 0.6 * len(self.filled):  # copying the cache would cost more than the idle rows do
            return
        self.branch_rows, self.filled, self.depths = renumbered, self.filled[live], self.depths[live]
        for stored in self.layers.values():
            stored[:] = [states[torch.as_tensor(live, device=states.device)] for states in stored]


def _trunk_length(tree: TokenTree) -> int:
    """Attending to a trunk apart takes more operations, which pays only where it is most of each prompt."""
    lengths = [len(path) for path in tree.paths]
    common = int((np.bincount(np.concatenate(tree.paths)) == len(lengths)).sum())
    pays = len(lengths) > 1 and common >= max(SHORTEST_TRUNK, np.mean(lengths) / 2)
    return min(common, min(lengths) - 1) if pays else 0


class PromptBlocks(TreeBlocks):
    """The prompts' tree, whose keys and values are also copied to each prompt's row."""

    def __init__(self, tree: TokenTree, cache: BranchCache, room: int) -> None:
        super().__init__(tree)
        self.cache = cache
        self.slot_nodes = np.pad(cache.prompt_nodes, ((0, 0), (0, min(room, GROWTH))))

    def keys_and_values(self, layer: torch.nn.Module, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        cache = self.cache
        cache.layers[layer] = [self.gather(s, "slot_nodes").transpose(1, 2).contiguous() for s in (key, value)]
        length = cache.trunk_length
        if length:
            cache.trunk[layer] = key[:length].transpose(0, 1).clone(), value[:length].transpose(0, 1).clone()
        return super().keys_and_values(layer, key, value)


class StepBlocks(Blocks):
    """One new token on each live branch."""

    def __init__(self, cache: BranchCache, queries: np.ndarray, real: np.ndarray, slots: np.ndarray) -> None:
        # Padding queries see everything, at depth 0, so that no window leaves them without a key.
        visible = cache.visible[queries] | ~real[:, :, None]
        query_depths = np.where(real, cache.branch_depths[queries], 0)
        super().__init__(queries, real, visible, (query_depths, cache.depths))
        self.cache, self.rows, self.slots = cache, cache.branch_rows, slots
        self.trunk, self.token_depths = cache.trunk, cache.branch_depths

    def keys_and_values(self, layer: torch.nn.Module, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        stored, used = self.cache.layers[layer], self.visible.shape[2]
        missing = used - stored[0].shape[2]
        if missing > 0:
            stored[:] = [
                torch.nn.functional.pad(states, (0, 0, 0, missing + max(GROWTH, used // 4))) for states in stored
            ]
        for states, new in zip(stored, (key, value), strict=True):
            states[self.index("rows", new.device), :, self.index("slots", new.device)] = new
        return stored[0][:, :, :used], stored[1][:, :, :used]
