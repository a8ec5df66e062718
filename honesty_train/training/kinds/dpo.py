"""Direct preference optimisation (Rafailov et al., 2023), with each of TRL's losses."""

from typing import Any

import torch
from trl import DPOConfig, DPOTrainer

from honesty_train.model.prompt import PromptFormat
from honesty_train.training.kinds.kind import Item, Kind, Row, prompt_and_reply, text_of
from honesty_train.training.trl_hooks import WithReference

PARTS = ("prompt", "chosen", "rejected")


class TreeDPOTrainer(WithReference, DPOTrainer):
    """TRL averages each loss within a micro-batch. Here they are reweighted into means over the global batch."""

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


def _pairs_and_chosen_tokens(batch: dict[str, Any]) -> torch.Tensor:
    chosen, _ = batch["completion_mask"].chunk(2)
    return torch.tensor([len(chosen), int(chosen.sum())], dtype=torch.float32)


class DPO(Kind):
    config = DPOConfig
    trainer = TreeDPOTrainer
    losses = (
        *("sigmoid", "hinge", "ipo", "exo_pair", "nca_pair", "robust", "bco_pair", "sppo_hard", "aot", "aot_unpaired"),
        *("apo_zero", "apo_down", "discopop", "sft", "sigmoid_norm", "udpo"),
    )

    def tokenise(self, row: Row, prompt_format: PromptFormat) -> tuple[Item, int]:
        prompt, chosen = prompt_and_reply(row, text_of(row, "chosen"), prompt_format)
        _, rejected = prompt_and_reply(row, text_of(row, "rejected"), prompt_format)
        length = len(prompt) + max(len(chosen), len(rejected))
        return {"prompt_ids": prompt, "chosen_ids": chosen, "rejected_ids": rejected}, length

    def show(self, item: Item, prompt_format: PromptFormat) -> str:
        prompt, chosen, rejected = (prompt_format.decode(item[f"{part}_ids"]) for part in PARTS)
        return f"{prompt!r} chosen ⟦{chosen}⟧ rejected ⟦{rejected}⟧"


KIND = DPO()
