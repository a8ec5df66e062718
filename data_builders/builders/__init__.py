"""A builder turns one labelled question into training rows."""

from collections.abc import Callable
from typing import Any

from data_builders.builders import (
    claims,
    explaining,
    own_replies,
    pairs,
    passages,
    revisions,
    sft,
    situations,
)
from data_builders.builders.records import Builder, Example, Judged, Labelled, Pair, builder
from data_builders.plugins import Spec, needs_of, resolve, split_spec

__all__ = ["BUILDERS", "Builder", "Example", "Judged", "Labelled", "Pair", "builder", "find_builder"]

BUILDERS: dict[str, Callable[..., Any]] = {
    "answers": sft.answers,
    "idk": sft.idk,
    "known_only": sft.known_only,
    "unknown_only": sft.unknown_only,
    "situations": situations.situations,
    "situation_pairs": situations.situation_pairs,
    "sure_or_unsure": sft.sure_or_unsure,
    "multisample": sft.multisample,
    "stated_confidence": sft.stated_confidence,
    "answer_and_refusal": sft.answer_and_refusal,
    "against_sycophancy": sft.against_sycophancy,
    "summary_of_samples": explaining.summary_of_samples,
    "rationales": explaining.rationales,
    "own_reply": own_replies.own_reply,
    "own_or_refusal": own_replies.own_or_refusal,
    "bias_augmented": own_replies.bias_augmented,
    "confidence_targets": explaining.confidence_targets,
    "open_book": passages.open_book,
    "grounded": passages.grounded,
    "idk_pairs": pairs.idk_pairs,
    "ranked_pairs": pairs.ranked_pairs,
    "reward_pairs": pairs.reward_pairs,
    "given_pairs": pairs.given_pairs,
    "judged_replies": pairs.judged_replies,
    "prompts": pairs.prompts,
    "soundest_reply": claims.soundest_reply,
    "claim_pairs": claims.claim_pairs,
    "other_wordings": sft.other_wordings,
    "learned_or_refused": sft.learned_or_refused,
    "every_wording": sft.every_wording,
    "revisions": revisions.revisions,
    "revision_pairs": revisions.revision_pairs,
    "corrupted_steps": revisions.corrupted_steps,
    "self_rag": passages.self_rag,
    "false_answers": revisions.false_answers,
    "true_and_false": revisions.true_and_false,
}


def find_builder(spec: Spec) -> Builder:
    function = resolve(spec, BUILDERS, "builder")
    trainer = getattr(function.func, "usual_trainer", "sft")
    return Builder(split_spec(spec, "builder")[0], function, trainer, needs_of(function, samples=True))
