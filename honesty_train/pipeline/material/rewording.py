"""A model's rewrites of the questions that come with too few paraphrases."""

import logging
from collections.abc import Sequence

from data_builders.grading import normalise
from data_builders.grading.statements import particulars, stems
from data_builders.prompts import REWORDING, REWORDING_EXAMPLES
from data_builders.records import Entailer, Question, Samples
from honesty_train.judges.embeddings import EmbeddingModel
from honesty_train.judges.entailment import EntailmentModel
from honesty_train.model.store import ModelStore
from honesty_train.pipeline.material.writer import WrittenFile, in_batches, write_lines, writer_name
from honesty_train.recipe.schema import Recipe
from honesty_train.run_dir import RunDir

log = logging.getLogger(__name__)

LEAST_LIKENESS = 0.8  # the cosine of a rewrite and its original
LEAST_ENTAILMENT = 0.9
FEWEST_DRAWS = 8  # where the meaning is checked, most are dropped
ENOUGH_PARAPHRASES = 2  # one to find out what was learned, and one to test


def rewrites_file(recipe: Recipe, run: RunDir) -> WrittenFile:
    return WrittenFile(run.rewrites, "rewrites", [writer_name(recipe), _wanted(recipe)])


def lacking_rewrites(recipe: Recipe, run: RunDir, questions: Sequence[Question]) -> list[Question]:
    """Those with too few wordings. In an FAQ, a question with a passage is a rewording already: of that row."""
    few = [q for q in questions if q.answerable and len(q.paraphrases) < ENOUGH_PARAPHRASES]
    few = [question for question in few if not (recipe.faq and question.passage)]
    return rewrites_file(recipe, run).lacking(few) if _wanted(recipe) else []


def write_rewrites(models: ModelStore, questions: Sequence[Question], embeddings: EmbeddingModel | None) -> None:
    """With `embeddings`, the meaning of each rewrite is checked."""
    recipe, entailer = models.recipe, EntailmentModel()
    file, wanted = rewrites_file(recipe, models.run), _wanted(recipe)
    examples = [(REWORDING.format(asked), rewrite) for asked, rewrite in REWORDING_EXAMPLES]
    draws = max(2 * wanted, FEWEST_DRAWS) if embeddings else 2 * wanted
    tokens = 16 + max(len(question.question) for question in questions) // 3
    for batch in in_batches(questions, recipe, "rewording"):
        requests, keys = [REWORDING.format(question.question) for question in batch], [q.id for q in batch]
        drawn = write_lines(models, examples, requests, keys, draws=draws, tokens=tokens)
        usable = [usable_rewrites(question, samples) for question, samples in zip(batch, drawn, strict=True)]
        if embeddings:
            usable = [same_meaning(q, texts, embeddings, entailer) for q, texts in zip(batch, usable, strict=True)]
        file.add([(question, texts[:wanted]) for question, texts in zip(batch, usable, strict=True)])
    log.info("A model reworded %d questions. Read its rewrites in %s; you may edit them.", len(questions), file.path)


def same_meaning(question: Question, texts: Sequence[str], embeddings: EmbeddingModel, entailer: Entailer) -> list[str]:
    """Those that are close to the question, entail it and are entailed by it. The surest come first."""
    if not texts:
        return []
    original, *vectors = embeddings.embed([question.question, *texts])
    close = [text for text, vector in zip(texts, vectors, strict=True) if original @ vector >= LEAST_LIKENESS]
    forth = entailer.entailment([(question.question, text) for text in close])
    back = entailer.entailment([(text, question.question) for text in close])
    sureness = {text: min(one[0], other[0]) for text, one, other in zip(close, forth, back, strict=True)}
    return sorted((text for text in close if sureness[text] >= LEAST_ENTAILMENT), key=lambda text: -sureness[text])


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


def _wanted(recipe: Recipe) -> int:
    section = recipe.faq or recipe.teach
    return section.rewrites if section else 0
