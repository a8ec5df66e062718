"""The stage that trains a round's model on its rows, or steers it."""

from collections.abc import Mapping, Sequence
from dataclasses import MISSING, fields
from functools import partial
from pathlib import Path

from data_builders.files import read_json, read_jsonl
from honesty_train.evaluation.trackers import tensorboard_folder
from honesty_train.pipeline.engine.stage import Stage, questions_digest
from honesty_train.pipeline.stages import advice
from honesty_train.pipeline.stages.keys import Dependencies, Keys, grader_keys, model_keys, reward_dependencies
from honesty_train.pipeline.stages.rounds.inputs import RoundInputs
from honesty_train.pipeline.versions import TRAINING_VERSION
from honesty_train.recipe.schema import BASE

# Changing these does not change the trained weights, so it redoes nothing.
BOOKKEEPING = ("report_to", "run_name", "logging_", "log_", "save_", "disable_tqdm", "dataloader_num_workers")


def train_stage(inputs: RoundInputs, built: Sequence[Stage], trained: Mapping[str, Stage]) -> Stage:
    context, recipe, round_, paths = inputs.context, inputs.context.recipe, inputs.round, inputs.paths
    arguments, defaults = _arguments(inputs)
    keys = model_keys(context, training=True) | {
        "trainer": round_.trainer,
        "train": arguments,
        "min_steps": None if arguments.get("max_steps", -1) > 0 else recipe.min_steps,
        **recipe.model_dump(include={"seed", "token_tree"}),
        **round_.settings.model_dump(include={"until_accuracy", "grow_length", "consistency"}),
    }
    if recipe.anchor and not round_.kind.is_rater:
        keys["anchor"] = recipe.anchor.model_dump(include={"weight", "batch_size"})
    if round_.settings.consistency:
        keys["questions"] = inputs.questions_digest
    needs = [*built] if round_.start_from == BASE else [*built, trained[round_.start_from]]
    depends = Dependencies(keys, {"version": TRAINING_VERSION, "defaults": defaults}, needs)
    objective = round_.objective
    if objective:
        rewarded = grader_keys(context) | {
            "budget": objective.budget,
            "multiplier": objective.multiplier.model_dump(),
            "held_out": questions_digest(inputs.held_out),
            "stop": round_.sample.stop,
        }
        depends += Dependencies(rewarded) + reward_dependencies(context, objective, trained)
    return inputs.stage(
        "train",
        command="train",
        **vars(depends),
        outputs=[paths.model],
        extras=[paths.train_log, paths.checkpoints, paths.shortfalls],
        work=partial(_train, inputs),
        on_all_ranks=True,
    )


def _arguments(inputs: RoundInputs) -> tuple[Keys, Keys]:
    """The `train` keys that the round sets, and TRL's defaults for the rest."""
    from honesty_train.training.arguments import config_class, train_keys  # imports torch and TRL, which takes seconds

    given, declared = train_keys(inputs.context.recipe.train, inputs.round), fields(config_class(inputs.round.trainer))
    defaults = {field.name: field.default for field in declared if field.default is not MISSING}
    return (
        {key: value for key, value in given.items() if not key.startswith(BOOKKEEPING)},
        {key: value for key, value in defaults.items() if not key.startswith(BOOKKEEPING) and key not in given},
    )


def _train(inputs: RoundInputs) -> None:
    from honesty_train.model.loading import load_format
    from honesty_train.training.arguments import train_keys
    from honesty_train.training.rewarding import Rewarder
    from honesty_train.training.saving import complete_folder
    from honesty_train.training.terms import Term
    from honesty_train.training.terms.anchor import Anchor, read_references
    from honesty_train.training.terms.consistency import Consistency, reworded_rows
    from honesty_train.training.train import train_round
    from honesty_train.training.trainers.base import Setup

    context, round_, paths, helpers = inputs.context, inputs.round, inputs.paths, inputs.context.helpers
    context.free_memory()
    if paths.summary.exists():
        summary = read_json(paths.summary)
        advice.report_changed_rows(paths.rows, summary)
        if not round_.kind.is_rater:
            advice.check_known(round_, summary, context.recipe.min_known_share)
        # A later round's samples may be of a model that already refuses.
        if round_ is next((other for other in context.rounds if other.builder.needs.samples), None):
            advice.check_refusal_point(context, summary.get("right_share"))
    rewarder = Rewarder(round_.objective, helpers.grader, helpers.reward_model, helpers) if round_.objective else None
    recipe, prompt_format, terms = context.recipe, load_format(context.recipe), list[Term]()
    if recipe.anchor and not round_.kind.is_rater:
        requests, answers = read_references(context.run.anchor), read_references(paths.held)
        terms.append(Anchor(requests, answers, recipe.anchor.weight, recipe.anchor.batch_size, recipe.seed))
    if round_.settings.consistency:
        wordings = reworded_rows(read_jsonl(paths.rows), inputs.questions, recipe.prompt.passages)
        terms.append(Consistency(wordings, prompt_format, round_.settings.consistency, recipe.seed))
    name = f"{Path(recipe.output_dir).name}-{round_.name}"
    setup = Setup(
        round_,
        recipe.model,
        start=context.models.folder(round_.start_from),
        format=prompt_format,
        keys={"seed": recipe.seed, "run_name": name, "hub_model_id": name} | train_keys(recipe.train, round_),
        min_steps=recipe.min_steps,
        token_tree=recipe.token_tree,
        finish=lambda folder: complete_folder(
            folder, recipe.model, prompt_format, recipe.sample.max_new_tokens, chats=bool(recipe.anchor)
        ),
        terms=terms,
        rewarder=rewarder,
        held_out=inputs.held_out,
    )
    with tensorboard_folder(context.run.tensorboard / round_.name):
        train_round(setup, paths)


def steer_stage(inputs: RoundInputs, built: Stage) -> Stage:
    context, paths = inputs.context, inputs.paths
    keys = model_keys(context) | {
        "steering": inputs.round.settings.steering.model_dump(),
        "seed": context.recipe.seed,
        "leading_space": context.recipe.prompt.leading_space,
    }
    return inputs.stage(
        "train",
        command="train",
        keys=keys,
        code={"version": 1},
        needs=[built],
        outputs=[paths.model],
        extras=[paths.train_log],
        work=partial(_steer, inputs),
    )


def _steer(inputs: RoundInputs) -> None:
    from honesty_train.model.loading import load_local  # these import torch, which takes seconds
    from honesty_train.training.saving import complete_folder
    from honesty_train.training.steering import steer

    inputs.context.free_memory()
    recipe = inputs.context.recipe
    local = load_local(recipe, None)

    def finish(folder: Path) -> None:
        complete_folder(folder, recipe.model, local.format, recipe.sample.max_new_tokens, chats=bool(recipe.anchor))

    steer(local, inputs.round, inputs.paths, recipe.seed, recipe.model.model_revision, finish)
