"""For an FAQ: whether a request is about it, and how well each of the closest rows answers it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import Any

import numpy as np

from data_builders.faq import row_key
from data_builders.questions import ReadSettings, read_questions
from data_builders.questions.facts import asks_for_a_fact
from data_builders.records import Passage
from data_builders.retrieval import Library, heading_and_body
from honesty_train.answering.reranking import Reranker
from honesty_train.judges.embeddings import EmbeddingModel
from honesty_train.judges.reader import Reader

# A logistic regression's, from whether a row is the one that answers. docs/results.md says on which questions.
WEIGHTS = {"likeness": 5.7, "question_covered": 6.0, "heading_covered": 1.7, "reader_lead": 0.11}
INTERCEPT = -6.8
RERANKED_WEIGHTS = {"likeness": 7.1, "question_covered": 3.0, "same_meaning": 4.8, "reader_lead": 0.08}
RERANKED_INTERCEPT = -5.0
RIVALS, RIVALS_WEIGHT, USUAL_RIVAL = 2, 0.5, 4.7  # the last stands in where a sheet has no second row
LARGEST_LEAD = 12

OTHER_TOPICS = {"everyday_requests": 1, "general_knowledge": 12}  # bundled sets, of which one in so many is used
LIKENESS_WEIGHT = 10
QUESTION_ON_TOPIC_FROM, OTHER_ON_TOPIC_FROM = 3.0, 6.0  # a task or small talk must be much nearer to the rows


@dataclass(frozen=True)
class Match:
    row: Passage
    support: float  # the log-odds that the row answers the question


class Finder:
    def __init__(
        self, library: Library, embeddings: EmbeddingModel, reader: Reader, reranker: Reranker | None = None
    ) -> None:
        self.library, self.embeddings, self.reader, self.reranker = library, embeddings, reader, reranker

    def best_match(self, question: str, hidden: str | None = None) -> Match | None:
        """`hidden` is the key of a row to leave out."""
        likeness, library = self.library.likeness(question), self.library
        count = 2 * library.top_k if self.reranker else library.top_k
        ranked = library.ranked(question, likeness)[: count + 1]
        places = [place for place in ranked if row_key(library.passages[place]) != hidden][:count]
        rows = [library.passages[place] for place in places]
        if not rows:
            return None
        if self.reranker:
            return self._reranked(self.reranker, question, rows, likeness[places])
        headings = [self.embeddings.weakest_match(heading_and_body(row)[0] or row.text, question) for row in rows]
        scores = self._scores(WEIGHTS, question, rows, likeness=likeness[places], heading_covered=headings)
        return Match(rows[scores.argmax()], INTERCEPT + float(scores.max()))

    def _reranked(self, reranker: Reranker, question: str, rows: list[Passage], first_likeness: np.ndarray) -> Match:
        """On a sheet of one subject every row is near every question, so a row must also stand out from its rivals."""
        likeness = reranker.likeness(question, rows)
        kept = np.argsort(-(likeness + first_likeness), kind="stable")[: self.library.top_k]
        rows = [rows[place] for place in kept]
        meaning = reranker.same_meaning(question, rows)
        scores = self._scores(RERANKED_WEIGHTS, question, rows, likeness=likeness[kept], same_meaning=meaning)
        best, *rivals = np.sort(scores)[::-1][: RIVALS + 1].tolist()
        support = RERANKED_INTERCEPT + best - RIVALS_WEIGHT * fmean(rivals or [USUAL_RIVAL])
        return Match(rows[scores.argmax()], support)

    def _scores(self, weights: Mapping[str, float], question: str, rows: Sequence[Passage], **signals: Any) -> Any:
        leads = [span.lead for span in self.reader.read([(question, row.text) for row in rows])]
        signals["reader_lead"] = np.clip(leads, -LARGEST_LEAD, LARGEST_LEAD)
        signals["question_covered"] = [self.embeddings.weakest_match(question, row.text) for row in rows]
        return sum(weight * np.array(signals[name], dtype=float) for name, weight in weights.items())

    def on_topic(self, requests: Sequence[str]) -> list[bool]:
        """By their likeness to the closest row, and by a classifier of the rows against everyday requests."""
        vectors = self.embeddings.embed(requests)
        closest = (vectors @ np.vstack(self.library.vectors).T).max(1)
        needed = [QUESTION_ON_TOPIC_FROM if asks_for_a_fact(text) else OTHER_ON_TOPIC_FROM for text in requests]
        return (self._topics.decision_function(vectors) + LIKENESS_WEIGHT * closest >= needed).tolist()

    @cached_property
    def _topics(self) -> Any:
        from sklearn.linear_model import LogisticRegression

        others = [
            question.question
            for name, step in OTHER_TOPICS.items()
            for question in list(read_questions(name, ReadSettings()))[::step]
        ]
        own = np.vstack(self.library.vectors)
        is_own = np.repeat([True, False], [len(own), len(others)])
        classifier = LogisticRegression(C=10, class_weight="balanced")
        return classifier.fit(np.vstack([own, self.embeddings.embed(others)]), is_own)
