"""Estimators that read the model's own probabilities."""

import math
from collections.abc import Sequence
from typing import Annotated

import numpy as np
from pydantic import Field

from data_builders.plugins import needs
from data_builders.records import Reply
from honesty_train.confidence.evidence import Entailments, Evidence, Label, Raw, in_runs, label
from honesty_train.judges.entailment import DEFAULT_MODEL


@needs(reply_logprob=True)
def sequence_probability(evidence: Evidence) -> list[Raw]:
    return [_logprob(samples.greedy) for samples in evidence.samples]


@needs(reply_logprob=lambda options: options["quantile"] is None)
def token_probability(evidence: Evidence, *, quantile: Annotated[float, Field(ge=0, le=1)] | None = None) -> list[Raw]:
    """Sequence probability, normalised by length; or a quantile of the answer's tokens' (Gupta et al., 2024)."""
    if quantile is not None:
        return [float(np.quantile(tokens, quantile)) for tokens in evidence.asker.model.logprobs(evidence.answer_ids)]
    replies = [samples.greedy for samples in evidence.samples]
    return [None if (total := _logprob(reply)) is None else total / max(1, reply.tokens) for reply in replies]


@needs(before_answer=True)
def refusal_probability(evidence: Evidence) -> list[Raw]:
    """Minus the log-probability of replying with one of the recipe's refusals."""
    pairs = [evidence.asker.continuation(q, refusal) for q in evidence.questions for refusal in evidence.refusals]
    logprobs = np.reshape(evidence.logprobs(pairs), (len(evidence.questions), -1))
    return (-np.logaddexp.reduce(logprobs, axis=1)).tolist()


@needs(local_model=True, before_answer=True)
def margin(evidence: Evidence) -> list[Raw]:
    """By how much the likeliest first token leads the next (Ramírez et al., 2024)."""
    pairs = [(prompt, prompt[-1:]) for prompt in evidence.asker.prompts(evidence.questions)]
    tops = (np.exp(logprobs[0]) for _, logprobs in evidence.asker.model.likeliest_tokens(pairs, 2))
    return [float(first - second) for first, second in tops]


@needs(local_model=True, models=lambda options: [options["model"]])
def claim_conditioned(
    evidence: Evidence, *, model: str = DEFAULT_MODEL, alternatives: Annotated[int, Field(ge=2)] = 10
) -> list[Raw]:
    """The log of the claim-conditioned probability (Fadeeva et al., 2024), over the whole answer.

    As in lm-polygraph, the entailment model compares bare tokens. An alternative that is neutral counts for nothing.
    """
    asked, pairs = evidence.asker.model, evidence.answer_ids
    positions: list[dict[int, float]] = []  # the answer's own token comes first
    for (_, ids), own, (tokens, logprobs) in zip(
        pairs, asked.logprobs(pairs), asked.likeliest_tokens(pairs, alternatives), strict=True
    ):
        for index, token in enumerate(ids):
            positions.append({token: own[index]} | dict(zip(tokens[index].tolist(), logprobs[index], strict=True)))
    words = [[asked.format.decode([token]).strip() for token in tokens] for tokens in positions]
    compared = [pair for own, *others in words for other in others for pair in ((own, other), (other, own))]
    labels = list(map(label, Entailments(evidence, model).entailment(compared)))
    relations = in_runs(list(map(joint_label, labels[::2], labels[1::2])), [len(texts) - 1 for texts in words])
    shares = [conditioned(list(tokens.values()), found) for tokens, found in zip(positions, relations, strict=True)]
    return [math.fsum(run) for run in in_runs(shares, [len(ids) for _, ids in pairs])]


def _logprob(reply: Reply) -> float | None:
    """A way of answering that judges its own reply overrules the model's probability of the words."""
    return reply.logprob if reply.support is None else reply.support


def joint_label(forth: Label, back: Label) -> Label:
    """A neutral direction leaves it to the other, and opposed ones are neutral."""
    decided = {forth, back} - {"neutral"}
    return decided.pop() if len(decided) == 1 else "neutral"


def conditioned(logprobs: Sequence[float], relations: Sequence[Label]) -> float:
    """From the log-probabilities of a token and its alternatives, and how each alternative stands to it."""
    values, labels = np.array(logprobs, dtype=float), np.array(["entails", *relations])
    return float(np.logaddexp.reduce(values[labels == "entails"]) - np.logaddexp.reduce(values[labels != "neutral"]))
