"""For an FAQ: whether a request is about it, and how well each of the closest rows answers it."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from data_builders.faq import row_key
from data_builders.files import read_json
from data_builders.grading.statements import sentences
from data_builders.questions import ReadSettings, read_questions
from data_builders.questions.facts import asks_about_the_firm, asks_for_a_fact
from data_builders.records import Entailer, Passage
from data_builders.retrieval import Library, heading_and_body
from honesty_train.judges.embeddings import EmbeddingModel, SimilarityModel
from honesty_train.judges.reader import Reader

# The finder's weights are fitted to these two, so a recipe cannot name others.
RERANKING_MODELS = ("sentence-transformers/all-mpnet-base-v2", "cross-encoder/stsb-roberta-base")
REMEMBERED = 4096  # texts
MOST_SENTENCES = 12

# Logistic regressions, from whether a row is the one that answers. docs/results.md says on which questions.
FITTED = read_json(Path(__file__).with_name("finder.json"))
RIVALS = 2
LARGEST_LEAD = 12
SUREST_ENTAILMENT = 9  # in log-odds
RULED_OUT = -10.0  # the support of a row that is plainly about something else
RENAMING_GAIN = 0.2  # in `same_meaning`; a rewording of the right row gained 0.14 at most, on a bicycle shop's sheet

# E21, X-200, and a number after a word that makes it a name.
_CODE = re.compile(r"\b[a-z]{1,5}-?\d+[a-z\d]*\b|(?:(?<=error )|(?<=code )|(?<=route )|(?<=model )|(?<=version ))\d+")
_NAME = re.compile(r"(?<=\w )[A-Z][\w-]+")

OTHER_TOPICS = {"everyday_requests": 1, "general_knowledge": 12}  # bundled sets, of which one in so many is used
LIKENESS_WEIGHT = 10
QUESTION_ON_TOPIC_FROM, OTHER_ON_TOPIC_FROM = 2.0, 6.0  # a task or small talk must be much nearer to the rows


class Reranker:
    """A closer look at the nearest rows, by two larger models.

    A row is embedded when it first comes near a question, so a long sheet is ready at once.
    """

    def __init__(self) -> None:
        embeddings, self._similarity = EmbeddingModel(RERANKING_MODELS[0]), SimilarityModel(RERANKING_MODELS[1])
        self._vector = lru_cache(REMEMBERED)(lambda text: embeddings.embed([text])[0])

    def likeness(self, question: str, rows: Sequence[Passage]) -> np.ndarray:
        """For each row, the mean of the question's cosines with its heading and with all of it."""
        asked = self._vector(question)
        parts = [(heading_and_body(row)[0] or row.text, row.text) for row in rows]
        return np.array([np.mean([self._vector(text) @ asked for text in texts]) for texts in parts])

    def same_meaning(self, question: str, rows: Sequence[Passage]) -> list[float]:
        """From 0 to 1, with each row's own question. Where a row has none, with its closest line."""
        return self._similarity.similarity([(question, self._closest_line(question, row)) for row in rows])

    def _closest_line(self, question: str, row: Passage) -> str:
        heading, body = heading_and_body(row)
        if heading.endswith("?"):
            return heading
        lines = [*filter(None, [heading]), *sentences(body)[:MOST_SENTENCES]]
        return max(lines, key=lambda line: self._vector(line) @ self._vector(question), default=row.text)


@dataclass(frozen=True)
class RowMatch:
    row: Passage
    support: float  # the log-odds that the row answers the question


def is_about_another_code(question: str, row: Passage) -> bool:
    """Whether the question names a code that the row lacks, and the row's heading one that the question lacks."""

    def codes(text: str) -> set[str]:
        return {re.sub(r"(?<=[a-z])-?0*(?=\d)", "", code) for code in _CODE.findall(text.casefold())}

    asked = codes(question)
    return bool(asked - codes(row.text)) and bool(codes(heading_and_body(row)[0] or row.text) - asked)


def names_in(heading: str) -> list[str]:
    """Capitals mark none in a heading that is written in title case."""
    names = _NAME.findall(heading)
    return names if len(names) <= len(heading.split()) / 2 else []


def renamed(question: str, row: Passage, rivals: Sequence[Passage]) -> Iterator[tuple[str, Passage]]:
    """For each rival that is about another thing than the row, the question as if it asked about that thing."""

    def is_in(name: str, text: str) -> bool:
        return bool(re.search(rf"\b{name}\b", text, re.IGNORECASE))

    asked = [name for name in names_in(heading_and_body(row)[0]) if is_in(name, question)]
    for rival in rivals:
        own = [name for name in asked if not is_in(name, rival.text)]
        others = [name for name in names_in(heading_and_body(rival)[0]) if not is_in(name, question)]
        if own and others:
            yield re.sub(rf"\b{own[-1]}\b", others[-1], question, flags=re.IGNORECASE), rival


class Finder:
    def __init__(
        self,
        library: Library,
        embeddings: EmbeddingModel,
        reader: Reader,
        reranker: Reranker | None = None,
        entailer: Entailer | None = None,
    ) -> None:
        self.library, self.embeddings, self.reader = library, embeddings, reader
        self.reranker, self.entailer = reranker, entailer
        self._on_topic: dict[str, bool] = {}
        self._topics: Any = None

    def use_library(self, library: Library) -> None:
        self.library, self._on_topic, self._topics = library, {}, None

    def best_match(self, question: str, hidden: str | None = None) -> RowMatch | None:
        """`hidden` is the key of a row to leave out."""
        match = self._closest(question, hidden)
        if match is None:
            return None
        if is_about_another_code(question, match.row):
            return RowMatch(match.row, RULED_OUT)
        heading = heading_and_body(match.row)[0].rpartition(" > ")[2]  # in a document, the section's own
        if not (self.entailer and "?" in heading):
            return match
        # A near miss shares most of its words with the row's question. An entailment model sees the one that differs.
        (chances,) = np.clip(self.entailer.entailment([(question, heading)]), 1e-9, 1 - 1e-9)
        entails, contradicts = np.clip(np.log(chances / (1 - chances)), -SUREST_ENTAILMENT, SUREST_ENTAILMENT).tolist()
        fitted = FITTED["entailment"]
        change = fitted["intercept"] + fitted["entails"] * entails + fitted["contradicts"] * contradicts
        return RowMatch(match.row, fitted["support"] * match.support + change)

    def _closest(self, question: str, hidden: str | None) -> RowMatch | None:
        likeness, library = self.library.likeness(question), self.library
        count = 2 * library.top_k if self.reranker else library.top_k
        ranked = library.ranked(question, likeness)[: count + 1]
        places = [place for place in ranked if row_key(library.passages[place]) != hidden][:count]
        places = [place for place in places if not is_about_another_code(question, library.passages[place])] or places
        rows = [library.passages[place] for place in places]
        if not rows:
            return None
        if self.reranker:
            return self._reranked(self.reranker, question, rows, likeness[places])
        fitted = FITTED["plain"]
        headings = [self.embeddings.weakest_match(heading_and_body(row)[0] or row.text, question) for row in rows]
        scores = self._scores(fitted["weights"], question, rows, likeness=likeness[places], heading_covered=headings)
        return RowMatch(rows[scores.argmax()], fitted["intercept"] + float(scores.max()))

    def _reranked(self, reranker: Reranker, question: str, rows: list[Passage], first_likeness: np.ndarray) -> RowMatch:
        """On a sheet of one subject every row is near every question, so a row must also stand out from its rivals."""
        likeness = reranker.likeness(question, rows)
        kept = np.argsort(-(likeness + first_likeness), kind="stable")[: self.library.top_k]
        near = [rows[place] for place in kept]
        fitted, meaning = FITTED["reranked"], reranker.same_meaning(question, near)
        scores = self._scores(fitted["weights"], question, near, likeness=likeness[kept], same_meaning=meaning)
        best, *rivals = np.sort(scores)[::-1][: RIVALS + 1].tolist()
        rival = fmean(rivals) if rivals else fitted["usual_rival"]  # a sheet may have no second row
        row, support = near[scores.argmax()], fitted["intercept"] + best - fitted["rivals_weight"] * rival

        # Where only one product's weight is given, a question on another's finds the row on that one's price.
        elsewhere = [reranker.same_meaning(text, [other])[0] for text, other in renamed(question, row, rows)]
        gain = max(elsewhere, default=0) - meaning[scores.argmax()]
        return RowMatch(row, RULED_OUT if gain > RENAMING_GAIN else support)

    def _scores(self, weights: Mapping[str, float], question: str, rows: Sequence[Passage], **signals: Any) -> Any:
        leads = [span.lead for span in self.reader.read([(question, row.text) for row in rows])]
        signals["reader_lead"] = np.clip(leads, -LARGEST_LEAD, LARGEST_LEAD)
        signals["question_covered"] = [self.embeddings.weakest_match(question, row.text) for row in rows]
        return sum(weight * np.array(signals[name], dtype=float) for name, weight in weights.items())

    def on_topic(self, requests: Sequence[str]) -> list[bool]:
        """Whether each request is about the FAQ. It is decided once, so a router and a way of answering agree."""
        if len(self._on_topic) > REMEMBERED:
            self._on_topic.clear()
        new = [request for request in dict.fromkeys(requests) if request not in self._on_topic]
        if new:
            self._on_topic.update(zip(new, self._decide_topics(new), strict=True))
        return [self._on_topic[request] for request in requests]

    def _decide_topics(self, requests: Sequence[str]) -> list[bool]:
        """By their likeness to the closest row, by a classifier against everyday requests, and by their wording."""
        vectors = self.embeddings.embed(requests)
        closest = (vectors @ np.vstack(self.library.vectors).T).max(1)
        needed = [QUESTION_ON_TOPIC_FROM if asks_for_a_fact(text) else OTHER_ON_TOPIC_FROM for text in requests]
        if self._topics is None:
            self._topics = self._fit_topics()
        is_near = self._topics.decision_function(vectors) + LIKENESS_WEIGHT * closest >= needed
        return [near or asks_about_the_firm(text) for near, text in zip(is_near.tolist(), requests, strict=True)]

    def _fit_topics(self) -> Any:
        from sklearn.linear_model import LogisticRegression

        own, others = np.vstack(self.library.vectors), self._other_topics
        is_own = np.repeat([True, False], [len(own), len(others)])
        return LogisticRegression(C=10, class_weight="balanced").fit(np.vstack([own, others]), is_own)

    @cached_property
    def _other_topics(self) -> np.ndarray:
        texts = [
            question.question
            for name, step in OTHER_TOPICS.items()
            for question in list(read_questions(name, ReadSettings()))[::step]
        ]
        return self.embeddings.embed(texts)
