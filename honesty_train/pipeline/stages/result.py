"""The stage that makes the run's own model folder from the last round's."""

import shutil
from pathlib import Path

from data_builders.errors import InputError
from data_builders.files import atomic_folder
from honesty_train.pipeline.engine.digests import questions_digest
from honesty_train.pipeline.engine.stage import Stage
from honesty_train.pipeline.stages.context import Context
from honesty_train.recipe.rounds import Round


def result_stage(context: Context, last: Round, trained: Stage) -> Stage:
    recipe, keys = context.recipe, []
    if recipe.fit_refusal_point:
        if recipe.model.use_dora or recipe.model.lora_modules_to_save:
            raise InputError(
                "`fit_refusal_point` cannot be used with `model.use_dora` or `model.lora_modules_to_save`."
            )
        greedy = recipe.sample.model_dump(include={"max_new_tokens", "stop"})
        keys = [questions_digest(context.splits.validation), context.grader_keys, recipe.wrong_cost, greedy]
    work = lambda: _make(context, context.run.round(last.name).model)  # noqa: E731
    return Stage("model", "train", ["model", keys], [trained], [context.run.model], work, round=last.name)


def _make(context: Context, source: Path) -> None:
    with atomic_folder(context.run.model) as folder:
        shutil.copytree(source, folder, dirs_exist_ok=True)
        if context.recipe.fit_refusal_point:
            from honesty_train.training.refusal_point import fit_refusal_point

            context.models.close()
            fit_refusal_point(context.models.recipe, source, folder, context.splits.validation, context.grader)
