"""The stages that give each of a round's replies its verdict and, where a builder ranks them, its reward."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from typing import Any

from data_builders.files import read_jsonl, write_jsonl
from data_builders.grading.clusters import SameNames, with_clusters
from data_builders.labels import grade_samples
from data_builders.records import Question, Samples
from data_builders.sampling import Shard, read_shards, shards
from honesty_train import runtime
from honesty_train.judges import grader_needs
from honesty_train.judges.entailment import EntailmentModel
from honesty_train.pipeline.engine.stage import Stage, code_digest
from honesty_train.pipeline.stages.keys import Dependencies, folder_keys, grader_keys, reward_dependencies
from honesty_train.pipeline.stages.rounds.inputs import RoundInputs
from honesty_train.pipeline.versions import grader_code
from honesty_train.progress import progress
from honesty_train.recipe.objective import Objective
from honesty_train.training.rewarding import Rewarder


def grade_stage(inputs: RoundInputs, sample: Stage) -> Stage:
    of_label = inputs.round.label.needs
    keys = {"questions": inputs.questions_digest, **grader_keys(inputs.context)}
    keys["clusters"] = [of_label.models, folder_keys(of_label.models)] if of_label.clusters else None
    outputs = [inputs.paths.verdicts]
    # Rules are quick, and a server is kept busy by one rank. A grading model is worth one copy on each.
    divided = runtime.world_size() > 1 and _loads_a_model(inputs)
    return inputs.stage(
        "grade",
        command="build",
        keys=keys,
        code=grader_code() | {"label": code_digest("data_builders.labels")},
        needs=[sample],
        outputs=outputs,
        work=partial(_grade_on_ranks if divided else _grade, inputs),
        on_all_ranks=divided,
        rows=dict.fromkeys(outputs, len(inputs.questions)),
    )


def _loads_a_model(inputs: RoundInputs) -> bool:
    return bool(grader_needs(inputs.context.recipe.grader).models or inputs.round.label.needs.models)


def _grade(inputs: RoundInputs) -> None:
    write_jsonl(inputs.paths.verdicts, _graded(inputs, 0, len(inputs.questions)))


def _grade_on_ranks(inputs: RoundInputs) -> None:
    whole, rank, ranks = inputs.paths.verdicts, runtime.rank(), runtime.world_size()
    parts = [whole.with_name(f".{whole.stem}-{number}.jsonl") for number in range(ranks)]
    start, end = (len(inputs.questions) * number // ranks for number in (rank, rank + 1))
    try:
        runtime.together(lambda: write_jsonl(parts[rank], _graded(inputs, start, end)))
        runtime.on_main(lambda: write_jsonl(whole, chain.from_iterable(map(read_jsonl, parts))))
    finally:
        parts[rank].unlink(missing_ok=True)


def _graded(inputs: RoundInputs, start: int, end: int) -> Iterator[dict[str, Any]]:
    if _loads_a_model(inputs):
        inputs.context.models.close()  # a server such as vLLM holds the whole GPU for as long as it runs
    rows = islice(zip(inputs.questions, read_shards(inputs.paths.samples), strict=True), start, end)
    graded = grade_samples(inputs.context.helpers.grader, ((q, Samples.from_json(row)) for q, row in rows))
    if inputs.round.label.needs.clusters:
        graded = _clustered(inputs, zip(inputs.questions[start:end], graded, strict=True))
    return progress((samples.to_json() for samples in graded), f"{inputs.round.name}.grade", end - start)


def _clustered(inputs: RoundInputs, graded: Iterator[tuple[Question, Samples]]) -> Iterator[Samples]:
    models = inputs.round.label.needs.models
    entailer = SameNames(EntailmentModel(models[0])) if models else None
    while batch := list(islice(graded, 512)):
        yield from with_clusters(batch, entailer)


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
