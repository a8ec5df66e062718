"""The token tree: the trie, attention over it, its cache, and which models can take it."""

from honesty_train.model.tree.trie import Ids, TokenTree, padded, shared_length

__all__ = ["Ids", "TokenTree", "padded", "shared_length"]
