"""Kills, a full disk and a second process cost at most one shard or checkpoint interval, and change no result."""

import random
import shutil
import signal
from collections import Counter

import faults
import pytest
import tiny
from faults import Fault
from launching import assert_same_weights

from data_builders.files import read_json

pytestmark = pytest.mark.cluster

INTERVAL = 2


@pytest.fixture(scope="module")
def recipe(planted, tmp_path_factory):
    train = {"learning_rate": 1e-3, "per_device_train_batch_size": 6, "num_train_epochs": 2, "save_steps": INTERVAL}
    train |= {"neftune_noise_alpha": 5, "lr_scheduler_type": "constant"}
    sample = {"n": 4, "max_new_tokens": 4, "shard_size": 6}
    return tiny.write_recipe(tmp_path_factory.mktemp("faults"), planted, 100, train=train, sample=sample)


@pytest.fixture(scope="module")
def unbroken(recipe):
    trace = attempt(recipe, recipe.parent / "unbroken")
    assert trace.status == 0, trace.log
    return recipe.parent / "unbroken", trace


def attempt(recipe, folder, fault=None, *flags):
    return faults.run(["run", recipe, "--output_dir", folder, *flags], folder, fault)


def assert_little_is_repeated(traces):
    shards, steps = set(), set()
    for trace in traces:
        assert len(trace.shards & shards) <= 1
        assert len(trace.steps & steps) <= INTERVAL
        shards, steps = shards | trace.shards, steps | trace.steps


def assert_same_run(folder, other):
    def texts(root):
        paths = [*root.glob("rounds/**/*.jsonl"), *root.glob("predictions/**/*.jsonl")]
        return {path.relative_to(root): path.read_text() for path in paths}

    assert texts(folder) == texts(other)
    assert read_json(folder / "metrics.json")["sets"] == read_json(other / "metrics.json")["sets"]
    for model in ("rounds/warmup/model", "rounds/sft/model", "model"):
        assert_same_weights(folder / model, other / model)
    assert not list(folder.rglob("*.part"))
    assert not (folder / "superseded").exists()


def one_stage_of_each_kind(stages, rng):
    kinds = {"asking" if stage.startswith("evaluate.") else stage.rpartition(".")[2]: stage for stage in stages}
    return list(kinds.values())


def twenty_across_all_stages(stages, rng):
    asking = [stage for stage in stages if stage.startswith("evaluate.")]
    chosen = [stage for stage in stages if stage not in asking or stage.endswith(".train")] + rng.sample(asking, 4)
    chosen += [stage for stage in stages if stage.endswith(".train")]
    assert len(chosen) == 20
    return chosen


@pytest.mark.parametrize(
    "choose", [one_stage_of_each_kind, pytest.param(twenty_across_all_stages, marks=pytest.mark.slow)]
)
def test_kills_repeat_little_and_change_nothing(choose, recipe, unbroken, tmp_path):
    rng, moments = random.Random(0), Counter(unbroken[1].moments)
    chosen, traces = choose(moments, rng), []
    for stage in sorted(chosen, key=list(moments).index):
        fault = Fault("kill", stage, rng.randrange(moments[stage] // chosen.count(stage)))
        traces.append(attempt(recipe, tmp_path, fault))
        assert traces[-1].status == -signal.SIGKILL, traces[-1].log
    traces.append(attempt(recipe, tmp_path))

    assert traces[-1].status == 0, traces[-1].log
    assert {trace.struck_in for trace in traces} >= set(chosen)
    assert_little_is_repeated(traces)
    assert_same_run(tmp_path, unbroken[0])


def test_a_kill_while_the_trained_model_is_put_in_place_repeats_no_training(recipe, unbroken, tmp_path):
    last = unbroken[1].moments.count("warmup.train") - 3  # before the marker is written, renamed and tidied
    assert attempt(recipe, tmp_path, Fault("kill", "warmup.train", last)).status == -signal.SIGKILL
    assert not read_json(tmp_path / "stages/warmup.train.json")["done"]
    trace = attempt(recipe, tmp_path, Fault("kill", "sft.sample"))
    assert trace.struck_in == "sft.sample"
    assert not trace.steps
    assert_same_weights(tmp_path / "rounds/warmup/model", unbroken[0] / "rounds/warmup/model")


@pytest.mark.slow
def test_a_full_disk_gives_one_message_and_the_same_command_resumes(recipe, unbroken, tmp_path):
    moments = Counter(unbroken[1].moments)
    adapter = (unbroken[0] / "model/adapter_model.safetensors").stat().st_size
    full = [
        Fault("full", "sft.sample", moments["sft.sample"] // 2, room=300),
        Fault("full", "sft.train", moments["sft.train"] // 2, room=adapter // 2),  # within the weights
        Fault("full", "dpo.train", moments["dpo.train"] // 3, room=adapter * 3 // 2),  # within the optimiser's state
        Fault("full", "model", room=adapter // 2),
        Fault("full", "evaluate", room=1000),
    ]
    traces = [attempt(recipe, tmp_path, fault) for fault in full]
    for trace in traces:
        assert trace.status == 2, trace.log
        assert trace.log.endswith("Finished work is kept, and the same command resumes.\n")
    traces.append(attempt(recipe, tmp_path))

    assert traces[-1].status == 0, traces[-1].log
    assert_little_is_repeated(traces)
    assert_same_run(tmp_path, unbroken[0])


@pytest.mark.slow
def test_a_second_process_is_turned_away_and_a_killed_one_holds_no_lock(recipe, unbroken, tmp_path):
    words = ["run", recipe, "--output_dir", tmp_path]
    with faults.running(words, tmp_path, Fault("pause", "warmup.train", 12)):
        same, changed = attempt(recipe, tmp_path), attempt(recipe, tmp_path, None, "--seed=1")
    assert (same.status, changed.status) == (2, 2)
    assert "Another process is already running the stage warmup.train" in same.log
    assert "with other settings" in changed.log
    assert attempt(recipe, tmp_path).status == 0
    assert_same_run(tmp_path, unbroken[0])


def test_resuming_passes_over_a_half_written_checkpoint(recipe, unbroken, tmp_path):
    attempt(recipe, tmp_path, Fault("kill", "sft.train", unbroken[1].moments.count("sft.train") // 2))
    checkpoints = tmp_path / "rounds/sft/checkpoints"
    whole = max(path.parent for path in checkpoints.glob("*/complete"))
    torn = shutil.copytree(whole, checkpoints / "checkpoint-9", ignore=shutil.ignore_patterns("complete"))
    (torn / "optimizer.pt").write_bytes(b"PK")
    trace = attempt(recipe, tmp_path)
    assert f"Resuming from {whole}." in trace.log
    assert_same_run(tmp_path, unbroken[0])
    assert not checkpoints.exists()
