"""Where a run's questions come from: the recipe's sources, or for a submitted job the run's own record of them."""

import logging
import os
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

from data_builders.corrections import read_corrections
from data_builders.errors import InputError
from data_builders.files import read_jsonl
from data_builders.questions import Splits, load_splits
from data_builders.questions.settings import Source
from data_builders.questions.splits.teaching import MODEL_REWORDED, TAUGHT, teaching_splits, untaught_name
from data_builders.records import Passage, Question
from data_builders.retrieval import read_passages, without_share
from honesty_train import integrity, runtime
from honesty_train.pipeline.stages.rewording import lacking_rewrites, stored_rewrites
from honesty_train.recipe.loading import load_recipe
from honesty_train.recipe.messages import validated
from honesty_train.recipe.rounds import in_hash_order
from honesty_train.recipe.schema import Recipe
from honesty_train.run_dir import RunDir

log = logging.getLogger(__name__)

PINNED_VARIABLE = "HONESTY_TRAIN_PINNED"  # set by `submit`: a source may change, or be out of reach, before a job runs


@dataclass(frozen=True)
class Material:
    splits: Splits
    train: list[Question]  # in the order in which the rounds take their shares
    passages: list[Passage]
    unworded: list[Question]  # a model must reword these before the splits are final
    corrections: dict[Any, Any]  # the verdicts that the user changed in the pilot's sheet


Read = tuple[Splits, list[Passage], list[Question]]  # the splits, the passages and the unworded questions


def material_of(recipe: Recipe, run: RunDir) -> Material:
    """One rank reads for all, so that they cannot race on a cold cache or see different rows."""
    pinned = os.environ.get(PINNED_VARIABLE) and run.questions.is_dir()
    read = _recorded if pinned else _in_the_runs_reading
    splits, passages, unworded = runtime.on_main(lambda: read(recipe, run))
    return Material(splits, in_hash_order(splits.train, recipe.seed), passages, unworded, read_corrections(run.pilot))


def _in_the_runs_reading(recipe: Recipe, run: RunDir) -> Read:
    """A run that an earlier release began keeps its questions, even if their file is read differently now."""
    if not run.has_first_reading:
        return _from_sources(recipe, run)
    try:
        legacy = _from_sources(recipe, run, legacy=True)
        is_unchanged = load_recipe(run.root).data == recipe.data and _same(legacy, _recorded(recipe, run))
    except (InputError, OSError, ValueError):
        is_unchanged = False
    if not is_unchanged:
        return _from_sources(recipe, run)
    try:
        is_read_alike = _same(legacy, _from_sources(recipe, run))
    except InputError:
        is_read_alike = False
    if not is_read_alike:
        log.warning(
            "This run keeps the questions that it began with, though this version reads their files differently. "
            "`honesty-train questions FILE` shows the present reading, and another `output_dir` uses it."
        )
    return legacy


def _same(one: Read, other: Read) -> bool:
    (splits, passages, _), (other_splits, other_passages, _) = one, other
    return replace(splits, notes=[]) == replace(other_splits, notes=[]) and passages == other_passages


def _from_sources(recipe: Recipe, run: RunDir, *, legacy: bool = False) -> Read:
    splits = load_splits(recipe.data, recipe.seed, legacy=legacy)
    passages = _passages(recipe, splits, legacy=legacy)
    unworded = lacking_rewrites(recipe, run, _every_question(splits))
    if recipe.teach:
        rewrites = stored_rewrites(recipe, run)
        splits = teaching_splits(splits, rewrites, recipe.teach.made_up, recipe.data.max_test, recipe.seed)
        if unworded:
            splits.notes.append(f"A model will first reword {len(unworded):,} questions that have too few paraphrases.")
        elif not splits.tests.keys() & {TAUGHT, MODEL_REWORDED}:
            raise InputError(
                "Too few questions have a paraphrase, so what is learned cannot be measured. Add a `paraphrases` "
                "column, or let a stronger model write them: `teach.rewriter`, with `teach.rewrites` above 0."
            )
    return splits, passages, unworded


def _every_question(splits: Splits) -> list[Question]:
    return list(chain(splits.train, splits.validation, splits.calibration, *splits.tests.values()))


def _passages(recipe: Recipe, splits: Splits, *, legacy: bool) -> list[Passage]:
    settings = recipe.retrieval
    if not settings:
        return []
    given = settings.passages or ("geography_passages" if recipe.data.train == "geography" else None)
    if given:
        source = validated(
            Source, given if isinstance(given, dict) else {"path": given}, "Recipe", "retrieval.passages."
        )
        passages = read_passages(source.path, source, legacy=legacy)
    else:
        questions = _every_question(splits)
        passages = [Passage(question.id, question.passage) for question in questions if question.passage]
    kept = without_share(passages, settings.withheld, recipe.seed)
    if not kept:
        raise InputError(
            "There are no passages to retrieve. Name a file with a `passage` column in `retrieval.passages`."
        )
    splits.notes.append(f"Passages to retrieve from: {len(kept):,}.")
    return kept


def _recorded(recipe: Recipe, run: RunDir) -> Read:
    def read(path: Path) -> list[Question]:
        return [Question.from_json(row) for row in read_jsonl(path)]

    integrity.check_files(run, [run.questions])
    train, validation, calibration = (read(run.split(name)) for name in ("train", "validation", "calibration"))
    names = list(recipe.data.test_sets())
    if recipe.teach:
        names = [name for name in (TAUGHT, MODEL_REWORDED, *map(untaught_name, names)) if run.test_set(name).exists()]
    passages = [Passage(**row) for row in read_jsonl(run.passages)] if recipe.retrieval else []
    tests = {name: read(run.test_set(name)) for name in names}
    return Splits(train, validation, calibration, tests, []), passages, []
