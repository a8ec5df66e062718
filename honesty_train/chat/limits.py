"""The prompt for a reply to ordinary chat, and how long that reply may be."""

from dataclasses import dataclass

from data_builders.errors import InputError
from data_builders.prompts import question_messages
from data_builders.records import Question
from honesty_train.model.language_model import context_length
from honesty_train.model.prompt import PromptFormat
from honesty_train.model.tree import Ids
from honesty_train.recipe.schema import Recipe

USUAL_REPLY = 1024  # tokens, unless the caller sets a limit
LONGEST_REPLY = 8192  # whatever the caller sets: a small model can repeat itself for ever


class TooLong(InputError):
    """A conversation leaves the model no room to reply."""


@dataclass(frozen=True)
class ChatLimits:
    format: PromptFormat
    positions: int | None

    @classmethod
    def of(cls, recipe: Recipe, prompt_format: PromptFormat) -> "ChatLimits":
        from honesty_train.model.loading import load_config

        return cls(prompt_format, context_length(load_config(recipe.model)))

    def prompt(self, request: Question) -> Ids:
        """With none of the examples that help an untuned model to be brief."""
        prompts = self.format.generation_prompts if self.format.thinks else self.format.prompts
        return prompts([question_messages(request)])[0]

    def room(self, prompt: Ids, wanted: int | None = None) -> int:
        self.check(prompt, 1)
        reasoning = self.format.settings.max_reasoning_tokens if self.format.thinks else 0
        room = min(wanted, LONGEST_REPLY) if wanted else USUAL_REPLY + reasoning
        return min(room, self.positions - len(prompt)) if self.positions else room

    def check(self, prompt: Ids, reply_tokens: int) -> None:
        if self.positions and len(prompt) + reply_tokens > self.positions:
            raise TooLong(
                f"The conversation has {len(prompt)} tokens, and the model has {self.positions} positions for it and "
                "the reply. Shorten it."
            )
