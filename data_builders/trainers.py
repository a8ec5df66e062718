"""What a recipe must know of each trainer, without torch. Its code is honesty_train/training/kinds/NAME.py."""

from dataclasses import dataclass

from data_builders.records import Example, Judged, Pair, Question

OBJECTIVE_KEYS = ("reward", "cost", "max_wrong_share", "max_cost", "multiplier")


@dataclass(frozen=True)
class TrainerKind:
    record: type  # what its builders yield
    forward_passes: int  # a step's cost, in forward passes over its tokens: the backward pass and any others
    round_keys: tuple[str, ...] = ()  # keys of a round that other trainers do not take
    has_reference: bool = False  # it is given a frozen copy of its starting model
    is_rater: bool = False  # its model scores replies, and cannot answer
    by_gradient: bool = True  # False for the one that is fitted from hidden states, and takes no `train` keys

    @property
    def takes_anchor(self) -> bool:
        return self.by_gradient and not self.is_rater

    @property
    def draws_replies(self) -> bool:
        """It learns from rewards on replies that it draws while it trains."""
        return self.record is Question


TRAINERS: dict[str, TrainerKind] = {
    "sft": TrainerKind(
        Example, forward_passes=4, round_keys=("chat_data", "until_accuracy", "grow_length", "consistency")
    ),
    "dpo": TrainerKind(Pair, forward_passes=5, round_keys=("pairs_data",), has_reference=True),
    "kto": TrainerKind(Judged, forward_passes=7, has_reference=True),
    "grpo": TrainerKind(Question, forward_passes=12, round_keys=OBJECTIVE_KEYS),
    "rloo": TrainerKind(Question, forward_passes=13, round_keys=OBJECTIVE_KEYS),
    "p3o": TrainerKind(Question, forward_passes=13, round_keys=OBJECTIVE_KEYS),
    "reward": TrainerKind(Pair, forward_passes=8, round_keys=("pairs_data",), is_rater=True),
    "iti": TrainerKind(Judged, forward_passes=1, round_keys=("steering",), by_gradient=False),
}
