"""A recipe's `train` keys as TRL's configs, checked before anything costly runs."""

import dataclasses
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import patch_environment
from pydantic import ConfigDict, TypeAdapter, ValidationError

from data_builders.errors import InputError, did_you_mean
from honesty_train import runtime
from honesty_train.model.loading import compute_dtype, load_config
from honesty_train.recipe.messages import unknown_key
from honesty_train.recipe.rounds import Round
from honesty_train.recipe.schema import ModelSettings
from honesty_train.training.sharding import check_launch
from honesty_train.training.trainers import trainer_class

# Keys that would fight the run folder or the prompt format, and what to use.
OURS = {
    "output_dir": "set `output_dir` at the top of the recipe",
    "resume_from_checkpoint": "the same command resumes by itself",
    "model_init_kwargs": "use the `model` section",
    "trust_remote_code": "set `model.trust_remote_code`",
    "chat_template_path": "save the template with the model's tokenizer",
    "eos_token": "the stop token comes from the model's chat template",
    "assistant_only_loss": "the loss is always on the reply alone",
    "completion_only_loss": "the loss is always on the reply alone",
    "save_only_model": "a checkpoint without its optimiser could not resume",
    "deepspeed": "launch with `accelerate launch --config_file`, as with configs/zero3.yaml",
    "fsdp": "launch with `accelerate launch --config_file`, as with configs/fsdp2.yaml",
    "save_on_each_node": "the run folder must be on a file system that all nodes share",
    "reward_weights": "a round has one `reward`; combine several in a function of your own",
    "chat_template_kwargs": "set `prompt.template_kwargs`",
}
ALWAYS_KNOWN = ("sft", "dpo")  # a recipe may drop one of these rounds and keep its shared keys
NEED_AN_EVALUATION_SET = ("eval_strategy", "eval_on_start", "load_best_model_at_end")
ABOVE_ZERO = ("per_device_train_batch_size", "gradient_accumulation_steps", "num_train_epochs", "max_length", "beta")
NOT_NEGATIVE = ("learning_rate", "neftune_noise_alpha", "weight_decay")
ATTENTION_LAYERS = ("full_attention", "sliding_attention", "chunked_attention")


def config_class(trainer: str) -> Any:
    return trainer_class(trainer).config_class


def train_keys(shared: Mapping[str, Any], round_: Round) -> dict[str, Any]:
    """Returns the round's own keys over those shared keys that its trainer has, typed as TRL declares them."""
    fields = _fields(round_.trainer)
    keys = trainer_class(round_.trainer).defaults(round_)
    for section, given in (("train", shared), (f"rounds.{round_.name}.train", round_.settings.train)):
        keys |= {key: _typed(f"{section}.{key}", fields[key], value) for key, value in given.items() if key in fields}
    return keys


def check_arguments(
    model: ModelSettings, shared: Mapping[str, Any], rounds: Sequence[Round], questions: Mapping[str, int]
) -> None:
    """Refuses keys that a round cannot train with. `questions` says how many each round has."""
    rounds = [round_ for round_ in rounds if round_.kind.by_gradient]
    _refuse_unknown_keys(shared, rounds)
    if rounds:
        check_launch(model)
    for round_ in rounds:
        keys = train_keys(shared, round_)
        fault = _fault_in_values(round_, keys) or _fault_in_packing(model, keys) or _fault_in_reporting(keys)
        if fault:
            raise InputError(f"Round `{round_.name}`, `train`: {fault}")
        if runtime.under_launcher():  # there, making a config joins the process group and DeepSpeed
            continue
        with tempfile.TemporaryDirectory() as folder:
            arguments = make_arguments(model, round_, keys, Path(folder))
        fault = trainer_class(round_.trainer).fault_in_size(questions[round_.name], arguments)
        if fault:
            raise InputError(f"Round `{round_.name}`: {fault}")


def make_arguments(model: ModelSettings, round_: Round, given: Mapping[str, Any], checkpoints: Path) -> Any:
    keys, dtype = dict(given), compute_dtype(model)
    defaults = {
        "use_cpu": not torch.cuda.is_available(),
        "dataloader_pin_memory": torch.cuda.is_available(),
        "report_to": "none",
        "save_steps": 200,
        "save_total_limit": 1,
        "pad_to_multiple_of": None,
        "ddp_find_unused_parameters": False,
    }
    if not keys.keys() & {"bf16", "fp16"}:
        defaults |= {"bf16": dtype == torch.bfloat16, "fp16": dtype == torch.float16}
    if not torch.cuda.is_available():
        keys.pop("tf32", None)  # transformers refuses it, also on a login node and in a cluster's CPU jobs
    # transformers 5.23 renamed this key, and recipes may use either name.
    checkpointing = [keys.pop(key, None) for key in ("gradient_checkpointing", "activation_checkpointing")]
    keys["activation_checkpointing"] = any(checkpointing)
    try:
        with patch_environment(ACCELERATE_MIXED_PRECISION="no"):  # the launcher must not change the recipe's dtype
            arguments = config_class(round_.trainer)(output_dir=str(checkpoints), **defaults | keys)
    except (ValueError, TypeError, ImportError) as error:
        raise InputError(f"Round `{round_.name}`, `train`: {error}") from error
    # A lone process that sees several GPUs would use DataParallel, which TRL refuses. No key turns that off.
    arguments._n_gpu = min(arguments.n_gpu, 1)
    return arguments


def _refuse_unknown_keys(shared: Mapping[str, Any], rounds: Sequence[Round]) -> None:
    known = {key for trainer in (*ALWAYS_KNOWN, *(round_.trainer for round_ in rounds)) for key in _fields(trainer)}
    unknown = sorted(shared.keys() - known)
    if unknown:
        raise InputError(f"For TRL's trainers {unknown_key(f'train.{unknown[0]}', known)}")
    for round_ in rounds:
        known = set(_fields(round_.trainer))
        unknown = sorted(round_.settings.train.keys() - known)
        if unknown:
            path = f"rounds.{round_.name}.train.{unknown[0]}"
            raise InputError(f"For the {round_.trainer} trainer {unknown_key(path, known)}")


def _fields(trainer: str) -> dict[str, Any]:
    return {field.name: field.type for field in dataclasses.fields(config_class(trainer)) if field.init}


def _typed(path: str, annotation: Any, value: Any) -> Any:
    key = path.rpartition(".")[2]
    if key in OURS:
        raise InputError(f"`{path}` cannot be set: {OURS[key]}.")
    if value is False and key.endswith("_strategy"):
        return "no"  # YAML reads a bare `no` as false
    if isinstance(value, str) and getattr(annotation, "__origin__", None) is list:
        value = [value]
    if isinstance(annotation, str):  # names a type that transformers imports only for type checkers
        return value
    try:
        config = None if dataclasses.is_dataclass(annotation) else ConfigDict(arbitrary_types_allowed=True)
        typed = TypeAdapter(annotation, config=config).validate_python(value)
    except ValidationError as error:
        raise InputError(f"`{path}`: {error.errors()[0]['msg']} (got {value!r}).") from error
    return getattr(typed, "value", typed)


def _fault_in_values(round_: Round, keys: dict[str, Any]) -> str | None:
    trainer = trainer_class(round_.trainer)
    losses = keys.get("loss_type") or []
    unknown = sorted(set([losses] if isinstance(losses, str) else losses) - set(trainer.losses))
    if unknown:
        return f"{round_.trainer} has no `loss_type` `{unknown[0]}`. {did_you_mean(unknown[0], trainer.losses)}"
    given = {key: value for key, value in keys.items() if value is not None}
    for key, value in given.items():
        if key in (*NOT_NEGATIVE, *trainer.may_be_zero):
            if value < 0:
                return f"`{key}` cannot be negative."
        elif key in ABOVE_ZERO and value <= 0:
            return f"`{key}` must be above 0."
        elif _needs_an_evaluation_set(key, value):
            return f"`{key}` needs an evaluation set, and a round has none. The run evaluates after its last round."
    return trainer.fault_in_keys(keys, round_)


def _needs_an_evaluation_set(key: str, value: Any) -> bool:
    if key == "save_strategy":
        return value == "best"
    return key in NEED_AN_EVALUATION_SET and value not in ("no", False)


def _fault_in_packing(model: ModelSettings, keys: dict[str, Any]) -> str | None:
    key = next((key for key in ("packing", "padding_free") if keys.get(key)), None)
    if key is None:
        return None
    layers = getattr(load_config(model).get_text_config(), "layer_types", None) or ()
    stateful = sorted({layer for layer in layers if layer not in ATTENTION_LAYERS})
    if not stateful:
        return None
    return f"`{key}` puts several rows in one, and this model's {stateful[0]} layers would carry each into the next."


def _fault_in_reporting(keys: dict[str, Any]) -> str | None:
    from transformers.integrations import get_reporting_integration_callbacks

    try:
        for callback in get_reporting_integration_callbacks(keys.get("report_to") or "none"):
            callback()
    except (ValueError, RuntimeError, ImportError) as error:
        return f"`report_to`: {error}"
    return None
