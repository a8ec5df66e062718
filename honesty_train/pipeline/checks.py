"""Faults that would otherwise show in the middle of a run. Only stages that are still to do are judged."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from data_builders.builders import Labelled
from data_builders.errors import InputError
from data_builders.plugins import is_users_own
from data_builders.prompts import question_messages
from data_builders.questions.identity import group_of
from data_builders.records import Question, Reply, Samples
from data_builders.trainers import TRAINERS
from honesty_train.confidence.guarantee import fewest_answers
from honesty_train.judges import grader_needs
from honesty_train.model.decoding import check_vocabulary, find_rule
from honesty_train.model.decoding.rules import early_layers
from honesty_train.model.language_model import Asker, context_length
from honesty_train.model.prompt import PromptFormat
from honesty_train.pipeline.engine.stage import Stage
from honesty_train.pipeline.plan import Plan
from honesty_train.pipeline.resolving import decodings, helping_models
from honesty_train.pipeline.stages.advice import check_refusal_point
from honesty_train.pipeline.stages.rounds import RoundInputs
from honesty_train.recipe.loading import recipe_text
from honesty_train.recipe.schema import BASE, SampleSettings


@dataclass(frozen=True)
class _Asking:
    model: str
    questions: Sequence[Question]
    settings: SampleSettings
    evaluating: bool = False
    system_message: str | None = None


@dataclass(frozen=True)
class _FormatOnly:
    """All of a model that writing its prompts takes."""

    format: PromptFormat


def check_plan(plan: Plan, stages: Sequence[Stage]) -> None:
    ledger = plan.ledger
    ledger.check_files(plan.stages)
    to_do = {stage.name for stage in stages if not ledger.is_done(stage)}
    for inputs in plan.round_inputs:
        if f"{inputs.round.name}.build" in to_do:
            _check_builder(inputs)
    _check_grader(plan, to_do)
    _check_lengths(plan, to_do)
    if to_do:
        _check_decodings(plan)
    if "model" in to_do or any(name.endswith((".sample", ".train")) for name in to_do):
        check_refusal_point(plan.context)
    if "evaluate" in to_do:
        _check_named_models(plan)
        _check_calibration(plan)


def _check_builder(inputs: RoundInputs) -> None:
    round_, usual = inputs.round, TRAINERS.get(inputs.round.builder.trainer)
    if not inputs.questions or usual is None or usual.record is round_.kind.record:
        return
    made = _records_on_trial(inputs) if is_users_own(round_.settings.builder) else [usual.record]
    unfit = [record for record in made if not issubclass(record, round_.kind.record)]
    if unfit:
        raise InputError(
            f"Round `{round_.name}`: the builder `{round_.builder.name}` gives {unfit[0].__name__}, and the "
            f"{round_.trainer} trainer needs {round_.kind.record.__name__}. Change the builder or the round's "
            "`trainer`."
        )


def _records_on_trial(inputs: RoundInputs) -> list[type]:
    """A user's builder need not declare its trainer, so it is tried on one question."""
    question, recipe = inputs.questions[0], inputs.context.recipe
    right = Reply(question.target if question.answers else "Yes", verdict="correct")
    samples = Samples(question.id, right, (right, Reply("No", verdict="wrong"))) if inputs.samplers else None
    known = Labelled(question, samples, True, 1.0, recipe.refusals[0], inputs.questions, recipe.seed)
    try:
        built = [list(inputs.round.builder.function(item) or ()) for item in (known, replace(known, known=False))]
    except Exception:  # it may need more than made-up samples hold; the build itself will tell
        return []
    return [type(row) for rows in built for row in rows]


def _check_decodings(plan: Plan) -> None:
    from honesty_train.model.loading import load_config, load_format

    recipe, models = plan.recipe, plan.models
    for rule in filter(None, map(find_rule, decodings(recipe, plan.rounds))):
        early_layers(rule.layers, load_config(recipe.model).get_text_config().num_hidden_layers, tied=False)
        if rule.amateur and not models.is_own(rule.amateur):
            check_vocabulary(rule.amateur, load_format(models.recipe_of(rule.amateur)), load_format(recipe))


def _check_grader(plan: Plan, to_do: Collection[str]) -> None:
    """A grader for numbers or for options itself refuses a question that has none."""
    needs = grader_needs(plan.recipe.grader)
    if not needs.numbers and not needs.choices:
        return
    graded: list[Question] = []
    for inputs in plan.round_inputs:
        name = inputs.round.name
        if f"{name}.grade" in to_do or (inputs.round.objective and f"{name}.train" in to_do):
            graded += inputs.questions
    if "evaluate" in to_do:
        graded += [question for questions in plan.evaluation.splits.values() for question in questions]
    plan.context.helpers.grader.grade([(question, "0") for question in graded])


def _check_lengths(plan: Plan, to_do: Collection[str]) -> None:
    from honesty_train.model.loading import load_config, load_format

    # A server may have been started with a longer context than the model's config gives.
    local = [a for a in _askings(plan, to_do) if not plan.models.server_for(a.model, evaluating=a.evaluating)]
    positions = context_length(load_config(plan.recipe.model))
    if not local or not positions:
        return
    model: Any = _FormatOnly(load_format(plan.recipe))
    reasoning = plan.recipe.prompt.max_reasoning_tokens if model.format.thinks else 0
    for asking in local:
        asker = Asker(model, asking.settings, plan.recipe.seed, system=asking.system_message)
        if asking.model == BASE:
            asker = replace(asker, examples=plan.models.examples, reply_prefix=plan.recipe.prompt.reply_prefix)
        reply = asking.settings.max_new_tokens + reasoning
        for question in _maybe_longer(asker, asking.questions, positions - reply):
            needed = len(asker.prompts([question])[0]) + reply
            if needed > positions:
                raise InputError(
                    f"The question {question.question[:60]!r} needs {needed:,} tokens with its prompt and its reply, "
                    f"and the model has {positions:,} positions. Shorten it or its passage, or lower `prompt.examples` "
                    "or `sample.max_new_tokens`."
                )


def _askings(plan: Plan, to_do: Collection[str]) -> Iterator[_Asking]:
    for inputs in plan.round_inputs:
        if f"{inputs.round.name}.sample" in to_do:
            for model in dict.fromkeys(inputs.samplers.values()):
                questions = [question for question in inputs.questions if inputs.samplers[question.id] == model]
                yield _Asking(model, questions, inputs.round.sample)
    evaluation = plan.evaluation
    for setup in evaluation.setups:
        for split, questions in evaluation.splits_of(setup).items():
            if questions and f"evaluate.{setup.name}.{split}" in to_do:
                yield _Asking(
                    setup.model, questions, evaluation.sample, evaluating=True, system_message=setup.system_message
                )


def _maybe_longer(asker: Asker, questions: Sequence[Question], room: int) -> list[Question]:
    """A token holds at least one byte, so most questions need not be tokenised."""
    around = max(map(len, asker.prompts([questions[0], *asker.examples])))
    passages = asker.model.format.settings.passages
    sizes = (len(str(question_messages(question, passages)).encode()) for question in questions)
    return [question for question, size in zip(questions, sizes, strict=True) if around + size > room]


def _check_named_models(plan: Plan) -> None:
    """Those that the user named, since a name may be misspelt. Only their configs are fetched."""
    text = recipe_text(plan.recipe)
    for name in helping_models(plan.recipe, plan.rounds):
        if name in text and not plan.models.is_own(name):
            plan.models.pins.commit(name)


def _check_calibration(plan: Plan) -> None:
    rate, level = plan.recipe.evaluate.max_error_rate, plan.recipe.evaluate.guarantee_level
    questions, groups = len(plan.splits.calibration), len(set(map(group_of, plan.splits.calibration)))
    if not rate or groups >= fewest_answers(rate, level):
        return
    within = f" in {groups:,} groups, each of which counts once" if groups < questions else ""
    raise InputError(
        f"The calibration split is too small to certify an error rate of {rate * 100:g}% at the {level * 100:g}% "
        f"level: it has {questions:,} questions{within}, and it takes at least "
        f"{fewest_answers(rate, level):,} answers with none wrong. Raise `data.calibration`, or allow a higher "
        "`evaluate.max_error_rate`."
    )
