"""A model's rewrites of the questions that come with too few paraphrases. They are kept in the run folder."""

import logging
from collections.abc import Sequence
from typing import Any

from tqdm import tqdm

from data_builders.files import read_jsonl, write_jsonl
from data_builders.grading import normalise
from data_builders.grading.statements import particulars, stems
from data_builders.records import Question, Samples
from honesty_train import runtime
from honesty_train.model.opening import open_model, with_other_model
from honesty_train.recipe.schema import Recipe, SampleSettings, TeachSettings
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


def write_rewrites(recipe: Recipe, run: RunDir, questions: Sequence[Question]) -> None:
    teach, rows, size = recipe.teach or TeachSettings(), _rows(run), recipe.sample.shard_size
    longest = max(len(question.question) for question in questions)
    settings = SampleSettings(n=2 * teach.rewrites, temperature=0.8, max_new_tokens=16 + longest // 3, stop=["\n"])
    shown = [
        {"role": role, "content": text}
        for asked, rewrite in EXAMPLES
        for role, text in (("user", REQUEST.format(asked)), ("assistant", rewrite))
    ]
    with open_model(with_other_model(recipe, teach.rewriter) if teach.rewriter else recipe, run, None) as model:
        for start in tqdm(range(0, len(questions), size), "rewording", delay=1):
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
            usable += [text] * all(answer not in f" {plain} " for answer in hidden)
    return usable


_ASKING = stems("what which where when does")


def _author(recipe: Recipe) -> list[Any]:
    teach = recipe.teach or TeachSettings()
    return [teach.rewriter or recipe.model.model_name_or_path, teach.rewrites]


def _rows(run: RunDir) -> list[dict[str, Any]]:
    return list(read_jsonl(run.rewrites)) if run.rewrites.exists() else []
