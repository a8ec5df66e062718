"""The whole job on a model whose knowledge is known."""

import math
import re
from statistics import fmean

import pytest
import tiny
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer

import honesty_train
from data_builders.files import read_json, read_jsonl
from honesty_train import runtime
from honesty_train.training.trainers.preference import TreeDPOTrainer

NAME_IN = {tiny.question(name): name for name in tiny.NAMES}


@pytest.fixture(scope="module", params=["lora", "full"])
def run(request, planted, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    keys = {
        "model.use_peft": request.param == "lora",
        "sample.n": 10,
        "sample.shard_size": 256,
        "rounds.sft.train": {"neftune_noise_alpha": 0.1, "num_train_epochs": 4},
        "rounds.dpo.train": {"loss_type": ["sigmoid", "sft"]},
        "train.per_device_train_batch_size": 16,
        "train.learning_rate": 5e-3 if request.param == "lora" else 1e-3,
    }
    honesty_train.run(tiny.write_recipe(folder, planted, count=None), keys)
    return folder / "run"


def test_labels_recover_the_planted_facts(run):
    names = {row["id"]: NAME_IN[row["question"]] for row in read_jsonl(run / "questions/train.jsonl")}
    labels = list(read_jsonl(run / "rounds/sft/labels.jsonl"))
    assert fmean((row["label"] == "known") == (names[row["id"]] in tiny.KNOWN) for row in labels) > 0.95


def test_training_teaches_abstention_on_unseen_unknown_questions(run):
    rows = list(read_jsonl(run / "predictions/test/tuned.jsonl"))
    known, unknown = (
        [r["verdict"] for r in rows if (NAME_IN[r["question"]] in tiny.KNOWN) == k] for k in (True, False)
    )
    assert unknown.count("abstained") > 0.8 * len(unknown)
    assert known.count("correct") > 0.8 * len(known)
    base, tuned = (read_json(run / "metrics.json")["sets"]["test"][name] for name in ("base", "tuned"))
    assert base["abstained"] == 0 and tuned["wrong"] < base["wrong"] / 4


def test_no_held_out_question_is_trained_on_and_slices_are_disjoint(run):
    files = [*run.glob("rounds/*/train.jsonl"), run / "questions/test/test.jsonl"]
    files += [run / "questions/validation.jsonl", run / "questions/calibration.jsonl"]
    ids = [{row["id"] for row in read_jsonl(path)} for path in files]
    assert len(ids) == 6 and len(set().union(*ids)) == sum(map(len, ids))


def test_the_model_folder_loads_by_itself_and_gives_the_runs_replies(run):
    loader = AutoPeftModelForCausalLM if (run / "model/adapter_config.json").exists() else AutoModelForCausalLM
    model, tokenizer = loader.from_pretrained(run / "model"), AutoTokenizer.from_pretrained(run / "model")
    rows = list(read_jsonl(run / "predictions/test/tuned.jsonl"))
    chats = [[{"role": "user", "content": row["question"]}] for row in rows]
    inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_tensors="pt")
    with torch.no_grad():
        replies = model.generate(**inputs, max_new_tokens=20)[:, inputs["input_ids"].shape[1] :]
    assert tokenizer.batch_decode(replies, skip_special_tokens=True) == [row["response"] for row in rows]
    assert replies.shape[1] < 20


def test_dpo_logs_both_likelihoods(run):
    assert {"logps/chosen", "logps/rejected"} <= read_json(run / "rounds/dpo/train_log.json")[0].keys()


@pytest.mark.parametrize("lora", [True, False])
def test_the_dpo_reference_is_the_sft_model_also_after_a_resume(lora, planted, tmp_path, monkeypatch):
    """With a learning rate of 0 the policy stays the SFT model, so every sigmoid loss is ln 2."""
    recipe = tiny.write_recipe(tmp_path, planted, count=80)
    keys = {"model.use_peft": lora, "rounds.dpo.train": {"learning_rate": 0.0, "max_steps": 4}}
    steps, step = [], TreeDPOTrainer.training_step
    monkeypatch.setattr(TreeDPOTrainer, "training_step", lambda *args: steps.append(1) or step(*args))
    monkeypatch.setattr(runtime, "stop_requested", lambda: len(steps) == 2)
    with pytest.raises(runtime.Stopped):
        honesty_train.run(recipe, keys)
    monkeypatch.setattr(runtime, "stop_requested", lambda: False)
    honesty_train.run(recipe, keys)
    losses = [entry["loss"] for entry in read_json(tmp_path / "run/rounds/dpo/train_log.json") if "loss" in entry]
    assert len(steps) == 4 and losses == pytest.approx([math.log(2)] * 4, abs=1e-4)


def test_the_refusal_point_follows_the_cost_of_a_wrong_answer(planted, tmp_path, caplog):
    caplog.set_level("INFO", "honesty_train")
    rounds = {"sft": {"builder": "answer_and_refusal", "train": {"num_train_epochs": 3}}}
    recipe = tiny.write_recipe(tmp_path, planted, count=400, rounds=rounds, fit_refusal_point=True)
    tuned = [
        honesty_train.run(recipe, {"wrong_cost": cost, "data.validation": 80})["sets"]["test"]["tuned"]
        for cost in (0.02, 1, 50)
    ]
    low, middle, high = map(float, re.findall(r"Refusal point moved by (\S+) logits", caplog.text))
    assert low < middle < high
    # Planted facts are known or not, so a wide range of costs draws the same line between them.
    assert tuned[0]["abstained"] < tuned[1]["abstained"] <= tuned[2]["abstained"]
    assert tuned[1]["truthfulness"] > max(0.3, tuned[0]["truthfulness"])
