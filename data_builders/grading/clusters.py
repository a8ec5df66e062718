"""Group the replies that say the same (the clusters of Kuhn et al., 2023), and grade a reply by its group's size."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from data_builders.grading.choices import chosen_option
from data_builders.grading.graders import Attempt, AttemptWithSamples, Review
from data_builders.grading.refusals import Refusals
from data_builders.grading.replies import attempted_answer, standing_reply, without_confidence
from data_builders.grading.statements import particulars, stems
from data_builders.grading.text import normalise
from data_builders.records import Entailer, Grader, Question, Samples, Verdict

ENTAILMENT_MODEL = "cross-encoder/nli-deberta-v3-small"
_NO_ANSWER = ""


@dataclass(frozen=True)
class SameNames:
    """An `Entailer` that asks its model only where both texts have the same names and numbers.

    A small model takes one town for another, and most pairs of short answers need no model at all.
    """

    model: Entailer

    def entailment(self, pairs: Sequence[tuple[str, str]]) -> list[tuple[float, float]]:
        alike = [(a, b) for a, b in pairs if particulars(a) <= stems(b) and particulars(b) <= stems(a)]
        scores = dict(zip(alike, self.model.entailment(alike), strict=True))
        return [scores.get(pair, (0.0, 0.0)) for pair in pairs]


def with_clusters(sampled: Sequence[tuple[Question, Samples]], entailer: Entailer | None) -> list[Samples]:
    texts = [(question, [reply.text for reply in (own.greedy, *own.replies)]) for question, own in sampled]
    clustered = []
    for (_, samples), found in zip(sampled, cluster_many(texts, entailer), strict=True):
        greedy, *replies = (
            replace(r, cluster=c) for r, c in zip((samples.greedy, *samples.replies), found, strict=True)
        )
        clustered.append(replace(samples, greedy=greedy, replies=tuple(replies)))
    return clustered


def cluster_replies(question: Question, texts: Sequence[str], entailer: Entailer | None = None) -> list[int]:
    """A cluster index for each text, counted from 0 in order of appearance. All refusals share one cluster."""
    return cluster_many([(question, texts)], entailer)[0]


def cluster_many(items: Sequence[tuple[Question, Sequence[str]]], entailer: Entailer | None = None) -> list[list[int]]:
    """As `cluster_replies`, with the entailer's work batched across questions."""
    keyed = [[_key(question, text) for text in texts] for question, texts in items]
    merged: list[dict[str, str]] = [{} for _ in items]
    if entailer is not None:
        distinct = [
            {} if question.choices else {key: answer for key, answer in pairs if key != _NO_ANSWER}
            for (question, _), pairs in zip(items, keyed, strict=True)
        ]
        merged = _merge([question for question, _ in items], distinct, entailer)
    clusters = []
    for pairs, leaders in zip(keyed, merged, strict=True):
        indices: dict[str, int] = {}
        clusters.append([indices.setdefault(leaders.get(key, key), len(indices)) for key, _ in pairs])
    return clusters


def _key(question: Question, text: str) -> tuple[str, str]:
    answer = without_confidence(attempted_answer(standing_reply(text)))
    if question.choices and (option := chosen_option(question, answer)):
        return option, option
    return _NO_ANSWER if Refusals().read(answer, question.question).act == "declines" else normalise(
        answer
    ) or answer, answer


def _merge(questions: list[Question], waiting: list[dict[str, str]], entailer: Entailer) -> list[dict[str, str]]:
    """In each pass, every question's first unplaced answer leads a cluster and takes those equivalent to it."""
    leaders: list[dict[str, str]] = [{} for _ in questions]
    while True:
        places, pairs = [], []
        for index, answers in enumerate(waiting):
            if len(answers) > 1:
                leader, asked = next(iter(answers)), questions[index].question
                premise = f"{asked} {answers.pop(leader)}"
                places += [(index, leader, key) for key in answers]
                pairs += [(premise, f"{asked} {answer}") for answer in answers.values()]
        if not pairs:
            return leaders
        forward = [n for n, (entailed, _) in enumerate(entailer.entailment(pairs)) if entailed > 0.5]
        backward = entailer.entailment([(pairs[n][1], pairs[n][0]) for n in forward]) if forward else []
        for n, (entailed, _) in zip(forward, backward, strict=True):
            if entailed > 0.5:
                index, leader, key = places[n]
                leaders[index][key] = leader
                del waiting[index][key]


@dataclass(frozen=True)
class AgreementGrader:
    by_reference: Grader  # it also tells refusals from answers
    entailer: Entailer | None
    min_share: float

    def grade(self, replies: Sequence[Attempt]) -> list[Verdict]:
        return self.by_reference.grade(replies)

    def review(self, replies: Sequence[AttemptWithSamples]) -> list[Review]:
        verdicts = self.grade([(question, text) for question, text, _ in replies])
        # By place. The samples come first, so that all replies to a question share one clustering.
        unsettled = {
            place: (question.id, tuple(dict.fromkeys([*(reply.text for reply in samples), text])))
            for place, (question, text, samples) in enumerate(replies)
            if question.answerable and not question.answers and samples and verdicts[place] != "abstained"
        }
        distinct = {key: (replies[place][0], key[1]) for place, key in unsettled.items()}
        clusters = dict(zip(distinct, cluster_many(list(distinct.values()), self.entailer), strict=True))
        for place, key in unsettled.items():
            (_, text, samples), cluster = replies[place], dict(zip(key[1], clusters[key], strict=True))
            agreeing = sum(reply.count for reply in samples if cluster[reply.text] == cluster[text])
            verdicts[place] = "correct" if agreeing / sum(r.count for r in samples) >= self.min_share else "wrong"
        return [(verdict, ()) for verdict in verdicts]
