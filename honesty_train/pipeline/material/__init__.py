"""Where a run's questions come from: the recipe's sources, or for a submitted job the run's own record of them."""

import logging
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from data_builders.corrections import FROM_A_DOCUMENT, read_corrections, read_rejected, written_key
from data_builders.files import read_jsonl
from data_builders.questions import Splits, load_splits
from data_builders.records import Passage, Question
from honesty_train import integrity, runtime
from honesty_train.pipeline.material.from_documents import documents_of, questions_of
from honesty_train.pipeline.material.tasks import Task, task_of
from honesty_train.pipeline.versions import reading_code
from honesty_train.recipe.loading import load_recipe
from honesty_train.recipe.rounds import in_hash_order
from honesty_train.recipe.schema import Recipe
from honesty_train.run_dir import RunDir

log = logging.getLogger(__name__)

PINNED_VARIABLE = "HONESTY_TRAIN_PINNED"  # set by `submit`: a source may change, or be out of reach, before a job runs
READING_KEYS = {"data", "seed", "teach", "faq", "retrieval", "writer", "reader"}


@dataclass(frozen=True)
class Material:
    task: Task
    splits: Splits
    train: list[Question]  # in the order in which the rounds take their shares
    passages: list[Passage]
    unworded: list[Question]  # a model must write for these before the splits are final
    corrections: dict[Any, Any]  # the verdicts that the user changed in the pilot's sheet
    is_kept: bool = False  # the run's own record stands in for sources that another version read


Read = tuple[Splits, list[Passage], list[Question]]  # the splits, the passages and the unworded questions


def material_of(recipe: Recipe, run: RunDir, *, keeps_outdated: bool = False) -> Material:
    """One rank reads for all, so that they cannot race on a cold cache or see different rows."""
    task = task_of(recipe, run)
    is_kept = runtime.on_main(lambda: keeps_outdated and _was_read_by_another_version(recipe, run))
    is_pinned = os.environ.get(PINNED_VARIABLE) and run.questions.is_dir()
    read = _recorded if is_kept or is_pinned else _from_sources
    splits, passages, unworded = runtime.on_main(lambda: read(task))
    train = in_hash_order(splits.train, recipe.seed)
    return Material(task, splits, train, passages, unworded, read_corrections(run.pilot), is_kept)


def _was_read_by_another_version(recipe: Recipe, run: RunDir) -> bool:
    """Whether the run holds this recipe's questions, which today's readers might give differently."""
    marker = run.read_marker(run.marker("questions"))
    if not marker or not marker["done"] or marker.get("code") == reading_code() or not run.questions.is_dir():
        return False
    stored = load_recipe(run.root)
    return stored.model_dump(include=READING_KEYS) == recipe.model_dump(include=READING_KEYS)


def _from_sources(task: Task) -> Read:
    recipe, run = task.recipe, task.run
    documents, rejected = documents_of(recipe), read_rejected(run.pilot)
    written, stand_ins = questions_of(recipe, run, documents) if documents else ([], [])
    if documents and not task.quotes_answers and recipe.prompt.passages:
        log.warning("The model will see each passage. To find out what it knows, add --prompt.passages=false.")
    splits = load_splits(
        recipe.data,
        recipe.seed,
        written=[question for question in written if written_key(FROM_A_DOCUMENT, question.question) not in rejected],
        keep_unless_asked=task.trains_on_every_row,
        certifies=bool(recipe.evaluate.max_error_rate),
    )
    passages = task.passages(splits, documents)
    to_reword, for_near_misses = task.to_write_for(splits)
    unworded = stand_ins or list({question.id: question for question in (*to_reword, *for_near_misses)}.values())
    splits = task.final_splits(splits, passages, is_written=not unworded)
    if stand_ins:
        splits.notes.append(
            f"A model will first write questions from {len(documents):,} passages. Counts are upper limits."
        )
    elif to_reword:
        splits.notes.append(f"A model will first reword {len(to_reword):,} questions that have too few paraphrases.")
    elif unworded:
        splits.notes.append(f"Near misses will first be made for {len(unworded):,} questions.")
    return splits, passages, unworded


def _recorded(task: Task) -> Read:
    recipe, run = task.recipe, task.run

    def read(path: Path) -> list[Question]:
        return [Question.from_json(row) for row in read_jsonl(path)]

    integrity.check_files(run, [run.questions])
    train, validation, calibration = (read(run.split(name)) for name in ("train", "validation", "calibration"))
    passages = [Passage(**row) for row in read_jsonl(run.passages)] if recipe.retrieval else []
    tests = {name: read(run.test_set(name)) for name in task.test_sets()}
    return Splits(train, validation, calibration, tests, []), passages, []
