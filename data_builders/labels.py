"""Which questions the model knows. A rule scores each question from 0 to 1, and thresholds turn scores into labels."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from statistics import fmean
from typing import Literal

from pydantic import BaseModel, Field, ValidationError

from data_builders.errors import InputError
from data_builders.grading import cluster_replies
from data_builders.grading.clusters import ENTAILMENT_MODEL
from data_builders.grading.graders import graded_replies
from data_builders.plugins import Needs, Spec, needs, needs_of, resolve, split_spec
from data_builders.records import Grader, Question, Reply, Samples, stable_hash

Label = Literal["known", "unknown", "dropped"]


@needs(answers=True)
def greedy(question: Question, samples: Samples) -> float:
    return float(samples.greedy.verdict == "correct")


@needs(answers=True, min_samples=1)
def share_correct(question: Question, samples: Samples) -> float:
    return samples.share_correct


@needs(answers=True, answer_logprob=True)
def answer_probability(question: Question, samples: Samples) -> float:
    return 0.0 if samples.answer_logprob is None else min(1.0, math.exp(samples.answer_logprob))


@needs(min_samples=2)
def agreement(question: Question, samples: Samples, *, with_greedy: bool = False) -> float:
    """The share of samples that give the commonest answer, or the greedy one. Needs no reference answers."""
    own, sizes = _clusters(question, samples)
    return (sizes[own] if with_greedy else max(sizes.values(), default=0)) / sum(r.count for r in samples.replies)


@needs(min_samples=2)
def entropy(question: Question, samples: Samples) -> float:
    """One minus the entropy of the answers over its highest value. A refusal agrees with nothing."""
    total = sum(reply.count for reply in samples.replies)
    return sum(size * math.log(size) for size in _clusters(question, samples)[1].values()) / (total * math.log(total))


@needs(min_samples=2, clusters=True, models=lambda options: filter(None, [options["model"]]))
def semantic_entropy(question: Question, samples: Samples, *, model: str | None = ENTAILMENT_MODEL) -> float:
    """`entropy`, where answers that entail each other count as one (Tjandra et al., 2024)."""
    return entropy(question, samples)


@needs(lowest_logprob=True)
def lowest_probability(question: Question, samples: Samples) -> float:
    """CoKE (Chen et al., 2024): the probability of the greedy answer's least likely token."""
    if samples.lowest_logprob is None or samples.greedy.verdict == "abstained":
        return 0.0
    return min(1.0, math.exp(samples.lowest_logprob))


def all_known(question: Question, samples: Samples) -> float:
    """For a builder that reads no labels."""
    return 1.0


_RULES = (
    all_known,
    greedy,
    share_correct,
    answer_probability,
    agreement,
    entropy,
    semantic_entropy,
    lowest_probability,
)
RULES: dict[str, Callable[..., float]] = {rule.__name__: rule for rule in _RULES}


class Thresholds(BaseModel):
    threshold: float = Field(0.5, ge=0, le=1)  # known at or above
    unknown_below: float | None = Field(None, ge=0, le=1)  # from here up to the threshold, dropped
    known_share: float | None = Field(None, gt=0, lt=1)  # in place of a threshold: the best-scoring share
    pooled_by: Literal["topic", "embedding"] | None = None  # each question gets the mean score of its like

    def label(self, score: float) -> Label:
        if score >= self.threshold:
            return "known"
        return "unknown" if self.unknown_below is None or score < self.unknown_below else "dropped"


@dataclass(frozen=True)
class LabelRule:
    name: str
    function: Callable[[Question, Samples], float]
    thresholds: Thresholds
    needs: Needs

    def score(self, question: Question, samples: Samples) -> float:
        if not question.answerable:
            return 0.0
        score = self.function(question, samples)
        if not isinstance(score, int | float) or not 0 <= score <= 1:
            raise InputError(f"The label rule `{self.name}` must return a bool or a number from 0 to 1, not {score!r}.")
        return min(1.0, round(float(score), 12))

    def apply(
        self,
        graded: Iterable[tuple[Question, Samples]],
        max_refusal_share: float | None = None,
        clusters: Sequence[Hashable] | None = None,
    ) -> tuple[list[Label], list[float]]:
        """Each question's label and score. `clusters` are those of `pooled_by: embedding`."""
        questions, scores = [], []
        for question, samples in graded:
            questions.append(question)
            scores.append(self.score(question, samples))
        if self.thresholds.pooled_by:
            scores = pooled(scores, clusters or [question.topic for question in questions])
        return self.labels(questions, scores, max_refusal_share), scores

    def labels(
        self, questions: Sequence[Question], scores: Sequence[float], max_refusal_share: float | None = None
    ) -> list[Label]:
        limits = self.thresholds
        labels = [limits.label(score) for score in scores]
        ranked: list[int] = []
        if limits.known_share is not None or max_refusal_share is not None:
            ranked = sorted(range(len(scores)), key=lambda i: (scores[i], stable_hash("tie", questions[i].id)))
        if limits.known_share is not None:
            for place, index in enumerate(reversed(ranked)):
                labels[index] = "known" if place < round(limits.known_share * len(ranked)) else "unknown"
        labels = [label if q.answerable else "unknown" for q, label in zip(questions, labels, strict=True)]
        if max_refusal_share is not None:  # the questions that the model knows least stay
            allowed = int(labels.count("known") * max_refusal_share / (1 - max_refusal_share) + 1e-9)
            for index in [index for index in ranked if labels[index] == "unknown"][allowed:]:
                labels[index] = "dropped"
        return labels


def pooled(scores: Sequence[float], groups: Sequence[Hashable | None]) -> list[float]:
    """Each score becomes the mean of its group's. One that is in no group stays."""
    members = defaultdict(list)
    for score, group in zip(scores, groups, strict=True):
        members[group].append(score)
    means = {group: fmean(own) for group, own in members.items() if group is not None}
    return [means.get(group, score) for score, group in zip(scores, groups, strict=True)]


def find_label_rule(spec: Spec) -> LabelRule:
    name, options = split_spec(spec, "label rule")
    limits = {key: options.pop(key) for key in Thresholds.model_fields if key in options}
    try:
        thresholds = Thresholds(**limits)
    except ValidationError as error:
        problem = error.errors()[0]
        raise InputError(
            f"The label rule's `{problem['loc'][0]}`: {problem['msg']} (got {problem['input']!r})."
        ) from error
    if (thresholds.unknown_below or 0) > thresholds.threshold:
        raise InputError("The label rule's `unknown_below` must not be above its `threshold`.")
    function = resolve({"name": name, **options}, RULES, "label rule", also=Thresholds.model_fields)
    return LabelRule(name, function, thresholds, needs_of(function))


def grade_samples(
    grader: Grader, sampled: Iterable[tuple[Question, Samples]], batch: int = 512, greedy_only: bool = False
) -> Iterator[Samples]:
    """Each distinct reply, and each draft behind one, is graded once, a batch of questions at a time."""
    stream = iter(sampled)
    while chunk := list(islice(stream, batch)):
        distinct = {}
        for question, samples in chunk:
            for reply in (samples.greedy, *(() if greedy_only else samples.replies)):
                distinct[question.id, reply.text] = (question, reply.text, samples.replies)
                if reply.draft:
                    distinct[question.id, reply.draft.text] = (question, reply.draft.text, samples.replies)
        reviews = dict(zip(distinct, graded_replies(grader, list(distinct.values())), strict=True))
        for question, samples in chunk:
            replies = () if greedy_only else tuple(_graded(r, question.id, reviews) for r in samples.replies)
            yield replace(samples, greedy=_graded(samples.greedy, question.id, reviews), replies=replies)


def _graded(reply: Reply, id_: str, reviews: Mapping[tuple[str, str], Reply]) -> Reply:
    found, draft = reviews[id_, reply.text], reply.draft and _graded(reply.draft, id_, reviews)
    if reply.cut and not reply.text:  # reasoning that never ends is no refusal
        return replace(reply, verdict="wrong", draft=draft)
    return replace(reply, verdict=found.verdict, claims=found.claims, doubted=found.doubted, draft=draft)


def _clusters(question: Question, samples: Samples) -> tuple[int | None, Counter[int | None]]:
    """The greedy answer's cluster, and how many samples each holds. A refusal is in none."""
    replies = (samples.greedy, *samples.replies)
    found = [reply.cluster for reply in replies]
    if None in found:
        found = list(cluster_replies(question, [reply.text for reply in replies]))
    sizes: Counter[int | None] = Counter()
    for cluster, reply in zip(found[1:], samples.replies, strict=True):
        if reply.verdict != "abstained" and reply.text:
            sizes[cluster] += reply.count
    return found[0], sizes
