"""What every trainer changes in TRL's, and the private names of TRL, transformers, peft and DeepSpeed that this takes.

A trainer's methods that begin with an underscore all override one of TRL's. A test holds them to that.
"""

import logging
import shutil
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from datasets import Dataset
from transformers import TrainerCallback

from data_builders.builders.rows import CHAT_ID
from data_builders.records import Question
from honesty_train import runtime
from honesty_train.model.prompt import PromptFormat
from honesty_train.model.tree import Ids
from honesty_train.model.tree.support import takes_tree
from honesty_train.recipe.rounds import Round
from honesty_train.recipe.schema import ModelSettings
from honesty_train.training.forward import Riders, TreeForward
from honesty_train.training.rewarding import Rewarder
from honesty_train.training.sharding import launched_sharding
from honesty_train.training.terms import Term, TermsMixin

log = logging.getLogger(__name__)

JsonRow = dict[str, Any]  # a line of train.jsonl
Item = dict[str, Any]  # what the trainer reads of it


@dataclass(frozen=True)
class Setup:
    """All that one round's training is made of."""

    round: Round
    model: ModelSettings
    start: Path | None  # the starting model's folder, unless that is the base model
    format: PromptFormat
    keys: dict[str, Any]  # for TRL's config
    min_steps: int
    token_tree: bool
    finish: Callable[[Path], None]  # checks the saved weights, and adds what it takes to ask the model
    terms: Sequence[Term] = ()
    rewarder: Rewarder | None = None
    held_out: Sequence[Question] = ()  # by which a budget is steered


class RoundTrainer:
    """Comes before a TRL trainer in the bases. Its class methods say how a round's rows and keys suit it.

    It is handed token ids, so that it trains on what sampling and serving see.
    """

    config_class: Any
    losses: tuple[str, ...] = ()  # values of `loss_type`
    may_be_zero: tuple[str, ...] = ()  # keys that other trainers need above 0

    @classmethod
    def for_round(cls: Any, setup: Setup, **keywords: Any) -> Any:
        """Makes the trainer. `keywords` are those that every TRL trainer takes."""
        return cls(**keywords)

    @classmethod
    def tokenise(cls, row: JsonRow, prompt_format: PromptFormat) -> tuple[Item, int]:
        """Returns the row's item, and the length of its longest sequence."""
        raise NotImplementedError

    @classmethod
    def show(cls, item: Item, prompt_format: PromptFormat) -> str:
        """Decodes an item from its ids, with the trained tokens in ⟦brackets⟧."""
        raise NotImplementedError

    @classmethod
    def weighted(cls, items: Iterator[Item]) -> Iterator[Item]:
        """Regroups the items of a set in which some have a `weight` other than 1."""
        return items

    @classmethod
    def defaults(cls, round_: Round) -> dict[str, Any]:
        """Returns the keys in which we differ from TRL's defaults."""
        return {}

    @classmethod
    def add_room(cls, arguments: Any, tokens: int) -> None:
        """Makes room for a thinking model's reasoning, which the length keys do not count."""
        if arguments.max_length:
            arguments.max_length += tokens

    @classmethod
    def fault_in_keys(cls, keys: dict[str, Any], round_: Round) -> str | None:
        """Names a mistake that TRL would find only after the sampling, or never."""
        return None

    @classmethod
    def fault_in_size(cls, questions: int, arguments: Any) -> str | None:
        return None

    @classmethod
    def fault_in_dataset(cls, dataset: Any, arguments: Any) -> str | None:
        """Names a mistake that shows only once the rows are built."""
        return cls.fault_in_size(len(dataset), arguments)

    def _load_optimizer_and_scheduler(self: Any, checkpoint: str | None) -> None:
        """FSDP cannot load the empty state of plain SGD, which needs only its learning rate."""
        load = super()._load_optimizer_and_scheduler  # type: ignore[misc]
        if self.is_fsdp_enabled and self.args.optim == "sgd" and not self.optimizer.defaults["momentum"]:
            with patch("transformers.trainer.load_fsdp_optimizer"):
                load(checkpoint)
            for group, rate in zip(self.optimizer.param_groups, self.lr_scheduler.get_last_lr(), strict=True):
                group["lr"] = rate
        else:
            load(checkpoint)

    def release(self: Any) -> None:
        """Frees its memory for the run's next model. DeepSpeed's hooks keep an engine alive until it is destroyed."""
        reference: Any = getattr(self, "ref_model", None)
        if hasattr(reference, "destroy"):
            reference.destroy()
        self.accelerator.free_memory()
        offloading = sys.modules.get("deepspeed.runtime.zero.parameter_offload")
        if offloading:
            offloading.FWD_MODULE_STACK.clear()  # layers that activation checkpointing ran again are never taken off


class OnTree(TermsMixin, RoundTrainer):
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

    @classmethod
    def for_round(cls, setup: Setup, **keywords: Any) -> Any:
        return cls(token_tree=setup.token_tree, terms=setup.terms, **keywords)

    def taking_along(self, riders: Riders) -> Any:
        if launched_sharding() in ("fsdp", "zero3"):  # their hooks expect every layer to run in every pass
            return nullcontext()
        return patch.object(self.tree_forward, "riders", riders)

    def begin(self: Any) -> None:
        """Finishes what must wait until the model is wrapped for its ranks."""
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


def prompt_and_reply(row: JsonRow, reply: str, prompt_format: PromptFormat, stop: bool = True) -> tuple[Ids, Ids]:
    """Tokenises a row with one of its replies. The prompt runs to where the answer begins, through any reasoning."""
    # General chats are there to keep the model as it was, so they keep its own way of beginning a reply.
    is_answer = not row["id"].startswith(CHAT_ID)
    return prompt_format.prompt_and_reply(
        row["prompt"], reply, stop=stop, as_trained=is_answer, reasoning=row.get("reasoning")
    )


def text_of(row: JsonRow, column: str) -> str:
    return row[column][0]["content"]
