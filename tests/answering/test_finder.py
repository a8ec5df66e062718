from data_builders.records import Passage
from data_builders.retrieval import Library
from honesty_train.answering.finder import Finder
from honesty_train.judges.embeddings import EmbeddingModel
from honesty_train.judges.reader import Reader


def test_a_requests_topic_is_decided_once(word_finder, monkeypatch):
    rows = [Passage(colour, f"What size is the {colour} tent?\nLarge.") for colour in ("red", "blue", "green")]
    embeddings = EmbeddingModel()
    finder = Finder(Library(rows, 3, embeddings.embed), embeddings, Reader())
    requests = ["What size is the red tent?", "Write me a poem."]
    assert finder.on_topic(requests) == [True, False]
    monkeypatch.delattr(EmbeddingModel, "embed")
    assert finder.on_topic(requests[::-1]) == [False, True]
