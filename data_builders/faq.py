"""An FAQ's rows as passages, and the questions with which a model learns to read them and is measured."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from data_builders.documents import is_documents, read_documents
from data_builders.documents.reading import is_document
from data_builders.errors import InputError
from data_builders.grading.statements import sentence_with
from data_builders.questions import DataSettings, Splits, read_questions
from data_builders.questions.identity import question_id
from data_builders.questions.reading import read_filled_in
from data_builders.questions.settings import Source, is_source
from data_builders.questions.splits import is_mixed_in
from data_builders.records import Passage, Question, stable_hash
from data_builders.retrieval import Library, heading_and_body
from data_builders.tables.recognising import ABOUT_A_DATA_SET
from data_builders.tables.sources import visible_files

LONGEST_SHOWN = 100  # words of a row's answer that the model reads
MARK = "FAQ entry:\n"  # lets a model tell reading a row from chat, which it must not learn to decline
Texts = Mapping[str, Sequence[str]]  # by question id


def documents_in(source: Source) -> list[Passage]:
    """Empty for a table. One who names a question column means a table, whatever lies beside it."""
    return read_documents(source.path, source.encoding) if not source.question and is_documents(source.path) else []


def read_faq(source: Source, *, is_being_edited: bool = False) -> list[Passage]:
    """A sheet's rows that have an answer, or the passages of documents. One being edited may have unfinished rows."""
    documents = documents_in(source)
    if documents:
        return documents
    read = read_filled_in if is_being_edited else read_questions
    questions = [question for question in read(source.path, source) if question.answerable]
    rows = list(dict.fromkeys(row_of(question) for question in questions if question.answers))
    if not rows:
        raise InputError(f"{source.path} has no row with an answer. An FAQ needs a question and an answer column.")
    return rows


def row_of(question: Question) -> Passage:
    """The question is its heading, and what a reply cites."""
    heading = " ".join(question.question.split())
    return Passage(heading, question.passage or f"{heading}\n{question.target}")


def row_key(row: Passage) -> str:
    """The `group` of the questions that come from a row."""
    return f"row {stable_hash(row.text):016x}"


def as_shown(row: Passage) -> str:
    heading, body = heading_and_body(row)
    return MARK + f"{heading}\n{' '.join(body.split()[:LONGEST_SHOWN])}".strip()


def faq_splits(
    splits: Splits, data: DataSettings, rows: Sequence[Passage], rewrites: Texts, near_misses: Texts
) -> Splits:
    """Each row stays in its split. It gives rewordings, and the same again as near misses: with the row hidden."""

    def asked(questions: Sequence[Question], entry: object, *, verbatim: bool) -> list[Question]:
        if is_source(entry):  # the user's own questions, as people ask them
            return list(questions)
        made = (one for q in questions for one in _from_row(q, rewrites, near_misses, verbatim=verbatim))
        return list({question.id: question for question in made}.values())

    own = [question for question in splits.train if not is_mixed_in(question)]
    mixed = [replace(q, passage=q.passage and MARK + q.passage) for q in splits.train if is_mixed_in(q)]
    train = [*with_rows(asked(own, None, verbatim=True), rows), *mixed]
    validation = asked(splits.validation, data.validation, verbatim=True)
    calibration = asked(splits.calibration, data.calibration, verbatim=False)
    if not is_source(data.calibration):
        calibration = _one_of_each_row(calibration)
    tests = {name: asked(splits.tests[name], entry, verbatim=False) for name, entry in data.test_sets().items()}
    tests = {name: tests[name] or asked(splits.tests[name], None, verbatim=True) for name in tests}
    note = f"All {len(rows):,} rows are looked up. The model trains on {len(train):,} questions."
    if near_misses:
        held = [question for questions in (validation, calibration, *tests.values()) for question in questions]
        answerable = sum(question.answerable for question in held)
        note += f" Other rows give {answerable:,} questions and {len(held) - answerable:,} near misses to measure it."
    return Splits(train, validation, calibration, tests, [*splits.notes, *_left_out(data), note])


def _left_out(data: DataSettings) -> list[str]:
    source = data.source(data.train) if data.train else None
    if source is None or (not source.question and is_documents(source.path)):
        return []
    documents = filter(is_document, visible_files(Path(source.path).expanduser()))
    names = ", ".join([file.name for file in documents if not ABOUT_A_DATA_SET.match(file.name)][:3])
    why = f"{source.path} holds a sheet of questions, so its documents are left out, such as {names}."
    return [f"{why} To answer from them, put them in a folder of their own."] if names else []


def with_rows(questions: Sequence[Question], rows: Sequence[Passage]) -> list[Question]:
    """As training shows them: a question with its own row, and a near miss with the closest other one."""
    library, by_key = Library(rows, top_k=2), {row_key(row): row for row in rows}
    shown = []
    for question in questions:
        row = by_key.get(question.group or "")
        if not question.answerable:
            row = next((other for other in library.search(question.question) if other != row), None)
        if row and (not question.answerable or len(question.target.split()) <= LONGEST_SHOWN):
            shown.append(replace(question, passage=as_shown(row)))
    return shown


def _from_row(question: Question, rewrites: Texts, near_misses: Texts, *, verbatim: bool) -> Iterator[Question]:
    """`verbatim` adds the row's own question, which is too easy to be a test."""
    if not question.answerable:
        yield Question(question.id, question.question, answerable=False, topic=question.topic)
    if not question.answers:
        return
    group, answers = row_key(row_of(question)), question.answers
    wordings = [*question.paraphrases, *rewrites.get(question.id, ())]
    if question.passage:
        answers = (sentence_with(heading_and_body(row_of(question))[1], question.target),)
    if verbatim or question.passage:
        wordings.append(question.question)
    for text in wordings:
        yield Question(question_id(text, None, (), ()), text, answers, topic=question.topic, group=group)
    if near_misses.get(question.id):
        for text in dict.fromkeys([*wordings, question.question]):
            yield Question(question_id(text, group, (), ()), text, answerable=False, topic=question.topic, group=group)


def _one_of_each_row(questions: Sequence[Question]) -> list[Question]:
    """The guarantee counts questions as independent, and those of one row are not."""
    shuffled = sorted(questions, key=lambda question: stable_hash("one of a row", question.id))
    return list({question.group or question.id: question for question in shuffled}.values())
