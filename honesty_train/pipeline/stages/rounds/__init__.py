"""The stages of one round: sample, grade, retrieve, score, build, hold, train."""

from collections.abc import Mapping

from honesty_train.pipeline.engine.stage import Stage
from honesty_train.pipeline.stages.rounds.build import build_stage
from honesty_train.pipeline.stages.rounds.grade import grade_stage, score_stage
from honesty_train.pipeline.stages.rounds.hold import hold_stage
from honesty_train.pipeline.stages.rounds.inputs import RoundInputs
from honesty_train.pipeline.stages.rounds.retrieve import retrieve_stage
from honesty_train.pipeline.stages.rounds.sample import sample_stage
from honesty_train.pipeline.stages.rounds.train import steer_stage, train_stage

__all__ = ["RoundInputs", "round_stages"]


def round_stages(inputs: RoundInputs, trained: Mapping[str, Stage], anchor: Stage | None) -> list[Stage]:
    """`trained` holds the train stage of each earlier round."""
    stages = []
    if inputs.samplers:
        stages.append(sample_stage(inputs, trained))
        stages.append(grade_stage(inputs, stages[0]))
    if inputs.round.builder.needs.retrieval:
        stages.append(retrieve_stage(inputs, stages[1:]))
    if inputs.round.scoring:
        stages.append(score_stage(inputs, inputs.round.scoring, stages[1], trained))
    build = build_stage(inputs, stages[1:])
    stages.append(build)
    if not inputs.round.kind.by_gradient:
        return [*stages, steer_stage(inputs, build)]
    settings = inputs.context.recipe.anchor
    if not (anchor and settings) or inputs.round.kind.is_rater:
        return [*stages, train_stage(inputs, [build], trained)]
    if anchor.round == inputs.round.name:
        stages.append(anchor)
    needs = [build, anchor]
    if inputs.round.builder.needs.anchor:
        stages.append(hold_stage(inputs, settings, [build, anchor], trained))
        needs.append(stages[-1])
    return [*stages, train_stage(inputs, needs, trained)]
