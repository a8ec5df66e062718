"""Validation failures as messages that name the key and the remedy."""

from collections.abc import Iterable
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError

from data_builders.errors import InputError, did_you_mean

Settings = TypeVar("Settings", bound=BaseModel)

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
    parts = [
        str(p)
        for p in problem["loc"]
        if not (isinstance(p, str) and ("[" in p or p in ("str", "int", "bool", "float")))
    ]
    path = prefix + ".".join(parts)
    if problem["type"] == "extra_forbidden":
        return unknown_key(path, _keys_at(schema, parts[:-1]))
    if problem["type"] == "missing":
        return f"`{path}` is missing."
    message = problem["msg"].removeprefix("Value error, ")
    got = "" if isinstance(problem["input"], dict) else f" (got {problem['input']!r})"
    return f"`{path}`: {message}{got}." if path else f"{message}."


def _keys_at(schema: type[BaseModel], parts: list[str]) -> Iterable[str]:
    for part in parts:
        if part in schema.model_fields:
            schema = _section_in(schema.model_fields[part].annotation) or schema
    return schema.model_fields


def _section_in(annotation: Any) -> type[BaseModel] | None:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(_section_in, get_args(annotation))), None)
