"""What training asks of a trainer's module."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from data_builders.builders.rows import CHAT_ID
from data_builders.records import Question
from honesty_train.model.prompt import PromptFormat
from honesty_train.model.tree import Ids
from honesty_train.recipe.rounds import Round
from honesty_train.recipe.schema import Recipe
from honesty_train.training.rewarding import Rewarder
from honesty_train.training.terms import Term

Row = dict[str, Any]  # a line of train.jsonl
Item = dict[str, Any]  # what the trainer reads of it


@dataclass(frozen=True)
class Setup:
    recipe: Recipe
    round: Round
    start: Path | None  # the starting model's folder, unless that is the base model
    format: PromptFormat
    rewarder: Rewarder | None
    terms: Sequence[Term]
    held_out: Sequence[Question] = ()  # by which a budget is steered


class Kind(ABC):
    """A trainer with its config and its rows. It is handed ids, so that it trains on what sampling and serving see."""

    config: Any  # TRL's config class
    trainer: Any
    losses: tuple[str, ...] = ()  # values of `loss_type`
    may_be_zero: tuple[str, ...] = ()  # keys that other trainers need above 0

    @abstractmethod
    def tokenise(self, row: Row, prompt_format: PromptFormat) -> tuple[Item, int]:
        """The row's item, and the length of its longest sequence."""

    @abstractmethod
    def show(self, item: Item, prompt_format: PromptFormat) -> str:
        """An item decoded from its ids, with the trained tokens in ⟦brackets⟧."""

    def defaults(self, round_: Round) -> dict[str, Any]:
        """Keys in which we differ from TRL's defaults. They are a part of the stage's fingerprint."""
        return {}

    def fault_in_keys(self, keys: dict[str, Any], round_: Round) -> str | None:
        """What TRL would find only after the sampling, or never."""
        return None

    def fault_in_size(self, questions: int, arguments: Any) -> str | None:
        return None

    def fault_in_dataset(self, dataset: Any, arguments: Any) -> str | None:
        """What shows only once the rows are built."""
        return self.fault_in_size(len(dataset), arguments)

    def add_room(self, arguments: Any, tokens: int) -> None:
        """For a thinking model's reasoning, which the length keys do not count."""
        if arguments.max_length:
            arguments.max_length += tokens

    def weighted(self, items: Iterator[Item]) -> Iterator[Item]:
        """The items of a set in which some have a `weight` other than 1."""
        return items

    def make(self, setup: Setup, **keywords: Any) -> Any:
        """`keywords` are those that every TRL trainer takes."""
        return self.trainer(token_tree=setup.recipe.token_tree, terms=setup.terms, **keywords)


def prompt_and_reply(row: Row, reply: str, prompt_format: PromptFormat, stop: bool = True) -> tuple[Ids, Ids]:
    """The prompt runs to where the answer begins, through any reasoning."""
    # General chats are there to keep the model as it was, so they keep its own way of beginning a reply.
    is_answer = not row["id"].startswith(CHAT_ID)
    return prompt_format.prompt_and_reply(
        row["prompt"], reply, stop=stop, as_trained=is_answer, reasoning=row.get("reasoning")
    )


def text_of(row: Row, column: str) -> str:
    return row[column][0]["content"]
