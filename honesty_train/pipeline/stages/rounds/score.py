"""The stage that gives each of a round's graded replies its reward, for a builder that ranks them."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

from data_builders.sampling import Shard, shards
from honesty_train.pipeline.engine.stage import Stage
from honesty_train.pipeline.stages.keys import Dependencies, reward_dependencies
from honesty_train.pipeline.stages.rounds.inputs import RoundInputs
from honesty_train.recipe.objective import Objective
from honesty_train.training.rewarding import Rewarder


def score_stage(inputs: RoundInputs, scoring: Objective, grade: Stage, trained: Mapping[str, Stage]) -> Stage:
    context, folder, size = inputs.context, inputs.paths.rewards, inputs.round.sample.shard_size
    depends = Dependencies({"shard_size": size}, needs=[grade]) + reward_dependencies(context, scoring, trained)
    work = context.asking(shards(folder, inputs.questions, size), partial(_scored, inputs, scoring))
    return inputs.stage("score", command="build", **vars(depends), outputs=[folder], work=work)


def _scored(inputs: RoundInputs, scoring: Objective, shard: Shard) -> list[dict[str, Any]]:
    context, helpers = inputs.context, inputs.context.helpers
    context.models.release("policy")
    rewarder = Rewarder(scoring, helpers.grader, helpers.reward_model, helpers, context.run.judge_cache)
    batch = list(islice(inputs.graded(), shard.start, shard.start + len(shard.questions)))
    rewards = iter(rewarder.rewards([(q, reply) for q, own in batch for reply in (own.greedy, *own.replies)]))
    rows = []
    for _, samples in batch:
        greedy, *replies = (replace(reply, reward=next(rewards)) for reply in (samples.greedy, *samples.replies))
        rows.append(replace(samples, greedy=greedy, replies=tuple(replies)).to_json())
    return rows
