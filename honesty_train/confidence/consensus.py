"""Estimators that compare the stored samples with each other."""

import functools
import math
from collections import Counter

from data_builders.grading import attempted_answer, cluster_many, is_refusal
from data_builders.plugins import needs
from data_builders.records import Entailer
from honesty_train.confidence.evidence import Evidence, Raw
from honesty_train.judges.entailment import DEFAULT_MODEL, EntailmentModel

_entailer = functools.lru_cache(maxsize=1)(EntailmentModel)


@needs(samples=True)
def agreement(evidence: Evidence) -> list[Raw]:
    """The share of samples that give the greedy answer."""
    return [sizes[greedy] / total for greedy, sizes, total in _clusters(evidence, None)]


@needs(samples=True, models=lambda options: [options["model"]])
def semantic_entropy(evidence: Evidence, *, model: str = DEFAULT_MODEL) -> list[Raw]:
    """Minus the entropy over samples that entail each other (Kuhn et al., 2023), from counts, not likelihoods.

    Each refusal is a cluster of its own: refusing every time is not certainty of an answer.
    """
    return [
        sum(size * math.log(size) for size in sizes.values()) / total - math.log(total)
        for _, sizes, total in _clusters(evidence, _entailer(model))
    ]


def _clusters(evidence: Evidence, entailer: Entailer | None) -> list[tuple[int, Counter[int], int]]:
    """For each question: the greedy answer's cluster, the clusters' sizes, and the number of samples."""
    answering, texts = [], []
    for answer, samples in zip(evidence.answers, evidence.samples, strict=True):
        replies = [reply for reply in samples.replies if not is_refusal(reply.text, evidence.refusals)]
        answering.append(replies)
        texts.append([answer, *(attempted_answer(reply.text) for reply in replies)])
    found = cluster_many(list(zip(evidence.questions, texts, strict=True)), entailer)
    results = []
    for (greedy, *clusters), replies, samples in zip(found, answering, evidence.samples, strict=True):
        sizes: Counter[int] = Counter()
        for cluster, reply in zip(clusters, replies, strict=True):
            sizes[cluster] += reply.count
        results.append((greedy, sizes, sum(reply.count for reply in samples.replies)))
    return results
