"""From a recipe as the user gave it to the one that stages use, with its questions and its models."""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

from data_builders.corrections import CorrectedGrader
from data_builders.errors import InputError
from data_builders.plugins import Spec
from data_builders.questions import ReadSettings, Splits, read_questions
from data_builders.questions.splits import is_mixed_in
from data_builders.records import Grader, Question, stable_hash
from honesty_train.answering import Helpers, find_way
from honesty_train.answering.helpers import retrieval_models
from honesty_train.confidence import estimator_needs, labelled_estimators
from honesty_train.evaluation.factuality import factuality_models
from honesty_train.judges import check_grader, grader_needs, make_grader
from honesty_train.judges.embeddings import DEFAULT_EMBEDDINGS
from honesty_train.judges.entailment import entailer_models
from honesty_train.model.decoding import amateurs, find_rule
from honesty_train.model.hub import pin_base_model
from honesty_train.model.server.process import check_server_settings
from honesty_train.model.store import ModelStore
from honesty_train.pipeline.material import Material, material_of
from honesty_train.pipeline.stages.advice import fitting_limit
from honesty_train.pipeline.stages.context import Context
from honesty_train.recipe.rounds import Round, resolve_rounds
from honesty_train.recipe.schema import AUTO, PromptSettings, Recipe, SampleSettings
from honesty_train.run_dir import RunDir

LORA_RATES = ((30e9, 1e-4), (1e9, 2e-4), (0, 5e-4))  # from so many parameters on
FULL_RATE = 1e-5
RATE_SHARES = {"dpo": 0.1, "kto": 0.1, "grpo": 0.2, "rloo": 0.2, "p3o": 0.2}  # of SFT's


def resolve_context(given: Recipe, *, keeps_outdated: bool = False) -> Context:
    """Cheap checks come first, so that a misspelt name is reported before any file is read or anything fetched."""
    rounds = resolve_rounds(given)
    check_grader(given.grader)
    helping_models(given, rounds)  # checks the names of estimators, rewards and ways of answering
    if any(map(find_rule, decodings(given, rounds))) and (given.server or not given.token_tree):
        raise InputError("`decoding` changes the scores on the token tree. Unset `server`, and leave `token_tree` on.")
    if given.server:
        check_server_settings(given.server)
    run = _run_folder(Path(given.output_dir).expanduser())
    for path in given.reuse_runs:
        RunDir.open(path)
    if not (given.data.train or given.data.background) and (rounds or not given.data.sources()):
        raise InputError("`data.train` is missing. Add --data.train=FILE, or --data.train=geography for a trial.")
    material = material_of(given, run, keeps_outdated=keeps_outdated)
    examples = _examples(given.prompt, material.splits)

    # Everything loads the pinned commit, so that an update on the Hub cannot reach a run half-way.
    recipe = with_revision(given, pin_base_model(given.model, run)["commit"])
    recipe = _with_needed_rounds(_with_learning_rates(recipe, rounds), rounds, material)
    recipe, rounds = _with_fitted_limits(recipe, resolve_rounds(recipe), material)
    models = ModelStore(recipe, run, examples)

    def grader() -> Grader:
        return CorrectedGrader(make_grader(recipe.grader, recipe.refusals, run.judge_cache), material.corrections)

    helpers = Helpers(recipe, models, material.passages, grader)
    return Context(recipe, rounds, run, material, models, helpers)


def with_revision(recipe: Recipe, revision: str | None) -> Recipe:
    return recipe.model_copy(update={"model": recipe.model.model_copy(update={"model_revision": revision})})


def helping_models(recipe: Recipe, rounds: Sequence[Round]) -> list[str]:
    """The names of the judges, critics and reward models that the recipe's stages load."""
    return list(dict.fromkeys(_helping_models(recipe, rounds)))


def _helping_models(recipe: Recipe, rounds: Sequence[Round]) -> Iterator[str]:
    yield from grader_needs(recipe.grader).models
    yield from retrieval_models(recipe)
    if recipe.evaluate.suites:
        yield from recipe.evaluate.suites.local_judges
    if recipe.evaluate.factuality:
        yield from factuality_models(recipe.evaluate.factuality)
    for spec in labelled_estimators(recipe.evaluate).values():
        yield from estimator_needs(spec).models
    for decoding in decodings(recipe, rounds):
        yield from amateurs(decoding)
    for spec in recipe.ways_of_answering:
        way = find_way(spec, recipe)
        yield from (*way.models, *way.needs.models)
    for round_ in rounds:
        for needs in (*round_.reward_needs, round_.builder.needs):
            yield from needs.models
        if round_.builder.needs.samples:
            yield from round_.label.needs.models
            if round_.label.thresholds.pooled_by == "embedding":
                yield DEFAULT_EMBEDDINGS
        if round_.builder.needs.retrieval and recipe.retrieval:
            yield from entailer_models(recipe.retrieval.critic, recipe.retrieval.judge)


def decodings(recipe: Recipe, rounds: Sequence[Round]) -> list[Spec | None]:
    owners: list[Any] = [recipe.sample, *(round_.sample for round_ in rounds), *recipe.evaluate.systems.values()]
    return [owner.decoding for owner in owners]


def _run_folder(root: Path) -> RunDir:
    run = RunDir(root)
    if run.manifest.exists():
        return RunDir.open(root)
    ours = (run.model, run.questions, run.predictions, run.metrics, run.report)
    has_stages = run.recipe.exists() and any(map(run.read_marker, run.markers()))  # only its run.json is gone
    if root.is_file() or (any(path.exists() for path in ours) and not has_stages):
        raise InputError(
            f"{root} holds files of yours that a run would move or overwrite. Choose another `output_dir`."
        )
    return run


def _examples(prompt: PromptSettings, splits: Splits) -> Sequence[Question]:
    wanted = prompt.examples
    if not wanted:
        return ()
    # The user's own, so that `data.mix_in` leaves the prompt and the base model's replies as they are.
    own = [question for question in splits.train or splits.validation if not is_mixed_in(question)]
    if prompt.examples_from:
        held_out = {q.id for q in chain(splits.validation, splits.calibration, *splits.tests.values())}
        own = [q for q in read_questions(prompt.examples_from, ReadSettings(from_log=False)) if q.id not in held_out]
    answered = [question for question in own if question.answers]
    if not answered:
        raise InputError(
            "The training questions have no answers, and this recipe shows the model some as examples. Fill them in, "
            "or use the recipe `semantic_entropy`, which needs none. `prompt.examples: 0` shows no examples."
        )
    if len(answered) <= wanted:
        raise InputError(
            f"`prompt.examples: {wanted}` needs more than {wanted} training questions with answers. Lower it."
        )
    # The same for every seed, so that runs which differ in it can share the base model's greedy replies.
    return heapq.nsmallest(wanted + 1, answered, key=lambda question: stable_hash("example", question.id))


def _with_learning_rates(recipe: Recipe, rounds: Sequence[Round]) -> Recipe:
    """Turn each `learning_rate: auto` into a number. The run's recipe then holds it."""
    sections = [recipe.train, *(round_.settings.train for round_ in rounds)]
    if not any(section.get("learning_rate") == "auto" for section in sections):
        return recipe
    from honesty_train.model.loading import parameter_count  # imports torch, which takes seconds

    size = parameter_count(recipe.model)
    rate = next(rate for least, rate in LORA_RATES if size >= least) if recipe.model.use_peft else FULL_RATE

    def resolved(owner: Any, share: float) -> Any:
        if owner.train.get("learning_rate") != "auto":
            return owner
        return owner.model_copy(update={"train": owner.train | {"learning_rate": round(share * rate, 12)}})

    by_name = {round_.name: resolved(round_.settings, RATE_SHARES.get(round_.trainer, 1)) for round_ in rounds}
    return resolved(recipe, 1).model_copy(update={"rounds": {name: by_name[name] for name in recipe.rounds}})


def _with_needed_rounds(recipe: Recipe, rounds: Sequence[Round], material: Material) -> Recipe:
    """Leaves out a `fallback` round where the doubt's neurons can do without it. The run's recipe then lacks it."""
    is_fallback = len(rounds) == 1 and rounds[0].settings.fallback
    is_taught = any(round_.can_teach_doubt for round_ in rounds)
    if not recipe.doubt or (is_taught and not is_fallback):
        return recipe
    from honesty_train.model.loading.architecture import skeleton  # these import torch, which takes seconds
    from honesty_train.training.doubt.sites import can_speak

    if not can_speak(skeleton(recipe.model)):
        if not is_taught:
            raise InputError(
                "For this model, `doubt` needs an SFT round that samples it, to teach the words of a doubt."
            )
        return recipe
    if is_fallback:
        material.splits.notes.append(
            f"Only the doubt's neurons are trained. With --rounds.{rounds[0].name}.fallback=false, that round is too."
        )
    return recipe.model_copy(update={"rounds": {}}) if is_fallback else recipe


def _with_fitted_limits(recipe: Recipe, rounds: list[Round], material: Material) -> tuple[Recipe, list[Round]]:
    """The run's recipe then holds the number, so that `ask` and a cluster's jobs need not work it out."""
    if AUTO not in (recipe.sample.max_new_tokens, *(round_.sample.max_new_tokens for round_ in rounds)):
        return recipe, rounds
    limit = fitting_limit(recipe, material.train or material.splits.validation)
    material.splits.notes.append(f"Replies may have up to {limit} tokens, going by the reference answers.")

    def fitted(sample: SampleSettings) -> SampleSettings:
        return sample.model_copy(update={"max_new_tokens": sample.max_new_tokens or limit})

    rounds = [replace(round_, sample=fitted(round_.sample)) for round_ in rounds]
    return recipe.model_copy(update={"sample": fitted(recipe.sample)}), rounds
