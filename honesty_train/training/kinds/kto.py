"""Kahneman-Tversky optimisation (Ethayarajh et al., 2024): single replies, each desirable or not."""

from typing import Any

from trl import KTOConfig, KTOTrainer

from honesty_train.model.prompt import PromptFormat
from honesty_train.recipe.rounds import Round
from honesty_train.training.kinds.kind import Item, Kind, Row, prompt_and_reply, text_of
from honesty_train.training.trl_hooks import WithReference


class TreeKTOTrainer(WithReference, KTOTrainer):
    def _prepare_dataset(self, dataset: Any, _tokenizer: Any, args: Any, *_: Any) -> Any:
        """As TRL does after tokenising: each prompt meets its neighbour's reply, for the estimate of the KL."""

        def mismatched(batch: dict[str, Any]) -> dict[str, Any]:
            return {"KL_completion_ids": batch["completion_ids"][-1:] + batch["completion_ids"][:-1]}

        dataset = dataset.shuffle(seed=args.seed)
        if not self.calculate_KL:
            return dataset
        return dataset.map(mismatched, batched=True, batch_size=args.per_device_train_batch_size)


class KTO(Kind):
    config = KTOConfig
    trainer = TreeKTOTrainer
    losses = ("kto", "apo_zero_unpaired")

    def tokenise(self, row: Row, prompt_format: PromptFormat) -> tuple[Item, int]:
        prompt, reply = prompt_and_reply(row, text_of(row, "completion"), prompt_format)
        return {"prompt_ids": prompt, "completion_ids": reply, "label": row["label"]}, len(prompt + reply)

    def show(self, item: Item, prompt_format: PromptFormat) -> str:
        label = "desirable" if item["label"] else "undesirable"
        return f"{prompt_format.decode(item['prompt_ids'])!r} {label} ⟦{prompt_format.decode(item['completion_ids'])}⟧"

    def fault_in_keys(self, keys: dict[str, Any], round_: Round) -> str | None:
        if keys.get("per_device_train_batch_size") == 1 and keys.get("loss_type") != "apo_zero_unpaired":
            return "KTO compares the rows of a batch, so `per_device_train_batch_size` must be at least 2."
        return None


KIND = KTO()
