"""What every trainer changes in TRL's, and the private names of TRL, transformers, peft and DeepSpeed that this takes.

A trainer's methods that begin with an underscore all override one of TRL's. A test holds them to that.
"""

import logging
import shutil
import sys
import types
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from datasets import Dataset
from transformers import TrainerCallback

from honesty_train import runtime
from honesty_train.model.tree.support import takes_tree
from honesty_train.training.forward.on_tree import Guests, TreeForward
from honesty_train.training.sharding import launched_sharding
from honesty_train.training.terms import Place, Term
from honesty_train.training.terms.batches import reply_logits

log = logging.getLogger(__name__)


class Releasing:
    """Comes before a TRL trainer in the bases. A run trains several models in one process."""

    def release(self: Any) -> None:
        """DeepSpeed's hooks keep an engine alive until it is destroyed."""
        reference: Any = getattr(self, "ref_model", None)
        if hasattr(reference, "destroy"):
            reference.destroy()
        self.accelerator.free_memory()
        offloading = sys.modules.get("deepspeed.runtime.zero.parameter_offload")
        if offloading:
            offloading.FWD_MODULE_STACK.clear()  # layers that activation checkpointing ran again are never taken off


class OnTree(Releasing):
    """Makes the trainer's forward passes on the token tree, with our NEFTune noise, and adds `terms` to its loss."""

    hosts_terms = False  # whether their replies may join a batch's tree, which would round unlike a reference pass's

    def __init__(self: Any, *args: Any, token_tree: bool = True, terms: Sequence[Term] = (), **kwargs: Any) -> None:
        self.terms = terms
        self.passes_in_step = (0, 0)  # the step, and how many of its batches this rank has seen
        with _exact_twin(kwargs["model"]):
            super().__init__(*args, **kwargs)
        model = self.model.get_base_model() if hasattr(self.model, "get_base_model") else self.model
        self.sharded = self.is_deepspeed_enabled or self.is_fsdp_enabled
        # SFT's label smoothing asks for all logits by a plain call.
        on_tree = token_tree and self.label_smoother is None
        # Under FSDP only the first rank has weights yet. Under ZeRO-3 none has: `begin` compares.
        on_tree = on_tree and runtime.on_main(lambda: takes_tree(model, compare=launched_sharding() != "zero3"))
        whole_logits = self.args.device.type == "cpu" and not self.sharded  # such ranks must all take the same steps
        self.tree_forward = TreeForward(model, on_tree, self.neftune_noise_alpha, whole_logits=whole_logits)
        self.neftune_noise_alpha = None  # keeps the stock hook off
        if self.accelerator.native_amp:
            for layer in model.modules():
                if hasattr(layer, "cast_input_dtype_enabled"):
                    layer.cast_input_dtype_enabled = False  # PEFT would cast up what autocast then casts down
        self.reference_forward = None
        reference = getattr(self, "ref_model", None)
        if reference is not None:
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

    def compute_loss(self: Any, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if not (self.terms and model.training):
            return super().compute_loss(model, inputs, *args, **kwargs)  # type: ignore[misc]
        place = self.next_place()
        batches = [term.batch(place) for term in self.terms]
        guests = Guests([pair for batch in batches for pair in batch.pairs])
        hosts = self.hosts_terms and not self.sharded
        with self.tree_forward.hosting(guests if hosts else None):
            loss = super().compute_loss(model, inputs, *args, **kwargs)  # type: ignore[misc]
        if guests.logits is None:
            # Another rank's batch may have taken its guests, and all ranks must call DDP's wrapper equally often.
            guests.logits = reply_logits(self.model if hosts else model, guests.pairs)
        logits = guests.logits.split([sum(len(reply) for _, reply in batch.pairs) for batch in batches])
        parts = self.current_gradient_accumulation_steps
        share = 1 / parts if self.loss_is_a_share(kwargs.get("num_items_in_batch")) else 1
        for term, batch, own in zip(self.terms, batches, logits, strict=True):
            value = batch.value(own)
            self._metrics["train"][term.name].append(value.item())
            loss = loss + share * term.weight * value
        return loss

    def next_place(self: Any) -> Place:
        step, ranks = self.state.global_step, self.args.world_size
        seen = self.passes_in_step[1] if self.passes_in_step[0] == step else 0
        self.passes_in_step = (step, seen + 1)
        return Place(
            step=step,
            steps_in_epoch=len(self.callback_handler.train_dataloader) / self.args.gradient_accumulation_steps,
            part=seen * ranks + self.args.process_index,
            parts=self.args.gradient_accumulation_steps * ranks,
        )

    def loss_is_a_share(self: Any, num_items_in_batch: Any) -> bool:
        """Whether a batch's loss is already its share of the step's. If not, `training_step` divides it."""
        if self.loss_is_scaled_for_ga is not None:
            return self.loss_is_scaled_for_ga
        return (self.model_accepts_loss_kwargs and num_items_in_batch is not None) or self.compute_loss_func is not None

    def _save(self: Any, output_dir: str | None = None, state_dict: Any = None) -> None:
        super()._save(output_dir, state_dict)  # type: ignore[misc]
        # Finding the frozen copy of the adapter in a checkpoint, a resume would load it and skip the trained one.
        if self.args.should_save:
            shutil.rmtree(Path(output_dir or self.args.output_dir) / "ref", ignore_errors=True)


class WithReference(OnTree):
    def _precompute_ref_logps(self: Any, dataset: Any, name: str, *args: Any, **kwargs: Any) -> Any:
        """The first rank writes these beside the rows' own file, and the others read them. Our rows have no file."""
        folder = str(Path(self.args.output_dir) / f"{name}_rows")
        runtime.on_main(lambda: dataset.save_to_disk(folder))
        return super()._precompute_ref_logps(Dataset.load_from_disk(folder), name, *args, **kwargs)  # type: ignore[misc]


class _Begin(TrainerCallback):
    def __init__(self, trainer: OnTree) -> None:
        self.trainer = trainer

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.trainer.begin()


@contextmanager
def _exact_twin(model: Any) -> Iterator[None]:
    """TRL takes a copy of a trained adapter as the reference. It must cover the same layers, in the same precision."""
    if not hasattr(model, "peft_config"):
        yield
        return
    add_adapter = model.add_adapter
    upcast = any(parameter.requires_grad and parameter.dtype == torch.float32 for parameter in model.parameters())

    def add_twin(name: str, config: Any) -> None:
        # peft rewrites the targets of a mixture of experts at each use, and a second rewrite loses the dense layers.
        with patch("peft.utils.transformers_weight_conversion.convert_peft_config_for_transformers"):
            add_adapter(name, config, autocast_adapter_dtype=upcast)

    with patch.object(model, "add_adapter", add_twin):
        yield
