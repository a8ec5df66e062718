"""Estimators and rewards that check a reply one claim at a time, with no reference answers."""

import functools
import json
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import Annotated, Any, cast

from pydantic import Field

from data_builders.grading import cluster_replies, is_refusal
from data_builders.grading.claims import SHORT_ANSWER
from data_builders.grading.replies import without_confidence
from data_builders.grading.statements import split_claims
from data_builders.grading.text import words
from data_builders.plugins import needs
from data_builders.questions.identity import FILLER
from data_builders.records import Entailer, Question, Reply
from honesty_train.confidence.consensus import entropies, written_lines
from honesty_train.confidence.evidence import Entailments, Evidence, Raw, in_context, in_runs
from honesty_train.confidence.self_report import p_true
from honesty_train.judges.entailment import DEFAULT_MODEL, entailer_models, make_entailer

Count = Annotated[int, Field(ge=1, le=64)]

ASKING = "Topic: {}\nWrite a short question whose answer is: {}"
ASKING_EXAMPLES = (
    ("Tell me about the Halden Works.", "It was founded by Ada Brandt.", "Who founded the Halden Works?"),
    ("In which year did line 12 open?", "1987", "When was line 12 opened?"),
    ("Who was Jon Oster?", "He worked as a surveyor.", "What was Jon Oster's job?"),
)


@needs(samples=True, models=lambda options: entailer_models(options["model"], options["judge"]))
def selfcheck(evidence: Evidence, *, model: str = DEFAULT_MODEL, judge: dict[str, Any] | None = None) -> list[Raw]:
    """Minus SelfCheckGPT's score (Manakul et al., 2023), averaged over the reply's statements.

    The question stands before each text, since a short answer says nothing alone. A `judge` that finds neither
    support nor contradiction counts a half, as a refusal does. The samples are the run's.
    """
    claims, pairs = _statements(evidence), []
    for question, own, replies in zip(evidence.questions, claims, evidence.answering, strict=True):
        for claim in own:
            for reply in replies:
                pair = in_context(question, claim), in_context(question, reply.text)
                pairs.append(pair[::-1] if judge else pair)  # their entailment model reads the statement first
    entailer = _judge(json.dumps(judge)) if judge else Entailments(evidence, model)
    doubts = iter(map(contradiction_share, entailer.entailment(pairs)))
    raws: list[Raw] = []
    for own, replies, samples in zip(claims, evidence.answering, evidence.samples, strict=True):
        total = sum(reply.count for reply in samples.replies)
        leanings = [sum(reply.count * (next(doubts) - 0.5) for reply in replies) / total for _ in own]
        raws.append(-0.5 - fmean(leanings) if own else None)
    return raws


def contradiction_share(scores: tuple[float, float]) -> float:
    entails, contradicts = scores
    return contradicts / (entails + contradicts) if entails + contradicts else 0.5


@needs(models=lambda options: [options["model"]])
def claim_entropy(evidence: Evidence, *, model: str = DEFAULT_MODEL, questions: Count = 2, n: Count = 3) -> list[Raw]:
    """Minus the long-form semantic entropy (Farquhar et al., 2024), averaged over the reply's statements.

    The model writes `questions` about each statement, where they write six, and answers each `n` times. The statement
    itself is one more answer. Statements are cut by rule, and each question is asked without the text so far.
    """
    claims = [(index, claim) for index, own in enumerate(_statements(evidence)) for claim in own]
    if not claims:
        return [None] * len(evidence.questions)
    examples = [(ASKING.format(topic, claim), asked) for topic, claim, asked in ASKING_EXAMPLES]
    requests = [ASKING.format(evidence.questions[index].question, claim) for index, claim in claims]
    written = written_lines(evidence, examples, requests, questions - 1)
    written = [lines or [evidence.questions[index].question] for (index, _), lines in zip(claims, written, strict=True)]
    asked = [Question(text, text) for lines in written for text in lines]
    stated = [Reply(claim) for (_, claim), lines in zip(claims, written, strict=True) for _ in lines]
    drawn = evidence.drawn(asked, n)
    votes: Sequence[Sequence[Reply]] = [(own, *samples.replies) for own, samples in zip(stated, drawn, strict=True)]
    by_claim = map(fmean, in_runs(entropies(evidence.about(asked, stated), votes, model), list(map(len, written))))
    found: list[list[float]] = [[] for _ in evidence.questions]
    for (index, _), entropy in zip(claims, by_claim, strict=True):
        found[index].append(entropy)
    return [-fmean(values) if values else None for values in found]


def _statements(evidence: Evidence) -> list[list[str]]:
    asked = zip(evidence.questions, map(without_confidence, evidence.answers), strict=True)
    return [[answer] if question.choices and answer else split_claims(answer) for question, answer in asked]


@functools.lru_cache(maxsize=1)
def _judge(options: str) -> Entailer:
    """So that its model and its verdicts outlast a batch."""
    return make_entailer(None, json.loads(options), None)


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
