"""Run folders and exports of the releases open whole. Those that were stopped half-way go on to the same end.

The make_runs scripts say what each holds. Their model and questions are those of format_1.zip.
"""

import json
import shutil
from pathlib import Path

import pytest
from launching import assert_same_weights
from transformers import AutoModelForCausalLM, AutoTokenizer

from data_builders import files
from data_builders.files import read_json, read_jsonl, write_json
from honesty_train.judges.entailment import EntailmentModel
from honesty_train.model.local import LocalModel
from honesty_train.recipe.loading import load_recipe
from honesty_train.training.callbacks import Checkpointing

FINISHED = [
    (None, "run"),
    *(("8bba847", name) for name in ("methods", "estimators", "taught", "retrieving")),
    *(("9d8c21c", f"runs/{name}") for name in ("default", "assistant", "r_tuning", "kto", "untrained")),
]
MIGRATED = ("recipe.yaml", "run.json", "metrics.json", "stages")


def stored(run, without=MIGRATED):
    """When each file was written, and its content."""
    paths = (path for path in Path(run).rglob("*") if path.is_file() and path.suffix != ".lock")
    kept = (path for path in paths if path.relative_to(run).parts[0] not in without)
    return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in kept}


def predictions(run, system="tuned"):
    return [row for path in sorted(Path(run).glob(f"predictions/*/{system}.jsonl")) for row in read_jsonl(path)]


@pytest.fixture
def no_work(monkeypatch):
    for owner, work in ((LocalModel, "generate"), (EntailmentModel, "entailment"), (Checkpointing, "on_step_begin")):
        monkeypatch.setattr(owner, work, lambda *_, **__: pytest.fail("a model was asked or trained again"))


@pytest.mark.parametrize(("commit", "run"), FINISHED)
def test_a_finished_run_opens_with_nothing_redone(commit, run, released, cli, no_work):
    released(commit)
    untouched, before, metrics = stored(run, without=()), stored(run), read_json(Path(run, "metrics.json"))
    status, output, errors = cli("run", run, "--dry_run")
    assert status == 0 and "evaluate is outdated, and kept" in output and "to do." not in output, errors
    assert stored(run, without=()) == untouched
    for command in ("run", "evaluate"):
        status, output, errors = cli(command, run)
        assert status == 0 and "base_threshold" in output and "done by another version" in errors, errors
        assert stored(run) == before
    after = read_json(Path(run, "metrics.json"))
    assert "code.grader" in after.pop("outdated")["evaluate"] and after == metrics
    assert read_json(Path(run, "run.json"))["format_version"] == 2


@pytest.mark.parametrize(("commit", "run"), FINISHED[:-1])
def test_ask_gives_the_replies_of_its_evaluation(commit, run, released, cli):
    released(commit)
    for row in predictions(run)[:2]:
        status, output, errors = cli("ask", run, row["question"], "--json")
        assert status == 0 and "another version of the grader" in errors, errors
        said = json.loads(output)
        goes_on = row["cut"] and not said["abstained"]  # past the limit for grading
        assert said["text"][: len(row["response"]) if goes_on else None] == row["response"]
        if not said["abstained"]:
            assert said["confidence"] == pytest.approx(row["confidence"], abs=1e-3)


@pytest.mark.parametrize(
    ("commit", "run", "system"), [("8bba847", "methods", "greedy"), ("9d8c21c", "runs/default", "tuned")]
)
def test_its_export_gives_its_greedy_replies(commit, run, system, released, cli):
    released(commit)
    assert cli("export", run, "out")[0] == 0
    model, tokenizer = (auto.from_pretrained("out") for auto in (AutoModelForCausalLM, AutoTokenizer))
    rows = predictions(run, system)
    chats = [[{"role": "user", "content": row["question"]}] for row in rows]
    inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_tensors="pt")
    replies = model.generate(**inputs, max_new_tokens=6)[:, inputs["input_ids"].shape[1] :]
    assert tokenizer.batch_decode(replies, skip_special_tokens=True) == [row["response"] for row in rows]


def test_a_stored_export_answers_as_its_run_did(released, cli):
    released("9d8c21c")
    for row in predictions("runs/default")[:4]:
        status, output, errors = cli("ask", "exported", row["question"], "--json")
        assert status == 0 and json.loads(output)["text"] == row["response"], errors


@pytest.mark.parametrize(("commit", "run"), FINISHED[1:7])
def test_the_report_is_made_again_from_its_stored_replies(commit, run, released, cli, no_work):
    released(commit)
    before = predictions(run)
    Path(run, "metrics.json").unlink()
    status, _, errors = cli("run", run)
    assert status == 0, errors
    assert [row["verdict"] for row in predictions(run)] == [row["verdict"] for row in before]


def test_the_recipe_brings_an_old_run_up_to_date_and_keeps_its_samples(released, cli):
    released("9d8c21c")
    kept = stored("runs/say_i_dont_know/rounds/sft/samples")
    status, _, errors = cli("run", "runs/say_i_dont_know/recipe.yaml")
    assert status == 0 and "sft.grade is stale: `code.grader` changed" in errors, errors
    assert "sft.train is stale: `code.version` changed from 1 to" in errors
    assert kept == stored("runs/say_i_dont_know/rounds/sft/samples")
    assert not read_json(Path("runs/say_i_dont_know/metrics.json")).get("outdated")


def test_a_flag_redoes_its_own_stages_of_an_old_run_and_no_others(released, cli, monkeypatch):
    released("9d8c21c")
    monkeypatch.setattr(Checkpointing, "on_step_begin", lambda *_, **__: pytest.fail("trained again"))
    before = stored("runs/default/rounds")
    status, _, errors = cli("run", "runs/default", "--wrong_cost=20", "--data.max_test=8")
    assert status == 0 and "`wrong_cost` changed from 1.5 to 20.0" in errors, errors
    assert stored("runs/default/rounds") == before and len(predictions("runs/default")) == 8


def test_an_outdated_result_comes_back_with_its_settings(released, cli, no_work):
    released("9d8c21c")
    assert cli("run", "runs/default")[0] == 0
    before = stored("runs/default/rounds")
    assert cli("build", "runs/default", "--model.lora_dropout=0.3")[0] == 0 and not Path("runs/default/model").exists()
    status, _, errors = cli("run", "runs/default", "--model.lora_dropout=0")
    assert status == 0 and stored("runs/default/rounds") == before, errors


def test_an_old_run_is_never_trained_again_on_its_refusals_alone(released, cli, monkeypatch):
    released("9d8c21c")
    shutil.rmtree("runs/assistant/rounds/sft/held")
    with monkeypatch.context() as patch:
        patch.setattr(Checkpointing, "on_step_begin", lambda *_, **__: pytest.fail("trained"))
        status, _, errors = cli("run", "runs/assistant")
    assert status == 2 and "honesty-train run runs/assistant/recipe.yaml" in errors
    assert cli("run", "runs/assistant/recipe.yaml", "--fit_refusal_point=false")[0] == 0
    assert any(row.get("keep") for row in read_jsonl(Path("runs/assistant/rounds/sft/train.jsonl")))


def test_a_runs_recipe_file_stands_for_that_folder_with_the_values_that_it_had(released):
    released("9d8c21c")
    Path("runs/default").rename("moved")
    assert load_recipe("moved/recipe.yaml") == load_recipe("moved")
    assert (load_recipe("moved").output_dir, load_recipe("moved").data.calibration) == ("moved", 60)


def test_an_old_run_keeps_its_questions_whatever_became_of_their_file(released, cli, no_work):
    released("9d8c21c")
    Path("all_questions.csv").unlink()
    assert cli("run", "runs/default")[0] == 0


def test_an_old_run_follows_its_model_to_another_folder(released, cli, no_work):
    released("9d8c21c")
    Path("model").rename("moved")
    assert cli("run", "runs/default", "--model.model_name_or_path=moved")[0] == 0


def test_a_local_model_that_is_newer_than_the_run_is_not_taken_on_trust(released, cli):
    released("9d8c21c")
    Path("runs/kto/run.json").touch()
    shutil.copyfile("model/config.json", "model/config_copy.json")
    output = cli("run", "runs/kto/recipe.yaml", "--dry_run", "--min_steps=0")[1]
    assert "warmup.train is stale" in output and "evaluate.base.validation is stale" in output


def test_a_large_files_checksum_of_format_1_is_no_damage(released, cli, monkeypatch):
    released("9d8c21c")
    for module in ("integrity", "pipeline.migration"):
        monkeypatch.setattr(f"honesty_train.{module}.LARGE_FILE", 0)
    (checksums,) = Path("runs/default/stages/checksums").glob("model-*")
    write_json(checksums, dict.fromkeys(read_json(checksums), "of parts of it"))
    assert cli("ask", "runs/default", "What colour is barvo?")[0] == cli("run", "runs/default")[0] == 0
    weights = Path("runs/default/model/adapter_model.safetensors")
    assert any(files.file_digest(weights) in path.read_text() for path in checksums.parent.glob("model-*"))
    assert cli("run", "runs/default")[0] == 0


def test_the_old_default_does_not_send_openais_key_to_another_server(released):
    released("9d8c21c")
    recipe = Path("runs/kto/recipe.yaml")
    server = "server: {url: 'http://localhost:8000/v1', api_key_env: OPENAI_API_KEY}"
    recipe.write_text(recipe.read_text().replace("server: null", server))
    assert load_recipe("runs/kto").server.api_key_env is None


@pytest.mark.parametrize(
    ("stage", "steps_left"),
    [("sft.sample", 20), ("dpo.train", 10), ("kto.train", 6), ("rl.train", 2), ("evaluate.tuned.test-test", 0)],
)
def test_a_stopped_run_goes_on_to_the_same_end(stage, steps_left, released, cli, monkeypatch):
    released("8bba847")
    run, steps = Path(f"stopped_in_{stage}"), []
    monkeypatch.setattr(Checkpointing, "on_step_begin", lambda *_, **__: steps.append(1))
    assert not read_json(run / f"stages/{stage}.json")["done"]
    before = {path: file for path, file in stored(run).items() if "checkpoints" not in path.parts}

    status, _, errors = cli("run", run)
    assert status == 0, errors
    assert len(steps) == steps_left
    assert before.items() <= stored(run).items()
    assert {path.name[:6] for path in run.glob("superseded/*")} <= {"recipe"}

    for model in ("rounds/rater/model", "model"):
        assert_same_weights(run / model, Path("methods", model), 2e-5)
    for system in ("base", "tuned", "greedy", "voted"):
        ours, theirs = ([row["response"] for row in predictions(folder, system)] for folder in (run, "methods"))
        assert ours == theirs and len(ours) == 12


def test_a_run_stopped_in_anchored_training_goes_on_to_the_same_weights(released, cli):
    released("9d8c21c")
    run = Path("runs/stopped_in_sft.train")
    before = {path: file for path, file in stored(run).items() if "checkpoints" not in path.parts}
    status, _, errors = cli("run", run)
    assert status == 0 and before.items() <= stored(run).items(), errors
    assert_same_weights(run / "rounds/sft/model", Path("runs/default/rounds/sft/model"), 2e-5)


def test_a_run_stopped_while_holding_answers_keeps_its_samples_and_holds_them_all(released, cli):
    released("9d8c21c")
    run = Path("runs/stopped_in_sft.hold")
    before = stored(run / "rounds/sft/samples") | stored(run / "anchor")
    status, _, errors = cli("run", run)
    assert status == 0 and before == stored(run / "rounds/sft/samples") | stored(run / "anchor"), errors
    known = {row["id"] for row in read_jsonl(run / "rounds/sft/labels.jsonl") if row["label"] == "known"}
    held = {row["id"] for path in run.glob("rounds/sft/held/*") for row in read_jsonl(path) if "reply" in row}
    assert known and known <= held
