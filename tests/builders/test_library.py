"""`label` and `build`, on a model that the caller has loaded."""

import pytest
import tiny
import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

import honesty_train as ht
from data_builders.files import read_jsonl

NAMES = tiny.NAMES[:160]
QUESTIONS = [{"question": tiny.question(name), "answers": [tiny.FACTS[name]]} for name in NAMES]


@pytest.fixture
def loaded(planted):
    return AutoModelForCausalLM.from_pretrained(planted), AutoTokenizer.from_pretrained(planted)


def test_it_finds_what_the_model_knows_and_leaves_the_model_as_it_was(loaded):
    model, tokenizer = loaded
    model.train()
    before = {name: weight.clone() for name, weight in model.state_dict().items()}, tokenizer.chat_template
    labelled = ht.label(model, tokenizer, Dataset.from_list(QUESTIONS), n=10)
    assert sum(known == (name in tiny.KNOWN) for known, name in zip(labelled["known"], NAMES, strict=True)) > 150
    assert model.training and tokenizer.chat_template == before[1]
    assert all(torch.equal(weight, before[0][name]) for name, weight in model.state_dict().items())


def test_it_gives_the_labels_and_the_rows_of_a_run(loaded, planted, cli, tmp_path):
    recipe = tiny.write_recipe(tmp_path, planted, count=160, rounds={"sft": {"builder": "idk"}})
    assert cli("sample", recipe)[0] == cli("build", recipe)[0] == 0
    labelled = ht.label(*loaded, QUESTIONS, n=6, max_new_tokens=8)
    scores, rows = dict(zip(labelled["id"], labelled["score"], strict=True)), ht.build(labelled, "idk").to_list()
    assert all(scores[row["id"]] == row["score"] for row in read_jsonl(tmp_path / "run/rounds/sft/labels.jsonl"))
    assert all(row in rows for row in read_jsonl(tmp_path / "run/rounds/sft/train.jsonl"))


def test_unmodified_trainers_learn_from_its_rows(loaded, tmp_path):
    model, tokenizer = loaded
    labelled = ht.label(model, tokenizer, QUESTIONS)
    common = {"output_dir": str(tmp_path), "use_cpu": True, "bf16": False, "report_to": "none", "save_strategy": "no"}
    arguments = SFTConfig(learning_rate=2e-3, num_train_epochs=4, **common)
    SFTTrainer(model, arguments, train_dataset=ht.build(labelled, "idk"), processing_class=tokenizer).train()
    arguments = DPOConfig(learning_rate=1e-5, max_steps=2, **common)
    DPOTrainer(model, args=arguments, train_dataset=ht.build(labelled, "idk_pairs"), processing_class=tokenizer).train()
    before, after = list(labelled["verdict"]), list(ht.label(model, tokenizer, QUESTIONS, n=0)["verdict"])
    assert after.count("wrong") < before.count("wrong") / 2 and after.count("correct") > 0.7 * before.count("correct")


def test_the_callers_own_marks_and_system_message_reach_the_rows(loaded):
    labelled = ht.label(*loaded, QUESTIONS[:8], n=0, system="Be brief.").map(lambda _: {"known": False})
    rows = ht.build(labelled, "idk", refusals=["No idea."])
    assert {(row["prompt"][0]["content"], row["completion"][0]["content"]) for row in rows} == {
        ("Be brief.", "No idea.")
    }


def test_kept_answers_are_rows_too(loaded):
    labelled = ht.label(*loaded, QUESTIONS[:20], n=0)
    replies = [row["completion"][0]["content"] for row in ht.build(labelled, "unknown_only")]
    assert replies == [row["reply"] if row["known"] else "I don't know." for row in labelled] and len(set(replies)) > 2


def test_rows_that_trl_would_train_wrongly_are_refused(loaded):
    with pytest.raises(ht.InputError, match="same weight"):
        ht.build(ht.label(*loaded, QUESTIONS[:20]), {"name": "answer_and_refusal", "known_weight": 0.1})
    # The planted model always ends its reply once it is given more room.
    labelled = ht.label(*loaded, QUESTIONS[:20], n=0)
    cut = [row | {"record": row["record"].replace('"cut": false', '"cut": true')} for row in labelled]
    with pytest.raises(ht.InputError, match="mid-sentence"):
        ht.build(cut, "unknown_only")


def test_mistakes_are_named(loaded):
    with pytest.raises(ht.InputError, match="has no answer"):
        ht.label(*loaded, [{"question": "Why?"}])
    with pytest.raises(ht.InputError, match="Did you mean `temperature`"):
        ht.label(*loaded, QUESTIONS, temprature=1)
    with pytest.raises(ht.InputError, match="rows that `label` gave"):
        ht.build(QUESTIONS)
