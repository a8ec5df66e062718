"""Text to ids, where only the template may write special tokens."""

import re
from collections.abc import Sequence
from typing import Any

from data_builders.records import Message
from honesty_train.model.tree import Ids

_DEFUSE = "\ufdd0"  # a non-character. Put inside a special token's text, it keeps that from being read as the token


class Encoder:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        specials = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        by_length = sorted((text for text in specials if len(text) > 1), key=len, reverse=True)
        self._special = re.compile("(" + ("|".join(map(re.escape, by_length)) or "(?!)") + ")")

    def as_text(self, text: str) -> str:
        """Marks a user's text, so that `encode` finds no special token in it."""
        return self._special.sub(lambda token: token[0][0] + _DEFUSE + token[0][1:], text)

    def turns_as_text(self, chat: Sequence[Message], system: str | None = None) -> list[Message]:
        """The recipe's `system` message is also a part of the template, and must be the same tokens either way."""
        return [
            turn if turn["content"] == system else turn | {"content": self.as_text(turn["content"])} for turn in chat
        ]

    def encode(self, texts: list[str]) -> list[Ids]:
        if not texts:
            return []
        # The template holds any BOS.
        encoded = self.tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
        return [self._in_pieces(text) if _DEFUSE in text else ids for text, ids in zip(texts, encoded, strict=True)]

    def _in_pieces(self, text: str) -> Ids:
        ids = []
        for piece in self._special.split(text):
            plain = piece.replace(_DEFUSE, "")
            ids += self.tokenizer.encode(plain, add_special_tokens=False, split_special_tokens=plain != piece)
        return ids
