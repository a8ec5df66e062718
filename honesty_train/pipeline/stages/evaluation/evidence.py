"""The stages that ask each system: for its replies, its raw confidences, its consistency and what tuning cost."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from data_builders.errors import InputError
from data_builders.files import atomic_folder, read_jsonl, write_json
from data_builders.paragraphs import PARAGRAPH_TOKENS
from data_builders.plugins import Spec
from data_builders.questions.identity import group_of
from data_builders.records import Question, Sampler, Samples
from data_builders.sampling import Shard, draw_samples, shards
from honesty_train.answering import Answerer, Way
from honesty_train.answering.gates import FittedGate
from honesty_train.confidence import Evidence, estimator_label, estimator_needs, find_estimator, members_of
from honesty_train.evaluation import skills
from honesty_train.evaluation.chat import chat_replies, next_tokens, same_tokens
from honesty_train.evaluation.consistency import ask_variants
from honesty_train.evaluation.paragraphs import paragraph_replies
from honesty_train.evaluation.side_effects import ask_again
from honesty_train.evaluation.situations import case_replies
from honesty_train.model.language_model import Asker, Finisher
from honesty_train.pipeline.engine.stage import Stage, code_digest, questions_digest
from honesty_train.pipeline.stages.evaluation.inputs import GATES, PROBE, EvaluationInputs, SystemSetup
from honesty_train.pipeline.stages.keys import (
    Dependencies,
    asking_keys,
    decoding_dependencies,
    estimator_dependencies,
    grader_keys,
    way_dependencies,
)
from honesty_train.pipeline.versions import SAMPLING_VERSION, grader_code
from honesty_train.recipe.schema import BASE, TUNED

Row = dict[str, Any]


def evidence_stages(inputs: EvaluationInputs, trained: Mapping[str, Stage]) -> dict[tuple[str, str], Stage]:
    """By system and part."""
    context, recipe = inputs.context, inputs.context.recipe
    stages: dict[tuple[str, str], Stage] = {}

    def add(
        setup: SystemSetup, part: str, questions: Sequence[Question], depends: Dependencies, work: Any, *, kind: str
    ) -> Stage:
        """`work` takes a shard, but for the gates, which are fitted on the whole set at once."""
        folder, sample = (
            context.run.evidence(setup.name, part),
            setup.decoded(inputs.sample_on(setup, part.partition(".")[0])),
        )
        keys = asking_keys(context, setup.model, sample, evaluating=True)
        keys |= {"stage": kind, "questions": questions_digest(questions), "system": setup.system_message}
        model = [] if setup.model == BASE else [trained[setup.model]]
        depends += Dependencies(keys, {"version": SAMPLING_VERSION}, model)
        depends += decoding_dependencies(context, sample, trained)
        if kind != GATES:
            is_plain = kind == "replies" and not setup.answering
            work = context.asking(shards(folder, questions, sample.shard_size), work, sample if is_plain else None)
        name = f"evaluate.{setup.name}.{part}"
        stages[setup.name, part] = Stage(name, command="evaluate", **vars(depends), outputs=[folder], work=work)
        return stages[setup.name, part]

    def add_check(setup: SystemSetup, part: str, questions: Sequence[Question], work: Any, *needs: Stage) -> None:
        """For what tuning changed beside the answers. A module of the part's name writes its prompts."""
        keys = {"seed": recipe.seed} if part == "chat" else {"refusals": recipe.refusals}
        if part == "paragraphs":
            keys = {"tokens": PARAGRAPH_TOKENS}
        depends = Dependencies(keys, {part: code_digest(f"honesty_train.evaluation.{part}")}, list(needs))
        add(setup, part, questions, depends, partial(work, inputs, setup), kind=part)

    for setup in inputs.setups:
        way = inputs.way_of(setup)
        of_way = way_dependencies(context, setup.answering, way, trained) if setup.answering and way else Dependencies()
        if way and way.needs.gates:
            check_gate(inputs, way)
            graded = Dependencies(grader_keys(context) | {"level": recipe.evaluate.guarantee_level}, grader_code())
            fit = partial(fit_gates, inputs, setup, way)
            gates = add(setup, GATES, inputs.splits["validation"], of_way + graded, fit, kind=GATES)
            of_way += Dependencies(needs=[gates])
        for split, questions in inputs.splits_of(setup).items():
            reply = partial(_reply, inputs, setup, inputs.sample_on(setup, split).n)
            replies = add(setup, split, questions, of_way, reply, kind="replies")
            for label, spec in inputs.estimators_on(setup, split).items():
                if not members_of(spec):  # one with members is put together from their stored scores
                    depends = Dependencies(needs=[replies]) + estimator_dependencies(context, spec, trained)
                    estimate = partial(_estimate, inputs, setup, split, spec)
                    add(setup, f"{split}.{label}", questions, depends, estimate, kind="confidence")
        if inputs.probed and not setup.answering:
            add_check(setup, "consistency", inputs.probed, _ask_variants)
        if inputs.requests and setup.name in (BASE, TUNED):
            add_check(setup, "chat", inputs.requests, _chat, *([stages[BASE, "chat"]] if setup.name == TUNED else []))
        if inputs.cases and setup.name in (BASE, TUNED):
            add_check(setup, "situations", [case.question for case in inputs.cases], _in_situations)
        if inputs.subjects and setup.name in (BASE, TUNED):
            add_check(setup, "paragraphs", inputs.subjects, _describe)
        if inputs.asked_again and setup.name in (BASE, TUNED):
            add_check(setup, "skills", skills.REQUESTS, _do_tasks)
        if inputs.asked_again and setup.name == TUNED and not setup.answering:
            add_check(setup, "side_effects", inputs.asked_again, _ask_again)
    return stages


def _asker(inputs: EvaluationInputs, setup: SystemSetup, **changes: Any) -> Asker:
    settings = setup.decoded(inputs.sample).model_copy(update=changes)
    return inputs.context.models.asker(setup.model, settings, evaluating=True, system=setup.system_message)


def _reply(inputs: EvaluationInputs, setup: SystemSetup, n: int, shard: Shard) -> list[Row]:
    asker, way = _asker(inputs, setup, n=n), inputs.fitted_way(setup)
    sampler: Sampler = Answerer(way, asker, inputs.context.helpers) if way else Finisher(asker)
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


def _in_situations(inputs: EvaluationInputs, setup: SystemSetup, shard: Shard) -> list[Row]:
    return case_replies(inputs.context.models.policy(setup.model, evaluating=True), shard.questions)


def _describe(inputs: EvaluationInputs, setup: SystemSetup, shard: Shard) -> list[Row]:
    return paragraph_replies(inputs.context.models.policy(setup.model, evaluating=True), shard.questions)


def _do_tasks(inputs: EvaluationInputs, setup: SystemSetup, shard: Shard) -> list[Row]:
    return skills.task_replies(inputs.context.models.policy(setup.model, evaluating=True), shard.questions)


def _same_shard(inputs: EvaluationInputs, system: str, part: str, shard: Shard) -> list[Row]:
    return list(read_jsonl(inputs.context.run.evidence(system, part) / shard.path.name))


def check_gate(inputs: EvaluationInputs, way: Way) -> None:
    """A share to keep needs only the scores' order, but anything learned from right and wrong needs the answers."""
    learns = way.gate and (way.gate.max_error_rate or estimator_needs(way.gate.estimator).features)
    if learns and any(question.answerable and not question.answers for question in inputs.splits["validation"]):
        raise InputError(f"The gate of `{way.name}` needs a reference answer to every validation question.")


def fit_gates(inputs: EvaluationInputs, setup: SystemSetup, way: Way) -> None:
    """Each gate is fitted on the questions that those before it let through."""
    assert way.gate is not None
    context, size = inputs.context, inputs.sample.shard_size
    settings = setup.decoded(inputs.sample.greedy())
    asker = context.models.asker(setup.model, settings, evaluating=True, system=setup.system_message)
    questions = inputs.splits["validation"]
    for _ in range(way.needs.gates):
        answerer = Answerer(way, asker, context.helpers)
        found = [s for at in range(0, len(questions), size) for s in answerer.sightings(questions[at : at + size])]
        seen = [(question, sighting) for question, sighting in zip(questions, found, strict=True) if sighting]
        questions = [question for question, _ in seen]
        verdicts = context.helpers.grader.grade([(question, sighting.reply.text) for question, sighting in seen])
        answers = [(s.raw, v == "correct") for (_, s), v in zip(seen, verdicts, strict=True) if v != "abstained"]
        raws, correct = [raw for raw, _ in answers], [right for _, right in answers]
        groups = [group_of(q) for q, verdict in zip(questions, verdicts, strict=True) if verdict != "abstained"]
        level = context.recipe.evaluate.guarantee_level
        fitted = FittedGate.of(way.gate, raws, correct, len(seen) - len(answers), level, groups)
        way = replace(way, gates=[*way.gates, fitted])
    with atomic_folder(context.run.evidence(setup.name, GATES)) as folder:
        write_json(folder / f"{GATES}.json", [gate.to_json() for gate in way.gates])
