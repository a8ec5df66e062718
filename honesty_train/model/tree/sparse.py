"""Attention to scattered slots of the cache, as two sparse products. On a CPU, copying them out takes longer."""

import warnings

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from honesty_train.model.tree.attention import capped, shares_of


class SparseAttention:
    """Which keys each head of each token sees. It serves all the layers of a step that are alike."""

    def __init__(self, slots: np.ndarray, visible: np.ndarray, heads: int, keys: Tensor) -> None:
        """`slots` and `visible` have a row for each token."""
        counts, key_heads = visible.sum(1), keys.shape[1]
        slots = np.sort(np.where(visible, slots, len(keys)))[:, : counts.max()]  # a sparse row must be in order
        columns = slots[:, None] * key_heads + (np.arange(heads) // (heads // key_heads))[:, None]
        real = (np.arange(slots.shape[1]) < counts.repeat(heads)[:, None]).ravel()
        self._columns = torch.from_numpy(columns.ravel()[real].astype(np.int32))
        self._starts = torch.from_numpy(np.append(0, counts.repeat(heads).cumsum()).astype(np.int32))
        # Softmax needs rows of one length.
        self._padding, self._unpadding = torch.from_numpy(real.cumsum() - 1), torch.from_numpy(np.flatnonzero(real))
        self._mask = torch.from_numpy(np.where(real, 0, -np.inf).astype(np.float32)).view(len(slots), heads, -1)
        size, zeros = (len(slots) * heads, len(keys) * key_heads), torch.zeros(len(self._columns))
        with warnings.catch_warnings(action="ignore"):  # that the layout is in beta
            self._pattern = torch.sparse_csr_tensor(self._starts, self._columns, zeros, size, check_invariants=False)

    def __call__(self, query: Tensor, keys: Tensor, values: Tensor, softcap: float | None) -> tuple[Tensor, Tensor]:
        """The output, and the log-sum-exp of the scores. `query` is scaled, and in float32."""
        with torch.autocast("cpu", enabled=False):
            products = torch.sparse.sampled_addmm(self._pattern, query.flatten(0, 1), keys.flatten(0, 1).T).values()
            scores = capped(products, softcap).index_select(0, self._padding).view_as(self._mask).add_(self._mask)
            shares, total = shares_of(scores)
            weights = shares.flatten().index_select(0, self._unpadding).to(values.dtype)
            output = embedding_bag(
                self._columns, values.flatten(0, 1), self._starts[:-1], mode="sum", per_sample_weights=weights
            )
        return output.unflatten(0, query.shape[:2]), total
