"""The rubric judge as a grader and as a reward, and facts checked against passages."""

import math
import re
from pathlib import Path

import pytest
import tiny
import torch

import honesty_train
from data_builders.errors import InputError
from data_builders.files import read_json, read_jsonl, write_jsonl
from data_builders.grading.rubric import RubricReward, read_score, read_winner
from data_builders.records import Passage, Question
from data_builders.retrieval import Library
from honesty_train.evaluation.factuality import add_facts, f1_at_k, factuality
from honesty_train.judges import make_grader
from honesty_train.judges.judge import Judge, PrometheusJudge
from honesty_train.recipe.schema import FactualitySettings

CITY = Question("city", "What is the capital of France?", ("Paris",))
PARSED = read_json(Path(__file__).parents[1] / "evaluation/oracles.json")["prometheus"]


def judging(server, verdict):
    """`verdict` takes the request's fields by name."""

    def respond(body):
        fields = dict(re.findall(r'^([\w ]+): "(.*)"$', body["messages"][0]["content"], re.M))
        return 200, {"choices": [{"message": {"content": verdict(fields)}}]}

    server.respond = respond
    return {"model": "m", "url": server.url}


def by_the_reference(fields):
    best = fields["A reference reply of the best kind"]
    if "Reply" in fields:
        return f"Fine. [RESULT] {5 if fields['Reply'] == best else 3 if best in fields['Reply'] else 1}"
    return f"[RESULT] {'B' if fields['Reply B'] == best else 'A'}"  # it favours the first place


@pytest.mark.parametrize(("mode", "text", "expected"), PARSED)
def test_verdicts_are_read_as_prometheus_eval_reads_them(mode, text, expected):
    assert (read_score if mode == "absolute" else read_winner)(text) == (expected and str(expected))


def test_the_rubric_grades_and_its_feedback_is_kept(server, tmp_path):
    spec, replies = {"name": "rubric", **judging(server, by_the_reference)}, ["Paris", "Paris or Lyon", "No idea."]
    for least, middling in ((4, "wrong"), (3, "correct")):
        grader = make_grader(spec | {"min_score": least}, cache_dir=tmp_path)
        assert grader.grade([(CITY, reply) for reply in replies]) == ["correct", middling, "abstained"]
    assert len(server.seen) == 2


def test_a_judge_that_gives_no_score_is_an_error(server):
    with pytest.raises(InputError, match=r"did not end with \[RESULT\].*It is good"):
        make_grader({"name": "rubric", **judging(server, lambda _: "It is good")}).grade([(CITY, "Paris")])


def test_pairs_are_judged_in_both_orders(server):
    judge = PrometheusJudge(RubricReward(pairs=True, **judging(server, by_the_reference)))
    other = Question("other", "Why?", ("So",))
    replies = [(CITY, "Lyon"), (CITY, "Paris"), (CITY, "Nice"), (CITY, "Paris"), (other, "So")]
    assert judge.rewards(replies) == [0.25, 1, 0.25, 1, 0.5] and judge.disagreement == pytest.approx(1 / 3)


def test_a_local_judge_always_ends_with_a_verdict(planted):
    judge = PrometheusJudge(RubricReward(model=str(planted), max_new_tokens=4))
    assert judge.scores([(CITY, "Paris <|end|>")])[0] in range(1, 6)
    assert judge.preferences([(CITY, "Paris", "Paris")]) == [0.5]


@pytest.mark.parametrize("feedback", ["red", "red [RESULT]", "red [RESULT] 2"])
def test_a_local_judge_rewards_by_its_expected_score(planted, tmp_path, monkeypatch, feedback):
    monkeypatch.setattr(Judge, "_generate", lambda _, requests: [feedback] * len(requests))
    rubric, attempts = RubricReward(model=str(planted)), [(CITY, "Paris"), (CITY, "red, or green")]
    judge = PrometheusJudge(rubric, tmp_path)
    rewards, model = judge.rewards(attempts), judge.judge.local
    for request, reward in zip(judge._scoring(attempts), rewards, strict=True):
        chat, logprobs = [{"role": "user", "content": request}], []
        for score in range(1, 6):
            prompt, reply = model.format.prompt_and_reply(chat, f"red [RESULT] {score}", stop=False)
            logits = model.model(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1].float()
            logprobs.append(logits.log_softmax(1)[range(len(reply)), reply].sum().item())
        assert reward == pytest.approx(float(torch.tensor(logprobs).softmax(0) @ torch.linspace(0, 1, 5)), abs=0.01)
    monkeypatch.delattr(Judge, "_generate")
    assert rewards[0] != rewards[1] and PrometheusJudge(rubric, tmp_path).rewards(attempts) == rewards


@pytest.mark.parametrize("pairs", [False, True])
def test_a_run_is_graded_and_rewarded_by_a_rubric(pairs, server, planted, tmp_path):
    rubric = {"name": "rubric", **judging(server, by_the_reference)}
    train = {"per_device_train_batch_size": 16, "num_generations": 4, "max_steps": 1, "logging_steps": 1}
    rounds = {"rl": {"builder": "prompts", "reward": rubric | {"pairs": pairs}, "train": train}}
    metrics = honesty_train.run(tiny.write_recipe(tmp_path, planted, 60, rounds=rounds, grader=rubric))
    rows = list(read_jsonl(tmp_path / "run/predictions/test/base.jsonl"))
    assert 0 < metrics["sets"]["test"]["base"]["correct"] < 1
    assert all((row["verdict"] == "correct") == (row["response"] in row["answers"]) for row in rows)
    logged = read_json(tmp_path / "run/rounds/rl/train_log.json")[0]
    assert 0 < logged["reward"] < 1 and ("judge_disagreement" in logged) == pairs


def row(supported, unsupported):
    return {"facts": [{"supported_by": "p"}] * supported + [{"supported_by": None}] * unsupported}


def test_factscore_and_f1_at_k():
    assert [f1_at_k(32, 64, 64), f1_at_k(100, 100, 64), f1_at_k(0, 5, 64)] == [0.5, 1, 0]
    found = factuality([row(32, 32), row(5, 0), {}, {}], k=64)
    assert (found["answering"], found["precision"]) == (0.5, 0.75)
    assert found["factscore"] == pytest.approx((0.5 + math.exp(-1)) / 2)
    assert found["f1_at_k"] == pytest.approx((0.5 + 10 / 69) / 4) and found["intervals"]["precision"] == [0.5, 1]


def test_each_fact_is_held_against_the_passages_that_it_finds(word_entailer, server):
    library = Library([Passage("a", "Ada was a poet."), Passage("b", "Ada lived in Bern.")], top_k=1)
    said = "Ada was a poet who lived in Bern. Ada was a tall judge. I don't know more."
    splitter = judging(server, lambda _: "- Ada was a poet.\n- Ada lived in Bern.\n- Ada was a tall judge.")
    for settings, sources in (({}, ["b", None]), ({"splitter": splitter}, ["a", "b", None])):
        rows = [
            {"question": "Who was Ada?", "response": said, "verdict": verdict} for verdict in ("wrong", "abstained")
        ]
        add_facts(rows, FactualitySettings(**settings), library, ["I don't know."], None)
        assert [fact["supported_by"] for fact in rows[0]["facts"]] == sources and "facts" not in rows[1]


def test_a_passage_about_another_subject_supports_nothing(monkeypatch):
    monkeypatch.setattr(
        "honesty_train.judges.entailment.EntailmentModel.entailment", lambda _, p: [(1.0, 0.0)] * len(p)
    )
    library = Library([Passage("tanga", "The city of Tanga is in Tanzania.")], top_k=1)
    asked = [f"In which country is the city of {city}?" for city in ("Tanga", "Biskra")]
    rows = [{"question": question, "response": "Tanzania", "verdict": "wrong"} for question in asked]
    add_facts(rows, FactualitySettings(), library, [], None)
    assert [row["facts"][0]["supported_by"] for row in rows] == ["tanga", None]


def test_factuality_in_a_run(planted, tmp_path, monkeypatch):
    def entailment(_, pairs):
        return [(float(set(re.findall(r"\w+", claim)) <= set(re.findall(r"\w+", text))), 0.0) for text, claim in pairs]

    monkeypatch.setattr("honesty_train.judges.entailment.EntailmentModel.entailment", entailment)
    write_jsonl(tmp_path / "passages.jsonl", ({"passage": f"{c} is {name}."} for name, c in tiny.FACTS.items()))
    recipe = tiny.write_recipe(tmp_path, planted, rounds={}, evaluate={"factuality": {"k": 1}})
    with pytest.raises(InputError, match=r"retrieval\.passages"):
        honesty_train.run(recipe)
    metrics = honesty_train.run(recipe, {"retrieval.passages": str(tmp_path / "passages.jsonl")})
    for system, found in metrics["factuality"]["test"].items():
        assert 0 < found["f1_at_k"] == pytest.approx(metrics["sets"]["test"][system]["correct"])
    assert "FActScore" in (tmp_path / "run/report.html").read_text()
