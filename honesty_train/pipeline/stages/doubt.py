"""The stage that reads how the trained model answers, for the doubt neuron to be fitted on."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from data_builders.files import atomic_folder
from data_builders.prompts import in_contexts
from data_builders.records import Question, Reply, stable_hash
from data_builders.sampling import read_shards
from data_builders.situations import training_cases
from honesty_train.pipeline.engine.stage import Stage, code_digest, questions_digest
from honesty_train.pipeline.stages.context import Context
from honesty_train.pipeline.stages.keys import asking_keys, grader_keys
from honesty_train.pipeline.versions import DOUBT_VERSION, grader_code
from honesty_train.recipe.rounds import Round
from honesty_train.recipe.schema import DoubtSettings, SampleSettings

QUESTIONS_PER_REQUEST = 6
REQUEST_TOKENS = 80  # of an ordinary reply
CASES_PER_REQUEST = 2


def doubt_stage(context: Context, settings: DoubtSettings, last: Round, needs: Sequence[Stage]) -> Stage:
    """`needs` holds the last round's training, and the anchor's stage if there is one."""
    recipe, pool = context.recipe, _pool(context)
    keys = asking_keys(context, last.name, recipe.sample.greedy()) | grader_keys(context)
    return Stage(
        "doubt",
        command="train",
        keys=keys | {"questions": questions_digest(pool), "count": settings.questions, "seed": recipe.seed},
        code={"version": DOUBT_VERSION, "situations": code_digest("data_builders.situations")} | grader_code(),
        needs=needs,
        outputs=[context.run.doubt],
        work=partial(_read, context, settings, context.run.round(last.name).model, pool),
        round=last.name,
    )


def _pool(context: Context) -> list[Question]:
    """Those that no round has seen come first: a model is surer of an answer that it was trained on."""
    train = context.material.train
    seen = {question.id for round_ in context.rounds for question in round_.questions(train)}
    unseen = [question for question in train if question.id not in seen]
    pool = unseen if len(unseen) >= len(seen) else train
    pool = sorted(pool, key=lambda question: stable_hash(context.recipe.seed, "doubt", question.id))
    return in_contexts(pool, context.recipe.contexts, context.recipe.seed)


def _read(context: Context, settings: DoubtSettings, source: Path, pool: Sequence[Question]) -> None:
    from honesty_train.model.language_model import Asker  # these import torch, which takes seconds
    from honesty_train.model.loading import load_local
    from honesty_train.training.doubt.answers import graded_answers
    from honesty_train.training.doubt.findings import save_findings

    recipe = context.recipe
    context.models.close()
    asker = Asker(load_local(recipe, source), recipe.sample.greedy(), recipe.seed, trained=True)
    answers = graded_answers(asker, context.helpers.grader, pool, settings.questions)
    requests, written = _ordinary(context, min(settings.questions, len(pool)) // QUESTIONS_PER_REQUEST)
    chatting = replace(asker, settings=SampleSettings(n=0, max_new_tokens=REQUEST_TOKENS))
    ordinary = [(request, own.greedy) for request, own in zip(requests, chatting.sample(requests), strict=True)]
    with atomic_folder(context.run.doubt) as folder:
        save_findings(folder, asker, answers, ordinary + written)


def _ordinary(context: Context, count: int) -> tuple[list[Question], list[tuple[Question, Reply]]]:
    """Requests whose replies are not to be doubted: those to ask the model, and those with written replies."""
    recipe = context.recipe
    rows = read_shards(context.run.anchor) if recipe.anchor else ()
    requests = [Question.from_json(row["question"]) for row in rows if "reply" in row][: count * 2 // 3]
    is_taught = any(round_.builder.needs.cases for round_ in context.rounds)
    cases = training_cases(CASES_PER_REQUEST * count if is_taught else 0, recipe.seed, "doubt")
    requests += [case.question for case in cases if not case.good][: count - len(requests)]
    written = [(case.question, Reply(case.good)) for case in cases if case.good and case.twin]
    return requests, written
