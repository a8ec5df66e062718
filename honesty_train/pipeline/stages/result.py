"""The stage that makes the run's own model folder from the last round's, or from the doubt alone."""

import logging
import shutil
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from data_builders.errors import InputError
from data_builders.faq import with_rows
from data_builders.files import atomic_folder, write_json
from data_builders.plugins import label_of
from data_builders.prompts import in_contexts
from data_builders.records import Question, Reply
from honesty_train.judges import grader_needs
from honesty_train.pipeline.engine.stage import Stage, code_digest, questions_digest
from honesty_train.pipeline.stages.context import Context
from honesty_train.pipeline.stages.keys import asking_keys, grader_keys
from honesty_train.pipeline.versions import REFUSAL_POINT_VERSION, grader_code
from honesty_train.recipe.rounds import Round
from honesty_train.recipe.schema import BASE

if TYPE_CHECKING:
    from honesty_train.training.refusal_point.weights import RankOneUpdate

log = logging.getLogger(__name__)


def result_stage(context: Context, last: Round | None, needs: Sequence[Stage]) -> Stage:
    recipe = context.recipe
    keys: dict[str, Any] = {}
    code: dict[str, Any] = {}
    changes = {"doubt": recipe.doubt, "fit_refusal_point": recipe.fit_refusal_point}
    if any(changes.values()) and (recipe.model.use_dora or recipe.model.lora_modules_to_save):
        key = next(filter(changes.get, changes))
        raise InputError(f"`{key}` cannot be used with `model.use_dora` or `model.lora_modules_to_save`.")
    if recipe.fit_refusal_point and recipe.doubt:
        raise InputError("`wrong_cost` can move the refusal point or the doubt, not both. Unset one of the two keys.")
    if recipe.doubt:
        keys, code = {"wrong_cost": recipe.wrong_cost}, {"probe": code_digest("honesty_train.training.doubt.probe")}
    if recipe.fit_refusal_point:
        code = {"version": REFUSAL_POINT_VERSION} | grader_code()
        keys = {
            "validation": questions_digest(_validation(context)),
            "grader": grader_keys(context),
            "wrong_cost": recipe.wrong_cost,
            "limits": recipe.sample.model_dump(include={"max_new_tokens", "stop"}),
        }
        if label_of(recipe.grader, "grader") == "agreement" and _unanswered(context):
            keys["stand_ins"] = asking_keys(context, BASE, recipe.sample, evaluating=True)
    work = partial(_make, context, context.run.round(last.name).model if last else None)
    return Stage(
        "model",
        command="train",
        keys=keys,
        code=code,
        needs=needs,
        outputs=[context.run.model],
        extras=[context.run.model_shortfalls],
        work=work,
        round=last.name if last else None,
    )


def _make(context: Context, source: Path | None) -> None:
    with atomic_folder(context.run.model) as folder:
        if source:
            shutil.copytree(source, folder, dirs_exist_ok=True)
        else:
            _save_empty_adapter(context, folder)
        shortfalls = []
        if context.recipe.fit_refusal_point:
            shortfalls = _set_refusal_point(context, folder)
        if context.recipe.doubt:
            shortfalls = _set_doubt(context, folder)
    for shortfall in shortfalls:
        log.warning("%s", shortfall)
    write_json(context.run.model_shortfalls, shortfalls)


def _save_empty_adapter(context: Context, folder: Path) -> None:
    from honesty_train.model.loading import load_format
    from honesty_train.training.saving import save_empty_adapter

    recipe = context.recipe
    save_empty_adapter(folder, recipe.model, load_format(recipe), recipe.sample.max_new_tokens)


def _set_refusal_point(context: Context, folder: Path) -> list[str]:
    """Changes the model in `folder`. Gives what could not be done."""
    from honesty_train.model.language_model import Asker
    from honesty_train.model.loading import load_local
    from honesty_train.training.refusal_point.fitting import fit_refusal_point
    from honesty_train.training.terms.anchor import read_references

    recipe, samples, grader = context.recipe, _stand_ins(context), context.helpers.grader
    context.models.close()
    requests = [(one.prompt, one.reply) for one in read_references(context.run.anchor)] if recipe.anchor else []
    asker = Asker(load_local(recipe, folder), recipe.sample.greedy(), recipe.seed, trained=True)
    point = fit_refusal_point(
        asker, _validation(context), grader, recipe.refusals, recipe.wrong_cost, requests, samples
    )
    del asker  # its weights make room for those that are saved
    if point.update:
        _store(context, [point.update], folder)
    return point.shortfalls


def _set_doubt(context: Context, folder: Path) -> list[str]:
    from honesty_train.training.doubt.findings import set_doubt

    context.models.close()
    updates, gate, shortfalls = set_doubt(context.run.doubt, context.recipe.wrong_cost)
    _store(context, updates, folder)
    gate.save(folder)
    return shortfalls


def _store(context: Context, updates: "Sequence[RankOneUpdate]", folder: Path) -> None:
    from honesty_train.model.loading import is_adapter, load_weights
    from honesty_train.training.refusal_point.weights import add_to_saved_adapter, add_to_weights
    from honesty_train.training.saving import follow_umask

    if is_adapter(folder):
        add_to_saved_adapter(updates, folder)
    else:
        model = load_weights(context.recipe.model, folder, "auto", quantise=False)
        for update in updates:
            add_to_weights(update, model)
        for old in folder.glob("model*.safetensors*"):
            old.unlink()
        model.save_pretrained(folder)
    follow_umask(folder)


def _unanswered(context: Context) -> list[Question]:
    return [q for q in context.material.splits.validation if q.answerable and not q.answers]


def _stand_ins(context: Context) -> dict[str, Sequence[Reply]]:
    """The base model's samples, for questions with no reference. A tuned model agrees with itself too readily."""
    recipe, unanswered = context.recipe, _unanswered(context)
    if not unanswered or grader_needs(recipe.grader).answers:
        return {}
    asker = context.models.asker(BASE, recipe.sample, evaluating=True)
    return {samples.id: samples.replies for samples in asker.sample(unanswered)}


def _validation(context: Context) -> list[Question]:
    questions = context.material.splits.validation
    if context.recipe.faq:
        questions = with_rows(questions, context.material.passages)
    return in_contexts(questions, context.recipe.contexts, context.recipe.seed)
