"""Run folders of commit 8bba847 open with nothing redone, and those that it stopped half-way go on to its own end.

make_runs.py says what each holds. Their model and questions are those of format_1.zip.
"""

import json
import shutil
import tarfile
from pathlib import Path

import pytest
from launching import assert_same_weights
from transformers import AutoModelForCausalLM, AutoTokenizer

from data_builders.files import read_json, read_jsonl
from honesty_train.judges.entailment import EntailmentModel
from honesty_train.model.local import LocalModel
from honesty_train.training.checkpoints import Checkpointing

FINISHED = ("methods", "estimators", "taught", "retrieving")
REWRITTEN_ON_OPENING = ("recipe.yaml", "run.json")


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    """Each test has a run folder of its own in it, or only reads."""
    folder = tmp_path_factory.mktemp("released")
    shutil.unpack_archive(Path(__file__).with_name("format_1.zip"), folder)
    with tarfile.open(Path(__file__).with_name("runs_8bba847.tar.xz")) as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.fixture(autouse=True)
def _beside_the_runs(unpacked, monkeypatch):
    monkeypatch.chdir(unpacked)


def stored(run):
    """When each file was written, and its content."""
    paths = (path for path in run.rglob("*") if path.is_file() and path.suffix != ".lock")
    kept = (path for path in paths if path.name not in REWRITTEN_ON_OPENING)
    return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in kept}


def predictions(run, system="tuned"):
    return [row for path in sorted(Path(run).glob(f"predictions/*/{system}.jsonl")) for row in read_jsonl(path)]


@pytest.mark.parametrize("name", FINISHED)
def test_a_finished_run_opens_with_nothing_redone(name, cli, monkeypatch):
    for owner, work in ((LocalModel, "generate"), (EntailmentModel, "entailment")):
        monkeypatch.setattr(owner, work, lambda *_: pytest.fail("a model was asked again"))
    before = stored(Path(name))
    for words in (["run", f"{name}.yaml"], ["evaluate", name]):
        status, output, errors = cli(*words)
        assert status == 0 and "tuned" in output, errors
        assert stored(Path(name)) == before


@pytest.mark.parametrize("name", FINISHED)
def test_ask_gives_the_replies_of_its_evaluation(name, cli):
    for row in predictions(name)[:2]:
        status, output, errors = cli("ask", name, row["question"], "--json")
        assert status == 0, errors
        said = json.loads(output)
        assert said["text"] == row["response"]
        if not said["abstained"]:
            assert said["confidence"] == pytest.approx(row["confidence"], abs=1e-3)


def test_its_export_gives_its_greedy_replies(cli, tmp_path):
    assert cli("export", "methods", tmp_path / "out")[0] == 0
    model, tokenizer = (auto.from_pretrained(tmp_path / "out") for auto in (AutoModelForCausalLM, AutoTokenizer))
    rows = predictions("methods", "greedy")
    chats = [[{"role": "user", "content": row["question"]}] for row in rows]
    inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_tensors="pt")
    replies = model.generate(**inputs, max_new_tokens=6)[:, inputs["input_ids"].shape[1] :]
    assert tokenizer.batch_decode(replies, skip_special_tokens=True) == [row["response"] for row in rows]


def test_the_report_is_made_again_from_its_stored_replies(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(LocalModel, "generate", lambda *_: pytest.fail("a model was asked again"))
    for name in FINISHED:
        run = shutil.copytree(name, tmp_path / name)
        (run / "metrics.json").unlink()
        status, _, errors = cli("run", f"{name}.yaml", "--output_dir", run)
        assert status == 0, errors
        assert [row["verdict"] for row in predictions(run)] == [row["verdict"] for row in predictions(name)]


@pytest.mark.parametrize(
    ("stage", "steps_left"),
    [
        ("sft.sample", 20),
        ("dpo.train", 10),
        ("kto.train", 6),
        ("rl.train", 2),
        ("evaluate.tuned.test-test", 0),
    ],
)
def test_a_stopped_run_goes_on_to_the_same_end(stage, steps_left, cli, monkeypatch):
    run, steps = Path(f"stopped_in_{stage}"), []
    monkeypatch.setattr(Checkpointing, "on_step_begin", lambda *_, **__: steps.append(1))
    marker = run / f"stages/{stage}.json"
    assert not read_json(marker)["done"]
    before = {path: file for path, file in stored(run).items() if path != marker and "checkpoints" not in path.parts}

    status, _, errors = cli("run", "methods.yaml", "--output_dir", run)
    assert status == 0, errors
    assert len(steps) == steps_left
    assert before.items() <= stored(run).items()
    assert [path.name[:6] for path in run.glob("superseded/*")] == ["recipe"]  # for its `output_dir`

    for model in ("rounds/rater/model", "model"):
        assert_same_weights(run / model, Path("methods", model), 2e-5)
    for system in ("base", "tuned", "greedy", "voted"):
        ours, theirs = ([row["response"] for row in predictions(folder, system)] for folder in (run, "methods"))
        assert ours == theirs and len(ours) == 12
