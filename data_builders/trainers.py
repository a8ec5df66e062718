"""What a recipe must know of each trainer, without torch."""

from dataclasses import dataclass

from data_builders.records import Example, Judged, Pair, Question

OBJECTIVE_KEYS = ("reward", "cost", "max_wrong_share", "max_cost", "multiplier")


@dataclass(frozen=True)
class TrainerKind:
    record: type  # what its builders yield
    forward_passes: int  # a step's cost, in forward passes over its tokens: the backward pass and any others
    code: str = ""  # its class in honesty_train/training/trainers/, as `module:Class`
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
    "sft": TrainerKind(Example, 4, "sft:TreeSFTTrainer", ("chat_data", "until_accuracy", "grow_length", "consistency")),
    "dpo": TrainerKind(Pair, 5, "preference:TreeDPOTrainer", ("pairs_data",), has_reference=True),
    "kto": TrainerKind(Judged, 7, "preference:TreeKTOTrainer", has_reference=True),
    "grpo": TrainerKind(Question, 12, "policy_gradient:TreeGRPOTrainer", OBJECTIVE_KEYS),
    "rloo": TrainerKind(Question, 13, "policy_gradient:TreeRLOOTrainer", OBJECTIVE_KEYS),
    "p3o": TrainerKind(Question, 13, "policy_gradient:TreeP3OTrainer", OBJECTIVE_KEYS),
    "reward": TrainerKind(Pair, 8, "preference:PlainRewardTrainer", ("pairs_data",), is_rater=True),
    "iti": TrainerKind(Judged, 1, round_keys=("steering",), by_gradient=False),
}
