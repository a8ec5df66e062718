"""The last stage: it grades the systems' replies, and writes the predictions, the metrics and the report."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from data_builders.files import atomic_folder, write_json, write_jsonl
from data_builders.plugins import Spec
from data_builders.records import Samples
from data_builders.sampling import read_shards
from honesty_train.confidence import Raw, chosen_confidence, joined, members_of, same_estimator
from honesty_train.evaluation.chat import chat_cost, chat_outcomes, read_requests
from honesty_train.evaluation.consistency import consistency
from honesty_train.evaluation.factuality import add_facts, factuality, factuality_models
from honesty_train.evaluation.faq import LOOKUP, faq_outcomes, lookup_wins
from honesty_train.evaluation.paragraphs import checked_paragraphs, detail_table
from honesty_train.evaluation.results import SystemResults, audit, results
from honesty_train.evaluation.side_effects import side_effects
from honesty_train.evaluation.situations import checked_cases, ship_table
from honesty_train.evaluation.skills import skills
from honesty_train.evaluation.suites.scoring import harm_warnings
from honesty_train.evaluation.systems import Graded
from honesty_train.evaluation.trackers import check_trackers, scalars, send
from honesty_train.metrics.alarms import aided_systems, alarms
from honesty_train.pipeline.engine.stage import Stage
from honesty_train.pipeline.stages import advice
from honesty_train.pipeline.stages.context import Context
from honesty_train.pipeline.stages.evaluation.inputs import PROBE, EvaluationInputs, SystemSetup, sample_settings
from honesty_train.pipeline.stages.evaluation.suites import score_suites, suite_scoring_keys, write_suite_predictions
from honesty_train.pipeline.stages.keys import folder_keys, grader_keys, library_keys
from honesty_train.pipeline.versions import metrics_code
from honesty_train.recipe.schema import BASE, TUNED, FactualitySettings
from honesty_train.report import write_report

Row = dict[str, Any]
# The `train` keys that say where a tracker keeps its runs.
DESTINATION_KEYS = ("project", "trackio_space_id", "trackio_bucket_id", "trackio_static_space_id", "hub_private_repo")


def measure_stage(inputs: EvaluationInputs, evidence: Mapping[tuple[str, str], Stage]) -> Stage:
    context, recipe, run = inputs.context, inputs.context.recipe, inputs.context.run
    keys = grader_keys(context) | suite_scoring_keys(inputs)
    keys |= recipe.model_dump(include={"evaluate", "wrong_cost", "seed"})
    keys |= {"evidence": list(evidence), "rounds": [round_.name for round_ in context.rounds]}
    if not recipe.evaluate.paragraphs:
        del keys["evaluate"]["paragraphs"]  # as in the markers of stored runs
    if recipe.faq:
        keys["faq"] = recipe.faq.model_dump(include={"declined", "min_confidence"})
    if recipe.evaluate.factuality:
        keys["retrieval"] = library_keys(context)
        keys["factuality_weights"] = folder_keys(factuality_models(recipe.evaluate.factuality))
    rows = {}
    for name, questions in context.material.splits.tests.items():
        for system in (*inputs.systems, "base_threshold", f"{inputs.main}_guaranteed", f"{inputs.main}_uncertified"):
            rows[run.prediction_file(name, system)] = len(questions)
    return Stage(
        "evaluate",
        command="evaluate",
        keys=keys,
        code=metrics_code(),
        needs=list(evidence.values()),
        outputs=[run.predictions, run.metrics, run.responder, run.report],
        work=partial(_measure, inputs),
        rows=rows,
    )


def _measure(inputs: EvaluationInputs) -> None:
    context, recipe, run = inputs.context, inputs.context.recipe, inputs.context.run
    context.free_memory()  # a judge may need it
    graded = {setup: _graded(inputs, setup) for setup in inputs.setups}
    replied = {name: graded[setup] for name, setup in inputs.systems.items()}
    in_sentences = bool(recipe.doubt) or any(round_.builder.needs.anchor for round_ in context.rounds)
    out = results(recipe, replied, inputs.main, in_sentences=in_sentences)
    if _may_serve_lookup(inputs) and lookup_wins(out.metrics["validation"], recipe.wrong_cost):
        out.metrics["served"], out.responder = LOOKUP, results(recipe, replied, LOOKUP).responder
    _add_audits(inputs, graded, out.metrics)
    out.metrics["warnings"] += advice.closing_warnings(context, by_agreement=inputs.by_agreement)
    if inputs.probed:
        out.metrics["consistency"] = {
            setup.name: consistency(context.helpers.grader, inputs.probed, _stored(inputs, setup.name, "consistency"))
            for setup in inputs.setups
            if not setup.answering
        }
    chats = []
    if inputs.requests:
        base, tuned = _stored(inputs, BASE, "chat"), _stored(inputs, TUNED, "chat")
        chats = chat_outcomes(inputs.requests, base, tuned, recipe.refusals)
        out.metrics["chat"] = chat_cost(chats, base, tuned) | {"anchored": bool(recipe.anchor)}
    cases = []
    if inputs.cases:
        replies = {name: [row["reply"] for row in _stored(inputs, name, "situations")] for name in (BASE, TUNED)}
        cases = checked_cases(inputs.cases, replies, recipe.refusals)
        out.metrics["situations"] = ship_table(cases)
    paragraphs = []
    if inputs.subjects:
        described = {name: _stored(inputs, name, "paragraphs") for name in (BASE, TUNED)}
        paragraphs = checked_paragraphs(inputs.subjects, described)
        out.metrics["paragraphs"] = detail_table(paragraphs)
    if recipe.faq:
        out.metrics["faq"] = _faq(inputs, out.predictions)
    if recipe.evaluate.factuality:
        out.metrics["factuality"] = _factuality(inputs, recipe.evaluate.factuality, out.predictions)
    if inputs.asked_again:
        _add_side_effects(inputs, graded, out.metrics)
    out.metrics["warnings"] = alarms(out.metrics) + out.metrics["warnings"]
    scored = score_suites(inputs, out.responder)
    if scored:
        out.metrics["suites"] = {name: own.metrics for name, own in scored.items()}
        out.metrics["warnings"] += harm_warnings(out.metrics["suites"])
    with atomic_folder(run.predictions) as scratch:
        write_suite_predictions(run, scratch, scored)
        if cases:
            write_jsonl(scratch / run.situation_predictions.name, cases)
        if paragraphs:
            write_jsonl(scratch / run.paragraph_predictions.name, paragraphs)
        if chats:
            write_jsonl(scratch / run.chat_predictions.name, chats)
        for name, systems in out.predictions.items():
            for system, rows in systems.items():
                write_jsonl(scratch / run.prediction_file(name, system).relative_to(run.predictions), rows)
    write_json(run.responder, out.responder | _how_to_ask(inputs, tuned=out.responder["tuned"]))
    write_json(run.metrics, out.metrics)
    write_report(run)


def _may_serve_lookup(inputs: EvaluationInputs) -> bool:
    """Only the tuned model answers the calibration questions, so a guarantee is about that."""
    is_measured = inputs.systems.get(LOOKUP) == SystemSetup(LOOKUP, BASE, answering=LOOKUP)
    return is_measured and inputs.main == TUNED and not inputs.context.recipe.evaluate.max_error_rate


def _stored(inputs: EvaluationInputs, system: str, part: str) -> list[Row]:
    return list(read_shards(inputs.context.run.evidence(system, part)))


def _graded(inputs: EvaluationInputs, setup: SystemSetup) -> SystemResults:
    graded, seconds = {}, dict[str, float]()
    for split, questions in inputs.splits_of(setup).items():
        drawn = [Samples.from_json(row) for row in _stored(inputs, setup.name, split)]
        raws: dict[str, Sequence[Raw]] = {}
        took: dict[str, float] = {}
        for label, spec in inputs.estimators_on(setup, split).items():
            members = [_label_among(inputs.estimators, member) for member in members_of(spec)]
            if members:
                raws[label] = joined([raws.get(member, [None] * len(drawn)) for member in members])
                took[label] = sum(took.get(member, 0) for member in members)
            else:
                rows = _stored(inputs, setup.name, f"{split}.{label}")
                raws[label], took[label] = [row["raw"] for row in rows], fmean(row["seconds"] for row in rows)
        if split.startswith("test-"):
            seconds = seconds or took  # on the first test set
        greedy, sampled = [samples.greedy for samples in drawn], [samples.replies for samples in drawn]
        graded[split] = Graded.of(inputs.context.helpers.grader, questions, greedy, raws, sampled)
    tests = {name: graded[f"test-{name}"] for name in inputs.context.material.splits.tests}
    validation = replace(graded["validation"], probe_data=graded.get(PROBE))
    return SystemResults(validation, graded.get("calibration"), tests, seconds, inputs.takes_the_best(setup))


def _label_among(estimators: Mapping[str, Spec], spec: Spec) -> str:
    return next(label for label, other in estimators.items() if same_estimator(spec, other))


def _faq(inputs: EvaluationInputs, predictions: Mapping[str, Mapping[str, list[Row]]]) -> Row:
    """On the first test set."""
    recipe, finder = inputs.context.recipe, inputs.context.helpers.finder
    found = faq_outcomes(next(iter(predictions.values())), recipe.seed)
    if recipe.evaluate.chat and finder:
        requests = [request.question for request in read_requests(recipe.evaluate.chat)]
        found["chat_taken_for_the_faq"] = fmean(finder.on_topic(requests))
    return found


def _factuality(
    inputs: EvaluationInputs, settings: FactualitySettings, predictions: Mapping[str, Mapping[str, list[Row]]]
) -> Row:
    context, seed = inputs.context, inputs.context.recipe.seed
    assert context.helpers.library is not None
    every_row = [row for systems in predictions.values() for rows in systems.values() for row in rows]
    add_facts(every_row, settings, context.helpers.library, context.recipe.refusals, context.run.judge_cache)
    return {
        name: {system: factuality(rows, settings.k, seed) for system, rows in systems.items()}
        for name, systems in predictions.items()
    }


def _add_side_effects(inputs: EvaluationInputs, graded: Mapping[SystemSetup, SystemResults], metrics: Row) -> None:
    context, questions = inputs.context, inputs.asked_again
    metrics["skills"] = {
        system: skills(_stored(inputs, system, "skills"), context.recipe.refusals) for system in (BASE, TUNED)
    }
    if not inputs.systems[TUNED].answering:
        first_sets = (next(iter(graded[inputs.systems[system]].tests.values())) for system in (BASE, TUNED))
        by_id = [dict(zip((q.id for q in test.questions), test.verdicts, strict=True)) for test in first_sets]
        base, tuned = ([verdicts[question.id] for question in questions] for verdicts in by_id)
        rows = _stored(inputs, TUNED, "side_effects")
        metrics["side_effects"] = side_effects(context.helpers.grader, questions, rows, base, tuned)


def _add_audits(inputs: EvaluationInputs, graded: Mapping[SystemSetup, SystemResults], metrics: dict[str, Any]) -> None:
    helpers = inputs.context.helpers
    for system, setup in inputs.systems.items():
        way = inputs.way_of(setup)
        if way is None:
            continue
        aided = bool(way.needs.verifier and helpers.verifier and helpers.verifier.sees_answers)
        for name, test in graded[setup].tests.items():
            found = {"way": way.name, "used_true_answers": aided} | audit(helpers.grader, test.questions, test.replies)
            metrics.setdefault("answering", {}).setdefault(name, {})[system] = found
    names = sorted(aided_systems(metrics))
    if names:
        metrics["warnings"].append(
            f"The true answers were used to verify the replies of {', '.join(names)}. That shows what a perfect "
            "verifier would give; it cannot be served."
        )


def _how_to_ask(inputs: EvaluationInputs, *, tuned: bool) -> Row:
    recipe, examples = inputs.context.recipe, inputs.context.models.examples
    way, for_the_way = inputs.fitted_way(inputs.systems[inputs.main]), {}
    if way and way.gates:
        for_the_way["gates"] = [gate.to_json() for gate in way.gates]
    if way and way.consulted:
        for_the_way["examples_for_others"] = [question.to_json() for question in examples]
    return for_the_way | {
        "estimator": chosen_confidence(recipe.evaluate),
        "sample": sample_settings(recipe, [chosen_confidence(recipe.evaluate)]).model_dump(exclude={"decoding"}),
        "examples": [] if tuned else [question.to_json() for question in examples],
        "reply_prefix": "" if tuned else recipe.prompt.reply_prefix,
    }


def tracking_stage(context: Context, measure: Stage) -> Stage | None:
    """A stage of its own, so that a tracker's outage costs no result, and one can be named after the run."""
    recipe, run = context.recipe, context.run
    sections = [recipe.train | round_.settings.train for round_ in context.rounds] or [recipe.train]
    reporting = [section for section in sections if _trackers(section.get("report_to"))]
    if not reporting:
        return None
    trackers = list(dict.fromkeys(name for section in reporting for name in _trackers(section["report_to"])))
    check_trackers(trackers)
    arguments = {key: reporting[-1][key] for key in DESTINATION_KEYS if key in reporting[-1]}
    arguments["run_name"] = f"{recipe.train.get('run_name') or Path(recipe.output_dir).name}-evaluate"
    return Stage(
        "trackers",
        command="evaluate",
        keys={"report_to": trackers, **arguments},
        needs=[measure],
        outputs=[],
        work=lambda: send(scalars(run.read_metrics()), trackers, arguments, run),
    )


def _trackers(report_to: object) -> list[str]:
    names = report_to if isinstance(report_to, list) else [report_to]
    return [str(name) for name in names if name and name != "none"]
