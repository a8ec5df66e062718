"""For an FAQ: a closer look at the nearest rows, by two larger models."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from data_builders.grading.statements import sentences
from data_builders.records import Passage
from data_builders.retrieval import heading_and_body
from honesty_train.judges.embeddings import EmbeddingModel, SimilarityModel

# The finder's weights are fitted to these two, so a recipe cannot name others.
RERANKING_MODELS = ("sentence-transformers/all-mpnet-base-v2", "cross-encoder/stsb-roberta-base")
REMEMBERED = 4096  # texts
MOST_SENTENCES = 12


class Reranker:
    """A row is embedded when it first comes near a question, so a long sheet is ready at once."""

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
