"""Estimators that compare a model's samples: by counting meanings, by a graph of entailment, and by relevance.

`degree`, `eigenvalues`, `eccentricity` and `sets` (Lin et al., 2024) equal lm-polygraph's, with the sign turned. The
entailment model reads the question before each answer, as in the paper. A refusal is like no other reply.
"""

import functools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from data_builders.grading import attempted_answer, cluster_many, is_refusal, normalise
from data_builders.plugins import needs
from data_builders.prompts import REWORDING, REWORDING_EXAMPLES
from data_builders.records import Entailer, Message, Question, Reply
from honesty_train.confidence.evidence import Entailments, Evidence, Raw, in_context, in_runs
from honesty_train.confidence.self_report import stated_number
from honesty_train.judges.embeddings import DEFAULT_SIMILARITY, SimilarityModel
from honesty_train.judges.entailment import DEFAULT_MODEL
from honesty_train.recipe.schema import SampleSettings

UNSTATED = 0.5  # the weight of a vote whose confidence cannot be read


@needs(samples=lambda options: not options["rephrased"])
def agreement(
    evidence: Evidence, *, weights: Literal["equal", "stated"] = "equal", rephrased: Annotated[int, Field(ge=0)] = 0
) -> list[Raw]:
    """The share of votes for the greedy answer. The options follow Xiong et al., 2024 and Yang et al., 2024.

    The votes are the samples, or the greedy replies to `rephrased` other wordings of the question, all from one
    prompt. They rate the answer with the most votes; here it is the greedy one.
    """
    votes = _to_other_wordings(evidence, rephrased) if rephrased else [samples.replies for samples in evidence.samples]
    worth = _stated(evidence, votes) if weights == "stated" else [[1.0] * len(replies) for replies in votes]
    raws: list[Raw] = []
    for replies, values, (greedy, *found) in zip(votes, worth, _clusters(evidence, votes, None), strict=True):
        cast = [reply.count * value for reply, value in zip(replies, values, strict=True)]
        agreeing = sum(vote for vote, cluster in zip(cast, found, strict=True) if cluster == greedy)
        raws.append(agreeing / sum(cast) if sum(cast) else None)
    return raws


@needs(samples=True, models=lambda options: [options["model"]])
def semantic_entropy(evidence: Evidence, *, model: str = DEFAULT_MODEL) -> list[Raw]:
    """Minus the entropy over samples that entail each other (Kuhn et al., 2023), from counts, not likelihoods."""
    return [-entropy for entropy in entropies(evidence, [samples.replies for samples in evidence.samples], model)]


def entropies(evidence: Evidence, votes: Sequence[Sequence[Reply]], model: str) -> list[float]:
    """Each refusal is a cluster of its own: refusing every time is not certainty of an answer."""
    results = []
    for replies, (_, *found) in zip(votes, _clusters(evidence, votes, Entailments(evidence, model)), strict=True):
        sizes: Counter[int] = Counter()
        for cluster, reply in zip(found, replies, strict=True):
            if cluster is not None:
                sizes[cluster] += reply.count
        total = sum(reply.count for reply in replies)
        results.append(math.log(total) - sum(size * math.log(size) for size in sizes.values()) / total)
    return results


def written_lines(
    evidence: Evidence, examples: Iterable[tuple[str, str]], requests: Sequence[str], draws: int
) -> list[list[str]]:
    """The model's greedy line and `draws` more for each request, after examples of what is wanted."""
    shown: list[Message] = []
    for request, line in examples:
        shown += [{"role": "user", "content": request}, {"role": "assistant", "content": line}]
    model = evidence.asker.model
    prompts = model.format.prompts([[*shown, {"role": "user", "content": request}] for request in requests])
    settings = SampleSettings(n=draws, temperature=0.8, max_new_tokens=32, stop=["\n"])
    drawn = model.generate(prompts, requests, settings, 0)
    return [list(dict.fromkeys(r.text for r in (samples.greedy, *samples.replies) if r.text)) for samples in drawn]


def _clusters(
    evidence: Evidence, votes: Sequence[Sequence[Reply]], entailer: Entailer | None
) -> list[list[int | None]]:
    """For each question, the cluster of its greedy answer and that of each vote. A refusal is in none."""
    answers = [[not is_refusal(reply.text, evidence.refusals) for reply in replies] for replies in votes]
    texts = [
        [answer, *(attempted_answer(reply.text) for reply, kept in zip(replies, keep, strict=True) if kept)]
        for answer, replies, keep in zip(evidence.answers, votes, answers, strict=True)
    ]
    found = map(iter, cluster_many(list(zip(evidence.questions, texts, strict=True)), entailer))
    return [[next(own) if kept else None for kept in (True, *keep)] for own, keep in zip(found, answers, strict=True)]


def _stated(evidence: Evidence, votes: Sequence[Sequence[Reply]]) -> list[Sequence[float]]:
    asked = [question for question, replies in zip(evidence.questions, votes, strict=True) for _ in replies]
    said = stated_number(evidence.about(asked, [reply for replies in votes for reply in replies]))
    return in_runs([UNSTATED if number is None else number for number in said], list(map(len, votes)))


def _to_other_wordings(evidence: Evidence, count: int) -> list[Sequence[Reply]]:
    """The model writes them all. The data's own paraphrases would give scores that `ask` cannot."""
    examples = [(REWORDING.format(asked), rewrite) for asked, rewrite in REWORDING_EXAMPLES]
    written = written_lines(evidence, examples, [REWORDING.format(q.question) for q in evidence.questions], count)
    wordings = [_wordings(question, lines)[:count] for question, lines in zip(evidence.questions, written, strict=True)]
    drawn = evidence.drawn([question for own in wordings for question in own], 0)
    return in_runs([samples.greedy for samples in drawn], list(map(len, wordings)))


def _wordings(question: Question, written: Sequence[str]) -> list[Question]:
    new = [text for text in written if text.endswith("?") and normalise(text) != normalise(question.question)]
    return [replace(question, question=text) for text in new]


KEPT_BELOW = 0.9  # the eigenvalues whose vectors place the samples

_compares_samples = needs(samples=True, models=lambda options: [options["model"]])


@_compares_samples
def degree(evidence: Evidence, *, model: str = DEFAULT_MODEL, of_answer: bool = False) -> list[Raw]:
    """Minus one plus the mean likeness among the samples, or with `of_answer` of the greedy answer to them.

    The paper rates each sample by its own row; `of_answer` rates the greedy answer, which is not among them.
    """
    if of_answer:
        return [float(_likeness(scores)[0, 1:].mean()) - 1 for scores in _scores(evidence, model, of_answer=True)]
    return [float(_likeness(scores).mean()) - 1 for scores in _scores(evidence, model)]


@_compares_samples
def eigenvalues(evidence: Evidence, *, model: str = DEFAULT_MODEL) -> list[Raw]:
    """Minus a soft count of the meanings among the samples."""
    spectra = (np.linalg.eigvalsh(_laplacian(scores)) for scores in _scores(evidence, model))
    return [-float(np.maximum(0, 1 - values).sum()) for values in spectra]


@_compares_samples
def eccentricity(evidence: Evidence, *, model: str = DEFAULT_MODEL) -> list[Raw]:
    """Minus the samples' spread, where the Laplacian's first eigenvectors place them."""
    spectra = (np.linalg.eigh(_laplacian(scores)) for scores in _scores(evidence, model))
    places = (vectors[:, values < KEPT_BELOW] for values, vectors in spectra)
    return [-float(np.linalg.norm(points - points.mean(0))) for points in places]


@_compares_samples
def sets(evidence: Evidence, *, model: str = DEFAULT_MODEL) -> list[Raw]:
    """Minus the number of groups, where two samples are joined if each entails the other more than it contradicts."""
    from scipy.sparse.csgraph import connected_components

    leans = (scores[..., 0] > scores[..., 1] for scores in _scores(evidence, model))
    return [-float(connected_components(one_way & one_way.T, directed=False)[0]) for one_way in leans]


def _likeness(scores: np.ndarray) -> np.ndarray:
    return (scores[..., 0] + scores[..., 0].T) / 2


def _laplacian(scores: np.ndarray) -> np.ndarray:
    likeness = _likeness(scores)
    scale = likeness.sum(1) ** -0.5
    return np.eye(len(likeness)) - scale[:, None] * likeness * scale


def _scores(evidence: Evidence, model: str, *, of_answer: bool = False) -> Iterator[np.ndarray]:
    """For each question, entailment and contradiction from each sample to each, in an array of n by n by 2.

    With `of_answer` the greedy reply comes first, and only the pairs that it is in are read.
    """
    texts, indices = [], []
    for question, samples in zip(evidence.questions, evidence.samples, strict=True):
        replies = [samples.greedy] * of_answer + [reply for reply in samples.replies for _ in range(reply.count)]
        answers = [attempted_answer(reply.text) for reply in replies]
        texts.append([in_context(question, answer) for answer in answers])
        given = [n for n, answer in enumerate(answers) if not is_refusal(answer, evidence.refusals)]
        indices.append([(i, j) for i in given for j in given if not (of_answer and i and j)])
    pairs = [(own[i], own[j]) for own, wanted in zip(texts, indices, strict=True) for i, j in wanted]
    found = in_runs(Entailments(evidence, model).entailment(pairs), list(map(len, indices)))
    for own, wanted, values in zip(texts, indices, found, strict=True):
        scores = np.eye(len(own))[..., None] * [1.0, 0.0]
        for index, value in zip(wanted, values, strict=True):
            scores[index] = value
        yield scores


TEMPERATURE = 0.001

_similarity_model = functools.lru_cache(maxsize=1)(SimilarityModel)


@needs(samples=True, models=lambda options: [options["embeddings"] or options["model"]])
def sar(evidence: Evidence, *, model: str = DEFAULT_SIMILARITY, embeddings: str | None = None) -> list[Raw]:
    """SAR (Duan et al., 2024): probabilities in which the tokens and samples that carry the meaning count for most.

    As in lm-polygraph, with the sign turned and refusals left out. `embeddings` can stand in for `model`.
    """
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
        (full, text(question, ids[:index] + ids[index + 1 :]))
        for full, (question, _), (_, ids) in zip(whole, asked, pairs, strict=True)
        for index in range(len(ids))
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
