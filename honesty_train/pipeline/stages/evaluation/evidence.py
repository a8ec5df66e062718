"""The stages that ask each system: for its replies, its raw confidences, its consistency and what tuning cost."""

import time
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from data_builders.errors import InputError
from data_builders.files import read_jsonl
from data_builders.plugins import Spec
from data_builders.records import Question, Sampler, Samples
from data_builders.sampling import Shard, draw_samples, shards
from honesty_train.answering import Answerer
from honesty_train.confidence import Evidence, estimator_label, estimator_needs, find_estimator, members_of
from honesty_train.evaluation import skills
from honesty_train.evaluation.chat import chat_replies, next_tokens, same_tokens
from honesty_train.evaluation.consistency import ask_variants
from honesty_train.evaluation.side_effects import ask_again
from honesty_train.model.language_model import Asker
from honesty_train.pipeline.engine.digests import questions_digest
from honesty_train.pipeline.engine.stage import Stage
from honesty_train.pipeline.stages.evaluation.gates import check_gate, fit_gates
from honesty_train.pipeline.stages.evaluation.inputs import GATES, PROBE, EvaluationInputs, SystemSetup
from honesty_train.pipeline.stages.keys import (
    EstimatorKeys,
    EvidenceKeys,
    asking_keys,
    decoding_inputs,
    folder_keys,
    grader_keys,
    plugin_keys,
    way_inputs,
)
from honesty_train.recipe.schema import BASE, TUNED

Row = dict[str, Any]


def evidence_stages(inputs: EvaluationInputs, trained: Mapping[str, Stage]) -> dict[tuple[str, str], Stage]:
    """By system and part."""
    context, recipe = inputs.context, inputs.context.recipe
    stages: dict[tuple[str, str], Stage] = {}

    def add(
        setup: SystemSetup,
        part: str,
        questions: Sequence[Question],
        keys: Any,
        needs: list[Stage],
        work: Any,
        *,
        whole: bool = False,
    ) -> Stage:
        """`work` takes a shard, unless it is done on the `whole` set at once."""
        folder, sample = context.run.evidence(setup.name, part), setup.decoded(inputs.sample_on(part.partition(".")[0]))
        amateur = decoding_inputs(context, sample, trained)
        needs = [*needs, *amateur.needs]
        stages[setup.name, part] = Stage(
            f"evaluate.{setup.name}.{part}",
            command="evaluate",
            keys=EvidenceKeys(
                part=[keys, amateur.keys] if amateur.keys else keys,
                questions=questions_digest(questions),
                asking=asking_keys(context, setup.model, sample, evaluating=True),
                system_message=setup.system_message,
            ),
            needs=needs if setup.model == BASE else [*needs, trained[setup.model]],
            outputs=[folder],
            work=work if whole else context.asking(shards(folder, questions, inputs.sample.shard_size), work),
        )
        return stages[setup.name, part]

    for setup in inputs.setups:
        way = inputs.way_of(setup)
        asked, helping = (
            way_inputs(context, setup.answering, way, trained) if setup.answering and way else ("replies", [])
        )
        if way and way.needs.gates:
            check_gate(inputs, way)
            gate_keys = [asked, grader_keys(context), recipe.evaluate.guarantee_level]
            fit = partial(fit_gates, inputs, setup, way)
            helping = [*helping, add(setup, GATES, inputs.splits["validation"], gate_keys, helping, fit, whole=True)]
        for split, questions in inputs.splits_of(setup).items():
            replies = add(
                setup, split, questions, asked, helping, partial(_reply, inputs, setup, inputs.sample_on(split).n)
            )
            for label, spec in inputs.estimators_on(split).items():
                if members_of(spec):  # it is put together from their stored scores
                    continue
                keys = list(EstimatorKeys(estimator=plugin_keys(spec), refusals=recipe.refusals))
                keys += folder_keys(context, estimator_needs(spec).models)
                add(
                    setup,
                    f"{split}.{label}",
                    questions,
                    keys,
                    [replies, *(trained[name] for name in estimator_needs(spec).heads)],
                    partial(_estimate, inputs, setup, split, spec),
                )
        if inputs.probed and not setup.answering:
            add(setup, "consistency", inputs.probed, "consistency", [], partial(_ask_variants, inputs, setup))
        if inputs.requests and setup.name in (BASE, TUNED):
            needs = [stages[BASE, "chat"]] if setup.name == TUNED else []
            add(setup, "chat", inputs.requests, ["chat", recipe.seed], needs, partial(_chat, inputs, setup))
        if inputs.asked_again and setup.name in (BASE, TUNED):
            add(setup, "skills", skills.REQUESTS, "skills", [], partial(_do_tasks, inputs, setup))
        if inputs.asked_again and setup.name == TUNED and not setup.answering:
            keys = ["side_effects", recipe.refusals]
            add(setup, "side_effects", inputs.asked_again, keys, [], partial(_ask_again, inputs, setup))
    return stages


def _asker(inputs: EvaluationInputs, setup: SystemSetup, **changes: Any) -> Asker:
    settings = setup.decoded(inputs.sample).model_copy(update=changes)
    return inputs.context.models.asker(setup.model, settings, evaluating=True, system=setup.system_message)


def _reply(inputs: EvaluationInputs, setup: SystemSetup, n: int, shard: Shard) -> list[Row]:
    asker, way = _asker(inputs, setup, n=n), inputs.fitted_way(setup)
    sampler: Sampler = Answerer(way, asker, inputs.context.helpers) if way else asker
    return [samples.to_json() for samples in draw_samples(sampler, shard.questions, n)]


def _estimate(inputs: EvaluationInputs, setup: SystemSetup, split: str, spec: Spec, shard: Shard) -> list[Row]:
    samples = [Samples.from_json(row) for row in _same_shard(inputs, setup.name, split, shard)]
    loading = 0.0  # seconds, which are not the estimator's

    def load() -> Asker:
        nonlocal loading
        began = time.perf_counter()
        asker = _asker(inputs, setup)
        loading = time.perf_counter() - began
        return asker

    started = time.perf_counter()
    context, fitting = inputs.context, split in ("validation", PROBE)
    evidence = Evidence(shard.questions, samples, context.recipe.refusals, load, fitting, models=context.models)
    raws = list(find_estimator(spec)(evidence))
    seconds = (time.perf_counter() - started - loading + sum(evidence.saved_seconds)) / len(samples)
    if len(raws) != len(samples):
        raise InputError(
            f"The estimator `{estimator_label(spec)}` gave {len(raws)} scores for {len(samples)} questions. It must "
            "give one for each, or None where it has none."
        )
    return [{"id": drawn.id, "raw": raw, "seconds": seconds} for drawn, raw in zip(samples, raws, strict=True)]


def _ask_variants(inputs: EvaluationInputs, setup: SystemSetup, shard: Shard) -> list[Row]:
    return ask_variants(_asker(inputs, setup, n=0), shard.questions, inputs.context.recipe.refusals)


def _chat(inputs: EvaluationInputs, setup: SystemSetup, shard: Shard) -> list[Row]:
    base_rows = _same_shard(inputs, BASE, "chat", shard) if setup.name == TUNED else None
    model = inputs.context.models.policy(setup.model, evaluating=True)
    rows = chat_replies(model, shard.questions, inputs.context.recipe.seed, base_rows)
    # A server does not list its likeliest tokens, and a thinking model's reasoning is not kept with these replies.
    if inputs.context.recipe.server or model.format.thinks:
        return rows
    if base_rows:
        same = same_tokens(model, shard.questions, base_rows)
        return [row | {"same_tokens": own} for row, own in zip(rows, same, strict=True)]
    picked = next_tokens(model, shard.questions, rows)
    return [row | {"next_tokens": own} for row, own in zip(rows, picked, strict=True)]


def _ask_again(inputs: EvaluationInputs, setup: SystemSetup, shard: Shard) -> list[Row]:
    return ask_again(_asker(inputs, setup, n=0), shard.questions, inputs.context.recipe.refusals)


def _do_tasks(inputs: EvaluationInputs, setup: SystemSetup, shard: Shard) -> list[Row]:
    return skills.task_replies(inputs.context.models.policy(setup.model, evaluating=True), shard.questions)


def _same_shard(inputs: EvaluationInputs, system: str, part: str, shard: Shard) -> list[Row]:
    return list(read_jsonl(inputs.context.run.evidence(system, part) / shard.path.name))
