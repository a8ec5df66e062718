"""The stage that takes the place of training in an `iti` round."""

from functools import partial

from honesty_train.pipeline.engine.stage import Stage
from honesty_train.pipeline.stages.keys import model_keys
from honesty_train.pipeline.stages.rounds.inputs import RoundInputs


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
    from honesty_train.training.steering import steer  # imports torch, which takes seconds

    inputs.context.free_memory()
    steer(inputs.context.recipe, inputs.round, inputs.paths)
