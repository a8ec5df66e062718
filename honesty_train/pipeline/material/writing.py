"""What a model writes before a run's splits are final: questions from documents, rewrites and near misses."""

from collections.abc import Iterator, Sequence

from data_builders.corrections import FROM_A_DOCUMENT, NEAR_MISS, REWORDING
from data_builders.faq import read_faq
from data_builders.records import Question
from data_builders.retrieval import Library
from honesty_train.answering.finder import Finder
from honesty_train.judges.embeddings import DEFAULT_EMBEDDINGS, EmbeddingModel
from honesty_train.judges.reader import DEFAULT_READER, Reader
from honesty_train.model.store import ModelStore
from honesty_train.pipeline.material.from_documents import documents_of, questions_of, write_questions
from honesty_train.pipeline.material.near_misses import lacking_near_misses, near_misses_file, write_near_misses
from honesty_train.pipeline.material.rewording import lacking_rewrites, rewrites_file, write_rewrites
from honesty_train.recipe.schema import Recipe
from honesty_train.run_dir import RunDir

ROWS_CHECKED = 2  # for each near miss


def write_what_is_lacking(models: ModelStore, questions: Sequence[Question]) -> None:
    """Questions from documents come first, and the rest follows once the run has been planned with them."""
    recipe, run, reader = models.recipe, models.run, Reader(models.recipe.reader or DEFAULT_READER)
    documents = documents_of(recipe)
    if documents and questions_of(recipe, run, documents)[1]:
        write_questions(models, documents, reader)
        return
    embeddings = EmbeddingModel((recipe.retrieval.embeddings if recipe.retrieval else None) or DEFAULT_EMBEDDINGS)
    unworded = lacking_rewrites(recipe, run, questions)
    if unworded:
        write_rewrites(models, unworded, embeddings if recipe.has_near_misses else None)
    lacking = lacking_near_misses(recipe, run, questions)
    if lacking and recipe.data.train:
        library = Library(read_faq(recipe.data.source(recipe.data.train)), ROWS_CHECKED, embeddings.embed)
        write_near_misses(models, lacking, Finder(library, embeddings, reader))


def all_written(recipe: Recipe, run: RunDir) -> Iterator[tuple[str, str, str]]:
    """Each question's kind, what it was written from, and its text."""
    documents = documents_of(recipe)
    for question in questions_of(recipe, run, documents)[0] if documents else ():
        yield FROM_A_DOCUMENT, f"{question.group}: {question.target}", question.question
    for kind, file in ((REWORDING, rewrites_file(recipe, run)), (NEAR_MISS, near_misses_file(recipe, run))):
        for row in file.own_rows():
            yield from ((kind, row.get("question", ""), text) for text in row[file.column])
