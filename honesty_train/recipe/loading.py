"""From a recipe file, the recipes it extends and the command line's flags to one checked Recipe."""

import functools
import logging
import re
from collections.abc import Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from data_builders.errors import InputError, did_you_mean
from data_builders.files import count_rows, read_json
from data_builders.questions import DataSettings, load_splits
from honesty_train.recipe.exported import with_models
from honesty_train.recipe.messages import validated
from honesty_train.recipe.schema import BASE, TUNED, Recipe, ServerSettings
from honesty_train.recipe.yaml_text import Blank, merge, nested, read_yaml, yaml_text, yaml_value
from honesty_train.run_dir import RunDir

log = logging.getLogger(__name__)

# What a flag's value must look like to be read as YAML. All else is text, colons and hashes included.
_TYPED = re.compile(r"null|true|false|-?(0|[1-9][0-9]*)(\.[0-9]*)?(e[-+]?[0-9]+)?|-?\.[0-9]+", re.IGNORECASE)


def shipped(folder: str) -> Path:
    """`recipes`, `configs` or `slurm`: inside the installed package, or at the top of a checkout."""
    package = Path(__file__).parents[1]
    return package / "shipped" / folder if (package / "shipped").is_dir() else package.parent / folder


def bundled_recipes() -> dict[str, Path]:
    return {path.stem: path for path in sorted(shipped("recipes").rglob("*.yaml"))}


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
    run = RunDir(Path(name))
    if Path(name) == RunDir(Path(name).parent).recipe and RunDir(Path(name).parent).manifest.is_file():
        run = RunDir(Path(name).parent)
    if run.manifest.is_file():  # a run folder stands for its own recipe, even after a move
        values = read_yaml(RunDir.open(run.root).recipe) | {"output_dir": str(run.root)}
        if "reuse_runs" not in values:  # a run writes every key, and this one near the end
            _warn_of_a_cut(run.recipe)
        if run.is_of_an_earlier_format:
            values = _as_format_1_meant_it(values, run)
    else:
        path = find_recipe(str(name))
        values = merge({"output_dir": f"runs/{path.stem}"}, _read_with_parents(path, ()))
    for key, value in (overrides or {}).items():
        values = _changed(values, nested(key, value))
    _check_round_names(values, str(name))
    return _with_whole_paths(validated(Recipe, values, str(name)))


def load_run_recipe(run: RunDir, server: Mapping[str, Any] | None = None) -> Recipe:
    """For using a finished run: with its pinned base model, and never with the server command stored in it."""
    recipe = load_recipe(run.root, {"server": None, "model.model_revision": run.read_manifest()["model"]["commit"]})
    settings = validated(ServerSettings, server, "The server", "server.") if server else None
    if (
        recipe.faq
        and recipe.tunes
        and run.responder.is_file()
        and not read_json(run.responder, keys=["tuned"])["tuned"]
    ):
        # `lookup` did as well on validation, so the run is used as one of `faq_lookup`.
        recipe = recipe.model_copy(update={"rounds": {}, "answering": "lookup"})
    return recipe.model_copy(update={"server": settings})


def recipe_text(recipe: Recipe) -> str:
    values = recipe.model_dump(mode="json")
    # A source inherits the keys that it leaves unset.
    values["data"] = recipe.data.model_dump(mode="json", exclude_unset=True)
    return yaml_text(values)


def flag_value(text: str) -> Any:
    is_typed = _TYPED.fullmatch(text) or text[:1] + text[-1:] in ("[]", "{}")
    return yaml_value(text) if is_typed else text


def _as_format_1_meant_it(values: dict[str, Any], run: RunDir) -> dict[str, Any]:
    """A stored recipe with the values that were then in effect, where a default has changed or a key is new."""
    values = {"min_steps": 0} | values
    values["evaluate"] = {"best_baseline": False} | (values.get("evaluate") or {})
    for settings in _rounds(values).values():
        if isinstance((settings or {}).get("builder"), dict) and settings["builder"].get("name") == "unknown_only":
            settings["builder"].pop("name_subject", None)  # its stored rows keep their wording
    if (values.get("server") or {}).get("api_key_env") == "OPENAI_API_KEY":
        values["server"]["api_key_env"] = None  # it was the default, and must not reach another server
    data = values.get("data") or {}
    unsized = [name for name in ("validation", "calibration") if data.get(name) is None]
    if unsized and not values.get("faq") and not (values.get("teach") or {}).get("near_misses"):
        if run.questions.is_dir() and not values.get("teach"):
            sizes = {name: count_rows(run.split(name)) for name in unsized}
        else:
            sizes = _tenths(
                validated(DataSettings, data | dict.fromkeys(unsized, 0.1), "Recipe"), values.get("seed", 0)
            )
        values["data"] = data | {name: sizes[name] for name in unsized}
    return values


def _tenths(data: DataSettings, seed: int) -> dict[str, Any]:
    try:
        splits = load_splits(data, seed)
    except InputError:  # the source is gone, so nothing will be split again
        return {"validation": 0.1, "calibration": 0.1}
    return {"validation": min(500, len(splits.validation)), "calibration": min(1000, len(splits.calibration))}


def _read_with_parents(path: Path, children: tuple[Path, ...]) -> dict[str, Any]:
    if path.resolve() in children:
        raise InputError(f"{path} extends itself, directly or through another recipe.")
    values = read_yaml(path, keep_blanks=True)
    parent = values.pop("extends", None)
    if parent is None or parent is Blank.BLANK:
        return merge({}, values)
    if not isinstance(parent, str):
        raise InputError(f"{path}: `extends` takes one recipe's name or path.")
    inherited = _read_with_parents(find_recipe(parent, path.parent), (*children, path.resolve()))
    inherited.pop("output_dir", None)  # two recipes must not share a run folder by accident
    return _changed(inherited, values)


def _changed(values: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Dropping a round that is not there is allowed, so that one command line can serve several recipes."""
    names = list(map(str, _rounds(values)))
    for name, settings in _rounds(changes).items():
        if settings is None and name not in names and get_close_matches(str(name).lower(), names):
            _warn_once(f"There is no round `{name}` to drop. {did_you_mean(str(name), names)}")
    return merge(values, changes)


@functools.cache
def _warn_once(message: str) -> None:
    """A command loads its recipe more than once."""
    log.warning(message)


def _rounds(values: dict[str, Any]) -> dict[str, Any]:
    return values["rounds"] if isinstance(values.get("rounds"), dict) else {}


def _check_round_names(values: dict[str, Any], source: str) -> None:
    """A key under a misspelt name makes a new round, which has no builder."""
    rounds = {str(name): settings for name, settings in _rounds(values).items() if isinstance(settings, dict)}
    whole = [name for name, settings in rounds.items() if "builder" in settings]
    unknown = [name for name in rounds if name not in whole]
    if unknown and whole:
        raise InputError(
            f"{source}: there is no round `{unknown[0]}`. {did_you_mean(unknown[0], whole)} "
            f"For a new round, `rounds.{unknown[0]}.builder` is missing."
        )


@functools.cache
def _warn_of_a_cut(path: Path) -> None:
    log.warning("%s lacks keys that the run wrote. If it was cut short, run your own recipe file to restore it.", path)


def _with_whole_paths(recipe: Recipe) -> Recipe:
    """`ask` and `export` may run from another folder."""
    model, folder = recipe.model, Path(recipe.model.model_name_or_path).expanduser()
    if folder.is_dir():
        model = model.model_copy(update={"model_name_or_path": str(folder.resolve())})

    def whole(_: str, name: str) -> str:
        is_folder = name not in (BASE, TUNED, *recipe.rounds) and Path(name).expanduser().is_dir()
        return str(Path(name).expanduser().resolve()) if is_folder else name

    named = with_models(recipe.model_dump(include={"answering", "sample"}), whole)
    sample = recipe.sample.model_copy(update={"decoding": named["sample"]["decoding"]})
    data = recipe.data
    if recipe.faq and data.train and Path(data.source(data.train).path).expanduser().exists():
        path = str(Path(data.source(data.train).path).expanduser().absolute())
        data = data.model_copy(update={"train": data.train | {"path": path} if isinstance(data.train, dict) else path})
    return recipe.model_copy(update={"model": model, "data": data, "answering": named["answering"], "sample": sample})
