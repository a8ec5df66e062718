"""Estimators that read the model's own probabilities and states."""

from typing import Annotated

import numpy as np
from pydantic import Field

from data_builders.plugins import needs
from honesty_train.confidence.evidence import Evidence, Raw


@needs(reply_logprob=True)
def sequence_probability(evidence: Evidence) -> list[Raw]:
    return [samples.greedy.logprob for samples in evidence.samples]


@needs(reply_logprob=True)
def token_probability(evidence: Evidence) -> list[Raw]:
    """Sequence probability, normalised by length."""
    replies = [samples.greedy for samples in evidence.samples]
    return [None if reply.logprob is None else reply.logprob / max(1, reply.tokens) for reply in replies]


def refusal_probability(evidence: Evidence) -> list[Raw]:
    """Minus the log-probability of replying with one of the recipe's refusals."""
    pairs = [evidence.asker.continuation(q, refusal) for q in evidence.questions for refusal in evidence.refusals]
    logprobs = np.reshape(evidence.logprobs(pairs), (len(evidence.questions), -1))
    return (-np.logaddexp.reduce(logprobs, axis=1)).tolist()


def probe(evidence: Evidence, *, depth: Annotated[float, Field(ge=0, le=1)] = 0.8) -> list[Raw]:
    """Features for a linear probe: the hidden state before the answer, and the mean state over it."""
    pairs = [
        evidence.asker.continuation(q, a, stop=False) for q, a in zip(evidence.questions, evidence.answers, strict=True)
    ]
    states = evidence.asker.model.hidden_states(pairs, depth)
    return [
        np.concatenate([rows[0], rows[min(1, len(rows) - 1) :].mean(0)]).astype(float).round(3).tolist()
        for rows in states
    ]
