"""The folder `serving/` of an export: all that `ask` and `serve` take from a run, and none of its questions."""

import contextlib
import logging
import shutil
from dataclasses import asdict
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, GenerationConfig

from data_builders.errors import InputError
from data_builders.files import read_json, write_json, write_text
from data_builders.plugins import Spec
from data_builders.questions import ReadSettings, read_questions
from data_builders.questions.identity import question_id
from data_builders.questions.sources import BUNDLED
from data_builders.records import Question, stable_hash
from honesty_train import integrity
from honesty_train.answering import Way, find_way
from honesty_train.chat.router import router_of
from honesty_train.confidence import estimator_needs
from honesty_train.export_dir import ExportDir
from honesty_train.model.loading import is_adapter, load_config, load_format, load_merged
from honesty_train.model.loading.architecture import hub_options
from honesty_train.model.loading.tokenizer import FRAME_FILE, processor_template
from honesty_train.recipe.exported import KEPT_KEYS, KEPT_MODEL_KEYS, load_export_recipe, outside_needs, with_models
from honesty_train.recipe.schema import BASE, Recipe
from honesty_train.recipe.yaml_text import yaml_text
from honesty_train.run_dir import FORMAT_VERSION, RunDir
from honesty_train.training.saving import follow_umask

log = logging.getLogger(__name__)

TRIAL_CHAT = [{"role": "user", "content": "Which river flows through Zürich?"}]
BUILDING_ONLY = {"passages", "critic", "judge"}  # keys of `retrieval`


def write_serving_files(recipe: Recipe, run: RunDir, folder: Path, source: Path | None) -> bool:
    """Writes `serving/`, and gives whether its prompt has other examples than the run's, so that it must be calibrated.

    `source` is the run's model, or None for a run that answers with the base model.
    """
    export, way = ExportDir.at(folder), find_way(recipe.answering, recipe) if recipe.answering else None
    saved, manifest = read_json(run.responder), run.read_manifest()
    values = recipe.model_dump(mode="json", include=KEPT_KEYS)
    values["model"] = recipe.model.model_dump(mode="json", include=KEPT_MODEL_KEYS)
    values["prompt"].pop("examples_from")  # it may be a path of the user's
    _save_base(recipe, export)
    if way:
        values |= _add_helpers(recipe, way, run, export)
    write_text(export.recipe, yaml_text(_add_models(recipe, run, export, values, saved["estimator"])))
    write_json(export.manifest, {"format_version": FORMAT_VERSION, "commits": manifest.get("commits", {})})
    replaced = _use_bundled_examples(saved)
    write_json(export.responder, saved)
    write_json(export.metrics, {"sets": {}, "guarantee": run.read_metrics().get("guarantee")})
    write_json(export.router, asdict(router_of(run, recipe)))
    # Its presence says how the model was taught to begin an answer.
    if source and not (source / FRAME_FILE).exists():
        (folder / FRAME_FILE).unlink(missing_ok=True)
    else:
        write_json(folder / FRAME_FILE, asdict(load_format(recipe, source).frame))
    exported = load_export_recipe(export, trust_remote_code=True)
    _check_prompts(recipe, source, exported, folder)
    needs = outside_needs(exported, saved["estimator"])
    if needs:
        log.warning("The export uses %s, so `serve` and `ask` will need --trust_remote_code.", " and ".join(needs))
    return replaced


def _use_bundled_examples(saved: dict[str, Any]) -> bool:
    """Puts bundled questions in place of the user's own in the content of responder.json. Gives whether it had any."""
    if not (saved["examples"] or saved.get("examples_for_others")):
        return False
    sets = [read_questions(str(BUNDLED[name]), ReadSettings()) for name in ("general_knowledge", "geography", "cities")]
    bundled = [
        [(question.question, question.target) for question in questions if question.answers] for questions in sets
    ]
    public, stand_ins = set().union(*bundled), sorted(bundled[0], key=stable_hash)
    replaced = False
    for key in saved.keys() & {"examples", "examples_for_others"}:
        examples = [Question.from_json(row) for row in saved[key]]
        pairs = [(example.question, example.target) for example in examples]
        if not public.issuperset(pairs) or any(example.history or example.passage for example in examples):
            pairs, replaced = stand_ins[: len(pairs)], True
        saved[key] = [Question(question_id(text, None, (), ()), text, (answer,)).to_json() for text, answer in pairs]
    return replaced


def _save_base(recipe: Recipe, export: ExportDir) -> None:
    """The export's own template has the recipe's defaults in it already. Prompts are made from the one without."""
    name, options = recipe.model.model_name_or_path, hub_options(recipe.model)
    config = load_config(recipe.model)
    tokenizer = AutoTokenizer.from_pretrained(name, **options)
    tokenizer.chat_template = tokenizer.chat_template or processor_template(recipe.model, config)
    tokenizer.save_pretrained(export.base)
    if hasattr(config, "quantization_config"):
        del config.quantization_config
    config.save_pretrained(export.base)
    eos = None
    with contextlib.suppress(OSError):  # a model need not have a generation config
        eos = GenerationConfig.from_pretrained(name, revision=options["revision"]).eos_token_id
    write_json(export.base / "generation_config.json", {"eos_token_id": eos})


def _add_helpers(recipe: Recipe, way: Way, run: RunDir, export: ExportDir) -> dict[str, Any]:
    """Copies the passages that the way uses, and gives the recipe's keys for them."""
    values: dict[str, Any] = {}
    if way.needs.verifier:
        values["verifier"] = recipe.verifier
    if way.needs.retrieval and recipe.retrieval:
        values["retrieval"] = recipe.retrieval.model_dump(mode="json", exclude=BUILDING_ONLY)
        if way.needs.faq:
            values |= recipe.model_dump(mode="json", include={"faq", "reader"})
            if recipe.data.train:  # so that `--faq` can read the same sheet
                source = recipe.data.source(recipe.data.train)
                values["data"] = source.model_dump(mode="json", exclude={"path"}, exclude_none=True)
        export.questions.mkdir(parents=True)
        shutil.copyfile(run.passages, export.passages)
    return values


def _add_models(
    recipe: Recipe, run: RunDir, export: ExportDir, values: dict[str, Any], estimator: Spec
) -> dict[str, Any]:
    """Copies the models of the way, the decoding and the estimator. Gives the recipe's keys with their new names."""
    rounds, own = {}, []

    def carry(place: str, name: str) -> str:
        if name in recipe.rounds:
            integrity.check_files(run, [run.round(name).model])
            shutil.copytree(run.round(name).model, export.round(name).model, dirs_exist_ok=True)
            _without_base_path(export.round(name).model)
            rounds[name] = recipe.rounds[name].model_dump(mode="json", include={"builder", "trainer"})
        elif Path(name).is_absolute():
            shutil.copytree(name, export.helper(place), ignore=shutil.ignore_patterns(".*"))
            return place
        if name == BASE or name in recipe.rounds:
            own.append(name)
        return name

    for name in estimator_needs(estimator).heads:
        carry("head", name)
    values = with_models(values, carry) | {"rounds": rounds}
    if own and isinstance(values["answering"], dict) and values["answering"].get("critic") in own:
        values["answering"].pop("critic_server", None)  # its model is in the export now
    if any(name == BASE or is_adapter(run.round(name).model) for name in own):
        _save_base_weights(recipe, export)
    return values


def _without_base_path(folder: Path) -> None:
    """An adapter names its base model, which may be a path on this machine."""
    (folder / "README.md").unlink(missing_ok=True)
    if is_adapter(folder):
        config = folder / "adapter_config.json"
        write_json(config, read_json(config) | {"base_model_name_or_path": None, "revision": None})


def _save_base_weights(recipe: Recipe, export: ExportDir) -> None:
    stops = read_json(export.base / "generation_config.json")
    load_merged(recipe.model, None, quantise=False).save_pretrained(export.base)
    write_json(export.base / "generation_config.json", stops)
    follow_umask(export.base)


def _check_prompts(recipe: Recipe, source: Path | None, exported: Recipe, folder: Path) -> None:
    own, theirs = load_format(recipe, source), load_format(exported, folder)
    turns = [prompt_format.prompt_and_reply(TRIAL_CHAT, recipe.refusals[0]) for prompt_format in (own, theirs)]
    if turns[0] != turns[1] or own.stop_ids != theirs.stop_ids:
        raise InputError("Saved and loaded again, the model's tokenizer gives other tokens than the run's.")
