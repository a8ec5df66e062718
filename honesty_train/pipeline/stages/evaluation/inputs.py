"""Which systems are evaluated, on which questions, and with which estimators."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain

from data_builders.errors import InputError, did_you_mean
from data_builders.files import read_json, read_jsonl, write_jsonl
from data_builders.paragraphs import subjects
from data_builders.plugins import Spec, label_of
from data_builders.questions import read_questions
from data_builders.questions.splits import is_gradable, without_twins
from data_builders.records import Question
from data_builders.situations import Case, held_out_cases
from honesty_train import runtime
from honesty_train.answering import Way, find_way
from honesty_train.confidence import (
    chosen_confidence,
    estimator_label,
    estimator_needs,
    labelled_estimators,
    with_estimators,
)
from honesty_train.evaluation.chat import read_requests
from honesty_train.evaluation.results import CONTROL
from honesty_train.evaluation.suites.benchmark import Benchmark, chosen_suites, load_benchmarks
from honesty_train.judges import grader_needs
from honesty_train.model.decoding import find_rule
from honesty_train.pipeline.engine.stage import Stage, questions_digest
from honesty_train.pipeline.material import PINNED_VARIABLE
from honesty_train.pipeline.stages.context import Context
from honesty_train.recipe.schema import BASE, TUNED, Recipe, SampleSettings

GATES = "gates"
PROBE = "probe"  # the split that holds the questions of `evaluate.probe_data`


@dataclass(frozen=True)
class SystemSetup:
    """A model, the system message that it is asked with, its way of answering and its decoding."""

    name: str
    model: str
    system_message: str | None = None
    answering: Spec | None = field(default=None, hash=False)
    decoding: Spec | None = field(default=None, hash=False)

    def decoded(self, settings: SampleSettings) -> SampleSettings:
        return settings.model_copy(update={"decoding": self.decoding})


@dataclass(frozen=True)
class EvaluationInputs:
    context: Context
    main: str  # the system that `ask` stands for
    systems: dict[str, SystemSetup]  # those that differ only in their threshold share a setup, and so its replies
    estimators: dict[str, Spec]
    by_agreement: bool  # some questions have no reference answer, and are graded by their samples
    sample: SampleSettings
    splits: dict[str, list[Question]]
    probed: list[Question]  # asked again in other ways, for consistency
    requests: list[Question]  # ordinary chat
    asked_again: list[Question]  # in contexts, and with no refusal allowed
    cases: list[Case]  # of the ship table
    subjects: list[Question]  # to describe in a paragraph
    benchmarks: list[Benchmark]

    @classmethod
    def of(cls, context: Context) -> "EvaluationInputs":
        recipe, settings, given = context.recipe, context.recipe.evaluate, context.material.splits
        estimators = labelled_estimators(settings)
        unanswered = any(q.answerable and not q.answers for q in chain(given.validation, *given.tests.values()))
        by_agreement = unanswered and not grader_needs(recipe.grader).answers
        splits = {"validation": given.validation} | {f"test-{name}": test for name, test in given.tests.items()}
        if settings.max_error_rate:
            if not given.calibration:
                raise InputError(
                    "`evaluate.max_error_rate` needs a calibration split. Set `data.calibration`, say to 500."
                )
            splits["calibration"] = given.calibration
        if settings.probe_data:
            if not any(estimator_needs(spec).features for spec in estimators.values()):
                raise InputError("`evaluate.probe_data` trains probes, and there is none. Add `probe` as an estimator.")
            splits[PROBE] = runtime.on_main(lambda: probe_questions(context))
        _check_heads(context, estimators.values())
        if estimator_needs(chosen_confidence(settings)).tuned_only and not recipe.tunes:
            raise InputError(
                f"The estimator `{estimator_label(settings.confidence)}` reads a tuned model, and this run trains "
                "none. Add --evaluate.confidence=sequence_probability."
            )
        main = _main_system(context)
        # One greedy reply cannot be graded by agreement.
        gradable = [q for q in next(iter(given.tests.values())) if is_gradable(q)]
        return cls(
            context=context,
            main=main,
            systems=_systems(context, main),
            estimators=estimators,
            by_agreement=by_agreement,
            sample=sample_settings(recipe, estimators.values(), by_agreement=by_agreement),
            splits=splits,
            probed=next(iter(given.tests.values()))[: settings.consistency],
            requests=read_requests(settings.chat) if settings.chat and recipe.tunes else [],
            asked_again=gradable[: settings.side_effects] if recipe.tunes else [],
            cases=held_out_cases(settings.situations) if settings.situations and recipe.tunes else [],
            subjects=subjects(held_out=True)[: settings.paragraphs] if settings.paragraphs and recipe.tunes else [],
            benchmarks=runtime.on_main(lambda: _benchmarks(context)) if settings.suites else [],
        )

    @property
    def setups(self) -> list[SystemSetup]:
        return list(dict.fromkeys(self.systems.values()))

    def splits_of(self, setup: SystemSetup) -> dict[str, list[Question]]:
        """Only the system that `ask` uses is certified, so no other answers the calibration split."""
        certified = setup.name == self.main
        return {split: questions for split, questions in self.splits.items() if certified or split != "calibration"}

    def takes_the_best(self, setup: SystemSetup) -> bool:
        """Whether it takes the best estimator on validation, and not `evaluate.confidence`.

        The baselines do, since a weak one would flatter the run. So does a model that the recipe's cannot read.
        """
        settings = self.context.recipe.evaluate
        is_baseline = settings.best_baseline and setup.name in (BASE, CONTROL) and setup.name != self.main
        return is_baseline or (setup.model != TUNED and estimator_needs(chosen_confidence(settings)).tuned_only)

    def estimators_on(self, setup: SystemSetup, split: str) -> dict[str, Spec]:
        """The questions of `evaluate.probe_data` are for probes alone."""
        estimators, context = self.estimators, self.context
        if setup.model != TUNED:
            estimators = {label: spec for label, spec in estimators.items() if not estimator_needs(spec).tuned_only}
        if self.takes_the_best(setup):
            # No server gives hidden states, and a model that lacks the facts has nothing for a probe to find.
            has_no_probe = (
                context.models.server_for(setup.model, evaluating=True) or context.recipe.faq or context.recipe.teach
            )
            estimators = with_estimators(estimators, ["sequence_probability", *([] if has_no_probe else ["probe"])])
        return {k: spec for k, spec in estimators.items() if split != PROBE or estimator_needs(spec).features}

    def sample_on(self, setup: SystemSetup, split: str) -> SampleSettings:
        questions = self.splits.get(split, ())
        by_agreement = self.by_agreement and any(q.answerable and not q.answers for q in questions)
        return sample_settings(
            self.context.recipe, self.estimators_on(setup, split).values(), by_agreement=by_agreement
        )

    def way_of(self, setup: SystemSetup) -> Way | None:
        return find_way(setup.answering, self.context.recipe) if setup.answering else None

    def fitted_way(self, setup: SystemSetup) -> Way | None:
        """Once its gates' stage has run."""
        way = self.way_of(setup)
        if way and way.needs.gates:
            return way.with_gates(read_json(self.context.run.evidence(setup.name, GATES) / f"{GATES}.json"))
        return way


def sample_settings(recipe: Recipe, estimators: Iterable[Spec], *, by_agreement: bool = False) -> SampleSettings:
    """Samples are drawn only where something compares them. Each system adds its own decoding."""
    limit = recipe.evaluate.max_new_tokens or recipe.sample.max_new_tokens
    sample = recipe.sample.model_copy(update={"max_new_tokens": limit, "decoding": None})
    needs = [estimator_needs(spec) for spec in estimators]
    if not by_agreement and not any(need.samples for need in needs):
        return sample.greedy()
    if sample.n < 2:
        user = "Grading without reference answers" if by_agreement else "This confidence estimator"
        raise InputError(f"{user} compares samples, so it needs `sample.n` of at least 2.")
    return sample


def _check_heads(context: Context, estimators: Iterable[Spec]) -> None:
    trained = [round_.name for round_ in context.rounds if round_.builder.needs.trains_head]
    for name in (name for spec in estimators for name in estimator_needs(spec).heads if name not in trained):
        hint = did_you_mean(name, trained) if trained else "See the recipe `elical`."
        raise InputError(f"The estimator `head` needs a round of `confidence_targets`, and `{name}` is none. {hint}")


def _benchmarks(context: Context) -> list[Benchmark]:
    """A submitted job reads the run's record of them, as it does with the other questions."""
    settings, folder = context.recipe.evaluate.suites, context.run.suite_questions
    if os.environ.get(PINNED_VARIABLE) and folder.is_dir():
        return [Benchmark.from_json(read_json(folder / f"{name}.json")) for name in chosen_suites(settings)]
    return load_benchmarks(settings) if settings else []


def _main_system(context: Context) -> str:
    if context.recipe.tunes:
        return TUNED
    if context.recipe.answering:
        return find_way(context.recipe.answering, context.recipe).name
    decoding = _unless_plain(context.recipe.sample.decoding)
    return label_of(decoding, "decoding") if decoding else BASE


def _unless_plain(decoding: Spec | None) -> Spec | None:
    return decoding if find_rule(decoding) else None


def _systems(context: Context, main: str) -> dict[str, SystemSetup]:
    recipe, result = context.recipe, TUNED if context.recipe.tunes else BASE
    own = SystemSetup(main, result, answering=recipe.answering, decoding=_unless_plain(recipe.sample.decoding))
    setups = {BASE: SystemSetup(BASE, BASE), main: own}
    models = list(dict.fromkeys([BASE, result, *(r.name for r in context.rounds if r.answers)]))
    if CONTROL in models and recipe.rounds[CONTROL].auxiliary:
        setups[CONTROL] = SystemSetup(CONTROL, CONTROL)
    for name, system in recipe.evaluate.systems.items():
        if name.removesuffix("_guaranteed").removesuffix("_uncertified") in (BASE, TUNED, "base_threshold", main):
            raise InputError(f"`evaluate.systems.{name}`: that name is taken by a system that is always there.")
        # Without rounds there is only the one model to mean.
        model = result if system.model == TUNED and (system.answering or system.decoding) else system.model
        if model not in models:
            raise InputError(
                f"`evaluate.systems.{name}.model` cannot be `{system.model}`. {did_you_mean(system.model, models)}"
            )
        inherited = own if system.model == TUNED else SystemSetup(name, model)
        decoding = _unless_plain(system.decoding or inherited.decoding)
        setup = SystemSetup(name, model, system.system, system.answering or inherited.answering, decoding)
        setups[name] = next((other for other in setups.values() if replace(other, name=name) == setup), setup)
    return setups


def probe_questions(context: Context) -> list[Question]:
    """Without the twins of held-out ones, whatever their passage. A submitted job reads the run's record of them."""
    if os.environ.get(PINNED_VARIABLE) and context.run.probe_questions.is_file():
        return list(map(Question.from_json, read_jsonl(context.run.probe_questions)))
    recipe, splits = context.recipe, context.material.splits
    sources = map(recipe.data.source, recipe.evaluate.probe_data)
    read = {question.id: question for source in sources for question in read_questions(source.path, source)}
    held_out = list(chain(splits.validation, splits.calibration, *splits.tests.values()))
    groups = {question.group for question in held_out} - {None}
    bare = [replace(question, passage=None) for question in (*read.values(), *held_out)]
    apart = {question.id for question in without_twins(bare[: len(read)], bare[len(read) :])}
    questions = [question for question in read.values() if question.id in apart and question.group not in groups]
    if not questions:
        raise InputError("Every question of `evaluate.probe_data` is a validation or test question. Give others.")
    return questions


def probe_questions_stage(context: Context, questions: Sequence[Question]) -> Stage:
    path = context.run.probe_questions

    def write() -> None:
        write_jsonl(path, (question.to_json() for question in questions))

    keys = {"questions": questions_digest(questions)}
    return Stage("probe_questions", command="run", keys=keys, needs=[], outputs=[path], work=write)
