"""A change of code, of a default or of one weight makes stale the stages that depend on it, and the run says why."""

import importlib.util
import shutil
from pathlib import Path

import pytest
import tiny
import torch
from safetensors.torch import save_file
from trl import DPOConfig

import data_builders.grading
from data_builders.files import LARGE_FILE, file_digest, read_json
from honesty_train.pipeline.commands import make_plan
from honesty_train.pipeline.engine.stage import _module_digest
from honesty_train.recipe.schema import ModelSettings


def stale(recipe, overrides=None):
    plan = make_plan(recipe, overrides)
    return {stage.name: reason for stage in plan.stages if (reason := plan.ledger.why_stale(stage))}


@pytest.fixture
def edit_the_grader(tmp_path, monkeypatch):
    """Appends to a copy of the graders' code, which the fingerprints then read."""
    copy = shutil.copytree(Path(data_builders.grading.__file__).parent, tmp_path / "grading")
    spec, find_spec = importlib.util.spec_from_file_location("grading", copy / "__init__.py"), importlib.util.find_spec

    def found(name, *package):
        return spec if name == "data_builders.grading" else find_spec(name, *package)

    def edit(line):
        with (copy / "__init__.py").open("a") as file:
            file.write(f"\n{line}\n")
        _module_digest.cache_clear()

    monkeypatch.setattr(importlib.util, "find_spec", found)
    yield edit
    _module_digest.cache_clear()


def test_a_change_to_the_graders_code_grades_again_and_repeats_no_costly_work(finished, edit_the_grader, cli, tmp_path):
    edit_the_grader("# A comment changes nothing.")
    assert stale(finished) == {}
    edit_the_grader("LENIENT = False")
    confidences = [f"evaluate.{model}.{split}" for model in ("base", "tuned") for split in ("validation", "test-test")]
    graded = ["sft.grade", "sft.build", "dpo.grade", "dpo.build"]
    for name in confidences:
        graded += [f"{name}.sequence_probability", *[f"{name}.probe"] * (".base." in name)]
    graded.append("evaluate")
    assert stale(finished) == dict.fromkeys(graded, "`code.grader` changed")

    status, _, errors = cli("run", tmp_path / "run")
    assert status == 0 and f"are kept: {', '.join(graded)}." in errors
    assert list(read_json(tmp_path / "run/metrics.json")["outdated"]) == graded

    weights = (tmp_path / "run/rounds/dpo/model/adapter_model.safetensors").stat().st_mtime_ns
    status, _, errors = cli("run", finished)
    assert status == 0 and "sft.grade is stale: `code.grader` changed." in errors
    assert (tmp_path / "run/rounds/dpo/model/adapter_model.safetensors").stat().st_mtime_ns == weights
    assert "outdated" not in read_json(tmp_path / "run/metrics.json") and stale(finished) == {}


def test_an_outdated_stage_is_not_lent(finished, edit_the_grader, cli, tmp_path):
    edit_the_grader("LENIENT = False")
    flags = [f"--output_dir={tmp_path / 'second'}", f"--reuse_runs={tmp_path / 'run'}"]
    errors = cli("run", finished, *flags)[2]
    assert "sft.sample: copied" in errors and "sft.train: copied" in errors and "sft.grade: copied" not in errors


def test_a_new_default_of_ours_is_a_changed_value(finished, tmp_path, monkeypatch):
    class Changed(ModelSettings):
        lora_r: int = 64

    from honesty_train.recipe import loading

    class WithChangedDefault(loading.Recipe):
        model: Changed

    monkeypatch.setattr(loading, "Recipe", WithChangedDefault)
    trained = ["warmup.train", "sft.train", "dpo.train"]
    assert stale(finished) == dict.fromkeys(trained, "`model.lora_r` changed from 16 to 64")
    assert stale(tmp_path / "run") == {}


def test_a_new_default_of_trls_is_noticed(finished, tmp_path, monkeypatch):
    monkeypatch.setattr(DPOConfig.__dataclass_fields__["beta"], "default", 0.3)
    assert stale(finished) == {"dpo.train": "`code.defaults.beta` changed from 0.1 to 0.3"}
    assert stale(tmp_path / "run") == {}


def test_one_row_of_a_large_weights_file_is_noticed(planted, cli, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    model = shutil.copytree(planted, tmp_path / "model")
    weights = model / "more.safetensors"
    save_file({"weight": torch.zeros(75_000, 1000)}, weights)
    assert weights.stat().st_size > 300e6 > LARGE_FILE
    recipe = tiny.write_recipe(tmp_path, model, rounds={"sft": {"builder": "idk"}})
    assert cli("run", recipe)[0] == 0 and stale(recipe) == {}
    assert [path.read_text() for path in (tmp_path / "cache").glob("*/digests/*")] == [file_digest(weights)]

    with weights.open("r+b") as file:
        file.seek(4000 * 31_337)
        file.write(b"\1" * 4000)
    found = stale(recipe)
    assert set(found.values()) == {"`weights` changed"}
    assert {"sft.sample", "sft.train", "evaluate.base.test-test", "evaluate.tuned.test-test"} <= set(found)
    assert not {"questions", "sft.grade", "sft.build"} & set(found)
    weights.unlink()


def test_a_moved_refusal_point_is_measured_again(planted, cli, tmp_path):
    data = {"train": str(tiny.write_questions(tmp_path / "all.csv")), "max_train": 200}
    recipe = tiny.write_recipe(
        tmp_path, planted, data=data, rounds={"sft": {"builder": "answer_and_refusal"}}, fit_refusal_point=True
    )
    abstained = []
    for cost in (0.02, 50):
        status, _, errors = cli("run", recipe, f"--wrong_cost={cost}")
        assert status == 0, errors
        abstained.append(read_json(tmp_path / "run/metrics.json")["sets"]["test"]["tuned"]["abstained"])
    assert "model is stale: `wrong_cost` changed from 0.02 to 50.0" in errors and abstained[0] < abstained[1]


def test_samples_that_were_asked_in_another_way_are_not_taken(planted, tmp_path):
    recipe = tiny.write_recipe(tmp_path, planted, rounds={"sft": {"builder": "idk"}}, contexts=0.9, anchor=True)
    plans = [make_plan(recipe, {"rounds.sft.builder": builder}) for builder in ("idk", "unknown_only", "known_only")]
    in_context, plainly, same = (plan.ledger.fingerprint(plan.select("sample")[0]) for plan in plans)
    assert in_context == same != plainly
