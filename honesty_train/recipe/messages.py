"""Validation failures as messages that name the key and the remedy."""

from collections.abc import Iterable, Iterator
from typing import Any, TypeVar, get_args, get_origin

from pydantic import BaseModel, ValidationError

from data_builders.errors import InputError, did_you_mean

Settings = TypeVar("Settings", bound=BaseModel)

MODEL_PATHS = ("model", "model.model_name_or_path")
UNION_MEMBERS = ("str", "int", "bool", "float")
# The schema leaves the keys under `train` to TRL. These are the ones that its own scripts take as bare flags.
COMMON_TRAIN_KEYS = (
    "learning_rate",
    "num_train_epochs",
    "max_steps",
    "per_device_train_batch_size",
    "gradient_accumulation_steps",
    "gradient_checkpointing",
)
REPLACEMENTS = {
    "torch_dtype": "`model.dtype`",
    "warmup_ratio": "`warmup_steps`, which takes a share such as 0.1",
    "max_prompt_length": "`max_length`",
    "max_completion_length": "`max_length`; only a GRPO round has this key",
    "max_seq_length": "`max_length`",
    "rpo_alpha": "`loss_type: [sigmoid, sft]` with `loss_weights`",
    "evaluation_strategy": "`eval_strategy`",
    "max_error_rate": "`evaluate.max_error_rate`",
    "neftune_noise_alpha": "`train.neftune_noise_alpha`",
}


def validated(schema: type[Settings], values: Any, source: str, prefix: str = "") -> Settings:
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        problems = dict.fromkeys(_describe(schema, problem, prefix) for problem in error.errors())
        raise InputError(f"{source}: " + "\n  ".join(problems)) from error


def unknown_key(path: str, known: Iterable[str]) -> str:
    key = path.rpartition(".")[2]
    hint = f"Use {REPLACEMENTS[key]}." if key in REPLACEMENTS else did_you_mean(key, known)
    return f"there is no key `{path}`. {hint}".rstrip()


def _describe(schema: type[BaseModel], problem: Any, prefix: str) -> str:
    # Pydantic puts the members of a union into the location too; they are not keys.
    parts = [str(part) for part in problem["loc"] if "[" not in str(part) and part not in UNION_MEMBERS]
    path = prefix + ".".join(parts)
    if problem["type"] == "extra_forbidden":
        siblings = _keys_at(schema, parts[:-1])
        elsewhere = [prefix + other for other in _paths(schema) if other.rpartition(".")[2] == parts[-1].lower()]
        if elsewhere and parts[-1].lower() not in siblings:
            return f"there is no key `{path}`. Did you mean {' or '.join(f'`{other}`' for other in elsewhere)}?"
        if parts[-1] in COMMON_TRAIN_KEYS and "train" in schema.model_fields:
            return f"there is no key `{path}`. Did you mean `train.{parts[-1]}`?"
        return unknown_key(path, siblings)
    if problem["type"] == "missing":
        remedy = " Add --model.model_name_or_path=MODEL, a Hub id or a folder." if path in MODEL_PATHS else ""
        return f"`{path}` is missing.{remedy}"
    message = problem["msg"].removeprefix("Value error, ")
    got = "" if isinstance(problem["input"], dict) else f" (got {problem['input']!r})"
    return f"`{path}`: {message}{got}." if path else f"{message}."


def _keys_at(schema: type[BaseModel], parts: list[str]) -> list[str]:
    is_name = False  # of a round or a system, which may be called like a key
    for part in parts:
        field = None if is_name else schema.model_fields.get(part)
        is_name = field is not None and get_origin(field.annotation) is dict
        if field is not None:
            schema = _section_in(field.annotation) or schema
    return list(schema.model_fields)


def _paths(schema: type[BaseModel]) -> Iterator[str]:
    """Every key, dotted."""
    for key, field in schema.model_fields.items():
        yield key
        section = _section_in(field.annotation)
        if section is not None:
            prefix = f"{key}.NAME." if get_origin(field.annotation) is dict else f"{key}."
            yield from (prefix + path for path in _paths(section))


def _section_in(annotation: Any) -> type[BaseModel] | None:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(_section_in, get_args(annotation))), None)
