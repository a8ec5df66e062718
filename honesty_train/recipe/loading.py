"""From a recipe file, the recipes it extends and the command line's flags to one checked Recipe."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from data_builders.errors import InputError, did_you_mean
from data_builders.files import read_json
from honesty_train.recipe.messages import validated
from honesty_train.recipe.schema import BASE, TUNED, Recipe, ServerSettings
from honesty_train.run_dir import RunDir

PLUGIN_KEYS = {"builder", "label", "grader", "confidence", "reward", "cost", "answering", "verifier"}
NAMED_BY_USER = {"rounds", "systems", "test"}  # a round may be called `reward`
# What a flag's value must look like to be read as YAML. All else is text, colons and hashes included.
_TYPED = re.compile(r"null|true|false|-?(0|[1-9][0-9]*)(\.[0-9]*)?(e[-+]?[0-9]+)?|-?\.[0-9]+", re.IGNORECASE)


def shipped(folder: str) -> Path:
    """`recipes`, `configs` or `slurm`: inside the installed package, or at the top of a checkout."""
    package = Path(__file__).parents[1]
    return package / "shipped" / folder if (package / "shipped").is_dir() else package.parent / folder


def bundled_recipes() -> dict[str, Path]:
    return {path.stem: path for path in sorted(shipped("recipes").glob("*.yaml"))}


def find_recipe(name: str, folder: Path = Path()) -> Path:
    path = folder / Path(name).expanduser()
    if path.is_file():
        return path
    bundled = bundled_recipes()
    if name not in bundled:
        raise InputError(f"There is no recipe file or bundled recipe `{name}`. {did_you_mean(name, bundled)}")
    return bundled[name]


def load_recipe(name: str | Path, overrides: Mapping[str, Any] | None = None) -> Recipe:
    """Defaults, then the recipes extended, then the recipe, then `overrides`, whose keys are dotted."""
    if (run := RunDir(Path(name))).manifest.is_file():  # a run folder stands for its own recipe, even after a move
        values = read_yaml(RunDir.open(name).recipe) | {"output_dir": str(run.root)}
    else:
        path = find_recipe(str(name))
        values = merge({"output_dir": f"runs/{path.stem}"}, _read_with_parents(path, ()))
    for key, value in (overrides or {}).items():
        values = merge(values, nested(key, value))
    recipe = validated(Recipe, values, str(name))
    if (model := Path(recipe.model.model_name_or_path).expanduser()).is_dir():
        recipe.model.model_name_or_path = str(model.resolve())  # `ask` and `export` may run from another folder
    way = recipe.answering if isinstance(recipe.answering, dict) else {}
    for key in way.keys() & {"critic", "reward_model"}:
        if (name := str(way.get(key))) not in (BASE, TUNED, *recipe.rounds) and Path(name).expanduser().is_dir():
            way[key] = str(Path(name).expanduser().resolve())
    return recipe


def load_run_recipe(run: RunDir, server: Mapping[str, Any] | None = None) -> Recipe:
    """For using a finished run: with its pinned base model, and never with the server command stored in it."""
    recipe = load_recipe(run.root, {"server": None, "model.model_revision": read_json(run.manifest)["model"]["commit"]})
    recipe.server = validated(ServerSettings, server, "The server", "server.") if server else None
    return recipe


def recipe_text(recipe: Recipe) -> str:
    values = recipe.model_dump(mode="json")
    values["data"] = recipe.data.model_dump(
        mode="json", exclude_unset=True
    )  # a source inherits the keys it leaves unset
    return OmegaConf.to_yaml(values)


def flag_value(text: str) -> Any:
    if not _TYPED.fullmatch(text) and text[:1] + text[-1:] not in ("[]", "{}"):
        return text
    try:
        return _plain(OmegaConf.from_dotlist([f"value={text}"]))["value"]
    except (yaml.YAMLError, OmegaConfBaseException):
        return text


def nested(dotted: str, value: Any) -> dict[str, Any]:
    for part in reversed(dotted.split(".")):
        value = {part: value}
    return value


def merge(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    try:
        return _plain(OmegaConf.merge(_ready_for(base, changes), changes))
    except OmegaConfBaseException as error:
        raise InputError(f"Cannot set `{error.full_key}`: {str(error).splitlines()[0]}") from error


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            values = _plain(OmegaConf.load(file))
    except (yaml.YAMLError, OmegaConfBaseException, OSError, RecursionError) as error:
        hint = " Save it as UTF-8." if isinstance(error, yaml.reader.ReaderError) else ""
        hint += " Indent with spaces, not tabs." if re.search(r"\\t|\btab\b|cannot start any token", str(error)) else ""
        raise InputError(f"{path} is not valid YAML: {' '.join(str(error).split())}.{hint}") from error
    if not isinstance(values, dict):
        raise InputError(f"{path} must hold keys with values, not a list.")
    return values


def _read_with_parents(path: Path, children: tuple[Path, ...]) -> dict[str, Any]:
    if path.resolve() in children:
        raise InputError(f"{path} extends itself, directly or through another recipe.")
    values = read_yaml(path)
    if (parent := values.pop("extends", None)) is None:
        return values
    if not isinstance(parent, str):
        raise InputError(f"{path}: `extends` takes one recipe's name or path.")
    inherited = _read_with_parents(find_recipe(parent, path.parent), (*children, path.resolve()))
    inherited.pop("output_dir", None)  # two recipes must not share a run folder by accident
    return merge(inherited, values)


def _ready_for(base: dict[str, Any], changes: dict[str, Any], parent: str = "") -> dict[str, Any]:
    """New options join a plugin's name, but a new name does not inherit another plugin's options."""
    ready = dict(base)
    for key, change in changes.items():
        old = ready.get(key)
        if (
            key in PLUGIN_KEYS
            and parent not in NAMED_BY_USER
            and isinstance(change, dict)
            and isinstance(old, str | dict)
        ):
            old = {"name": old} if isinstance(old, str) else old
            ready[key] = old if change.get("name", old.get("name")) == old.get("name") else {}
        elif isinstance(old, dict) and isinstance(change, dict):
            ready[key] = _ready_for(old, change, "" if parent in NAMED_BY_USER else key)
        elif key in ready:
            ready[key] = None  # keeps its place in the order, and lets the type change
    return ready


def _plain(config: Any) -> Any:
    return OmegaConf.to_container(config, resolve=False)  # `${...}` in a prompt is text
