"""How true a model takes the claims of its own replies to be, from 0 to 1, with no reference answers."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import cast

from data_builders.grading import cluster_replies, is_refusal
from data_builders.grading.claims import SHORT_ANSWER
from data_builders.grading.replies import without_confidence
from data_builders.grading.statements import split_claims
from data_builders.grading.text import words
from data_builders.questions.identity import FILLER
from data_builders.records import Question, Reply
from honesty_train.confidence.consensus import written_lines
from honesty_train.confidence.evidence import Evidence, in_runs
from honesty_train.confidence.long_form import ASKING, ASKING_EXAMPLES
from honesty_train.confidence.self_report import p_true


def claim_p_true(evidence: Evidence) -> list[float | None]:
    """Self-alignment for factuality (Zhang et al., 2024), without their tuning of the model as its own judge."""
    claims, counts = _claims(evidence)
    if not claims:
        return [None] * len(counts)
    odds = p_true(evidence.about([question for question, _ in claims], [Reply(claim) for _, claim in claims]))
    return _means([(1 + math.tanh(cast(float, value) / 2)) / 2 for value in odds], counts)


def claim_agreement(evidence: Evidence, n: int) -> list[float | None]:
    """FactTune without references (Tian et al., 2024): each claim becomes a question, which is answered `n` times.

    They take the largest cluster's share. Here it is the largest that the claim states, or else a claim would earn
    most where the model is sure of something else. A short answer keeps the question that it has.
    """
    claims, counts = _claims(evidence)
    whole = {answer for answer, count in zip(evidence.answers, counts, strict=True) if count == 1}
    short = {claim for _, claim in claims if claim in whole and len(claim.split()) <= SHORT_ANSWER}
    requests = list(dict.fromkeys(ASKING.format(q.question, claim) for q, claim in claims if claim not in short))
    examples = [(ASKING.format(topic, claim), asked) for topic, claim, asked in ASKING_EXAMPLES]
    written = dict(zip(requests, written_lines(evidence, examples, requests, 0) if requests else (), strict=True))
    asked = []
    for question, claim in claims:
        lines = written.get(ASKING.format(question.question, claim))
        asked.append(replace(question, id=lines[0], question=lines[0], choices=()) if lines else question)
    distinct = list({question.id: question for question in asked}.values())
    drawn = {samples.id: samples.replies for samples in evidence.drawn(distinct, n)}
    shares = [
        stated_share(question, claim, drawn[question.id], evidence.refusals)
        for question, (_, claim) in zip(asked, claims, strict=True)
    ]
    return _means(shares, counts)


def stated_share(question: Question, claim: str, answers: Sequence[Reply], refusals: Sequence[str]) -> float:
    """The share of the largest cluster whose words, beyond those of the question, are all in the claim."""
    said, known = set(words(claim)), FILLER | set(words(question.question))
    sizes: Counter[int] = Counter()
    for answer, cluster in zip(answers, cluster_replies(question, [a.text for a in answers]), strict=True):
        own = set(words(answer.text))
        if own and (own - known or own) <= said and not is_refusal(answer.text, refusals):
            sizes[cluster] += answer.count
    return max(sizes.values(), default=0) / sum(answer.count for answer in answers)


def _claims(evidence: Evidence) -> tuple[list[tuple[Question, str]], list[int]]:
    """All of them, each with its question, and how many each reply has."""
    each = [split_claims(without_confidence(answer)) for answer in evidence.answers]
    claims = [(question, claim) for question, own in zip(evidence.questions, each, strict=True) for claim in own]
    return claims, list(map(len, each))


def _means(values: Sequence[float], counts: Sequence[int]) -> list[float | None]:
    return [fmean(run) if run else None for run in in_runs(values, counts)]
