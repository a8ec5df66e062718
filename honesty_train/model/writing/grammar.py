"""Replies that fit a JSON schema, by llguidance."""

from typing import Any

import llguidance.hf
import numpy as np
import torch
from llguidance import LLMatcher, LLTokenizer
from torch import Tensor

from data_builders.errors import InputError
from honesty_train.model.prompt import PromptFormat

# With free white space, a small model can write line breaks until its limit.
LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": ", "coerce_one_of": True}


class BadSchema(InputError):
    """A JSON schema is not valid, or decoding cannot keep to it."""

    def __init__(self, problem: str) -> None:
        super().__init__(f"The JSON schema cannot be used: {problem.splitlines()[0][:300]}")


def checked_grammar(schema: dict[str, Any]) -> str:
    try:
        grammar = LLMatcher.grammar_from_json_schema(schema, overrides=LAYOUT)
    except ValueError as error:
        raise BadSchema(str(error)) from error
    if problem := LLMatcher.validate_grammar(grammar):
        raise BadSchema(problem)
    return grammar


def vocabulary(prompt_format: PromptFormat) -> LLTokenizer:
    return llguidance.hf.from_tokenizer(prompt_format.tokenizer, eos_token=prompt_format.end_id)


class Grammar:
    """Follows one reply, and says which tokens may come next."""

    def __init__(self, tokens: LLTokenizer, schema: dict[str, Any]) -> None:
        self._matcher = LLMatcher(tokens, checked_grammar(schema), log_level=0)

    def mask(self, logits: Tensor) -> None:
        """Rules out the others in a row of logits, which may be longer than the tokenizer's vocabulary."""
        bits = np.frombuffer(self._matcher.compute_bitmask(), dtype=np.uint8)
        allowed = np.unpackbits(bits, count=len(logits), bitorder="little")
        logits.masked_fill_(torch.as_tensor(allowed == 0, device=logits.device), -torch.inf)

    def advance(self, token: int) -> BadSchema | None:
        """Gives an error where the schema has proved too complex."""
        self._matcher.consume_token(token)
        return BadSchema(self._matcher.get_error()) if self._matcher.is_error() else None
