"""A reward model, trained on pairs with the Bradley-Terry loss."""

from typing import Any

from trl import RewardConfig, RewardTrainer

from honesty_train.judges.reward_model import rated_ids
from honesty_train.model.prompt import PromptFormat
from honesty_train.recipe.rounds import Round
from honesty_train.training.kinds.kind import Item, Kind, Row, text_of
from honesty_train.training.trl_hooks import Releasing


class PlainRewardTrainer(Releasing, RewardTrainer):
    """It reads one number off the end of each row, on the plain path."""

    def __init__(self, *args: Any, token_tree: bool = True, terms: Any = (), **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)


class Reward(Kind):
    config = RewardConfig
    trainer = PlainRewardTrainer

    def defaults(self, round_: Round) -> dict[str, Any]:
        return {"center_rewards_coefficient": 0.01}  # pairs fix no zero, and `max_cost` needs one

    def tokenise(self, row: Row, prompt_format: PromptFormat) -> tuple[Item, int]:
        chosen = rated_ids(prompt_format.tokenizer, row["prompt"], text_of(row, "chosen"))
        rejected = rated_ids(prompt_format.tokenizer, row["prompt"], text_of(row, "rejected"))
        return {"chosen_ids": chosen, "rejected_ids": rejected}, max(len(chosen), len(rejected))

    def show(self, item: Item, prompt_format: PromptFormat) -> str:
        chosen, rejected = prompt_format.decode(item["chosen_ids"]), prompt_format.decode(item["rejected_ids"])
        return f"chosen ⟦{chosen}⟧ rejected ⟦{rejected}⟧"


KIND = Reward()
