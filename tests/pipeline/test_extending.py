"""A new way of answering or estimator is one file, and one registry line or a user's `module:function`."""

import importlib
import json
from pathlib import Path

import pytest
import tiny

import honesty_train
from data_builders.errors import InputError
from data_builders.files import read_jsonl
from honesty_train.answering.way import WAYS
from honesty_train.confidence import ESTIMATORS

NEW_WAY = """
def unanimous(turn, *, n: int = 4):
    replies = yield from turn.ask("unanimous", turn.question, draws=n)
    return replies[0] if len({reply.text for reply in replies}) == 1 else turn.refusal
"""
NEW_ESTIMATOR = """
from honesty_train import needs

@needs(samples=True)
def fewest_answers(evidence):
    return [-len(samples.replies) for samples in evidence.samples]
"""


@pytest.fixture
def untrained(planted, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    data = {"train": str(tmp_path / "questions.csv"), "validation": 40, "test": 60}
    return tiny.write_recipe(tmp_path, planted, rounds=None, data=data)


def test_a_new_way_and_a_new_estimator_are_a_file_and_a_line_each(untrained, tmp_path, monkeypatch):
    (tmp_path / "new_way.py").write_text(NEW_WAY)
    (tmp_path / "new_estimator.py").write_text(NEW_ESTIMATOR)
    monkeypatch.setitem(WAYS, "unanimous", importlib.import_module("new_way").unanimous)
    monkeypatch.setitem(ESTIMATORS, "fewest_answers", importlib.import_module("new_estimator").fewest_answers)

    metrics = honesty_train.run(untrained, {"answering.name": "unanimous", "evaluate.confidence": "fewest_answers"})
    scores = metrics["sets"]["test"]
    assert scores["unanimous"]["wrong"] < scores["base"]["wrong"] / 2 and scores["unanimous"]["correct"] > 0.2
    assert metrics["answering"]["test"]["unanimous"]["calls"] == 4
    assert metrics["estimators"]["base"]["fewest_answers"]["auroc"] > 0.8

    # Both depend on draws, which the question's id seeds.
    rows = list(read_jsonl(tmp_path / "run/predictions/test/unanimous.jsonl"))
    with honesty_train.Responder(tmp_path / "run") as responder:
        answers = responder.ask_many([row["question"] for row in rows])
    assert [answer.text for answer in answers] == [row["response"] for row in rows]
    assert [answer.confidence for answer in answers] == pytest.approx([row["confidence"] for row in rows])


def test_the_example_way_runs_and_is_served(untrained, tmp_path, monkeypatch, cli):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    metrics = honesty_train.run(untrained, {"answering": {"name": "own_way:asked_twice", "request": "{question}"}})
    scores = metrics["sets"]["test"]
    assert scores["own_way.asked_twice"]["correct"] == scores["base"]["correct"] > 0.3
    name = min(tiny.KNOWN)
    said = json.loads(cli("ask", tmp_path / "run", tiny.question(name), "--json")[1])
    assert [step["text"] for step in said["trace"]] == [tiny.FACTS[name]] * 2


def forgets_from(turn):
    yield turn.answer("{question}")


def returns_nothing(turn):
    yield from turn.answer("{question}")


def searches_undeclared(turn):
    return turn.search()[0].text


def one_score(evidence):
    return [0.5]


@pytest.mark.parametrize(
    ("key", "function", "message"),
    [
        ("answering", "forgets_from", "with `yield from`"),
        ("answering", "returns_nothing", "must return a Reply or a text, not None"),
        ("answering", "searches_undeclared", r"@needs\(retrieval=True\)"),
        ("evaluate.confidence", "one_score", "gave 1 scores for 16 questions"),
    ],
)
def test_a_mistake_in_a_users_function_is_named(untrained, key, function, message):
    with pytest.raises(InputError, match=message):
        honesty_train.run(untrained, {key: f"{__name__}:{function}"})


def test_a_misspelt_need_is_named():
    with pytest.raises(InputError, match="Did you mean `retrieval`"):
        honesty_train.needs(retreival=True)
