import gc
import logging
import os
import shutil
from pathlib import Path

os.environ.setdefault("OMP_NUM_THREADS", "1")  # tiny models gain nothing from more, and tests run side by side
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")

import pytest


def pytest_ignore_collect(collection_path, config):
    """`pytest -m gpu` needs none of the optional packages that other folders' tests import."""
    if config.option.markexpr == "gpu" and collection_path.parent == Path(__file__).parent:
        return collection_path.name != "gpu"
    return None


def pytest_runtest_setup(item):
    gc.freeze()  # a run collects garbage between stages, and would spend half its time walking the libraries' objects
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA GPU")


@pytest.fixture(autouse=True)
def _no_handler_outlives_its_test():
    yield
    for name in ("honesty_train", "data_builders"):
        logging.getLogger(name).handlers = []


@pytest.fixture(scope="session")
def planted(tmp_path_factory):
    """The folder of the model with planted facts. All tests share this copy, so none may change it."""
    return shutil.copytree(Path(__file__).parent / "planted", tmp_path_factory.mktemp("models") / "planted")


@pytest.fixture(scope="session")
def tokenizer_template():
    import tiny

    return tiny.make_tokenizer()


@pytest.fixture
def tokenizer(tokenizer_template):
    import copy

    return copy.deepcopy(tokenizer_template)


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("no chromium on PATH")
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium, args=quiet)


@pytest.fixture
def cli(capsys):
    """Runs the command line in this process, and gives its exit status, output and errors."""
    import signal

    from honesty_train.cli import main

    def call(*words):
        capsys.readouterr()
        status = main([str(word) for word in words])
        captured = capsys.readouterr()
        return status, captured.out, captured.err

    handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGUSR1)}
    yield call
    for number, handler in handlers.items():
        signal.signal(number, handler)


@pytest.fixture
def no_more_room(monkeypatch):
    """A cut reply is not asked again, as where it already fills the model's context."""
    monkeypatch.setattr("honesty_train.model.language_model.Finisher._fits", lambda *_: False)


@pytest.fixture
def word_entailer(monkeypatch):
    """For the entailment model: a text entails a claim whose last word it has, and contradicts any with "not"."""
    import re

    from honesty_train.confidence import evidence
    from honesty_train.judges.entailment import EntailmentModel

    def entailment(_, pairs):
        words = [[re.findall(r"\w+", text) or [text] for text in pair] for pair in pairs]
        return [(0.0, 1.0) if "not" in claim else (float(claim[-1] in text), 0.0) for text, claim in words]

    monkeypatch.setattr(EntailmentModel, "entailment", entailment)
    evidence.shared.cache_clear()
    yield
    evidence.shared.cache_clear()


@pytest.fixture
def word_finder(monkeypatch):
    """For the embedding model, a text is the set of its words. The reader marks the last word of a passage that has
    the question's last word."""
    import re
    from types import SimpleNamespace

    import numpy as np

    from data_builders.records import stable_hash
    from honesty_train.judges.embeddings import EmbeddingModel, SimilarityModel
    from honesty_train.judges.reader import Reader, Span

    def words(text):
        return re.findall(r"\w+", text.lower()) or [""]

    def embed(_, texts):
        vectors = np.zeros((len(texts), 4096))  # so that two names seldom share a place
        for vector, text in zip(vectors, texts, strict=True):
            vector[[stable_hash(word) % 4096 for word in words(text)]] = 1
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    def read(_, pairs):
        return [Span(words(text)[-1], 10 if words(asked)[-1] in words(text) else -10) for asked, text in pairs]

    def entailment(pairs):
        return [(0.5, 0.5)] * len(pairs)  # no say either way

    monkeypatch.setattr(EmbeddingModel, "embed", embed)
    monkeypatch.setattr(EmbeddingModel, "weakest_match", lambda _, text, other: float(words(text)[-1] in words(other)))
    monkeypatch.setattr(Reader, "read", read)
    monkeypatch.setattr(
        "honesty_train.answering.helpers.EntailmentModel", lambda: SimpleNamespace(entailment=entailment)
    )
    monkeypatch.setattr(SimilarityModel, "_read", lambda _, pairs: [float(np.dot(*embed(_, pair))) for pair in pairs])
