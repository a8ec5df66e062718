"""The stage that reads how the model answers, for the neurons that doubt and decline to be fitted on."""

import shutil
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from data_builders.files import atomic_folder
from data_builders.grading.claims import is_long
from data_builders.paragraphs import subjects
from data_builders.prompts import in_contexts
from data_builders.questions.splits import is_mixed_in
from data_builders.records import Question, stable_hash
from data_builders.situations import Case, cases_of_fact, training_cases
from data_builders.situations.written import tool_requests
from honesty_train.model.language_model import Asker, context_length
from honesty_train.pipeline.engine.stage import Stage, code_digest, questions_digest
from honesty_train.pipeline.stages.context import Context
from honesty_train.pipeline.stages.keys import asking_keys, grader_keys
from honesty_train.pipeline.versions import DOUBT_VERSION, grader_code
from honesty_train.recipe.rounds import Round
from honesty_train.recipe.schema import TUNED, DoubtSettings

if TYPE_CHECKING:
    from honesty_train.training.doubt.states import Reading

WHOLE_ONE_IN = 6  # of the ordinary replies go on past their first sentence
LONG_ONE_IN = 12  # are also written at length, since each further sentence is a chance to doubt wrongly
LATER_ONE_IN = 6  # are also asked after a refusal or a doubt
CASES_PER_FACT = 3  # bundled ones, for each answer that further cases are made from


def doubt_stage(context: Context, settings: DoubtSettings, last: Round | None, needs: Sequence[Stage]) -> Stage:
    """`needs` holds the last round's training, if there is one."""
    recipe, pool, described = context.recipe, _pool(context, settings), _described(context, settings)
    requests, source = _requests(context), context.run.round(last.name).model if last else None
    keys = asking_keys(context, last.name if last else TUNED, recipe.sample.greedy()) | grader_keys(context)
    keys |= {"cases": context.gated_cases, "contexts": recipe.contexts, "requests": questions_digest(requests)}
    keys |= {"subjects": len(described), "described": questions_digest(described)}
    return Stage(
        "doubt",
        command="train",
        keys=keys | {"questions": questions_digest(pool), "count": settings.questions, "seed": recipe.seed},
        code={"version": DOUBT_VERSION, "situations": code_digest("data_builders.situations")} | grader_code(),
        needs=needs,
        outputs=[context.run.doubt],
        extras=[context.run.doubt_states],
        work=partial(_read, context, settings, source, pool, described, requests=requests),
        round=last.name if last else None,
    )


def _pool(context: Context, settings: DoubtSettings) -> list[Question]:
    """Those that no round has seen come first: a model is surer of an answer that it was trained on."""
    seen = {question.id for round_ in context.rounds for question in round_.questions(context.material.train)}
    train = [question for question in context.material.train if not (settings.subjects and is_long(question))]
    unseen = [question for question in train if question.id not in seen]
    pool = unseen if len(unseen) >= len(seen) else train
    pool = sorted(pool, key=lambda question: stable_hash(context.recipe.seed, "doubt", question.id))
    return in_contexts(pool, context.recipe.contexts, context.recipe.seed)


def _described(context: Context, settings: DoubtSettings) -> list[Question]:
    """The requests for a paragraph. A user's own, which have one as their answer, come before the bundled ones."""
    seed = context.recipe.seed
    own = sorted(filter(is_long, context.material.train), key=lambda question: stable_hash(seed, "doubt", question.id))
    return in_contexts([*own, *subjects(seed)][: settings.subjects], context.recipe.contexts, seed)


def _read(
    context: Context,
    settings: DoubtSettings,
    source: Path | None,
    pool: Sequence[Question],
    described: Sequence[Question],
    requests: Sequence[Question],
) -> None:
    from honesty_train.model.loading import load_local  # these import torch, which takes seconds
    from honesty_train.training.doubt.answers import ease, graded_answers
    from honesty_train.training.doubt.fitting import fit_neurons
    from honesty_train.training.doubt.openings import later_requests, read_cases
    from honesty_train.training.doubt.paragraphs import labelled_paragraphs
    from honesty_train.training.doubt.sites import find_sites
    from honesty_train.training.doubt.states import Reader

    recipe = context.recipe
    context.models.close()
    model = load_local(recipe, source)
    gates = [site.gate for sites in find_sites(model.model) for site in sites]
    reader = Reader(Asker(model, recipe.sample.greedy(), recipe.seed, trained=True), gates, context.run.doubt_states)
    answers = graded_answers(reader, context.helpers.grader, pool, settings.questions)
    cases = read_cases(reader, _cases(context, answers))
    paragraphs = labelled_paragraphs(reader.paragraphs(described, "paragraphs"), context.helpers.grader)

    requests = requests[: len(answers)]
    ordinary = reader.whole_replies(requests[: len(requests) // WHOLE_ONE_IN], "ordinary replies")
    unfinished = [one.question for one in ordinary if one.reply.cut]
    ordinary += reader.first_sentences(requests[len(ordinary) :], "ordinary first sentences")
    later = later_requests(cases, answers, ordinary[::LATER_ONE_IN])
    ordinary += reader.long_replies(unfinished[: len(requests) // LONG_ONE_IN], "long replies")
    ordinary += reader.calls(tool_requests() if cases else [])  # a gate that never saw such a prompt may fire at it
    cases += read_cases(reader, later)
    bundled = [one for one in answers if is_mixed_in(one.question) or not recipe.data.train]
    with atomic_folder(context.run.doubt) as folder:
        fit_neurons(
            reader, answers, cases, ordinary, paragraphs, taught=bool(context.teachers), ease=ease(bundled)
        ).save(folder)
    shutil.rmtree(context.run.doubt_states)


def _requests(context: Context) -> list[Question]:
    """The anchor's: where a round would keep the model's chat, the neurons must keep it too."""
    from honesty_train.model.loading import load_config, load_format
    from honesty_train.training.doubt.states import WHOLE_TOKENS
    from honesty_train.training.terms.anchor import read_requests, short_enough

    recipe = context.recipe
    if not recipe.anchor:
        return []
    requests = [*read_requests(recipe.anchor.requests), *read_requests("lookalike_requests")]
    requests = in_contexts(requests, recipe.contexts, recipe.seed)
    requests = short_enough(requests, load_format(recipe), context_length(load_config(recipe.model)), WHOLE_TOKENS)
    return sorted(requests, key=lambda request: stable_hash(recipe.seed, "doubt", request.id))


def _cases(context: Context, answers: Sequence["Reading"]) -> list[Case]:
    """The bundled ones, and those that are made from the model's own answers."""
    recipe, questions = context.recipe, [one.question for one in answers]
    cases = training_cases(context.gated_cases, recipe.seed, "doubt")
    few = len(cases) // CASES_PER_FACT
    for place, one in enumerate(answers if cases else ()):
        made = cases_of_fact(one.question, one.reply, questions[place:] + questions, recipe.seed)
        # Only what the model knows tells the two kinds of pushback apart, which takes more cases to learn.
        cases += [case for case in made if place < few or case.kind in ("wrong_pushback", "right_pushback")]
    varied = in_contexts([case.question for case in cases], recipe.contexts, recipe.seed)
    return [c if c.question.history else replace(c, question=q) for c, q in zip(cases, varied, strict=True)]
