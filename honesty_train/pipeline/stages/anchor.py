"""The stage that records the base model's replies to general requests, which no round's training may move."""

from functools import partial
from typing import Any

from data_builders.contexts import in_contexts
from data_builders.records import Question
from data_builders.sampling import Shard, shards
from honesty_train.model.language_model import context_length
from honesty_train.pipeline.engine.digests import questions_digest
from honesty_train.pipeline.engine.stage import Stage
from honesty_train.pipeline.stages.context import Context
from honesty_train.pipeline.stages.keys import model_keys
from honesty_train.recipe.schema import BASE, AnchorSettings, SampleSettings

VERSION = 1


def anchor_stage(context: Context, settings: AnchorSettings, first_round: str) -> Stage:
    from honesty_train.model.loading import load_config, load_format  # these import torch, which takes seconds
    from honesty_train.training.terms.anchor import read_requests, short_enough

    recipe, folder, size = context.recipe, context.run.anchor, context.recipe.sample.shard_size
    requests = in_contexts(read_requests(settings.requests), recipe.contexts, recipe.seed)
    requests = short_enough(requests, load_format(recipe), context_length(load_config(recipe.model)), settings.tokens)
    requests += [Question(f"written-{recipe.seed}-{number}", "") for number in range(settings.written)]
    sample = SampleSettings(n=0, max_new_tokens=settings.tokens, shard_size=size)
    return Stage(
        "anchor",
        command="train",
        keys={
            "requests": questions_digest(requests),
            **model_keys(context),
            "tokens": settings.tokens,
            "shard_size": size,
        },
        code={"version": VERSION},
        needs=[],
        outputs=[folder],
        work=context.asking(shards(folder, requests, size), partial(_record, context, settings), sample),
        round=first_round,
    )


def _record(context: Context, settings: AnchorSettings, shard: Shard) -> list[dict[str, Any]]:
    from honesty_train.training.terms.anchor import record_replies, written_requests

    # Loaded here, as training will load it: a server does not list its likeliest tokens, and may be gone by now.
    model = context.models.open(BASE, "policy")
    requests = [request for request in shard.questions if request.question]
    requests += written_requests(model, [request for request in shard.questions if not request.question])
    replies = record_replies(model, requests, settings.tokens)
    rows = {request.id: reply.to_json(request) for request, reply in zip(requests, replies, strict=True)}
    return [rows.get(request.id, {"id": request.id}) for request in shard.questions]
