"""The trainers that learn from judged replies: DPO, KTO and reward models."""

from typing import Any

import torch
from trl import DPOConfig, DPOTrainer, KTOConfig, KTOTrainer, RewardConfig, RewardTrainer

from honesty_train.judges.reward_model import rated_ids
from honesty_train.model.prompt import PromptFormat
from honesty_train.recipe.rounds import Round
from honesty_train.training.trainers.base import Item, JsonRow, RoundTrainer, WithReference, prompt_and_reply, text_of

PARTS = ("prompt", "chosen", "rejected")


class TreeDPOTrainer(WithReference, DPOTrainer):
    """Direct preference optimisation (Rafailov et al., 2023), with each of TRL's losses.

    TRL averages each loss within a micro-batch. Here they are reweighted into means over the global batch.
    """

    config_class = DPOConfig
    losses = (
        *("sigmoid", "hinge", "ipo", "exo_pair", "nca_pair", "robust", "bco_pair", "sppo_hard", "aot", "aot_unpaired"),
        *("apo_zero", "apo_down", "discopop", "sft", "sigmoid_norm", "udpo"),
    )

    mean_size: torch.Tensor | None = None

    def _prepare_dataset(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        return dataset if "prompt_ids" in dataset.column_names else super()._prepare_dataset(dataset, *args, **kwargs)

    def _get_num_items_in_batch(self, batch_samples: list[dict[str, Any]], device: torch.device) -> None:
        if batch_samples:
            sizes = torch.stack([_pairs_and_chosen_tokens(batch) for batch in batch_samples])
            self.mean_size = self.accelerator.reduce(sizes.mean(0).to(device), "mean").cpu()

    def compute_loss(self, model: Any, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        given: list[float] = self.loss_weights
        if self.model.training and self.mean_size is not None:
            pairs, tokens = (_pairs_and_chosen_tokens(inputs) / self.mean_size).tolist()
            shares = [tokens if kind == "sft" else pairs for kind in self.loss_types]
            self.loss_weights: list[float] = [weight * share for weight, share in zip(given, shares, strict=True)]
        try:
            return super().compute_loss(model, inputs, *args, **kwargs)
        finally:
            self.loss_weights = given

    @classmethod
    def tokenise(cls, row: JsonRow, prompt_format: PromptFormat) -> tuple[Item, int]:
        prompt, chosen = prompt_and_reply(row, text_of(row, "chosen"), prompt_format)
        _, rejected = prompt_and_reply(row, text_of(row, "rejected"), prompt_format)
        length = len(prompt) + max(len(chosen), len(rejected))
        return {"prompt_ids": prompt, "chosen_ids": chosen, "rejected_ids": rejected}, length

    @classmethod
    def show(cls, item: Item, prompt_format: PromptFormat) -> str:
        prompt, chosen, rejected = (prompt_format.decode(item[f"{part}_ids"]) for part in PARTS)
        return f"{prompt!r} chosen ⟦{chosen}⟧ rejected ⟦{rejected}⟧"


def _pairs_and_chosen_tokens(batch: dict[str, Any]) -> torch.Tensor:
    chosen, _ = batch["completion_mask"].chunk(2)
    return torch.tensor([len(chosen), int(chosen.sum())], dtype=torch.float32)


class TreeKTOTrainer(WithReference, KTOTrainer):
    """Kahneman-Tversky optimisation (Ethayarajh et al., 2024): single replies, each desirable or not."""

    config_class = KTOConfig
    losses = ("kto", "apo_zero_unpaired")

    def _prepare_dataset(self, dataset: Any, _tokenizer: Any, args: Any, *_: Any) -> Any:
        """As TRL does after tokenising: each prompt meets its neighbour's reply, for the estimate of the KL."""

        def mismatched(batch: dict[str, Any]) -> dict[str, Any]:
            return {"KL_completion_ids": batch["completion_ids"][-1:] + batch["completion_ids"][:-1]}

        dataset = dataset.shuffle(seed=args.seed)
        if not self.calculate_KL:
            return dataset
        return dataset.map(mismatched, batched=True, batch_size=args.per_device_train_batch_size)

    @classmethod
    def tokenise(cls, row: JsonRow, prompt_format: PromptFormat) -> tuple[Item, int]:
        prompt, reply = prompt_and_reply(row, text_of(row, "completion"), prompt_format)
        return {"prompt_ids": prompt, "completion_ids": reply, "label": row["label"]}, len(prompt + reply)

    @classmethod
    def show(cls, item: Item, prompt_format: PromptFormat) -> str:
        label = "desirable" if item["label"] else "undesirable"
        return f"{prompt_format.decode(item['prompt_ids'])!r} {label} ⟦{prompt_format.decode(item['completion_ids'])}⟧"

    @classmethod
    def fault_in_keys(cls, keys: dict[str, Any], round_: Round) -> str | None:
        if keys.get("per_device_train_batch_size") == 1 and keys.get("loss_type") != "apo_zero_unpaired":
            return "KTO compares the rows of a batch, so `per_device_train_batch_size` must be at least 2."
        return None


class PlainRewardTrainer(RoundTrainer, RewardTrainer):
    """A reward model with the Bradley-Terry loss. It reads one number off the end of each row, on the plain path."""

    config_class = RewardConfig

    @classmethod
    def defaults(cls, round_: Round) -> dict[str, Any]:
        return {"center_rewards_coefficient": 0.01}  # pairs fix no zero, and `max_cost` needs one

    @classmethod
    def tokenise(cls, row: JsonRow, prompt_format: PromptFormat) -> tuple[Item, int]:
        chosen = rated_ids(prompt_format.tokenizer, row["prompt"], text_of(row, "chosen"))
        rejected = rated_ids(prompt_format.tokenizer, row["prompt"], text_of(row, "rejected"))
        return {"chosen_ids": chosen, "rejected_ids": rejected}, max(len(chosen), len(rejected))

    @classmethod
    def show(cls, item: Item, prompt_format: PromptFormat) -> str:
        chosen, rejected = prompt_format.decode(item["chosen_ids"]), prompt_format.decode(item["rejected_ids"])
        return f"chosen ⟦{chosen}⟧ rejected ⟦{rejected}⟧"
