"""The stages that record what the anchor holds: the base model's replies to requests, and a round's right answers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import groupby
from typing import Any

from data_builders.errors import InputError
from data_builders.files import read_json, read_jsonl
from data_builders.prompts import in_contexts
from data_builders.records import Question, Reply
from data_builders.sampling import Shard, shards
from honesty_train.model.language_model import Asker, context_length
from honesty_train.pipeline.engine.stage import Stage, questions_digest
from honesty_train.pipeline.stages.context import Context
from honesty_train.pipeline.stages.keys import asking_keys, model_keys
from honesty_train.pipeline.stages.rounds.inputs import RoundInputs
from honesty_train.pipeline.versions import ANCHOR_VERSION, HOLD_VERSION
from honesty_train.recipe.schema import BASE, AnchorSettings, SampleSettings

KEPT_TOKENS = 64  # of a reply, unless `anchor.tokens` is more; each is a row of logits in training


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
        code={"version": ANCHOR_VERSION},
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


def hold_stage(
    inputs: RoundInputs, settings: AnchorSettings, needs: Sequence[Stage], trained: Mapping[str, Stage]
) -> Stage:
    context, folder, sample = inputs.context, inputs.paths.held, inputs.round.sample
    holder = _Holder(inputs, max(settings.tokens, KEPT_TOKENS))
    models = dict.fromkeys(map(holder.author, inputs.questions))
    return inputs.stage(
        "hold",
        command="train",
        keys={"questions": inputs.questions_digest, **asking_keys(context, BASE, sample), "tokens": holder.tokens},
        code={"version": HOLD_VERSION},
        needs=[*needs, *(trained[name] for name in models if name != BASE)],
        outputs=[folder],
        work=context.asking(shards(folder, inputs.questions, sample.shard_size), holder.hold),
    )


@dataclass
class _Holder:
    """Reads the round's rows once, for all shards."""

    inputs: RoundInputs
    tokens: int

    def author(self, question: Question) -> str:
        return self.inputs.samplers.get(question.id, self.inputs.round.start_from)

    def hold(self, shard: Shard) -> list[dict[str, Any]]:
        from honesty_train.training.terms.anchor import score_replies  # imports torch

        rows = {}
        for name, group in groupby(shard.questions, key=self.author):
            asker, questions = self._asker(name), list(group)
            kept = [question for question in questions if question.id in self._kept]
            replies = [self._kept[question.id] for question in kept]
            scored = score_replies(asker, self.inputs.as_asked(kept), replies, self.tokens, shown=kept)
            for question, reference in zip(kept, scored, strict=True):
                rows[question.id] = reference.to_json(question)
        return [rows.get(question.id, {"id": question.id}) for question in shard.questions]

    def _asker(self, name: str) -> Asker:
        """Asks as the sample stage did, but never through a server, which does not list its likeliest tokens."""
        context, sample = self.inputs.context, self.inputs.round.sample
        asker = Asker(context.models.open(name, "policy"), sample, seed=0, trained=name != BASE)
        if name != BASE:
            return asker
        return replace(asker, examples=context.models.examples, reply_prefix=context.recipe.prompt.reply_prefix)

    @cached_property
    def _kept(self) -> dict[str, Reply]:
        kept = {}
        for row in read_jsonl(self.inputs.paths.rows):
            if not row.get("keep"):
                continue
            if row["id"] in kept:
                raise InputError(
                    f"The builder keeps two replies to the question {row['id']}. Yield one `Keep` for each."
                )
            text = row["completion"][0]["content"]
            kept[row["id"]] = Reply(text, cut=row.get("cut", False), reasoning=row.get("reasoning"))
        summary = self.inputs.paths.summary
        if not kept and summary.exists() and read_json(summary).get("labels", {}).get("known"):
            raise InputError(
                f"Round `{self.inputs.round.name}` has no `keep` row for its known questions, so it would learn only "
                "to refuse. Your own builder must yield `Keep`. If an earlier version built the rows, build them "
                f"again with `honesty-train run {self.inputs.context.run.recipe}`."
            )
        return kept
