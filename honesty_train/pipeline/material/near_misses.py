"""Questions like the user's own that the user's rows do not answer."""

import logging
import random
from collections.abc import Iterator, Sequence

from data_builders.faq import read_faq, row_key, row_of
from data_builders.files import digest
from data_builders.grading import normalise
from data_builders.questions import ReadSettings, read_questions
from data_builders.records import Question
from data_builders.retrieval import heading_and_body
from honesty_train.answering.finder import Finder, names_in
from honesty_train.model.store import ModelStore
from honesty_train.pipeline.material.writer import WrittenFile, in_batches, write_lines, writer_name
from honesty_train.recipe.schema import Recipe
from honesty_train.run_dir import RunDir

log = logging.getLogger(__name__)

ANSWERED_ELSEWHERE = 2.0  # log-odds of support, from which another row is taken to answer a row's own question
MAYBE_ANSWERED = -0.5  # lower, since a written question that is wrongly kept would be trained as a refusal
REQUEST = "Ask about something else, in the same way: {}"
EXAMPLES = (
    ("How heavy is the Tarn tent?", "How tall is the Tarn tent?"),
    ("Do you take bookings by phone?", "Do you take bookings for weddings?"),
    ("How do I change my delivery address?", "How do I change my user name?"),
    ("When does the north gate open?", "When does the ticket office open?"),
)


def near_misses_file(recipe: Recipe, run: RunDir) -> WrittenFile:
    author = [writer_name(recipe), recipe.teach.near_misses] if recipe.teach else ["its row hidden"]
    if recipe.has_near_misses and recipe.data.train:  # a row that is added may answer what was a near miss
        author.append(digest([row.text for row in read_faq(recipe.data.source(recipe.data.train))])[:12])
    return WrittenFile(run.near_misses, "near_misses", author)


def lacking_near_misses(recipe: Recipe, run: RunDir, questions: Sequence[Question]) -> list[Question]:
    if not recipe.has_near_misses:
        return []
    return near_misses_file(recipe, run).lacking([question for question in questions if question.answers])


def write_near_misses(models: ModelStore, questions: Sequence[Question], finder: Finder) -> None:
    recipe, file = models.recipe, near_misses_file(models.recipe, models.run)
    for batch in in_batches(questions, recipe, "near misses"):
        if recipe.teach:
            found = _written(models, batch, finder, recipe.teach.near_misses)
        else:
            found = [[] if _is_answered_elsewhere(question, finder) else [question.question] for question in batch]
        file.add(list(zip(batch, found, strict=True)))
    log.info("The near misses are in %s; you may edit them.", file.path)


def _is_answered_elsewhere(question: Question, finder: Finder) -> bool:
    """With its own row hidden, a question is a near miss, unless the FAQ says the same thing twice."""
    match = finder.best_match(question.question, hidden=row_key(row_of(question)))
    if match is None:
        return False
    holds_the_answer = f" {normalise(question.target)} " in f" {normalise(match.row.text)} "
    return match.support >= (MAYBE_ANSWERED if holds_the_answer else ANSWERED_ELSEWHERE)


def _written(models: ModelStore, batch: Sequence[Question], finder: Finder, wanted: int) -> list[list[str]]:
    """From three places: another of the user's names, the writer, and what other firms' customers ask."""
    examples = [(REQUEST.format(asked), other) for asked, other in EXAMPLES]
    requests = [REQUEST.format(question.question) for question in batch]
    tokens = 16 + max(len(question.question) for question in batch) // 3
    drawn = write_lines(models, examples, requests, [q.id for q in batch], draws=2 * wanted, tokens=tokens)
    names = sorted({name for row in finder.library.passages for name in names_in(heading_and_body(row)[0])})
    customers = [question.question for question in read_questions("faq_examples", ReadSettings())]
    seen: set[str] = set()
    found = []
    for question, samples in zip(batch, drawn, strict=True):
        rng = random.Random(question.id)
        written = [reply.text for reply in (samples.greedy, *samples.replies) if _is_a_question(reply.text)]
        candidates = [*_with_another_name(question, names, rng), rng.choice(customers), *written]
        kept: list[str] = []
        for text in candidates:
            if len(kept) < wanted and normalise(text) not in seen:
                seen.add(normalise(text))
                match = finder.best_match(text)
                if match is None or match.support < MAYBE_ANSWERED:
                    kept.append(text)
        found.append(kept)
    return found


def _with_another_name(question: Question, names: Sequence[str], rng: random.Random) -> Iterator[str]:
    own = names_in(question.question)
    others = [name for name in names if name not in own]
    if own and others:
        yield question.question.replace(own[-1], rng.choice(others))


def _is_a_question(text: str) -> bool:
    """A small writer sometimes repeats a word, as in "Is the battery under battery?"."""
    words = [word for word in normalise(text).split() if len(word) > 3]
    return text.endswith("?") and len(words) == len(set(words)) > 0
