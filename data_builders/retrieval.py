"""The user's passages, and search over them."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any

from data_builders.documents import is_documents, read_documents
from data_builders.errors import InputError
from data_builders.grading.text import fold
from data_builders.questions import ReadSettings, read_rows
from data_builders.records import Passage, stable_hash
from data_builders.tables.cells import as_text, plain, with_plain_spaces

TEXT_COLUMNS = ("passage", "passages", "context", "text", "content")
NAME_COLUMNS = ("id", "title", "url", "source")
BM25_WEIGHT = 0.1  # of the best passage's score, beside cosines

Embed = Callable[[Sequence[str]], Any]  # gives an array with a vector of length one for each text


def read_passages(source: str, settings: ReadSettings) -> list[Passage]:
    """A passage is cited by the first naming column that it has, or else by its number."""
    if not settings.passage and is_documents(source):
        return read_documents(source, settings.encoding)
    wanted = (plain(settings.passage),) if settings.passage else TEXT_COLUMNS
    passages: list[Passage] = []
    for place, cells in read_rows(source, settings, columns=(*wanted, *NAME_COLUMNS)):
        row = {plain(name): value for name, value in cells.items()}
        present = [name for name in wanted if name in row]
        if not present:
            raise InputError(
                f"{place}: no passage column among {', '.join(cells)}. Call it `passage`, or name it as in "
                "`retrieval.passages: {path: FILE, passage: NAME}`."
            )
        text = as_text(row[present[0]], place)
        if text:
            names = (as_text(row.get(name), place) for name in NAME_COLUMNS)
            passages.append(Passage(next(filter(None, names), str(len(passages) + 1)), with_plain_spaces(text)))
    return passages


def without_share(passages: Iterable[Passage], share: float, seed: int) -> list[Passage]:
    """Also without repeats."""
    distinct: dict[str, Passage] = {}
    for passage in passages:
        distinct.setdefault(passage.text, passage)
    return [p for p in distinct.values() if stable_hash(seed, "withheld", p.text) % 10_000 >= 10_000 * share]


def heading_and_body(passage: Passage) -> tuple[str, str]:
    """The first line of several is a heading: an FAQ's question, or a document's section."""
    heading, _, body = passage.text.partition("\n")
    return (heading, body) if body else ("", heading)


class Library:
    """BM25 search. With `embed`, passages are ranked by their meaning, and BM25 settles close cases."""

    def __init__(self, passages: Sequence[Passage], top_k: int, embed: Embed | None = None) -> None:
        self.passages, self.top_k, self.embed = passages, min(top_k, len(passages)), embed
        self._known: dict[str, Any] = {}  # vectors, by their texts

    def with_passages(self, passages: Sequence[Passage], top_k: int) -> "Library":
        """A library of other passages, which embeds only the texts that this one has not."""
        library = Library(passages, top_k, self.embed)
        library._known = self._known
        return library

    def search(self, query: str, top_k: int | None = None) -> list[Passage]:
        """The best first. Without embeddings, a passage that shares no word with the query is never among them."""
        ranked = self.ranked(query, self.likeness(query) if self.embed else None)
        return [self.passages[place] for place in ranked[: top_k or self.top_k]]

    def ranked(self, query: str, likeness: Any) -> Any:
        """The passages' places."""
        import numpy as np

        words = _words([query])[0]
        scores = self._index.get_scores(words) if words else np.zeros(len(self.passages))
        if likeness is not None:
            return np.argsort(-(likeness + BM25_WEIGHT * scores / (scores.max() or 1)), kind="stable")
        matching = np.flatnonzero(scores > 0)
        return matching[np.argsort(-scores[matching], kind="stable")]

    def likeness(self, query: str) -> Any:
        """For each passage, the mean of the query's cosines with its heading and with all of it."""
        assert self.embed is not None
        (vector,), (headings, wholes) = self.embed([query]), self.vectors
        return (headings @ vector + wholes @ vector) / 2

    @cached_property
    def vectors(self) -> tuple[Any, Any]:
        """Of the headings, and of the whole passages."""
        import numpy as np

        assert self.embed is not None
        wholes = [passage.text for passage in self.passages]
        headings = [heading_and_body(passage)[0] or passage.text for passage in self.passages]
        new = [text for text in dict.fromkeys(headings + wholes) if text not in self._known]
        known = self._known | dict(zip(new, self.embed(new) if new else (), strict=True))
        self._known = {text: known[text] for text in headings + wholes}
        return np.array([known[text] for text in headings]), np.array([known[text] for text in wholes])

    @cached_property
    def _index(self) -> Any:
        import bm25s

        index = bm25s.BM25()
        index.index(_words([passage.text for passage in self.passages]), show_progress=False)
        return index


def _words(texts: Sequence[str]) -> list[list[str]]:
    import bm25s

    return bm25s.tokenize(list(map(fold, texts)), token_pattern=r"\w+", return_ids=False, show_progress=False)
