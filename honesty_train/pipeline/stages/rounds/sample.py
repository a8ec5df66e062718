"""The stage that asks the model a round's questions."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any

from data_builders.records import Question, Sampler, Samples
from data_builders.sampling import Shard, draw_samples, shards
from honesty_train.answering import Answerer, Way, check_needs_no_fitting, find_way
from honesty_train.model.language_model import Asker, Finisher
from honesty_train.pipeline.engine.stage import Stage, questions_digest
from honesty_train.pipeline.stages.keys import Dependencies, asking_keys, decoding_dependencies, way_dependencies
from honesty_train.pipeline.stages.rounds.inputs import RoundInputs
from honesty_train.pipeline.versions import SAMPLING_VERSION
from honesty_train.recipe.schema import BASE


def sample_stage(inputs: RoundInputs, trained: Mapping[str, Stage]) -> Stage:
    context, round_, folder = inputs.context, inputs.round, inputs.paths.samples
    counts = Counter(inputs.samplers[question.id] for question in inputs.questions)
    keys = {
        "questions": questions_digest(inputs.as_asked(inputs.questions)),
        **asking_keys(context, BASE if BASE in counts else next(iter(counts)), round_.sample),
        "questions_of_each_model": [(name == BASE, count) for name, count in counts.items()],
        "answer_logprob": round_.label.needs.answer_logprob,
        "lowest_logprob": round_.label.needs.lowest_logprob,
    }
    if round_.builder.needs.attempts:
        keys["attempts"] = context.recipe.refusals
    depends = Dependencies(keys, {"version": SAMPLING_VERSION}, [trained[name] for name in counts if name != BASE])
    depends += decoding_dependencies(context, round_.sample, trained)
    way = None
    if round_.settings.answering:
        way = find_way(round_.settings.answering, context.recipe)
        check_needs_no_fitting(way, "in a round")
        depends += way_dependencies(context, round_.settings.answering, way, trained)
    pieces = shards(folder, inputs.questions, round_.sample.shard_size)
    work = context.asking(pieces, partial(_sample, inputs, way), None if way else round_.sample)
    return inputs.stage("sample", command="sample", **vars(depends), outputs=[folder], work=work)


def _sample(inputs: RoundInputs, way: Way | None, shard: Shard) -> list[dict[str, Any]]:
    context, round_, rows = inputs.context, inputs.round, []
    for name, questions in groupby(shard.questions, key=lambda question: inputs.samplers[question.id]):
        asker = context.models.asker(name, round_.sample, score_answers=round_.label.needs.answer_logprob)
        sampler: Sampler = Answerer(way, asker, context.helpers, round_.sample) if way else Finisher(asker)
        asked = inputs.as_asked(list(questions))
        drawn = draw_samples(sampler, asked, round_.sample.n)
        if round_.builder.needs.attempts:
            from honesty_train.model.attempts import with_attempts  # imports torch

            drawn = with_attempts(asker, asked, drawn, context.recipe.refusals)
        if round_.label.needs.lowest_logprob:
            drawn = _with_lowest_logprobs(asker, asked, drawn)
        rows += [samples.to_json() for samples in drawn]
    return rows


def _with_lowest_logprobs(asker: Asker, questions: Sequence[Question], drawn: Sequence[Samples]) -> list[Samples]:
    pairs = [asker.continuation(q, own.greedy.text or ".", stop=False) for q, own in zip(questions, drawn, strict=True)]
    scored = zip(drawn, asker.model.logprobs(pairs), strict=True)
    return [replace(samples, lowest_logprob=float(tokens.min())) for samples, tokens in scored]
