"""The critics and reward models that a stage uses: checked early, and counted among its inputs."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from data_builders.errors import InputError
from data_builders.plugins import Spec
from honesty_train.answering import Way
from honesty_train.pipeline.engine.digests import digest, path_digest
from honesty_train.pipeline.engine.stage import Stage
from honesty_train.pipeline.stages.context import Context, plugin_keys
from honesty_train.pipeline.stages.models import pin_model
from honesty_train.recipe.rounds import check_role
from honesty_train.recipe.schema import BASE, TUNED, ModelSettings


def model_inputs(
    context: Context, names: Sequence[str], rating: bool, trained: Mapping[str, Stage]
) -> tuple[list[Any], list[Stage]]:
    """Keys and needed stages. `rating` says whether these are reward models."""
    own = {BASE, TUNED, *context.recipe.rounds}
    keys: list[Any] = []
    for name in names:
        if name not in own:
            pin_model(ModelSettings(model_name_or_path=name), context.run)
            keys.append(path_digest(Path(name), nested=False) if Path(name).is_dir() else name)
        elif name != BASE and name not in trained:
            raise InputError(f"`{name}` is used as a critic or reward model before it is trained. Move its round up.")
        check_role(context.rounds, name, rating)
    return keys, [trained[name] for name in names if name in trained]


def way_inputs(context: Context, spec: Spec, way: Way, trained: Mapping[str, Stage]) -> tuple[list[Any], list[Stage]]:
    recipe = context.recipe
    keys, needs = model_inputs(context, way.models, bool(way.settings.reward_model), trained)
    keys += [plugin_keys(spec), recipe.sample.model_dump(include={"temperature", "top_p", "top_k"})]
    keys += [recipe.seed, recipe.refusals]
    if way.verifies and recipe.verifier:
        keys += [plugin_keys(recipe.verifier), context.grader_keys]
    if way.retrieves:
        keys.append(library_keys(context))
    return keys, needs


def library_keys(context: Context) -> str:
    library = context.helpers.library
    return digest(library and [library.top_k, [(passage.id, passage.text) for passage in library.passages]])
