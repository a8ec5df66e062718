"""The questions of `evaluate.probe_data`, and the stage that records them."""

import os
from collections.abc import Sequence
from itertools import chain

from data_builders.errors import InputError
from data_builders.files import read_jsonl, write_jsonl
from data_builders.questions import read_questions
from data_builders.questions.identity import question_id
from data_builders.records import Question
from honesty_train.pipeline.engine.digests import questions_digest
from honesty_train.pipeline.engine.stage import Stage
from honesty_train.pipeline.material import PINNED_VARIABLE
from honesty_train.pipeline.stages.context import Context


def probe_questions(context: Context) -> list[Question]:
    """Without any that is held out, in whatever wording. A submitted job reads the run's record of them."""
    if os.environ.get(PINNED_VARIABLE) and context.run.probe_questions.is_file():
        return list(map(Question.from_json, read_jsonl(context.run.probe_questions)))
    recipe, splits = context.recipe, context.material.splits
    sources = map(recipe.data.source, recipe.evaluate.probe_data)
    read = {question.id: question for source in sources for question in read_questions(source.path, source)}
    held_out = set().union(*map(_marks, chain(splits.validation, splits.calibration, *splits.tests.values())))
    questions = [question for question in read.values() if held_out.isdisjoint(_marks(question))]
    if not questions:
        raise InputError("Every question of `evaluate.probe_data` is a validation or test question. Give others.")
    return questions


def probe_questions_stage(context: Context, questions: Sequence[Question]) -> Stage:
    path = context.run.probe_questions

    def write() -> None:
        write_jsonl(path, (question.to_json() for question in questions))

    keys = {"questions": questions_digest(questions)}
    return Stage("probe_questions", command="run", keys=keys, needs=[], outputs=[path], work=write)


def _marks(question: Question) -> set[str]:
    """Its wordings, whatever their passage, and its group."""
    texts = (question.question, *question.paraphrases)
    marks = {question_id(text, None, question.choices, question.history) for text in texts}
    return marks | {f"group {question.group}"} if question.group else marks
