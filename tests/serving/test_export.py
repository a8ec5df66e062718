import copy
import os
import resource
import shutil
import subprocess
import sys

import pytest
import tiny
import torch
from huggingface_hub import metadata_load
from markdown_it import MarkdownIt
from peft import AutoPeftModelForCausalLM
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import honesty_train
from data_builders.files import read_json, read_jsonl, write_json
from honesty_train.export import merged
from honesty_train.model.loading import load_local
from honesty_train.model.server.identity import served_name
from honesty_train.pipeline.commands import export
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
    out = run.root.parent / "export"
    _, batch = inputs(run.model, ["What colour is barvo?"])
    expected = load_local(load_run_recipe(run), run.model).model(**batch).logits
    assert not torch.allclose(expected, AutoModelForCausalLM.from_pretrained(planted)(**batch).logits, atol=0.01)
    loaded = [AutoModelForCausalLM.from_pretrained(folder) for folder in (out, run.model)]
    for model in loaded + [AutoPeftModelForCausalLM.from_pretrained(run.model) for _ in range(lora)]:
        torch.testing.assert_close(model(**batch).logits, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("lora", [True, False])
def test_the_refusal_point_changes_one_projection_and_leaves_the_head_tied(finished, lora):
    fitted, plain = (
        AutoModelForCausalLM.from_pretrained(finished(lora, fit).parent / "export") for fit in (True, False)
    )
    assert fitted.lm_head.weight is fitted.get_input_embeddings().weight
    changed = [
        name for name, weight in fitted.state_dict().items() if not torch.equal(weight, plain.state_dict()[name])
    ]
    assert changed == ["model.layers.1.mlp.down_proj.weight"]


@pytest.mark.parametrize("fitted", [False, True])
def test_an_adapters_modules_are_listed_in_one_order(finished, fitted):
    modules = read_json(finished(True, fitted) / "model/adapter_config.json")["target_modules"]
    assert len(modules) > 5 and modules == sorted(modules)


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
    out, tuned = run.parent / "export", read_json(run / "metrics.json")["sets"]["test"]["tuned"]
    card = (out / "README.md").read_text()
    assert f"| test | tuned | 100 | {tuned['correct']:.3f} | {tuned['wrong']:.3f} |" in " ".join(card.split())
    assert f"vllm serve export --served-model-name {read_json(out / 'honesty_train.json')['served_name']}" in card
    assert str(run.parent.parent) not in card


def test_the_card_shows_every_warning_the_licence_and_no_html(planted, tmp_path, cli):
    base, out = shutil.copytree(planted, tmp_path / "base"), tmp_path / "a<img src=x>[b](c)"
    (base / "README.md").write_text("---\nlicense: apache-2.0\n---\n")
    (base / "LICENSE").write_text("The terms.")
    honesty_train.run(tiny.write_recipe(tmp_path, base, 24, rounds=None))
    metrics = read_json(tmp_path / "run/metrics.json")
    write_json(tmp_path / "run/metrics.json", metrics | {"warnings": ["No point was <fitted>. Raise `a<b`.", "Few."]})
    assert cli("export", tmp_path / "run", out)[0] == 0
    page = MarkdownIt().render((out / "README.md").read_text())
    assert "<h1>a&lt;img src=x&gt;[b](c)</h1>" in page and "<img" not in page
    assert "No point was &lt;fitted&gt;. Raise <code>a&lt;b</code>." in page and "</strong> Few." in page
    assert metadata_load(out / "README.md")["license"] == "apache-2.0" and (out / "LICENSE").read_text() == "The terms."


def test_the_export_is_greedy_without_do_sample_and_obeys_a_callers_length(rambling, tmp_path):
    export(rambling, tmp_path / "out")
    stored = read_json(tmp_path / "out/generation_config.json")
    assert stored["top_k"] == 1  # vLLM and SGLang read this, and not `do_sample`
    model, (_, batch) = AutoModelForCausalLM.from_pretrained(tmp_path / "out"), inputs(tmp_path / "out", ["Why?"])
    length = batch["input_ids"].shape[1] + 30
    written = model.generate(**batch, max_length=length)  # as lm-eval gives a task's limit
    assert written.shape[1] == length and torch.equal(
        written, model.generate(**batch, do_sample=False, max_length=length)
    )
    assert stored["max_length"] == model.config.max_position_embeddings


@pytest.mark.parametrize(
    ("architecture", "rope"),
    [
        ("qwen3", {"rope_theta": 1e6}),
        ("llama", {"rope_theta": 5e5, "rope_scaling": {"rope_type": "linear", "factor": 4.0}}),
        (
            "gemma3_text",
            {"rope_theta": 2e6, "rope_local_base_freq": 2e4, "rope_scaling": {"rope_type": "linear", "factor": 8}},
        ),
    ],
)
def test_the_config_has_the_rope_keys_of_transformers_4_too(architecture, rope, tokenizer, tmp_path):
    config = tiny.make_model(architecture, tokenizer, **copy.deepcopy(rope)).config
    config.save_pretrained(tmp_path)
    merged._add_older_rope_keys(tmp_path / "config.json")
    assert rope.items() <= read_json(tmp_path / "config.json").items()
    assert AutoConfig.from_pretrained(tmp_path).rope_parameters == config.rope_parameters


def test_export_needs_no_extra(finished, tmp_path):
    program = "import sys; sys.modules |= dict.fromkeys(sys.argv.pop(1).split()); import honesty_train.cli as cli; "
    program += "sys.exit(cli.main())"
    blocked = "gguf sentencepiece starlette uvicorn inspect_ai"
    done = subprocess.run([sys.executable, "-c", program, blocked, "export", finished(), tmp_path / "out"], check=False)
    assert done.returncode == 0 and (tmp_path / "out/model.safetensors").is_file()


def test_a_second_export_into_the_same_folder_is_refused(finished, cli, tmp_path, monkeypatch):
    run, out, write_card, second = finished(), tmp_path / "out", merged.write_card, []

    def overlapped(*arguments):
        monkeypatch.setattr(merged, "write_card", write_card)
        second.extend(cli("export", run, out))
        write_card(*arguments)

    monkeypatch.setattr(merged, "write_card", overlapped)
    export(run, out)
    assert second[0] == 2 and "Another export" in second[2]
    assert {path.name for path in out.iterdir()} == {path.name for path in (run.parent / "export").iterdir()}


@pytest.mark.parametrize("harm", ["cut", "removed"])
@pytest.mark.parametrize(
    "name", ["model.safetensors", "honesty_train.json", "serving/responder.json", "serving/router.json"]
)
def test_a_damaged_export_is_told_to_be_exported_again(finished, cli, tmp_path, name, harm):
    file = shutil.copytree(finished().parent / "export", tmp_path / "out") / name
    if harm == "cut":
        file.write_bytes(file.read_bytes()[:20])
    elif name != "honesty_train.json":  # without it, a folder is no export
        file.unlink()
    else:
        file.write_text("{}")
    status, _, error = cli("ask", tmp_path / "out", "Why?")
    assert status == 2 and name in error and "export its run again" in error and "recipe" not in error


@pytest.mark.parametrize("has_digest", [True, False], ids=["digest", "released"])
@pytest.mark.parametrize("examples", [0, 2])
def test_a_changed_local_base_model_is_refused(planted, tmp_path, cli, has_digest, examples):
    base, run = shutil.copytree(planted, tmp_path / "base"), RunDir(tmp_path / "run")
    rounds = {"sft": {"builder": "answers", "train": {"max_steps": 2, "learning_rate": 1e-4}}}
    honesty_train.run(tiny.write_recipe(tmp_path, base, 80, rounds=rounds, prompt={"examples": examples}))
    if not has_digest:
        manifest = run.read_manifest()
        manifest["model"].pop("digest", None)
        write_json(run.manifest, manifest)
    assert cli("ask", run.root, "Why?")[0] == 0
    name = served_name(load_run_recipe(run), run, run.model)

    tokenizer = AutoTokenizer.from_pretrained(base)
    tiny.make_model("llama", tokenizer, hidden_size=64, head_dim=16, tie_word_embeddings=True).save_pretrained(base)
    for words in (["ask", run.root, "Why?"], ["export", run.root, tmp_path / "out"]):
        status, output, error = cli(*words)
        assert (status, output) == (2, "") and f"{base} has changed" in error
    assert served_name(load_run_recipe(run), run, run.model) != name


def test_export_overwrites_nothing_and_needs_a_model(finished, run_copy, cli, tmp_path):
    status, _, error = cli("export", run_copy, finished().parent / "export")
    assert status == 2 and "not empty" in error
    (run_copy / "model").rename(run_copy / "moved")
    status, _, error = cli("export", run_copy, tmp_path / "out")
    assert status == 2 and "no trained model" in error and not (tmp_path / "out").exists()


def test_export_fills_an_empty_folder_in_place_and_deletes_nothing(finished, cli, tmp_path, monkeypatch):
    """A mount point cannot be replaced, and has a lost+found."""
    (tmp_path / "lost+found").mkdir()
    inode, card = tmp_path.stat().st_ino, merged.write_card

    def saved_meanwhile(*arguments):
        for name in ("notes.txt", "README.md"):
            (tmp_path / name).write_text("mine")
        return card(*arguments)

    run = finished()
    monkeypatch.setattr(merged, "write_card", saved_meanwhile)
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
    assert status != 0 and "File too large" in error and "export again" in error and "resumes" not in error
    assert not (tmp_path / "out").exists()
