"""Questions that a model writes from documents. One is kept only where a reader finds its answer in the passage."""

import logging
import re
from collections.abc import Sequence
from typing import Any

from data_builders.errors import InputError
from data_builders.faq import documents_in
from data_builders.files import read_jsonl, write_jsonl
from data_builders.grading import normalise
from data_builders.grading.statements import sentences
from data_builders.questions.identity import question_id
from data_builders.records import Passage, Question, stable_hash
from data_builders.retrieval import heading_and_body
from honesty_train.judges.reader import Reader
from honesty_train.model.store import ModelStore
from honesty_train.pipeline.material.writer import in_batches, write_lines, writer_name
from honesty_train.recipe.schema import Recipe
from honesty_train.run_dir import RunDir

log = logging.getLogger(__name__)

SENTENCES_ASKED = 3  # of each passage
LEAST_LEAD = 3.0  # of the reader's answer over "no answer", in logits
REQUEST = "{}\nWrite a question that this answers."
EXAMPLES = (
    ("Halden Works\nIt was founded in 1911 by Ida Brandt.", "Who founded the Halden Works?"),
    ("Returns\nYou may send an item back within 30 days.", "How long do I have to return an item?"),
    ("Tarn tent > Care\nWash it by hand in cold water.", "How should I wash the Tarn tent?"),
    ("The night ferry leaves from pier 4.", "Where does the night ferry leave from?"),
)
_NEEDS_ITS_TEXT = re.compile(r"\b(?:th(?:is|ese)|the (?:text|passage|sentence|document|above))\b", re.I)


def documents_of(recipe: Recipe) -> list[Passage]:
    """Empty unless `data.train` is documents."""
    return documents_in(recipe.data.source(recipe.data.train)) if recipe.data.train else []


def questions_of(recipe: Recipe, run: RunDir, passages: Sequence[Passage]) -> tuple[list[Question], list[Question]]:
    """The questions, and among them the stand-ins for those still to be written, which let a plan be made."""
    stored = {row["passage"]: row["questions"] for row in _rows(run) if row["by"] == writer_name(recipe)}
    written, stand_ins = {}, []
    for passage in passages:
        for row in stored.get(passage.text, ()):
            key = question_id(row["question"], None, (), ())
            written[key] = Question(key, row["question"], (row["answer"],), passage=passage.text, group=passage.id)
        if passage.text not in stored:
            for sentence in _asked_about(passage):
                key, answer = question_id(sentence, passage.text, (), ()), sentence.split()[-1]
                stand_ins.append(Question(key, sentence, (answer,), passage=passage.text, group=passage.id))
    if len({question.group for question in (*written.values(), *stand_ins)}) < 3:
        raise InputError(
            "Fewer than three passages have a question, so none could be held out. Add documents, or let a stronger "
            "model write the questions: --writer=MODEL."
        )
    return [*written.values(), *stand_ins], stand_ins


def write_questions(models: ModelStore, passages: Sequence[Passage], reader: Reader) -> None:
    recipe, run, rows = models.recipe, models.run, _rows(models.run)
    done = {row["passage"] for row in rows if row["by"] == writer_name(recipe)}
    waiting = [passage for passage in passages if passage.text not in done]
    examples = [(REQUEST.format(text), question) for text, question in EXAMPLES]
    for batch in in_batches(waiting, recipe, "writing questions"):
        asked = [(passage, sentence) for passage in batch for sentence in _asked_about(passage)]
        texts = [f"{heading_and_body(passage)[0]}\n{sentence}".strip() for passage, sentence in asked]
        keys = [str(stable_hash(text)) for text in texts]
        drawn = write_lines(models, examples, list(map(REQUEST.format, texts)), keys, draws=2, tokens=32)
        found: dict[Passage, list[dict[str, str]]] = {passage: [] for passage in batch}
        for (passage, sentence), samples in zip(asked, drawn, strict=True):
            candidates = [reply.text for reply in (samples.greedy, *samples.replies)]
            found[passage] += first_answered(candidates, passage, sentence, reader)
        rows += [{"source": p.id, "passage": p.text, "questions": found[p], "by": writer_name(recipe)} for p in batch]
        write_jsonl(run.written_questions, rows)
    log.info(
        "A model wrote questions from %d passages, into %s. You may edit them.", len(waiting), run.written_questions
    )


def first_answered(candidates: Sequence[str], passage: Passage, sentence: str, reader: Reader) -> list[dict[str, str]]:
    """The first that stands alone, does not give its answer away, and is answered by the sentence. Or none."""
    for question in candidates:
        if question.endswith("?") and not _NEEDS_ITS_TEXT.search(question):
            (span,) = reader.read([(question, passage.text)])
            answer = span.text.strip(" .,;:")
            if span.lead >= LEAST_LEAD and answer in sentence and normalise(answer) not in normalise(question):
                return [{"question": question, "answer": answer}]
    return []


def _asked_about(passage: Passage) -> list[str]:
    """Its longest sentences, which hold the most to ask about."""
    return sorted(sentences(heading_and_body(passage)[1]), key=len, reverse=True)[:SENTENCES_ASKED]


def _rows(run: RunDir) -> list[dict[str, Any]]:
    path = run.written_questions
    rows = list(read_jsonl(path, keys=["passage", "questions", "by"])) if path.exists() else []
    for number, row in enumerate(rows, 1):
        if not isinstance(row["questions"], list) or not all(map(_is_whole, row["questions"])):
            raise InputError(f"{path}, line {number}: each of `questions` needs a `question` and an `answer`, as text.")
    return rows


def _is_whole(entry: Any) -> bool:
    return isinstance(entry, dict) and all(isinstance(entry.get(key), str) for key in ("question", "answer"))
