"""Downloads, before submission, every model that the jobs will load: compute nodes often reach no network."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import huggingface_hub

from data_builders.errors import InputError
from data_builders.plugins import split_spec
from honesty_train.judges.entailment import DEFAULT_MODEL
from honesty_train.recipe.schema import BASE, TUNED, Recipe

log = logging.getLogger(__name__)

NEEDED = ["*.json", "*.safetensors", "*.jinja", "*.model", "*.txt", "*.tiktoken", "*.py"]
SECOND_COPIES = ["original/*", "consolidated*", "onnx/*", "metal/*", "openvino/*"]


def fetch_models(recipe: Recipe) -> None:
    """`recipe` names the run's pinned commit."""
    model = recipe.model
    _fetch(model.model_name_or_path, model.model_revision, NEEDED + ["*.bin"] * model.allow_pickle)
    for name in dict.fromkeys(_judges(recipe)):
        _fetch(name, None, NEEDED)


def _judges(recipe: Recipe) -> Iterator[str]:
    specs: list[Any] = [recipe.grader, recipe.evaluate.confidence, *recipe.evaluate.estimators]
    specs += recipe.ways_of_answering
    specs += [spec for settings in recipe.rounds.values() for spec in (settings.reward, settings.cost)]
    if (retrieval := recipe.retrieval) and recipe.rounds:
        specs.append({"name": "claims", "model": retrieval.critic or DEFAULT_MODEL, "judge": retrieval.judge})
    for spec in filter(None, specs):
        name, options = split_spec(spec, "plugin")
        if name == "claims" and options.get("judge"):
            name, options = "judge", options["judge"]
        if name in ("entailment", "semantic_entropy", "claims"):
            yield options.get("model", DEFAULT_MODEL)
        elif ":" not in name and not options.get("url"):
            named = (options.get(key) for key in ("model", "critic", "reward_model"))
            yield from (model for model in named if model and model not in (BASE, TUNED, *recipe.rounds))


def _fetch(name: str, revision: str | None, patterns: list[str]) -> None:
    if Path(name).is_dir():
        return
    log.info("Fetching %s.", name)
    try:
        huggingface_hub.snapshot_download(
            name, revision=revision, allow_patterns=patterns, ignore_patterns=SECOND_COPIES
        )
    except Exception as error:  # the Hub client's errors share no base class
        raise InputError(
            f"Cannot fetch `{name}`, so nothing was submitted: {' '.join(str(error).split())[:400]} "
            "For a gated model, accept its terms and set HF_TOKEN."
        ) from error
