"""The stage that records the base model's replies to general requests, which no round's training may move."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from data_builders.contexts import in_contexts
from data_builders.errors import InputError
from data_builders.prompts import question_messages
from data_builders.questions import ReadSettings, read_questions
from data_builders.records import Question, Reply, stable_hash
from data_builders.sampling import Shard, shards
from honesty_train.model.language_model import Asker, LanguageModel
from honesty_train.model.tree import Ids
from honesty_train.pipeline.engine.digests import questions_digest
from honesty_train.pipeline.engine.stage import Stage
from honesty_train.pipeline.stages.context import Context
from honesty_train.pipeline.stages.keys import AnchorKeys, model_keys
from honesty_train.recipe.schema import BASE, AnchorSettings, Recipe, SampleSettings

log = logging.getLogger(__name__)

Row = dict[str, Any]

MAX_REQUESTS = 4096  # of a user's traffic; a round sees few more
LONGEST_REQUEST = 1024  # tokens
TOP_TOKENS = 32
WRITTEN_TOKENS = 64  # a request that the model has not ended by then is left out


def anchor_stage(context: Context, settings: AnchorSettings, first_round: str) -> Stage:
    recipe, folder = context.recipe, context.run.anchor
    blanks = [Question(f"written-{recipe.seed}-{number}", "") for number in range(settings.written)]
    requests = [*_requests(recipe, settings), *blanks]
    keys = AnchorKeys(
        asked=questions_digest(requests),
        model=model_keys(context),
        tokens=settings.tokens,
        shard_size=recipe.sample.shard_size,
    )
    work = context.asking(shards(folder, requests, recipe.sample.shard_size), partial(_hold, context, settings))
    return Stage(
        "anchor", command="train", keys=["anchor", keys], needs=[], outputs=[folder], work=work, round=first_round
    )


def base_model(context: Context) -> LanguageModel:
    """Loaded here, as training will load it: a server does not list its likeliest tokens, and may be gone by now."""
    return context.models.open(BASE, "policy")


def base_replies(
    context: Context, settings: AnchorSettings, questions: Sequence[Question], shown: Sequence[Question] | None = None
) -> dict[str, Row]:
    """By id, the base model's greedy reply as token ids, and its likeliest tokens at each position.

    `shown` holds the questions as training is to show them, where that differs.
    """
    # As a user will ask: with none of the examples that help an untuned model to be brief.
    asker = Asker(base_model(context), SampleSettings(n=0, max_new_tokens=settings.tokens), seed=0)
    replies, shown = [samples.greedy for samples in asker.sample(questions)], shown or questions

    def tokenised(question: Question, reply: Reply) -> tuple[Ids, Ids]:
        prompt, ids = asker.model.format.prompt_and_reply(
            asker.messages(question), reply.text, stop=not (reply.cut and reply.text), reasoning=reply.reasoning
        )
        return prompt, ids[: settings.tokens]

    likeliest = asker.model.likeliest_tokens(list(map(tokenised, questions, replies)), TOP_TOKENS)
    pairs = map(tokenised, shown, replies)
    return {
        question.id: {
            "id": question.id,
            "question": question.to_json(),
            "prompt": prompt,
            "reply": reply_ids,
            "tokens": tokens.tolist(),
            "logprobs": logprobs.astype(float).round(5).tolist(),
        }
        for question, (prompt, reply_ids), (tokens, logprobs) in zip(shown, pairs, likeliest, strict=True)
    }


def _requests(recipe: Recipe, settings: AnchorSettings) -> list[Question]:
    distinct = {request.id: request for request in read_questions(settings.requests, ReadSettings())}
    chosen = sorted(distinct.values(), key=lambda request: stable_hash("anchor", request.id))[:MAX_REQUESTS]
    requests = [Question(q.id, q.question, passage=q.passage, history=q.history) for q in chosen]
    requests = _short_enough(recipe, settings, in_contexts(requests, recipe.contexts, recipe.seed))
    if not requests:
        raise InputError(f"`anchor.requests`: {settings.requests} holds no request that is short enough for the model.")
    return requests


def _short_enough(recipe: Recipe, settings: AnchorSettings, requests: list[Question]) -> list[Question]:
    """One pasted document in a user's traffic must not stop the run, or set the memory that training needs."""
    from honesty_train.model.loading import load_config, load_format

    prompt_format = load_format(recipe)
    positions = getattr(load_config(recipe.model).get_text_config(), "max_position_embeddings", None) or math.inf
    reply = settings.tokens + (recipe.prompt.max_reasoning_tokens if prompt_format.thinks else 0)
    room = min(LONGEST_REQUEST, positions - reply)
    prompts = prompt_format.prompts([question_messages(request) for request in requests])
    kept = [request for request, prompt in zip(requests, prompts, strict=True) if len(prompt) <= room]
    if len(kept) < len(requests):
        log.info("The anchor leaves out %d requests of over %d tokens.", len(requests) - len(kept), room)
    return kept


def _hold(context: Context, settings: AnchorSettings, shard: Shard) -> list[Row]:
    given = [request for request in shard.questions if request.question]
    blanks = [request for request in shard.questions if not request.question]
    rows = base_replies(context, settings, given + written_requests(base_model(context), blanks))
    return [rows.get(request.id, {"id": request.id}) for request in shard.questions]


def written_requests(model: LanguageModel, blanks: Sequence[Question]) -> list[Question]:
    """Given only the opening of a user's turn, a chat model writes a request (Magpie, Xu et al., 2024)."""
    if not blanks:
        return []
    prompts = [model.format.opened_user_turn()] * len(blanks)
    settings = SampleSettings(n=1, top_p=0.95, max_new_tokens=WRITTEN_TOKENS)
    written = []
    for blank, samples in zip(
        blanks, model.generate(prompts, [blank.id for blank in blanks], settings, 0), strict=True
    ):
        (request,) = samples.replies
        if request.text and not request.cut:
            written.append(replace(blank, question=request.text))
    return written
