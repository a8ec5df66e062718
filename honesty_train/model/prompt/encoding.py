"""Text to ids, where only the template may write the tokens that mark roles, turns, reasoning and tools."""

import copy
import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from tokenizers import AddedToken

from data_builders.records import Message
from honesty_train.model.tree import Ids

_DEFUSE = "\ufdd0"  # a non-character. Put inside a marker's text, it keeps that from being read as the token
_BRACKETED = re.compile(r"<.+>|\[.+\]")
_WITH_BARS = re.compile(r"<[|\uff5c].*>|<.*[|\uff5c]>")


class Encoder:
    """`reasoning_marks` is the text around a turn's reasoning, which a template looks for in earlier replies."""

    def __init__(self, tokenizer: Any, reasoning_marks: str = "") -> None:
        self.tokenizer = tokenizer
        markers = _markers(tokenizer)
        self._ordinary = [token.content for token in markers if not token.special]
        self._marker = _any_of([token.content for token in markers])
        self._marker_in_reply = _any_of([t.content for t in markers if t.special or t.content not in reasoning_marks])

    def as_text(self, text: str) -> str:
        """Marks a user's text, so that `encode` finds no marker in it."""
        return self._marker.sub(_defused, text)

    def values_as_text(self, value: Any) -> Any:
        """As `as_text`, for every string of a JSON value."""
        if isinstance(value, dict):
            return {self.as_text(key): self.values_as_text(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return list(map(self.values_as_text, value))
        return self.as_text(value) if isinstance(value, str) else value

    def turns_as_text(self, chat: Sequence[Message], system: str | None = None) -> list[Message]:
        """The recipe's `system` message is also a part of the template, and must be the same tokens either way."""
        turns = []
        for turn in chat:
            marker = self._marker_in_reply if turn["role"] == "assistant" else self._marker
            content = turn["content"]
            if len(turn) > 2:  # a call to a tool, or its result
                turn = self.values_as_text(turn)
            turns.append(turn if content == system else turn | {"content": marker.sub(_defused, content)})
        return turns

    def encode(self, texts: list[str]) -> list[Ids]:
        if not texts:
            return []
        # The template holds any BOS.
        encoded = self.tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
        return [self._in_pieces(text) if _DEFUSE in text else ids for text, ids in zip(texts, encoded, strict=True)]

    def _in_pieces(self, text: str) -> Ids:
        ids = []
        for piece in self._marker.split(text):
            if _DEFUSE in piece:
                plain = piece.replace(_DEFUSE, "")
                ids += self._splitting.encode(plain, add_special_tokens=False, split_special_tokens=True)
            else:
                ids += self.tokenizer.encode(piece, add_special_tokens=False)
        return ids

    @cached_property
    def _splitting(self) -> Any:
        """A tokenizer that calls every marker special, since it can read only special tokens as plain text."""
        if not self._ordinary:
            return self.tokenizer
        tokenizer = copy.deepcopy(self.tokenizer)
        tokenizer.add_tokens([AddedToken(text, special=True, normalized=False) for text in self._ordinary], True)
        return tokenizer


def _markers(tokenizer: Any) -> list[AddedToken]:
    """Many tokenizers do not call their role markers special. Other added tokens, such as Gemma's <table>, are text."""
    template = " ".join([str(tokenizer.chat_template), *tokenizer.all_special_tokens])  # it writes these by name
    markers = []
    for token in tokenizer.added_tokens_decoder.values():
        text = token.content.strip()
        in_template = _BRACKETED.fullmatch(text) and (text in template or text.replace("/", "", 1) in template)
        # A template may put a marker together from its parts, as in '<|' + role + '|>'.
        if len(token.content) > 1 and (token.special or in_template or _WITH_BARS.fullmatch(text)):
            markers.append(token)
    return markers


def _any_of(texts: Sequence[str]) -> re.Pattern[str]:
    longest_first = sorted(texts, key=len, reverse=True)
    return re.compile("(" + ("|".join(map(re.escape, longest_first)) or "(?!)") + ")")


def _defused(marker: re.Match[str]) -> str:
    return marker[0][0] + _DEFUSE + marker[0][1:]
