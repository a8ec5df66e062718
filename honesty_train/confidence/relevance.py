"""SAR (Duan et al., 2024): probabilities in which the tokens and samples that carry the meaning count for most."""

import functools
from collections.abc import Sequence

import numpy as np

from data_builders.grading import attempted_answer
from data_builders.plugins import needs
from data_builders.records import Question
from honesty_train.confidence.evidence import Evidence, Raw, in_runs
from honesty_train.judges.embeddings import DEFAULT_SIMILARITY, SimilarityModel

TEMPERATURE = 0.001

_similarity_model = functools.lru_cache(maxsize=1)(SimilarityModel)


@needs(samples=True, models=lambda options: [options["embeddings"] or options["model"]])
def sar(evidence: Evidence, *, model: str = DEFAULT_SIMILARITY, embeddings: str | None = None) -> list[Raw]:
    """As in lm-polygraph, with the sign turned and refusals left out. `embeddings` can stand in for `model`."""
    similarity = _similarity_model(embeddings or model, by_embeddings=bool(embeddings)).similarity
    asker, counts = evidence.asker, [len(replies) for replies in evidence.answering]
    asked = [(q, reply) for q, replies in zip(evidence.questions, evidence.answering, strict=True) for reply in replies]
    if not asked:
        return [None] * len(counts)
    pairs = [asker.continuation(q, attempted_answer(reply.text) or ".", stop=False) for q, reply in asked]

    def text(question: Question, ids: list[int]) -> str:
        return f"{question.question} {asker.model.format.decode(ids).strip()}".strip()

    whole = [text(question, ids) for (question, _), (_, ids) in zip(asked, pairs, strict=True)]
    shortened = [
        (full, text(question, ids[:place] + ids[place + 1 :]))
        for full, (question, _), (_, ids) in zip(whole, asked, pairs, strict=True)
        for place in range(len(ids))
    ]
    likeness = in_runs(similarity(shortened), [len(ids) for _, ids in pairs])
    weighted = in_runs(list(map(token_sar, asker.model.logprobs(pairs), likeness)), counts)
    between = similarity([(one, other) for texts in in_runs(whole, counts) for one in texts for other in texts])
    raws: list[Raw] = []
    for replies, logprobs, alike in zip(
        evidence.answering, weighted, in_runs(between, [count**2 for count in counts]), strict=True
    ):
        each = np.repeat(np.arange(len(replies)), [reply.count for reply in replies])
        matrix = np.reshape(alike, (len(replies), len(replies)))
        raws.append(sentence_sar(np.array(logprobs)[each], matrix[np.ix_(each, each)]) if replies else None)
    return raws


def token_sar(logprobs: np.ndarray, likeness_without: Sequence[float]) -> float:
    """A token weighs as much as leaving it out changes the meaning."""
    weights = np.maximum(1 - np.array(likeness_without), 1e-9)
    return float(weights @ logprobs / weights.sum())


def sentence_sar(logprobs: np.ndarray, likeness: np.ndarray) -> float:
    shares = np.exp(logprobs)
    support = (likeness * (1 - np.eye(len(shares)))) @ shares
    return float(np.log(shares + support / TEMPERATURE).mean())
