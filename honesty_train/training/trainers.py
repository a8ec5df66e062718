"""TRL's trainers. Their losses and options are their own; the forward pass and the noise are ours."""

import logging
import shutil
import types
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from transformers import TrainerCallback
from trl import DPOTrainer, KTOTrainer, RewardTrainer, SFTTrainer

from honesty_train import runtime
from honesty_train.model.tree.support import takes_tree
from honesty_train.training.forward import IGNORED, TreeForward
from honesty_train.training.sharding import launched_sharding

log = logging.getLogger(__name__)


class OnTree:
    """Comes before a TRL trainer in the bases."""

    def __init__(self: Any, *args: Any, token_tree: bool = True, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        model = self.model.get_base_model() if hasattr(self.model, "get_base_model") else self.model
        sharded = self.is_deepspeed_enabled or self.is_fsdp_enabled
        # SFT's label smoothing asks for all logits by a plain call.
        on_tree = token_tree and self.label_smoother is None
        # Under FSDP only the first rank has weights yet. Under ZeRO-3 none has: `begin` compares.
        on_tree = on_tree and runtime.on_main(lambda: takes_tree(model, compare=launched_sharding() != "zero3"))
        whole_logits = self.args.device.type == "cpu" and not sharded  # sharded ranks must all take the same steps
        self.tree_forward = TreeForward(model, on_tree, self.neftune_noise_alpha, whole_logits)
        if self.accelerator.native_amp:
            for layer in model.modules():
                if hasattr(layer, "cast_input_dtype_enabled"):
                    layer.cast_input_dtype_enabled = False  # PEFT would cast up what autocast then casts down
        self.neftune_noise_alpha = None  # keeps the stock hook off
        self.reference_forward = None
        if (reference := getattr(self, "ref_model", None)) is not None:
            reference = getattr(reference, "module", reference)
            self.reference_forward = TreeForward(reference, on_tree, whole_logits=whole_logits)
        for forward in filter(None, (self.tree_forward, self.reference_forward)):
            forward.temperature = getattr(self.args, "temperature", 1.0)
        self.add_callback(_Begin(self))

    def begin(self: Any) -> None:
        """Once the model is wrapped for its ranks."""
        if launched_sharding() == "zero3" and self.tree_forward.on_tree:
            model = self.tree_forward.model
            ours, model.forward = model.forward, types.MethodType(type(model).forward, model)
            fit = all(runtime.gather(takes_tree(model)))
            model.forward = ours
            for forward in filter(None, (self.tree_forward, self.reference_forward)):
                forward.on_tree = fit
        ranks, wrapper = self.args.world_size, type(self.model_wrapped).__name__
        if self.is_deepspeed_enabled:
            wrapper += f", ZeRO-{self.model_wrapped.zero_optimization_stage()}"
        if runtime.under_launcher():
            batch = ranks * self.args.per_device_train_batch_size * self.args.gradient_accumulation_steps
            log.info("Training on %d ranks (%s), with a global batch of %d.", ranks, wrapper, batch)
        elif torch.cuda.device_count() > 1:
            log.info("Training on one GPU. To use them all, launch with configs/ddp.yaml.")

    def release(self: Any) -> None:
        """DeepSpeed's hooks keep an engine alive until it is destroyed."""
        if hasattr(reference := getattr(self, "ref_model", None), "destroy"):
            reference.destroy()  # type: ignore[union-attr]
        self.accelerator.free_memory()

    def _save(self: Any, output_dir: str | None = None, state_dict: Any = None) -> None:
        super()._save(output_dir, state_dict)  # type: ignore[misc]
        # Finding DPO's frozen copy of the adapter in a checkpoint, a resume would load it and skip the trained one.
        if self.args.should_save:
            shutil.rmtree(Path(output_dir or self.args.output_dir) / "ref", ignore_errors=True)


class _Begin(TrainerCallback):
    def __init__(self, trainer: OnTree) -> None:
        self.trainer = trainer

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.trainer.begin()


class TreeSFTTrainer(OnTree, SFTTrainer):
    """A weighted set has a `weights` column, and each item holds all rows of one question, which share a prompt."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if "weights" in self.train_dataset.column_names:
            self.data_collator: Any = WeightedCollator(self.data_collator)

    def _prepare_dataset(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        return dataset if "weights" in dataset.column_names else super()._prepare_dataset(dataset, *args, **kwargs)

    def _set_signature_columns_if_needed(self) -> None:
        self._signature_columns = ["input_ids", "labels", "seq_lengths", "weights"]

    def _get_num_items_in_batch(self, batch_samples: list[dict[str, Any]], device: torch.device) -> Any:
        if not batch_samples or "row_weights" not in batch_samples[0]:
            return super()._get_num_items_in_batch(batch_samples, device)
        tokens = torch.cat([batch["labels"].ne(IGNORED).sum(1) * batch["row_weights"] for batch in batch_samples])
        total = tokens.sum().to(device)
        return self.accelerator.reduce(total, "sum") if self.args.average_tokens_across_devices else total


class WeightedCollator:
    def __init__(self, collate: Any) -> None:
        self.collate = collate

    def __call__(self, items: list[dict[str, Any]]) -> dict[str, Any]:
        rows = [row for item in items for row in zip(item["input_ids"], item["labels"], item["weights"], strict=True)]
        batch = self.collate([{"input_ids": input_ids, "labels": labels} for input_ids, labels, _ in rows])
        return batch | {"row_weights": torch.tensor([weight for *_, weight in rows])}


class WithReference(OnTree):
    def _precompute_ref_logps(self: Any, dataset: Any, name: str, *args: Any, **kwargs: Any) -> Any:
        """The first rank writes these beside the rows' own file, and the others read them. Our rows have no file."""
        folder = str(Path(self.args.output_dir) / f"{name}_rows")
        runtime.on_main(lambda: dataset.save_to_disk(folder))
        return super()._precompute_ref_logps(Dataset.load_from_disk(folder), name, *args, **kwargs)  # type: ignore[misc]


class TreeDPOTrainer(WithReference, DPOTrainer):
    """TRL averages each loss within a micro-batch. Here they are reweighted into means over the global batch."""

    _mean_size: torch.Tensor | None = None

    def _prepare_dataset(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        return dataset if "prompt_ids" in dataset.column_names else super()._prepare_dataset(dataset, *args, **kwargs)

    def _get_num_items_in_batch(self, batch_samples: list[dict[str, Any]], device: torch.device) -> None:
        if batch_samples:
            sizes = torch.stack([_pairs_and_chosen_tokens(batch) for batch in batch_samples])
            self._mean_size = self.accelerator.reduce(sizes.mean(0).to(device), "mean").cpu()

    def compute_loss(self, model: Any, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        given: list[float] = self.loss_weights
        if self.model.training and self._mean_size is not None:
            pairs, tokens = (_pairs_and_chosen_tokens(inputs) / self._mean_size).tolist()
            shares = [tokens if kind == "sft" else pairs for kind in self.loss_types]
            self.loss_weights: list[float] = [weight * share for weight, share in zip(given, shares, strict=True)]
        try:
            return super().compute_loss(model, inputs, *args, **kwargs)
        finally:
            self.loss_weights = given


def _pairs_and_chosen_tokens(batch: dict[str, Any]) -> torch.Tensor:
    chosen, _ = batch["completion_mask"].chunk(2)
    return torch.tensor([len(chosen), int(chosen.sum())], dtype=torch.float32)


class TreeKTOTrainer(WithReference, KTOTrainer):
    def _prepare_dataset(self, dataset: Any, _tokenizer: Any, args: Any, *_: Any) -> Any:
        """As TRL does after tokenising: each prompt meets its neighbour's reply, for the estimate of the KL."""

        def mismatched(batch: dict[str, Any]) -> dict[str, Any]:
            return {"KL_completion_ids": batch["completion_ids"][-1:] + batch["completion_ids"][:-1]}

        dataset = dataset.shuffle(seed=args.seed)
        return (
            dataset.map(mismatched, batched=True, batch_size=args.per_device_train_batch_size)
            if self.calculate_KL
            else dataset
        )


class PlainRewardTrainer(RewardTrainer):
    """It reads one number off the end of each row, on the plain path."""

    def __init__(self, *args: Any, token_tree: bool = True, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)

    def release(self) -> None:
        self.accelerator.free_memory()


TRAINERS: dict[str, Any] = {
    "sft": TreeSFTTrainer,
    "dpo": TreeDPOTrainer,
    "kto": TreeKTOTrainer,
    "reward": PlainRewardTrainer,
}
