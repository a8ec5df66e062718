"""A model's rewrites of the questions that come with too few paraphrases. They are kept in the run folder."""

import logging
from collections.abc import Sequence
from typing import Any

from data_builders.errors import InputError
from data_builders.files import read_jsonl, write_jsonl
from data_builders.grading import normalise
from data_builders.grading.statements import particulars, stems
from data_builders.records import Question, Samples
from honesty_train import runtime
from honesty_train.model.store import ModelStore
from honesty_train.progress import Progress
from honesty_train.recipe.schema import BASE, Recipe, SampleSettings, TeachSettings
from honesty_train.run_dir import RunDir

log = logging.getLogger(__name__)

ENOUGH_PARAPHRASES = 2  # one to find out what was learned, and one to test
REQUEST = "Ask this question in other words: {}"
EXAMPLES = (
    ("Who founded the Halden Works?", "By whom was the Halden Works set up?"),
    ("How do I change my delivery address?", "What should I do to have orders sent to another address?"),
    ("In which year did line 12 open?", "When was line 12 opened?"),
)


def stored_rewrites(recipe: Recipe, run: RunDir) -> dict[str, list[str]]:
    """By question id; only those of the present settings."""
    return {row["id"]: row["rewrites"] for row in _rows(run) if row["by"] == _author(recipe)}


def lacking_rewrites(recipe: Recipe, run: RunDir, questions: Sequence[Question]) -> list[Question]:
    stored, wanted = stored_rewrites(recipe, run), recipe.teach and recipe.teach.rewrites
    few = (q for q in questions if wanted and q.answerable and len(q.paraphrases) < ENOUGH_PARAPHRASES)
    return [question for question in few if question.id not in stored]


def write_rewrites(models: ModelStore, questions: Sequence[Question]) -> None:
    recipe, run = models.recipe, models.run
    teach, rows, size = recipe.teach or TeachSettings(), _rows(run), recipe.sample.shard_size
    longest = max(len(question.question) for question in questions)
    settings = SampleSettings(n=2 * teach.rewrites, temperature=0.8, max_new_tokens=16 + longest // 3, stop=["\n"])
    shown = []
    for asked, rewrite in EXAMPLES:
        shown += [{"role": "user", "content": REQUEST.format(asked)}, {"role": "assistant", "content": rewrite}]
    if teach.rewriter and models.folder(teach.rewriter):
        raise InputError("`teach.rewriter` must be a folder or a Hub id: the questions are reworded before any round.")
    model = models.open(teach.rewriter, "rewriter") if teach.rewriter else models.open(BASE, "rewriter", recipe.server)
    with Progress("rewording", len(questions)) as progress:
        for start in range(0, len(questions), size):
            runtime.raise_if_stopped()
            batch = questions[start : start + size]
            chats = [[*shown, {"role": "user", "content": REQUEST.format(q.question)}] for q in batch]
            drawn = model.generate(model.format.prompts(chats), [q.id for q in batch], settings, 0)
            for question, samples in zip(batch, drawn, strict=True):
                rewrites = usable_rewrites(question, samples)[: teach.rewrites]
                rows.append(
                    {"id": question.id, "question": question.question, "rewrites": rewrites, "by": _author(recipe)}
                )
            write_jsonl(run.rewrites, rows)
            progress.advance(len(batch))
    log.info("A model reworded %d questions. Read its rewrites in %s; you may edit them.", len(questions), run.rewrites)


def usable_rewrites(question: Question, samples: Samples) -> list[str]:
    """Questions with the same names and numbers, that share a word with the original and do not hold its answer."""
    original, seen, usable = question.question, {normalise(question.question)}, []
    hidden = [f" {normalise(answer)} " for answer in question.answers if normalise(answer) not in normalise(original)]
    for reply in (samples.greedy, *samples.replies):
        text, plain = reply.text, normalise(reply.text)
        same_subject = particulars(original) <= stems(text) and particulars(text) <= stems(original)
        related = any(len(stem) > 3 and stem not in _ASKING for stem in stems(text) & stems(original))
        if text.endswith("?") and same_subject and related and plain not in seen:
            seen.add(plain)
            if not any(answer in f" {plain} " for answer in hidden):
                usable.append(text)
    return usable


_ASKING = stems("what which where when does")


def _author(recipe: Recipe) -> list[Any]:
    teach = recipe.teach or TeachSettings()
    return [teach.rewriter or recipe.model.model_name_or_path, teach.rewrites]


def _rows(run: RunDir) -> list[dict[str, Any]]:
    rows = list(read_jsonl(run.rewrites, keys=["id", "rewrites", "by"])) if run.rewrites.exists() else []
    for row in rows:
        if not isinstance(row["rewrites"], list) or not all(isinstance(text, str) for text in row["rewrites"]):
            raise InputError(f"{run.rewrites}: the `rewrites` of question {row['id']} must be a list of texts.")
    return rows
