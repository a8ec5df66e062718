"""Where a run's questions come from: the recipe's sources, or for a submitted job the run's own record of them."""

import logging
import os
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from data_builders.corrections import read_corrections
from data_builders.errors import InputError
from data_builders.faq import faq_splits, read_faq
from data_builders.files import read_jsonl
from data_builders.questions import Splits, load_splits
from data_builders.questions.settings import Source, is_source
from data_builders.questions.splits.mixing import is_mixed_in
from data_builders.questions.splits.teaching import MODEL_REWORDED, TAUGHT, teaching_splits, untaught_name
from data_builders.records import Passage, Question
from data_builders.retrieval import read_passages, without_share
from data_builders.reviewing import FROM_A_DOCUMENT, NEAR_MISS, REWORDING, read_rejected, written_key
from honesty_train import integrity, runtime
from honesty_train.pipeline.stages.writing.from_documents import documents_of, questions_of
from honesty_train.pipeline.stages.writing.near_misses import lacking_near_misses, near_misses_file
from honesty_train.pipeline.stages.writing.rewording import lacking_rewrites, rewrites_file
from honesty_train.pipeline.versions import reading_code
from honesty_train.recipe.loading import load_recipe
from honesty_train.recipe.messages import validated
from honesty_train.recipe.rounds import in_hash_order
from honesty_train.recipe.schema import Recipe
from honesty_train.run_dir import RunDir

log = logging.getLogger(__name__)

PINNED_VARIABLE = "HONESTY_TRAIN_PINNED"  # set by `submit`: a source may change, or be out of reach, before a job runs
READING_KEYS = {"data", "seed", "teach", "faq", "retrieval", "writer", "reader"}


@dataclass(frozen=True)
class Material:
    splits: Splits
    train: list[Question]  # in the order in which the rounds take their shares
    passages: list[Passage]
    unworded: list[Question]  # a model must write for these before the splits are final
    corrections: dict[Any, Any]  # the verdicts that the user changed in the pilot's sheet
    is_kept: bool = False  # the run's own record stands in for sources that another version read


Read = tuple[Splits, list[Passage], list[Question]]  # the splits, the passages and the unworded questions


def material_of(recipe: Recipe, run: RunDir, *, keeps_outdated: bool = False) -> Material:
    """One rank reads for all, so that they cannot race on a cold cache or see different rows."""
    is_kept = runtime.on_main(lambda: keeps_outdated and _was_read_by_another_version(recipe, run))
    is_pinned = os.environ.get(PINNED_VARIABLE) and run.questions.is_dir()
    read = _recorded if is_kept or is_pinned else _from_sources
    splits, passages, unworded = runtime.on_main(lambda: read(recipe, run))
    train = in_hash_order(splits.train, recipe.seed)
    return Material(splits, train, passages, unworded, read_corrections(run.pilot), is_kept)


def _was_read_by_another_version(recipe: Recipe, run: RunDir) -> bool:
    """Whether the run holds this recipe's questions, which today's readers might give differently."""
    marker = run.read_marker(run.marker("questions"))
    if not marker or not marker["done"] or marker.get("code") == reading_code() or not run.questions.is_dir():
        return False
    stored = load_recipe(run.root)
    return stored.model_dump(include=READING_KEYS) == recipe.model_dump(include=READING_KEYS)


def _from_sources(recipe: Recipe, run: RunDir) -> Read:
    documents, rejected = documents_of(recipe), read_rejected(run.pilot)
    written, stand_ins = questions_of(recipe, run, documents) if documents else ([], [])
    written = [question for question in written if written_key(FROM_A_DOCUMENT, question.question) not in rejected]
    if documents and not recipe.faq and recipe.prompt.passages:
        log.warning("The model will see each passage. To find out what it knows, add --prompt.passages=false.")
    teaches_all = bool(recipe.teach and recipe.teach.near_misses)
    splits = load_splits(
        recipe.data,
        recipe.seed,
        written=written,
        keep_unless_asked=teaches_all,
        certifies=bool(recipe.evaluate.max_error_rate),
    )
    passages = _passages(recipe, splits, documents)
    own = _own_rows(recipe, splits)
    lacking = lacking_rewrites(recipe, run, own if recipe.faq else _every_question(splits))
    unworded = stand_ins or list({q.id: q for q in (*lacking, *lacking_near_misses(recipe, run, own))}.values())
    rewrites = _kept(rewrites_file(recipe, run).texts(), REWORDING, rejected) if recipe.teach or recipe.faq else {}
    near_misses = _kept(near_misses_file(recipe, run).texts(), NEAR_MISS, rejected) if recipe.has_near_misses else {}
    if recipe.faq:
        splits = faq_splits(splits, recipe.data, passages, rewrites, near_misses)
    if recipe.teach:
        made_up, most = recipe.teach.made_up, recipe.data.max_test
        splits = teaching_splits(splits, rewrites, made_up, most, recipe.seed, near_misses if teaches_all else None)
        if not unworded and not splits.tests.keys() & {TAUGHT, MODEL_REWORDED}:
            raise InputError(
                "Too few questions have a paraphrase, so what is learned cannot be measured. Add a `paraphrases` "
                "column, or let a stronger model write them: `writer`, with `teach.rewrites` above 0."
            )
    if stand_ins:
        splits.notes.append(
            f"A model will first write questions from {len(documents):,} passages. Counts are upper limits."
        )
    elif lacking:
        splits.notes.append(f"A model will first reword {len(lacking):,} questions that have too few paraphrases.")
    elif unworded:
        splits.notes.append(f"Near misses will first be made for {len(unworded):,} questions.")
    return splits, passages, unworded


def _own_rows(recipe: Recipe, splits: Splits) -> list[Question]:
    """Those of `data.train` that the model is to answer. An FAQ holds out rows, and answers them all the same."""
    data = recipe.data
    held = [(data.validation, splits.validation), (data.calibration, splits.calibration)]
    held += [(entry, splits.tests[name]) for name, entry in data.test_sets().items()]
    split_off = [question for entry, questions in held if recipe.faq and not is_source(entry) for question in questions]
    return [question for question in (*splits.train, *split_off) if not is_mixed_in(question)]


def _kept(texts: dict[str, list[str]], kind: str, rejected: set[str]) -> dict[str, list[str]]:
    return {key: [text for text in own if written_key(kind, text) not in rejected] for key, own in texts.items()}


def _every_question(splits: Splits) -> list[Question]:
    return list(chain(splits.train, splits.validation, splits.calibration, *splits.tests.values()))


def _passages(recipe: Recipe, splits: Splits, documents: list[Passage]) -> list[Passage]:
    settings = recipe.retrieval
    if not settings:
        return []
    if recipe.faq and recipe.data.train:
        return documents or read_faq(recipe.data.source(recipe.data.train))
    given = settings.passages or ("geography_passages" if recipe.data.train == "geography" else None)
    if given:
        source = validated(
            Source, given if isinstance(given, dict) else {"path": given}, "Recipe", "retrieval.passages."
        )
        passages = read_passages(source.path, source)
    elif documents:
        passages = documents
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
