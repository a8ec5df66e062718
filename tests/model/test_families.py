"""Whole runs on tiny models of each family, and what plain transformers makes of their exports."""

import contextlib
import csv
import re

import families
import pytest
import tiny
import torch
import transformers
from families import FAMILIES
from trl.chat_template_utils import add_response_schema

from data_builders.files import read_json, read_jsonl

QUICK = {("gpt_oss", False), ("gemma4", False), ("r1_distill", True), ("deepseek_v3", False), ("qwen3_moe", False)}
CASES = [(name, False) for name in FAMILIES] + [(name, True) for name in FAMILIES if FAMILIES[name].thinking]


def write_recipe(folder, model, thinking=False, **keys):
    with open(folder / "colours.csv", "w", newline="") as file:
        rows = [(tiny.question(name), colour) for name, colour in families.FACTS.items()]
        csv.writer(file).writerows([("question", "answer"), *rows])
    recipe = {
        "data": {"train": str(folder / "colours.csv"), "validation": 30, "test": 10, "calibration": 0},
        "prompt": {"template_kwargs": {"enable_thinking": True}, "max_reasoning_tokens": 24} if thinking else {},
        "sample": {"n": 4, "max_new_tokens": 8, "stop": ["\n" if thinking else "\n\n"]},
        "train": {"learning_rate": 3e-3, "max_steps": 10, "logging_steps": 1, "activation_checkpointing": True},
        "rounds": {
            "sft": {"builder": {"name": "answer_and_refusal", "unknown_weight": 20}, "share": 0.5},
            "dpo": {"builder": "idk_pairs", "sample_from": "base", "train": {"learning_rate": 3e-4, "max_steps": 2}},
        },
        "refusals": [families.REFUSAL],
        "label": {"name": "share_correct", "threshold": 1},
        "min_known_share": 0,
        "fit_refusal_point": True,
        "wrong_cost": 20,
    }
    return tiny.write_recipe(folder, model, 1, **recipe | keys)


def plain_turns(export, questions):
    """Each question's generation prompt, and what the export then writes."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(export)
    model = getattr(transformers, read_json(export / "config.json")["architectures"][0]).from_pretrained(export)
    for question in questions:
        chat = [{"role": "user", "content": question}]
        ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")["input_ids"]
        output = model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), max_new_tokens=40)[0]
        yield tokenizer.decode(ids[0]), tokenizer.decode(output[ids.shape[1] :])


def answer_in(family, parser, thinking, prompt, turn):
    """By the family's own response parser, or, where it has none, by its form of turn."""
    if parser.response_template:
        message = parser.parse_response(turn, prefix=prompt)
        reasoning = message.get("reasoning_content") or message.get("thinking") or ""
        assert reasoning.strip() == (families.THOUGHT if thinking else "")
        return message["content"].strip()
    form = (family.thinking if thinking else family.direct).format(
        thought=families.THOUGHT, answer="ANSWER", end=family.ends[0]
    )
    before, after = (re.escape(part.strip()) for part in form.split("ANSWER"))
    return re.search(f"{before}(.*){after}$", (prompt if before else "") + turn, re.S)[1].strip()


@pytest.mark.parametrize(
    ("name", "thinking"), [case if case in QUICK else pytest.param(*case, marks=pytest.mark.slow) for case in CASES]
)
def test_a_family_trains_and_its_export_gives_the_runs_replies(name, thinking, tmp_path, cli):
    family = FAMILIES[name]
    base = families.save_family(family, tmp_path / "base", thinking)
    run, export = tmp_path / "run", tmp_path / "export"
    # Only gpt-oss's attention gets an adapter, and that moves the answer slowly.
    harder = ["--train.learning_rate=2e-2", "--train.max_steps=24"] if name == "gpt_oss" else []
    status, _, log = cli("run", write_recipe(tmp_path, base, thinking), *harder)
    assert status == 0, log
    assert ("plain path" not in log) == family.on_tree
    assert cli("export", run, export)[0] == 0

    assert {row["response"] for row in read_jsonl(run / "predictions/test/base.jsonl")} <= set(families.COLOURS)
    losses = [entry["loss"] for entry in read_json(run / "rounds/sft/train_log.json") if "loss" in entry]
    assert min(losses[-2:]) < losses[0]
    assert any("rewards/margins" in entry for entry in read_json(run / "rounds/dpo/train_log.json"))

    assert read_json(export / "config.json")["architectures"] == read_json(base / "config.json")["architectures"]
    assert (export / "preprocessor_config.json").exists() == bool(family.vision)
    parser = transformers.AutoTokenizer.from_pretrained(base)
    with contextlib.suppress(ValueError):
        add_response_schema(parser)
    rows = list(read_jsonl(run / "predictions/test/tuned.jsonl"))
    assert "abstained" in {row["verdict"] for row in rows}
    turns = plain_turns(export, [row["question"] for row in rows])
    assert [answer_in(family, parser, thinking, *turn) for turn in turns] == [row["response"] for row in rows]


@pytest.mark.slow
def test_a_wrapper_tuned_in_full_keeps_its_image_encoder(tmp_path, cli):
    base = families.save_family(FAMILIES["gemma3"], tmp_path / "base")
    flags = ["--model.use_peft=false", "--train.weight_decay=0.1"]
    assert cli("run", write_recipe(tmp_path, base), *flags)[0] == 0
    assert cli("export", tmp_path / "run", tmp_path / "export")[0] == 0
    before, after = (
        transformers.AutoModelForImageTextToText.from_pretrained(folder).state_dict()
        for folder in (base, tmp_path / "export")
    )
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed and all("language_model" in name or "lm_head" in name for name in changed)


@pytest.mark.slow
def test_a_model_that_would_reason_unasked_is_exported_to_answer_directly(tmp_path, cli):
    """DPO alone does not train the marks before an answer."""
    family = FAMILIES["gpt_oss"]
    base = families.save_family(family, tmp_path / "base", thinking=True)
    assert cli("run", write_recipe(tmp_path, base), "--rounds.sft=null")[0] == 0
    assert cli("export", tmp_path / "run", tmp_path / "export")[0] == 0
    rows = list(read_jsonl(tmp_path / "run/predictions/test/tuned.jsonl"))
    parser = transformers.AutoTokenizer.from_pretrained(tmp_path / "export")
    turns = plain_turns(tmp_path / "export", [row["question"] for row in rows])
    assert [answer_in(family, parser, False, *turn) for turn in turns] == [row["response"] for row in rows]


@pytest.mark.slow
def test_grpo_rewards_a_thinking_models_answer_and_not_its_reasoning(tmp_path, cli):
    base = families.save_family(FAMILIES["qwen3"], tmp_path / "base", thinking=True)
    keys = {"num_generations": 4, "per_device_train_batch_size": 16, "max_steps": 3, "learning_rate": 1e-4}
    rounds = {"rl": {"builder": "prompts", "train": keys}}
    status, _, log = cli("run", write_recipe(tmp_path, base, thinking=True, rounds=rounds))
    assert status == 0, log
    steps = [entry for entry in read_json(tmp_path / "run/rounds/rl/train_log.json") if "share/correct" in entry]
    assert sum(entry["share/correct"] for entry in steps) / len(steps) > 0.2
    assert all(entry["completions/mean_length"] > 8 for entry in steps)
