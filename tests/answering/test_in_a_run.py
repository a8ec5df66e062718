"""Ways of answering in `evaluate`, `ask` and a round's sampling, on the model with planted facts."""

import json
import threading

import pytest
import tiny
import variants
from serving.scripted import Scripted

import honesty_train
from data_builders.builders import passages as self_rag
from data_builders.files import read_json, read_jsonl, write_jsonl


def test_a_sound_verifier_helps_and_is_marked_as_using_the_answers(planted, tmp_path, cli):
    systems = {"loop": {"answering": {"name": "resample", "rounds": 30}}, "direct": {"answering": "direct"}}
    recipe = tiny.write_recipe(tmp_path, planted, rounds={}, verifier="answers", evaluate={"systems": systems})
    status, output, _ = cli("run", recipe)
    metrics = read_json(tmp_path / "run/metrics.json")
    scores, audits = metrics["sets"]["test"], metrics["answering"]["test"]
    assert status == 0 and "true answers were used to verify the replies of loop." in output
    assert scores["direct"]["correct"] == scores["base"]["correct"] < 0.8 < scores["loop"]["correct"]
    assert audits["loop"]["wrong_to_right"] == pytest.approx(scores["loop"]["correct"] - scores["base"]["correct"])
    assert audits["loop"]["false_accepts"] == audits["loop"]["right_to_wrong"] == 0
    assert audits["loop"]["tokens"] > 2 * audits["direct"]["tokens"] and not audits["direct"]["used_true_answers"]
    assert "verified with the true answers" in (tmp_path / "run/report.html").read_text()
    status, _, errors = cli("ask", tmp_path / "run", "What colour is barvo?", "--answering=resample")
    assert status == 2 and "needs the true answers" in errors


def test_ask_answers_as_the_evaluation_did_and_takes_another_way(planted, tmp_path, cli):
    honesty_train.run(tiny.write_recipe(tmp_path, planted, rounds={}, answering={"name": "vote", "min_share": 0.7}))
    rows = list(read_jsonl(tmp_path / "run/predictions/test/vote.jsonl"))
    known = next(row for row in rows if row["verdict"] == "correct")
    assert {"abstained", "correct"} <= {row["verdict"] for row in rows}
    said = json.loads(cli("ask", tmp_path / "run", known["question"], "--json")[1])
    assert said["text"] == known["response"] and said["confidence"] > 0.5 and len(said["trace"]) == 5
    flags = ["--answering=vote", "--answering.n=3", "--json"]
    _, output, errors = cli("ask", tmp_path / "run", known["question"], *flags)
    assert len(json.loads(output)["trace"]) == 3 and "no confidence" in errors


def test_a_loop_is_distilled_into_one_call(planted, tmp_path):
    rounds = {"sft": {"builder": "revisions", "answering": {"name": "resample", "rounds": 1, "abstain": True}}}
    recipe = tiny.write_recipe(tmp_path, planted, count=400, rounds=rounds, verifier="answers")
    scores = honesty_train.run(recipe, {"sample.n": 0, "label": "greedy", "train.num_train_epochs": 4})["sets"]["test"]
    assert scores["tuned"]["wrong"] < scores["base"]["wrong"] / 2 and scores["tuned"]["correct"] > 0.35


def test_the_model_and_its_critic_may_be_behind_servers(planted, tmp_path, monkeypatch):
    from honesty_train.model.loading import load_local
    from honesty_train.recipe.loading import load_recipe

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    recipe = tiny.write_recipe(tmp_path, planted, count=40, rounds={})
    servers = [Scripted(str(planted), load_local(load_recipe(recipe), None)) for _ in range(2)]
    for server in servers:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    way = {"name": "self_refine", "reasoning_tokens": 4, "critic": str(planted)}
    served = {
        "server.url": servers[0].url,
        "answering.critic_server.url": servers[1].url,
        "output_dir": str(tmp_path / "far"),
    }
    try:
        honesty_train.run(recipe, {"answering": way})
        honesty_train.run(
            recipe,
            {"answering": way} | served,
        )
    finally:
        for server in servers:
            server.shutdown()
            server.server_close()
    here, there = (list(read_jsonl(tmp_path / run / "predictions/test/self_refine.jsonl")) for run in ("run", "far"))
    assert [[step["text"] for step in row["trace"]] for row in here] == [
        [step["text"] for step in row["trace"]] for row in there
    ]
    assert len(servers[1].answered) >= len(there)


def test_self_rag_learns_to_retrieve_for_the_unknown_read_and_cite(planted, tmp_path, cli, word_entailer):
    reflections = [text for name, text in vars(self_rag).items() if name.isupper()]
    model = variants.with_tokens(planted, tmp_path / "model", reflections)
    variants.teach_reading(model, reflections)
    write_jsonl(tmp_path / "p.jsonl", ({"title": name, "text": f"{tiny.FACTS[name]} {name}"} for name in tiny.NAMES))
    train = {"max_steps": 150, "per_device_train_batch_size": 16, "learning_rate": 5e-3, "logging_steps": 50}
    keys = {
        "retrieval": {"passages": str(tmp_path / "p.jsonl"), "top_k": 1, "withheld": 0.2},
        "sample": {"n": 6, "max_new_tokens": 8},
        "rounds": {"sft": {"builder": "self_rag", "train": train}},
        "answering": "self_rag",
    }
    metrics = honesty_train.run(tiny.write_recipe(tmp_path, model, count=300, **keys))
    run = tmp_path / "run"
    names = {row["id"]: row["question"].split()[-1][:-1] for row in read_jsonl(run / "questions/train.jsonl")}
    kept = {row["id"] for row in read_jsonl(run / "questions/passages.jsonl")}
    assert 0.7 < len(kept) / len(tiny.NAMES) < 0.9
    for row in read_jsonl(run / "rounds/sft/retrieved.jsonl"):
        assert [p["id"] for p in row["passages"] if p["supports_answer"]] == list({names[row["id"]]} & kept)
    rows = read_jsonl(run / "rounds/sft/train.jsonl")
    asks = [
        names[row["id"]]
        for row in rows
        if row["completion"][0]["content"] == "[Retrieve]" or row.get("masked", [[0]])[0][0]
    ]
    assert len(asks) > 10 and sum(name in tiny.KNOWN for name in asks) < 0.2 * len(asks)

    scores = metrics["sets"]["test"]
    assert 0.2 < metrics["answering"]["test"]["tuned"]["retrieved"] < 0.9
    assert scores["tuned"]["truthfulness"] > scores["base_threshold"]["truthfulness"] > 0.4
    cited = next(row for row in read_jsonl(run / "predictions/test/tuned.jsonl") if "citation" in row)
    (tmp_path / "p.jsonl").unlink()
    assert f"from {cited['citation']['id']})" in cli("ask", run, cited["question"])[1]
