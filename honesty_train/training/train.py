"""One round's training, from its rows to a checked model folder."""

import logging
import shutil
from pathlib import Path
from typing import Any

from transformers import PrinterCallback, ProgressCallback, TrainerCallback
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from data_builders.errors import InputError
from data_builders.files import publish_folder, scratch_folder, write_json
from honesty_train import runtime
from honesty_train.model.language_model import context_length
from honesty_train.model.loading import load_config
from honesty_train.model.tree.attention import without_cudnn_attention
from honesty_train.progress import Progress
from honesty_train.run_dir import RoundDir
from honesty_train.training.arguments import make_arguments, train_keys
from honesty_train.training.checkpoints import Checkpointing, resume_point
from honesty_train.training.datasets import Tokeniser
from honesty_train.training.failures import explained
from honesty_train.training.kinds import find_kind
from honesty_train.training.kinds.kind import Kind, Setup
from honesty_train.training.models import trainer_models
from honesty_train.training.saving import complete_folder
from honesty_train.training.schedule import plan_schedule
from honesty_train.training.stopping import UntilLearned

log = logging.getLogger(__name__)


class ShowProgress(TrainerCallback):
    def __init__(self, name: str) -> None:
        self.name = name

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.progress = Progress(self.name, state.max_steps, done=state.global_step, unit="step")

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.progress.advance()

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        if "loss" in logs:
            self.progress.note = f"loss {float(logs['loss']):.3g}"

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self.progress.close()


def train_round(setup: Setup, paths: RoundDir) -> None:
    if not runtime.on_main(paths.model.exists):  # a kill may have come between the saving and the stage's marker
        try:
            with explained(paths.root):
                _train(setup, paths)
        finally:
            unset_hf_deepspeed_config()  # or the next model in this process would load with empty weights
            runtime.free_memory()
    if "save_total_limit" not in train_keys(setup.recipe, setup.round):  # each is several times the model
        runtime.on_main(lambda: shutil.rmtree(paths.checkpoints, ignore_errors=True))


def _train(setup: Setup, paths: RoundDir) -> None:
    recipe, round_, start = setup.recipe, setup.round, setup.start
    checkpoint = runtime.on_main(lambda: resume_point(paths.checkpoints))
    arguments = make_arguments(recipe, round_, paths.checkpoints)
    checkpointing = Checkpointing(arguments.save_total_limit)
    arguments.save_total_limit = None
    kind = find_kind(round_.trainer)
    if setup.format.thinks:
        kind.add_room(arguments, recipe.prompt.max_reasoning_tokens)
    dataset = _dataset(kind, setup, arguments, paths)
    _take_enough_steps(setup, arguments, len(dataset))
    trainer = kind.make(
        setup,
        **trainer_models(recipe.model, round_.kind, start, arguments),
        args=arguments,
        train_dataset=dataset,
        processing_class=setup.format.tokenizer,
        callbacks=[checkpointing],
    )
    if getattr(arguments, "packing", False):  # only now is the number of packed rows known
        _take_enough_steps(setup, trainer.args, len(trainer.train_dataset))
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
        complete_folder(scratch, recipe, setup.format)
        write_json(paths.train_log, trainer.state.log_history)
        publish_folder(paths.model)

    runtime.gather(None)
    runtime.on_main(publish)
    trainer.release()


def _take_enough_steps(setup: Setup, arguments: Any, rows: int) -> None:
    given = arguments.per_device_train_batch_size, arguments.num_train_epochs
    draws_replies = setup.round.kind.draws_replies
    batch_size, epochs, steps = plan_schedule(
        rows,
        batch_size=arguments.per_device_train_batch_size,
        accumulation=arguments.gradient_accumulation_steps,
        ranks=arguments.world_size,
        epochs=arguments.num_train_epochs,
        max_steps=arguments.max_steps,
        min_steps=setup.recipe.min_steps,
        generations=arguments.num_generations * arguments.num_iterations if draws_replies else 1,
        may_shrink=not draws_replies,
    )
    if (batch_size, epochs) != given:
        arguments.per_device_train_batch_size, arguments.num_train_epochs = batch_size, epochs
        log.info(
            "Round `%s` has %d rows. To reach `min_steps`, it takes %d steps: %g epochs with a batch of %d a device.",
            *(setup.round.name, rows, steps, epochs, batch_size),
        )


def _dataset(kind: Kind, setup: Setup, arguments: Any, paths: RoundDir) -> Any:
    """Tokenises the rows. Only the model's context limits their length, unless the recipe sets `max_length`."""
    limit, name = context_length(load_config(setup.recipe.model)), setup.round.name
    is_limited = "max_length" in train_keys(setup.recipe, setup.round)
    if setup.round.kind.draws_replies:
        limit = limit and limit - arguments.max_completion_length
    elif is_limited and arguments.max_length:
        limit = min(limit or arguments.max_length, arguments.max_length)
    tokeniser = Tokeniser(kind, setup.format, limit)
    dataset = tokeniser.dataset(paths.rows)
    if not is_limited and getattr(arguments, "max_length", None):  # TRL would cut rows at its default
        arguments.max_length = max(arguments.max_length, min(tokeniser.longest, limit or tokeniser.longest))
    fault = kind.fault_in_dataset(dataset, arguments)
    if fault:
        raise InputError(f"Round `{name}`: {fault}")
    shortfalls = []
    if tokeniser.too_long:
        remedy = "Raise `train.max_length`" if is_limited else "They do not fit the model's context. Shorten them"
        shortfalls.append(
            f"Round `{name}` left out {tokeniser.too_long} rows of over {limit} tokens; the longest has "
            f"{tokeniser.longest}. {remedy} to keep them."
        )
        log.warning("%s", shortfalls[0])
    runtime.on_main(lambda: _write_shortfalls(paths.shortfalls, shortfalls))
    examples = [kind.show(item, setup.format) for item in dataset.select(range(min(2, len(dataset))))]
    log.info("Rows as the trainer sees them, trained tokens in ⟦brackets⟧:\n  %s", "\n  ".join(examples))
    return dataset


def _write_shortfalls(path: Path, shortfalls: list[str]) -> None:
    if shortfalls:
        write_json(path, shortfalls)
    else:
        path.unlink(missing_ok=True)
