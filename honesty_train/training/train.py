"""One round's training, from its rows to a checked model folder."""

import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from transformers import PrinterCallback, ProgressCallback, set_seed
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from data_builders.errors import InputError
from data_builders.files import publish_folder, scratch_folder, write_json
from data_builders.trainers import TrainerKind
from honesty_train import runtime
from honesty_train.model.loading import compute_dtype, is_adapter, is_quantised, load_weights, lora_config
from honesty_train.model.loading.architecture import is_wrapper, text_parts
from honesty_train.model.tree.attention import without_cudnn_attention
from honesty_train.recipe.schema import ModelSettings
from honesty_train.run_dir import RoundDir
from honesty_train.training.arguments import make_arguments
from honesty_train.training.callbacks import Checkpointing, ShowProgress, UntilLearned, resume_point
from honesty_train.training.datasets import round_dataset
from honesty_train.training.saving import write_errors
from honesty_train.training.schedule import plan_schedule
from honesty_train.training.sharding import launched_sharding
from honesty_train.training.trainers import trainer_class
from honesty_train.training.trainers.base import Setup

log = logging.getLogger(__name__)

OUT_OF_MEMORY = (
    "Out of memory in training. Lower `train.per_device_train_batch_size` and raise "
    "`train.gradient_accumulation_steps`; or set `train.gradient_checkpointing`, `train.optim: adamw_8bit`, "
    "`model.use_peft` or `model.load_in_4bit`; or launch with configs/zero3.yaml."
)


def train_round(setup: Setup, paths: RoundDir) -> None:
    if not runtime.on_main(paths.model.exists):  # a kill may have come between the saving and the stage's marker
        try:
            with _explained(paths.root):
                _train(setup, paths)
        finally:
            unset_hf_deepspeed_config()  # or the next model in this process would load with empty weights
            runtime.free_memory()
    if "save_total_limit" not in setup.keys:  # each is several times the model
        runtime.on_main(lambda: shutil.rmtree(paths.checkpoints, ignore_errors=True))


def _train(setup: Setup, paths: RoundDir) -> None:
    round_ = setup.round
    checkpoint = runtime.on_main(lambda: resume_point(paths.checkpoints))
    arguments = make_arguments(setup.model, round_, setup.keys, paths.checkpoints)
    checkpointing = Checkpointing(arguments.save_total_limit)
    arguments.save_total_limit = None
    cls = trainer_class(round_.trainer)
    if setup.format.thinks:
        cls.add_room(arguments, setup.format.settings.max_reasoning_tokens)
    dataset = round_dataset(cls, setup, arguments, paths)
    _take_enough_steps(setup, arguments, len(dataset))
    trainer = cls.for_round(
        setup,
        **trainer_models(setup.model, round_.kind, setup.start, arguments),
        args=arguments,
        train_dataset=dataset,
        processing_class=setup.format.tokenizer,
        callbacks=[checkpointing],
    )
    if getattr(arguments, "packing", False):  # only now is the number of packed rows known, and the batch is fixed
        _take_enough_steps(setup, trainer.args, len(trainer.train_dataset), may_shrink=False)
    if round_.settings.until_accuracy:
        trainer.add_callback(UntilLearned(round_, round_.settings.until_accuracy))
    trainer.remove_callback(PrinterCallback)
    if trainer.pop_callback(ProgressCallback):
        trainer.add_callback(ShowProgress(f"{round_.name}.train"))
    if checkpoint:
        log.info("Resuming from %s.", checkpoint)
    with without_cudnn_attention():
        trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
    if checkpointing.stopped:
        trainer.release()
        raise runtime.Stopped

    scratch = scratch_folder(paths.model)
    runtime.on_main(lambda: shutil.rmtree(scratch, ignore_errors=True))
    trainer.save_model(str(scratch))

    def publish() -> None:
        (scratch / "training_args.bin").unlink(missing_ok=True)  # a pickle, which may hold a Hub token
        setup.finish(scratch)
        write_json(paths.train_log, trainer.state.log_history)
        publish_folder(paths.model)

    runtime.gather(None)
    runtime.on_main(publish)
    trainer.release()


def _take_enough_steps(setup: Setup, arguments: Any, rows: int, *, may_shrink: bool = True) -> None:
    given = arguments.per_device_train_batch_size, arguments.num_train_epochs
    draws_replies = setup.round.kind.draws_replies
    batch_size, epochs, steps = plan_schedule(
        rows,
        batch_size=arguments.per_device_train_batch_size,
        accumulation=arguments.gradient_accumulation_steps,
        ranks=arguments.world_size,
        epochs=arguments.num_train_epochs,
        max_steps=arguments.max_steps,
        min_steps=setup.min_steps,
        generations=arguments.num_generations * arguments.num_iterations if draws_replies else 1,
        may_shrink=may_shrink and not draws_replies,
    )
    if (batch_size, epochs) != given:
        arguments.per_device_train_batch_size, arguments.num_train_epochs = batch_size, epochs
        log.info(
            "Round `%s` has %d rows. To reach `min_steps`, it takes %d steps: %g epochs with a batch of %d a device.",
            *(setup.round.name, rows, steps, epochs, batch_size),
        )


def trainer_models(settings: ModelSettings, kind: TrainerKind, start: Path | None, arguments: Any) -> dict[str, Any]:
    """As a trainer's keywords. A LoRA run keeps one adapter through all its rounds, so there is never a stack."""
    dtype = _weights_dtype(settings, arguments)
    options: dict[str, Any] = {"device_map": {"": arguments.device}} if is_quantised(settings) else {}
    set_seed(arguments.seed)  # a classifier's head is drawn as it loads
    model = load_weights(settings, start, dtype, wrapped_next=True, classifier=kind.is_rater, **options)
    if is_adapter(start):
        upcast = launched_sharding() != "zero3"  # as TRL makes a new adapter: ZeRO-3 cannot gather mixed precisions
        # Unless told, peft reads the adapter onto the first GPU, on every rank.
        adapted = PeftModel.from_pretrained(
            model, start, is_trainable=True, autocast_adapter_dtype=upcast, torch_device="cpu"
        )
        return {"model": adapted}
    if settings.use_peft:
        return {
            "model": model,
            "peft_config": lora_config(settings, model, "SEQ_CLS" if kind.is_rater else "CAUSAL_LM"),
        }
    if is_wrapper(model.config):
        _freeze_all_but_text(model)
    if kind.has_reference and not arguments.precompute_ref_log_probs:
        return {"model": model, "ref_model": load_weights(settings, start, dtype)}
    return {"model": model}


def _weights_dtype(settings: ModelSettings, arguments: Any) -> torch.dtype:
    """Small updates vanish in 16-bit weights, and the gradient scaler refuses float16 ones."""
    if settings.use_peft or arguments.deepspeed_plugin:  # DeepSpeed keeps a 32-bit copy of its own
        return compute_dtype(settings)
    return torch.float32 if settings.dtype in ("auto", "float16") else compute_dtype(settings)


def _freeze_all_but_text(model: Any) -> None:
    """The image encoder would get no gradient, which DDP refuses."""
    model.requires_grad_(False)
    for name in text_parts(model):
        model.get_submodule(name).requires_grad_(True)


@contextmanager
def _explained(folder: Path) -> Iterator[None]:
    """Turns running out of memory or of disk into a message that says what to do."""
    try:
        with write_errors(folder):
            yield
    except (RuntimeError, MemoryError) as error:
        if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error):
            raise InputError(OUT_OF_MEMORY) from error
        raise
