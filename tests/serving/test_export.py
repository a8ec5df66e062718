import os
import resource

import pytest
import tiny
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer

from data_builders.files import read_json, read_jsonl
from honesty_train.export import merged
from honesty_train.model.loading import load_local
from honesty_train.recipe.loading import load_run_recipe
from honesty_train.run_dir import RunDir

KINDS = pytest.mark.parametrize(
    ("lora", "fitted"),
    [(True, True), (True, False), (False, True), (False, False)],
    ids=["lora-fitted", "lora", "full-fitted", "full"],
)


def inputs(folder, questions):
    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")
    chats = [[{"role": "user", "content": question}] for question in questions]
    return tokenizer, tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt"
    )


@KINDS
def test_plain_transformers_gives_the_runs_replies_and_stops(finished, lora, fitted):
    run = finished(lora, fitted)
    rows = list(read_jsonl(run / "predictions/test/tuned.jsonl"))
    assert {"correct", "abstained"} <= {row["verdict"] for row in rows}
    tokenizer, batch = inputs(run.parent / "export", [row["question"] for row in rows])
    output = AutoModelForCausalLM.from_pretrained(run.parent / "export").generate(**batch)
    replies = output[:, batch["input_ids"].shape[1] :]
    assert (replies == tokenizer.eos_token_id).any(1).all()
    texts = tokenizer.batch_decode(replies, skip_special_tokens=True)
    assert sum(text.strip() == row["response"] for text, row in zip(texts, rows, strict=True)) >= 0.99 * len(rows)


@KINDS
@torch.no_grad()
def test_the_runs_folder_and_the_export_give_the_trained_logits(finished, planted, lora, fitted):
    run = RunDir(finished(lora, fitted))
    export = run.root.parent / "export"
    _, batch = inputs(run.model, ["What colour is barvo?"])
    expected = load_local(load_run_recipe(run), run.model).model(**batch).logits
    assert not torch.allclose(expected, AutoModelForCausalLM.from_pretrained(planted)(**batch).logits, atol=0.01)
    loaded = [AutoModelForCausalLM.from_pretrained(folder) for folder in (export, run.model)]
    for model in loaded + [AutoPeftModelForCausalLM.from_pretrained(run.model) for _ in range(lora)]:
        torch.testing.assert_close(model(**batch).logits, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("lora", [True, False])
def test_the_refusal_point_changes_one_row_of_a_tied_head_and_no_embedding(finished, lora):
    fitted, plain = (
        AutoModelForCausalLM.from_pretrained(finished(lora, fit).parent / "export") for fit in (True, False)
    )
    assert plain.lm_head.weight is plain.get_input_embeddings().weight
    assert torch.equal(fitted.get_input_embeddings().weight, plain.get_input_embeddings().weight)
    assert (fitted.lm_head.weight != plain.lm_head.weight).any(1).sum() == 1


def test_a_callers_system_message_replaces_the_recipes(planted, tmp_path, cli):
    default = 'Say {{ one }} "colour".'
    recipe = tiny.write_recipe(
        tmp_path, planted, 24, prompt={"system": default}, rounds={"sft": {"builder": "answers"}}
    )
    for words in (("build", recipe), ("train", recipe), ("export", tmp_path / "run", tmp_path / "export")):
        assert cli(*words)[0] == 0
    assert "not been evaluated" in (tmp_path / "export/README.md").read_text()
    render = AutoTokenizer.from_pretrained(tmp_path / "export").apply_chat_template
    question = [{"role": "user", "content": "Why?"}]
    assert render(question, tokenize=False).count(default) == 1
    own = render([{"role": "system", "content": "Be kind."}, *question], tokenize=False)
    assert "Be kind." in own and default not in own


def test_the_card_has_the_results_and_the_serving_line(finished):
    run = finished()
    export, tuned = run.parent / "export", read_json(run / "metrics.json")["sets"]["test"]["tuned"]
    card = (export / "README.md").read_text()
    assert f"| test | tuned | 100 | {tuned['correct']:.3f} | {tuned['wrong']:.3f} |" in " ".join(card.split())
    assert f"vllm serve export --served-model-name {read_json(export / 'honesty_train.json')['served_name']}" in card
    assert str(run.parent.parent) not in card
    assert read_json(export / "generation_config.json")["do_sample"] is False


def test_export_overwrites_nothing_and_needs_a_model(finished, run_copy, cli, tmp_path):
    status, _, error = cli("export", run_copy, finished().parent / "export")
    assert status == 2 and "not empty" in error
    (run_copy / "model").rename(run_copy / "moved")
    status, _, error = cli("export", run_copy, tmp_path / "out")
    assert status == 2 and "no trained model" in error and not (tmp_path / "out").exists()


def test_export_fills_an_empty_folder_in_place_and_deletes_nothing(finished, cli, tmp_path, monkeypatch):
    """A mount point cannot be replaced, and has a lost+found."""
    (tmp_path / "lost+found").mkdir()
    inode, card = tmp_path.stat().st_ino, merged.model_card

    def saved_meanwhile(*arguments):
        for name in ("notes.txt", "README.md"):
            (tmp_path / name).write_text("mine")
        return card(*arguments)

    run = finished()
    monkeypatch.setattr(merged, "model_card", saved_meanwhile)
    umask = os.umask(0o027)
    try:
        assert cli("export", run, tmp_path)[0] == 0
    finally:
        os.umask(umask)
    assert tmp_path.stat().st_ino == inode and not list(tmp_path.glob(".*"))
    assert (tmp_path / "notes.txt").read_text() == (tmp_path / "README.md.yours-1").read_text() == "mine"
    assert (tmp_path / "model.safetensors").stat().st_mode & 0o777 == 0o640


def test_an_export_that_cannot_be_written_is_one_message(finished, cli, tmp_path):
    run, limits = finished(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))  # fails a write as a full disk does
    try:
        status, _, error = cli("export", run, tmp_path / "out")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert status != 0 and "File too large" in error and "Traceback" not in error
    assert not (tmp_path / "out").exists()
