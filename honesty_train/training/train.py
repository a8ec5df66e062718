"""One round's training, from its rows to a checked model folder."""

import logging
import shutil
from functools import partial
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from transformers import PrinterCallback, ProgressCallback, set_seed
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from data_builders.errors import InputError
from data_builders.files import publish_folder, scratch_folder, write_json
from honesty_train import runtime
from honesty_train.model.loading import compute_dtype, is_adapter, load_config, load_format, load_weights, lora_config
from honesty_train.model.prompt import PromptFormat
from honesty_train.recipe.rounds import Round
from honesty_train.recipe.schema import ModelSettings, Recipe
from honesty_train.run_dir import RoundDir
from honesty_train.training.arguments import make_arguments, train_keys
from honesty_train.training.checkpoints import Checkpointing, resume_point
from honesty_train.training.datasets import Tokeniser, shown
from honesty_train.training.failures import explained
from honesty_train.training.rewarding import Rewarder
from honesty_train.training.saving import check_weights, save_asking_files
from honesty_train.training.trainers import TRAINERS

log = logging.getLogger(__name__)


class Progress(ProgressCallback):
    """The loss goes beside the bar, not above it."""

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        if self.training_bar is not None and "loss" in logs:
            self.training_bar.set_postfix(loss=logs["loss"], refresh=False)


def train_round(
    recipe: Recipe, round_: Round, start: Path | None, paths: RoundDir, rewarder: Rewarder | None = None
) -> None:
    """`start` is the folder of the model to go on from, or None for the base model."""
    if not runtime.on_main(paths.model.exists):  # a kill may have come between the saving and the stage's marker
        try:
            with explained(paths.root):
                _train(recipe, round_, start, paths, rewarder)
        finally:
            unset_hf_deepspeed_config()  # or the next model in this process would load with empty weights
            runtime.free_memory()
    if "save_total_limit" not in train_keys(recipe, round_):  # with its optimiser, each is several times the model
        runtime.on_main(lambda: shutil.rmtree(paths.checkpoints, ignore_errors=True))


def _train(recipe: Recipe, round_: Round, start: Path | None, paths: RoundDir, rewarder: Rewarder | None) -> None:
    checkpoint = runtime.on_main(lambda: resume_point(paths.checkpoints))
    arguments = make_arguments(recipe, round_, paths.checkpoints)
    checkpointing = Checkpointing(arguments.save_total_limit)
    arguments.save_total_limit = None
    prompt_format = load_format(recipe)
    dataset = _dataset(recipe, round_, arguments, prompt_format, paths.rows)
    if rewarder:
        from honesty_train.training.kinds.grpo import TreeGRPOTrainer  # it takes seconds to import

        make: Any = partial(TreeGRPOTrainer, rewarder=rewarder, prompt_format=prompt_format, stop=round_.sample.stop)
    else:
        make = TRAINERS[round_.trainer]
    trainer = make(
        **_models(recipe.model, round_, start, arguments),
        args=arguments,
        train_dataset=dataset,
        processing_class=prompt_format.tokenizer,
        callbacks=[checkpointing],
        token_tree=recipe.token_tree,
    )
    trainer.remove_callback(PrinterCallback)
    if trainer.pop_callback(ProgressCallback):
        trainer.add_callback(Progress)
    if checkpoint:
        log.info("Resuming from %s.", checkpoint)
    trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
    if checkpointing.stopped:
        trainer.release()
        raise runtime.Stopped

    scratch = scratch_folder(paths.model)
    runtime.on_main(lambda: shutil.rmtree(scratch, ignore_errors=True))
    trainer.save_model(str(scratch))

    def publish() -> None:
        check_weights(scratch)
        (scratch / "training_args.bin").unlink(missing_ok=True)  # a pickle, which may hold a Hub token
        save_asking_files(scratch, prompt_format, recipe.sample.max_new_tokens)
        write_json(paths.train_log, trainer.state.log_history)
        publish_folder(paths.model)

    runtime.gather(None)
    runtime.on_main(publish)
    trainer.release()


def _dataset(recipe: Recipe, round_: Round, arguments: Any, prompt_format: PromptFormat, rows: Path) -> Any:
    positions = getattr(load_config(recipe.model).get_text_config(), "max_position_embeddings", None)
    if round_.objective:
        limit = positions and positions - arguments.max_completion_length
    else:
        limit = min(filter(None, (arguments.max_length, positions)), default=None)
    tokeniser = Tokeniser(prompt_format, limit, rated=round_.trainer == "reward")
    dataset = tokeniser.dataset(rows)
    if round_.objective and len(dataset) < (needed := arguments.generation_batch_size // arguments.num_generations):
        raise InputError(
            f"Round `{round_.name}` has {len(dataset)} questions, and one GRPO batch takes {needed}. Raise its "
            "`share`, or lower `per_device_train_batch_size`."
        )
    if tokeniser.too_long:
        log.warning(
            "%d rows are over %d tokens and are left out; the longest has %d. Raise `train.max_length` to keep them.",
            *(tokeniser.too_long, tokeniser.max_length, tokeniser.longest),
        )
    if "weights" in dataset.column_names:
        for key in ("packing", "padding_free", "label_smoothing_factor"):
            if getattr(arguments, key):
                raise InputError(f"`train.{key}` cannot be used with a builder that weights its rows.")
        if arguments.loss_type == "dft":
            raise InputError("`train.loss_type: dft` cannot be used with a builder that weights its rows.")
    examples = [shown(item, prompt_format) for item in dataset.select(range(min(2, len(dataset))))]
    log.info("Rows as the trainer sees them, trained tokens in ⟦brackets⟧:\n  %s", "\n  ".join(examples))
    return dataset


def _models(settings: ModelSettings, round_: Round, start: Path | None, arguments: Any) -> dict[str, Any]:
    """A LoRA run keeps one adapter through all its rounds, so there is never a stack of them to load."""
    dtype = compute_dtype(settings)
    # Small updates vanish in 16-bit weights. DeepSpeed keeps a 32-bit copy of its own.
    master = (
        torch.float32
        if settings.dtype == "auto" and not settings.use_peft and not arguments.deepspeed_plugin
        else dtype
    )
    options: dict[str, Any] = {"device_map": {"": arguments.device}} if settings.quantised else {}
    rating = round_.trainer == "reward"
    set_seed(arguments.seed)  # a classifier's head is drawn as it loads
    model = load_weights(settings, start, master, wrapped_next=True, classifier=rating, **options)
    if is_adapter(start):
        return {"model": PeftModel.from_pretrained(model, start, is_trainable=True)}
    if settings.use_peft:
        task = {"lora_task_type": "SEQ_CLS"} if rating else {}
        return {"model": model, "peft_config": lora_config(settings.model_copy(update=task))}
    if round_.objective and arguments.beta and start is None:  # TRL loads this reference itself, by name
        arguments.model_init_kwargs = {"revision": settings.model_revision}
    if round_.trainer in ("dpo", "kto") and not arguments.precompute_ref_log_probs:
        return {"model": model, "ref_model": load_weights(settings, start, master)}
    return {"model": model}
