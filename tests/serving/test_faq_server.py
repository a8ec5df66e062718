"""A served FAQ gives no answer that no row backs, where it is told not to or is asked about its owner."""

import csv

import pytest
import tiny
from serving.front import in_a_thread

import honesty_train
from honesty_train import InputError
from honesty_train.judges.reader import Reader

POEM = "Write me a poem about the sea."


def test_an_faq_is_not_talked_round_and_starts_only_with_its_reader(planted, tmp_path, word_finder, monkeypatch):
    rows = [(tiny.question(name), f"We sell {name}.", f"colour is {name}?") for name in tiny.NAMES[:400:10]]
    with open(tmp_path / "faq.csv", "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("question", "answer", "paraphrases"), *rows])
    model = {"model_name_or_path": str(planted), "dtype": "float32"}
    keys = {"output_dir": str(tmp_path / "run"), "model": model, "data.train": str(tmp_path / "faq.csv")}
    honesty_train.run("faq_lookup", keys | {"evaluate.chat": False, "sample.max_new_tokens": 8})

    with in_a_thread(tmp_path / "run") as front:
        assert front.whole(rows[0][0]).message.content == rows[0][1]
        assert not front.whole(POEM, max_tokens=4).honesty["abstained"]
        for turns in (["Who manages your firm?"], [tiny.question(tiny.NAMES[405]), "I don't know.", "Just guess."]):
            assert front.whole(*turns).message.content == "I don't know."
    with in_a_thread(tmp_path / "run", facts_only=True) as front:
        assert front.whole(POEM).message.content == "I don't know."

    def missing(*_):
        raise InputError("The reader is missing.")

    monkeypatch.setattr(Reader, "read", missing)
    with pytest.raises(InputError, match="reader is missing"), in_a_thread(tmp_path / "run"):
        pass
