"""What every trainer changes in TRL's, and the private names of TRL, transformers, peft and DeepSpeed that this takes.

A trainer's methods that begin with an underscore all override one of TRL's. A test holds them to that.
"""

import logging
import shutil
import sys
import types
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from datasets import Dataset
from transformers import TrainerCallback

from honesty_train import runtime
from honesty_train.model.tree.support import takes_tree
from honesty_train.training.forward import TreeForward
from honesty_train.training.sharding import launched_sharding
from honesty_train.training.terms import TermsMixin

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


class OnTree(TermsMixin, Releasing):
    """Makes the trainer's forward passes on the token tree, with our NEFTune noise, and adds `terms` to its loss."""

    def __init__(self: Any, *args: Any, token_tree: bool = True, **kwargs: Any) -> None:
        with _exact_twin(kwargs["model"]):
            super().__init__(*args, **kwargs)
        model = self.model.get_base_model() if hasattr(self.model, "get_base_model") else self.model
        # SFT's label smoothing asks for all logits by a plain call.
        on_tree = token_tree and self.label_smoother is None
        # Under FSDP only the first rank has weights yet. Under ZeRO-3 none has: `begin` compares.
        on_tree = on_tree and runtime.on_main(lambda: takes_tree(model, compare=launched_sharding() != "zero3"))
        self.tree_forward = TreeForward(model, on_tree, self.neftune_noise_alpha)
        self.neftune_noise_alpha = None  # keeps the stock hook off
        if self.accelerator.native_amp:
            for layer in model.modules():
                if hasattr(layer, "cast_input_dtype_enabled"):
                    layer.cast_input_dtype_enabled = False  # PEFT would cast up what autocast then casts down
        self.reference_forward = None
        reference = getattr(self, "ref_model", None)
        if reference is not None:
            reference = getattr(reference, "module", reference)
            self.reference_forward = TreeForward(reference, on_tree)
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
