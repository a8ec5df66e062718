"""How alike two texts are in meaning: by their embeddings, or by a cross-encoder that reads both."""

from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from data_builders.errors import InputError
from honesty_train.judges.loading import load_model, on_fastest_device, on_pairs, unsharded

DEFAULT_EMBEDDINGS = "sentence-transformers/all-MiniLM-L6-v2"
SMALLEST_CLUSTER = 3
_FUNCTION_WORDS = frozenset(
    "what which who when where how why is are was were am be do does did can could may must should "  # noqa: SIM905
    "will would have has i my me we our you your it the a an any of to in on at for with and or if there s".split()
)

DEFAULT_SIMILARITY = "cross-encoder/stsb-roberta-large"
MAX_TOKENS = 256


class EmbeddingModel:
    """The model is loaded on first use."""

    def __init__(self, name: str = DEFAULT_EMBEDDINGS) -> None:
        self.name = name
        self._tokens = lru_cache(maxsize=512)(self._embed_tokens)

    @cached_property
    def _model(self) -> Any:
        from sentence_transformers import SentenceTransformer

        from honesty_train.model.hub import pinned_commit

        revision = pinned_commit(self.name)
        try:
            with unsharded():
                options = {"use_safetensors": True, "use_kernels": False}
                model = SentenceTransformer(self.name, revision=revision, model_kwargs=options)
        except (OSError, ValueError) as error:
            raise InputError(
                f"Cannot load the embedding model `{self.name}`. It must be a folder or a Hub id with safetensors "
                f"weights that needs no remote code. {error}"
            ) from error
        return on_fastest_device(model)

    def embed(self, texts: Sequence[str]) -> np.ndarray:
        """A vector of length one for each text."""
        return self._model.encode(list(texts), normalize_embeddings=True, show_progress_bar=False)

    def clusters(self, texts: Sequence[str]) -> list[int | None]:
        """By HDBSCAN, as in APRICOT (Ulmer et al., 2024). None for a text that is like no others."""
        from sklearn.cluster import HDBSCAN

        if len(texts) < SMALLEST_CLUSTER:
            return [None] * len(texts)
        found = HDBSCAN(min_cluster_size=SMALLEST_CLUSTER, copy=True).fit_predict(self.embed(texts))
        return [None if cluster < 0 else cluster for cluster in found.tolist()]

    def weakest_match(self, text: str, other: str) -> float:
        """How well `other` covers the content word of `text` that it covers least, as a cosine."""
        (vectors, is_content), (others, _) = self._tokens(text), self._tokens(other)
        if not len(vectors) or not len(others):
            return 0.0
        return float(((vectors[is_content] if is_content.any() else vectors) @ others.T).max(1).min())

    def _embed_tokens(self, text: str) -> tuple[np.ndarray, np.ndarray]:
        tokenizer, output = self._model.tokenizer, self._model.encode(text, output_value=None, show_progress_bar=False)
        ids, special = output["input_ids"].tolist(), set(tokenizer.all_special_ids)
        places = [place for place, token in enumerate(ids) if token not in special]
        vectors = output["token_embeddings"][places].float().cpu().numpy()
        words = [tokenizer.decode([ids[place]]).strip().lower() for place in places]
        is_content = [any(map(str.isalnum, word)) and word not in _FUNCTION_WORDS for word in words]
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True), np.array(is_content, dtype=bool)


class SimilarityModel:
    """A cross-encoder with one output, or the cosine of an embedding model. It is loaded on first use."""

    def __init__(self, name: str = DEFAULT_SIMILARITY, *, by_embeddings: bool = False) -> None:
        self.name = name
        self._embeddings = EmbeddingModel(name) if by_embeddings else None

    def similarity(self, pairs: Sequence[tuple[str, str]]) -> list[float]:
        return self._cosines(pairs) if self._embeddings else self._read(pairs)

    def _cosines(self, pairs: Sequence[tuple[str, str]]) -> list[float]:
        assert self._embeddings is not None
        texts = list(dict.fromkeys(text for pair in pairs for text in pair))
        vectors = dict(zip(texts, self._embeddings.embed(texts), strict=True))
        return [min(1.0, max(0.0, float(vectors[one] @ vectors[other]))) for one, other in pairs]

    @cached_property
    def _loaded(self) -> tuple[Any, Any]:
        model, tokenizer = load_model(self.name, "AutoModelForSequenceClassification")
        if model.config.num_labels != 1:
            raise InputError(f"`{self.name}` gives {model.config.num_labels} scores for a pair, not one similarity.")
        return model, tokenizer

    def _read(self, pairs: Sequence[tuple[str, str]]) -> list[float]:
        return on_pairs(
            *self._loaded, pairs, MAX_TOKENS, lambda _, __, out: out.logits[:, 0].float().sigmoid().tolist()
        )
