"""A recipe's `train` keys as TRL's configs, checked before anything costly runs."""

import dataclasses
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import patch_environment
from pydantic import ConfigDict, TypeAdapter, ValidationError
from trl import DPOConfig, GRPOConfig, KTOConfig, RewardConfig, SFTConfig

from data_builders.errors import InputError, did_you_mean
from honesty_train import runtime
from honesty_train.model.loading import compute_dtype
from honesty_train.recipe.messages import unknown_key
from honesty_train.recipe.rounds import Round
from honesty_train.recipe.schema import Recipe
from honesty_train.training.sharding import check_launch

CONFIGS: dict[str, Any] = {
    "sft": SFTConfig,
    "dpo": DPOConfig,
    "kto": KTOConfig,
    "grpo": GRPOConfig,
    "reward": RewardConfig,
}
LOSS_TYPES = {
    "sft": ("nll", "chunked_nll", "dft"),
    "dpo": (
        *("sigmoid", "hinge", "ipo", "exo_pair", "nca_pair", "robust", "bco_pair", "sppo_hard", "aot", "aot_unpaired"),
        *("apo_zero", "apo_down", "discopop", "sft", "sigmoid_norm", "udpo"),
    ),
    "kto": ("kto", "apo_zero_unpaired"),
    "grpo": ("grpo", "bnpo", "dr_grpo", "dapo", "cispo", "sapo", "luspo", "vespo"),
    "reward": (),
}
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


def config_class(trainer: str) -> Any:
    return CONFIGS[trainer]


def train_keys(recipe: Recipe, round_: Round) -> dict[str, Any]:
    """The round's own keys over those shared keys that its trainer has, typed as TRL declares them."""
    fields = _fields(round_.trainer)
    keys = {key: _typed(f"train.{key}", fields[key], value) for key, value in recipe.train.items() if key in fields}
    if round_.objective:
        keys = _grpo_defaults(round_) | keys
    elif round_.trainer == "reward":
        keys = {"center_rewards_coefficient": 0.01} | keys  # pairs fix no zero, and `max_cost` needs one
    for key, value in round_.settings.train.items():
        path = f"rounds.{round_.name}.train.{key}"
        if key not in fields:
            raise InputError(f"For the {round_.trainer} trainer {unknown_key(path, fields)}")
        keys[key] = _typed(path, fields[key], value)
    return keys


def check_arguments(recipe: Recipe, rounds: Sequence[Round]) -> None:
    known = {key for trainer in ("sft", "dpo", *(round_.trainer for round_ in rounds)) for key in _fields(trainer)}
    for key in recipe.train.keys() - known:
        raise InputError(f"For TRL's trainers {unknown_key(f'train.{key}', known)}")
    if rounds:
        check_launch(recipe.model)
    for round_ in rounds:
        keys = train_keys(recipe, round_)
        _check_values(round_, keys)
        if not runtime.under_launcher():  # there, making a config joins the process group and DeepSpeed
            with tempfile.TemporaryDirectory() as folder:
                make_arguments(recipe, round_, Path(folder))


def make_arguments(recipe: Recipe, round_: Round, checkpoints: Path) -> Any:
    keys, dtype = train_keys(recipe, round_), compute_dtype(recipe.model)
    defaults = {
        "seed": recipe.seed,
        "use_cpu": not torch.cuda.is_available(),
        "dataloader_pin_memory": torch.cuda.is_available(),
        "report_to": "none",
        "save_steps": 200,
        "save_total_limit": 1,
        "hub_model_id": f"{Path(recipe.output_dir).name}-{round_.name}",
        "run_name": f"{Path(recipe.output_dir).name}-{round_.name}",
        "pad_to_multiple_of": None,
        "ddp_find_unused_parameters": False,
    }
    if not keys.keys() & {"bf16", "fp16"}:
        defaults |= {"bf16": dtype == torch.bfloat16, "fp16": dtype == torch.float16}
    # transformers 5.23 renamed this key; `gradient_checkpointing` works with every version.
    name = (
        "activation_checkpointing"
        if "activation_checkpointing" in _fields(round_.trainer)
        else "gradient_checkpointing"
    )
    given = [keys.pop(key, None) for key in ("gradient_checkpointing", "activation_checkpointing")]
    keys[name] = any(given)
    try:
        with patch_environment(ACCELERATE_MIXED_PRECISION="no"):  # the launcher must not change the recipe's dtype
            arguments = CONFIGS[round_.trainer](output_dir=str(checkpoints), **defaults | keys)
    except (ValueError, TypeError, ImportError) as error:
        raise InputError(f"Round `{round_.name}`, `train`: {error}") from error
    # A lone process that sees several GPUs would use DataParallel, which TRL refuses. No key turns that off.
    arguments._n_gpu = min(arguments.n_gpu, 1)
    return arguments


def _grpo_defaults(round_: Round) -> dict[str, Any]:
    sample = round_.sample
    drawing = {"temperature": sample.temperature, "top_p": sample.top_p, "top_k": sample.top_k}
    # Dividing by a group's spread would undo the sizes of the rewards, and with them the price of a wrong answer.
    keys = drawing | {"max_completion_length": sample.max_new_tokens, "scale_rewards": "none"}
    # Without a KL term the policy runs to an extreme, where the multiplier has no grip, and the cost swings.
    return keys | ({"beta": 0.1} if round_.objective and round_.objective.cost else {})


def _fields(trainer: str) -> dict[str, Any]:
    return {field.name: field.type for field in dataclasses.fields(CONFIGS[trainer]) if field.init}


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


def _check_values(round_: Round, keys: dict[str, Any]) -> None:
    def refuse(message: str) -> InputError:
        return InputError(f"Round `{round_.name}`, `train`: {message}")

    losses = keys.get("loss_type") or []
    losses = [losses] if isinstance(losses, str) else losses
    for loss in set(losses) - set(LOSS_TYPES[round_.trainer]):
        raise refuse(f"{round_.trainer} has no `loss_type` `{loss}`. {did_you_mean(loss, LOSS_TYPES[round_.trainer])}")
    for key in ("per_device_train_batch_size", "gradient_accumulation_steps", "num_train_epochs", "max_length", "beta"):
        if keys.get(key) is not None and keys[key] <= 0 and (round_.trainer, key, keys[key]) != ("grpo", "beta", 0):
            raise refuse(f"`{key}` must be above 0.")
    if round_.trainer == "grpo" and not (keys["temperature"] > 0 and keys["max_completion_length"]):
        raise refuse("GRPO needs a `temperature` above 0 and a `max_completion_length`.")
    if round_.trainer == "kto" and keys.get("per_device_train_batch_size") == 1 and losses != ["apo_zero_unpaired"]:
        raise refuse("KTO compares the rows of a batch, so `per_device_train_batch_size` must be at least 2.")
    for key in ("learning_rate", "neftune_noise_alpha", "weight_decay"):
        if (keys.get(key) or 0) < 0:
            raise refuse(f"`{key}` cannot be negative.")
    if keys.get("packing") and keys.get("packing_strategy") == "wrapped":
        raise refuse("`packing_strategy: wrapped` cuts replies from their prompts. Use `bfd`.")
    if isinstance(report_to := keys.get("report_to"), str | list):
        _check_reporting(report_to, refuse)


def _check_reporting(report_to: str | list[str], refuse: Any) -> None:
    from transformers.integrations import get_reporting_integration_callbacks

    try:
        for callback in get_reporting_integration_callbacks(report_to):
            callback()
    except (ValueError, RuntimeError, ImportError) as error:
        raise refuse(f"`report_to`: {error}") from error
