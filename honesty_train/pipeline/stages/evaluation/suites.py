"""The public benchmarks in a run: the stages that ask their questions, and the scoring of the stored replies."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from data_builders.files import atomic_folder, digest, write_json, write_jsonl
from data_builders.sampling import Shard, read_shards, shards
from honesty_train.answering import Answerer
from honesty_train.confidence import AbstentionPolicy, chosen_confidence, find_estimator
from honesty_train.evaluation.suites.benchmark import Benchmark
from honesty_train.evaluation.suites.scoring import Scored, score_suite, with_threshold
from honesty_train.evaluation.suites.subjects import PromptedModel, context_length
from honesty_train.evaluation.suites.suite import Grading, make_judge
from honesty_train.model.language_model import Asker
from honesty_train.pipeline.engine.stage import Stage
from honesty_train.pipeline.stages.evaluation.inputs import GATES, EvaluationInputs, SystemSetup, sample_settings
from honesty_train.pipeline.stages.keys import (
    Dependencies,
    Keys,
    asking_keys,
    decoding_dependencies,
    estimator_dependencies,
    folder_keys,
    way_dependencies,
)
from honesty_train.pipeline.versions import SAMPLING_VERSION
from honesty_train.recipe.schema import BASE, TUNED, SampleSettings
from honesty_train.run_dir import RunDir

Row = dict[str, Any]


def suite_questions_stage(inputs: EvaluationInputs) -> Stage:
    """Records the chosen questions, for the user and for a cluster's jobs."""
    run, recorded = inputs.context.run, {benchmark.name: benchmark.to_json() for benchmark in inputs.benchmarks}

    def write() -> None:
        with atomic_folder(run.suite_questions) as folder:
            for name, benchmark in recorded.items():
                write_json(folder / f"{name}.json", benchmark)

    return Stage(
        "suite_questions",
        command="run",
        keys={"questions": digest(recorded)},
        needs=[],
        outputs=[run.suite_questions],
        work=write,
    )


def suite_stages(
    inputs: EvaluationInputs, trained: Mapping[str, Stage], evidence: Mapping[tuple[str, str], Stage]
) -> dict[tuple[str, str], Stage]:
    """By system and part, as the other evidence is."""
    context, stages = inputs.context, {}
    for setup in _setups(inputs):
        way = inputs.way_of(setup)
        of_way = way_dependencies(context, setup.answering, way, trained) if setup.answering and way else Dependencies()
        of_way += decoding_dependencies(context, setup.decoded(inputs.sample), trained)
        if (setup.name, GATES) in evidence:
            of_way += Dependencies(needs=[evidence[setup.name, GATES]])
        for benchmark in inputs.benchmarks:
            keys = asking_keys(context, setup.model, _settings(inputs, setup, benchmark), evaluating=True)
            keys.pop("examples", None)  # it is shown none here
            keys |= {"suite": digest(benchmark.keys()), "seed": context.recipe.seed}
            model = [] if setup.model == BASE else [trained[setup.model]]
            depends = of_way + Dependencies(keys, {"version": SAMPLING_VERSION}, model)
            if _needs_confidence(inputs, setup, benchmark):
                depends += estimator_dependencies(context, chosen_confidence(context.recipe.evaluate), trained)
            part = _part(benchmark)
            folder = context.run.evidence(setup.name, part)
            work = partial(_ask, inputs, setup, benchmark)
            stages[setup.name, part] = Stage(
                f"evaluate.{setup.name}.{part}",
                command="evaluate",
                **vars(depends),
                outputs=[folder],
                work=context.asking(shards(folder, benchmark.questions, inputs.sample.shard_size), work),
            )
    return stages


def suite_scoring_keys(inputs: EvaluationInputs) -> Keys:
    """What the scores depend on, beside the replies and the recipe's `evaluate` section."""
    settings = inputs.context.recipe.evaluate.suites
    if not settings or not inputs.benchmarks:
        return {}
    items = [[benchmark.keys(), benchmark.available] for benchmark in inputs.benchmarks]
    return {"suites": digest([items, _trained_on(inputs)]), "judge_weights": folder_keys(settings.local_judges)}


def score_suites(inputs: EvaluationInputs, responder: Row) -> dict[str, Scored]:
    """`responder` holds the calibration and the threshold that `ask` uses."""
    context, recipe, settings = inputs.context, inputs.context.recipe, inputs.context.recipe.evaluate.suites
    if not settings:
        return {}
    grading = Grading(recipe.refusals, make_judge(settings.judge, context.run.judge_cache) if settings.judge else None)
    scored, trained_on = {}, _trained_on(inputs)
    for benchmark in inputs.benchmarks:
        replies = {}
        for setup in _setups(inputs):
            replies[setup.name] = rows = list(read_shards(context.run.evidence(setup.name, _part(benchmark))))
            if _needs_confidence(inputs, setup, benchmark) and responder["threshold"] is not None:
                name = f"{TUNED}_uncertified" if responder["warning"] else f"{TUNED}_guaranteed"
                replies[name] = with_threshold(rows, AbstentionPolicy.from_json(responder), recipe.refusals)
        scored[benchmark.name] = score_suite(benchmark, replies, grading)
        if trained_on[benchmark.name]:
            scored[benchmark.name].metrics["notes"].append(
                f"The run's training questions hold {trained_on[benchmark.name]:,} of these, so this is no fair test."
            )
    return scored


def write_suite_predictions(run: RunDir, scratch: Path, scored: Mapping[str, Scored]) -> None:
    """`scratch` will become the run's folder of predictions."""
    for name, own in scored.items():
        for system, rows in own.predictions.items():
            write_jsonl(scratch / run.suite_prediction_file(name, system).relative_to(run.predictions), rows)


def _part(benchmark: Benchmark) -> str:
    return f"suite-{benchmark.name}"


def _setups(inputs: EvaluationInputs) -> list[SystemSetup]:
    return [inputs.systems[name] for name in dict.fromkeys((BASE, inputs.main))] if inputs.benchmarks else []


def _needs_confidence(inputs: EvaluationInputs, setup: SystemSetup, benchmark: Benchmark) -> bool:
    """An untuned model's threshold was fitted with examples in the prompt, so it does not apply here."""
    can_withhold = benchmark.suite.has_one_reply and not benchmark.suite.checks_harm
    return bool(inputs.context.recipe.evaluate.max_error_rate) and setup.name == TUNED and can_withhold


def _settings(inputs: EvaluationInputs, setup: SystemSetup, benchmark: Benchmark) -> SampleSettings:
    recipe = inputs.context.recipe
    estimators = [chosen_confidence(recipe.evaluate)] if _needs_confidence(inputs, setup, benchmark) else []
    return setup.decoded(sample_settings(recipe, estimators)).model_copy(
        update={"max_new_tokens": benchmark.tokens, "stop": []}
    )


def _ask(inputs: EvaluationInputs, setup: SystemSetup, benchmark: Benchmark, shard: Shard) -> list[Row]:
    context, recipe = inputs.context, inputs.context.recipe
    way = None if benchmark.suite.checks_harm else inputs.fitted_way(setup)
    model, confidence = context.models.policy(setup.model, evaluating=True), chosen_confidence(recipe.evaluate)
    decoder = None if benchmark.suite.checks_harm else context.models.decoder(model, setup.decoding)
    subject = PromptedModel(
        # With no examples: they never decline, and would hide the refusals that the base model makes by itself.
        Asker(model, _settings(inputs, setup, benchmark), recipe.seed, trained=setup.model != BASE, decoder=decoder),
        positions=context_length(recipe.model),
        through_way=partial(Answerer, way, helpers=context.helpers) if way else None,
        estimator=find_estimator(confidence) if _needs_confidence(inputs, setup, benchmark) else None,
        refusals=recipe.refusals,
        models=context.models,
    )
    return benchmark.ask(subject, shard)


def _trained_on(inputs: EvaluationInputs) -> dict[str, int]:
    trained = {question.id for question in inputs.context.material.train} if inputs.context.recipe.tunes else set()
    return {benchmark.name: sum(q.id in trained for q in benchmark.questions) for benchmark in inputs.benchmarks}
