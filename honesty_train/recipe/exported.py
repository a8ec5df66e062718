"""The part of a recipe that travels with an export. An export may come from anyone, so it is read with care."""

import copy
from collections.abc import Callable
from typing import Any

from data_builders.errors import InputError
from data_builders.files import read_json
from data_builders.plugins import INNER_KEYS, users_functions
from data_builders.questions import ReadSettings
from honesty_train.export_dir import ExportDir
from honesty_train.recipe.messages import validated
from honesty_train.recipe.schema import Recipe
from honesty_train.recipe.yaml_text import read_yaml

OPTIONS = ("critic", "reward_model")
BUILT_IN_OPTIONS = (*OPTIONS, "amateur", "models")  # a user's own function may mean something else by these
KEPT_KEYS = {"seed", "refusals", "prompt", "sample", "token_tree", "answering", "doubt"}
# The weights are merged and unquantised. `attn_implementation` can name a kernel on the Hub, which is code.
KEPT_MODEL_KEYS = {"dtype", "use_peft", "trust_remote_code"}


def with_models(values: dict[str, Any], change: Callable[[str, str], str]) -> dict[str, Any]:
    """A recipe's keys, with each name replaced by `change(place, name)`. A place is safe as a folder's name."""
    values = copy.deepcopy(values)
    sample = values.get("sample")
    for spec in (values.get("answering"), sample.get("decoding") if isinstance(sample, dict) else None):
        if not isinstance(spec, dict):
            continue
        for option in filter(spec.get, OPTIONS if ":" in str(spec.get("name")) else BUILT_IN_OPTIONS):
            named = spec[option]
            if isinstance(named, list):
                spec[option] = [change(f"{option}-{place}", str(name)) for place, name in enumerate(named)]
            else:
                spec[option] = change(option, str(named))
    return values


def load_export_recipe(export: ExportDir, *, trust_remote_code: bool) -> Recipe:
    values = read_yaml(export.recipe)
    stored = values.get("model")
    model = {key: value for key, value in stored.items() if key in KEPT_MODEL_KEYS} if isinstance(stored, dict) else {}
    reading = values["data"] if isinstance(values.get("data"), dict) else {}
    values |= {
        "output_dir": str(export.root),
        "model": model | {"model_name_or_path": str(export.base.resolve())},
        "data": {key: reading[key] for key in reading.keys() & ReadSettings.model_fields}
        | {"train": "not in an export"},
        "server": None,
    }

    def carried(place: str, name: str) -> str:
        return str(export.helper(place).resolve()) if export.helper(place).is_dir() else name

    recipe = validated(Recipe, with_models(values, carried), str(export.recipe))
    wanted = outside_needs(recipe, read_json(export.responder, keys=["estimator"])["estimator"])
    if wanted and not trust_remote_code:
        raise InputError(f"{export.model} uses {' and '.join(wanted)}. If you trust it, add --trust_remote_code.")
    return recipe


def outside_needs(recipe: Recipe, estimator: Any) -> list[str]:
    """The code that answering would run, and the servers that it would send questions and a key to."""
    names = users_functions([recipe.answering, recipe.verifier, estimator])
    needs = [f"the function `{name}`" for name in names]
    if recipe.model.trust_remote_code:
        needs.append("the model's own code")
    if isinstance(recipe.answering, dict) and recipe.answering.get("critic_server"):
        needs.append("a server for its critic")
    if _names_a_server([recipe.answering, estimator]):
        needs.append("a server for its judge")
    return needs


def _names_a_server(spec: Any) -> bool:
    if isinstance(spec, list):
        return any(map(_names_a_server, spec))
    if not isinstance(spec, dict):
        return False
    return bool(spec.get("url")) or _names_a_server([spec.get(key) for key in ("judge", *INNER_KEYS)])
