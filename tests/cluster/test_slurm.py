"""slurm/job.sbatch and `submit`, under a real SLURM."""

import contextlib
import os
import socket
import sys
from pathlib import Path

import local_slurm
import pytest
import tiny
import yaml
from launching import Command, assert_same_weights, run_here
from local_slurm import call, final_states, wait_for

from data_builders.files import read_json
from data_builders.sampling import read_shards

pytestmark = [pytest.mark.cluster, pytest.mark.usefixtures("slurm")]

SCRIPT = Path(__file__).parents[2] / "slurm/job.sbatch"
AWKWARD = 'Don\'t  guess: "$$5" $(touch injected) `touch injected` ${local_rank} * \\n #'
SAMPLE = {"n": 4, "max_new_tokens": 4, "shard_size": 8}
CRASHING_ON_ONE_NODE = """
import os, time

if os.environ["SLURM_NODEID"] == "0":
    while not os.path.exists(os.environ["HONESTY_TRAIN_STOP_FILE"]):
        time.sleep(0.1)
    print("The first node was told to stop.", flush=True)
os._exit(1)
"""


@pytest.fixture(scope="module")
def slurm():
    with local_slurm.cluster():
        yield


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "my runs").mkdir()
    return tmp_path / "my runs"


def sbatch(folder, options, *words):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return call("sbatch", "--parsable", *options, SCRIPT, *words, cwd=folder, env=os.environ | {"PATH": path})


def logs(folder):
    return "\n".join(path.read_text() for path in sorted([*folder.rglob("*.out"), *folder.rglob("*.log")]))


def long_training(folder, model, steps):
    """Its first checkpoint comes early, so most of it is left when a test reacts to that."""
    train = {"learning_rate": 1e-3, "per_device_train_batch_size": 4, "max_steps": steps, "save_steps": 10}
    train |= {"neftune_noise_alpha": 5, "disable_tqdm": True}
    return tiny.write_recipe(folder, model, 60, train=train, rounds={"sft": {"builder": "answers"}}, sample=SAMPLE)


def in_mid_training(job, run):
    checkpoints = run / "rounds/sft/checkpoints"
    wait_for(lambda: any(checkpoints.glob("*/complete")) or set(local_slurm.states(job)) <= local_slurm.ENDED, "a step")
    assert any(checkpoints.iterdir()), logs(run.parent)


@pytest.mark.slow
def test_a_sampling_array_draws_what_one_process_draws(planted, folder):
    recipe = tiny.write_recipe(folder, planted, 60, rounds={"sft": {"builder": "idk"}}, sample=SAMPLE)
    words = ["sample", recipe, "--round", "sft", "--prompt.system", AWKWARD]
    assert final_states(sbatch(folder, ["--array=1-3:2"], *words)) == ["COMPLETED"] * 2, logs(folder)

    assert run_here(Command([*words, "--output_dir", folder / "alone"])).status == 0
    ours, theirs = (list(read_shards(folder / name / "rounds/sft/samples")) for name in ("run", "alone"))
    assert ours == theirs
    assert read_json(folder / "run/stages/sft.sample.json") == read_json(folder / "alone/stages/sft.sample.json")
    assert yaml.safe_load((folder / "run/recipe.yaml").read_text())["prompt"]["system"] == AWKWARD
    assert not (folder / "injected").exists()
    assert not list(folder.glob(".job-*"))


def test_an_array_with_gaps_is_refused(folder):
    assert final_states(sbatch(folder, ["--array=0,1,5"], "sample", "quickstart")) == ["FAILED"] * 3
    assert logs(folder).count("have gaps") == 3


@pytest.mark.slow
def test_a_job_warned_of_its_time_limit_requeues_and_ends_with_the_same_weights(planted, folder):
    recipe = long_training(folder, planted, 100)
    job = sbatch(folder, [], "run", recipe)
    in_mid_training(job, folder / "run")
    call("scancel", "--batch", "--signal=USR1", job)
    assert final_states(job) == ["COMPLETED"], logs(folder)

    assert "Restarts=1" in call("scontrol", "show", "job", job)
    assert "Resuming from" in logs(folder)
    assert run_here(Command(["run", recipe, "--output_dir", folder / "unbroken"])).status == 0
    assert_same_weights(folder / "run/model", folder / "unbroken/model")


def test_a_failing_job_is_not_requeued(folder):
    job = sbatch(folder, [], "run", "no_such_recipe")
    assert final_states(job) == ["FAILED"]
    assert "Restarts=0" in call("scontrol", "show", "job", job)
    assert "There is no recipe file" in logs(folder)


@pytest.mark.slow
def test_a_crash_on_one_node_is_not_taken_for_preemption_by_the_other(planted, folder):
    (folder / "crashing.py").write_text(CRASHING_ON_ONE_NODE)
    job = sbatch(folder, ["--nodes=2"], "run", tiny.write_recipe(folder, planted), "--grader=crashing:grade")
    assert final_states(job) == ["FAILED"]
    assert "The first node was told to stop" in logs(folder)
    assert "Restarts=0" in call("scontrol", "show", "job", job)


@pytest.mark.slow
def test_a_cancelled_job_saves_and_stays_cancelled(planted, folder):
    job = sbatch(folder, [], "run", long_training(folder, planted, 10_000), "--train.save_total_limit=2")
    in_mid_training(job, folder / "run")
    call("scancel", job)
    assert final_states(job) == ["CANCELLED"]
    assert "stopped before the end" in logs(folder)
    assert "Requeueing" not in logs(folder)


@pytest.mark.slow
def test_two_node_jobs_share_their_nodes_and_a_preempted_one_ends_with_the_same_weights(planted, folder):
    recipe = long_training(folder, planted, 50)
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # if it is taken already, so much the better
            stack.enter_context(socket.create_server(("127.0.0.1", 29500)))  # the launchers' usual port
        jobs = {
            name: sbatch(folder, ["--nodes=2"], "run", recipe, f"--output_dir={name}", f"--prompt.system={AWKWARD}")
            for name in ("preempted", "unbroken")
        }
        in_mid_training(jobs["preempted"], folder / "preempted")
        assert local_slurm.states(jobs["unbroken"]) != ["PENDING"]
        call("scancel", "--signal=TERM", jobs["preempted"])  # to the job's steps, as when a grace time begins
        assert [final_states(job) for job in jobs.values()] == [["COMPLETED"]] * 2, logs(folder)

    assert logs(folder).count("Training on 2 ranks (DistributedDataParallel)") == 3
    assert "Resuming from" in logs(folder)
    assert_same_weights(folder / "preempted/model", folder / "unbroken/model")
    assert yaml.safe_load((folder / "unbroken/recipe.yaml").read_text())["prompt"]["system"] == AWKWARD


@pytest.mark.slow
def test_submit_runs_a_chain_with_an_array_and_two_nodes_on_the_questions_as_submitted(
    planted, folder, cli, monkeypatch
):
    monkeypatch.chdir(folder)
    train = {"learning_rate": 1e-3, "per_device_train_batch_size": 4, "max_steps": 2}
    recipe = tiny.write_recipe(folder, planted, 60, train=train, rounds={"sft": {"builder": "idk"}}, sample=SAMPLE)
    site = {
        "sbatch": {"comment": AWKWARD, "time": "30"},
        "setup": 'echo "set up for $SLURM_JOB_NAME"',
        "env": {"GREETING": AWKWARD},
        "container": ["bash", "-c", 'echo "$GREETING" "$HF_HUB_OFFLINE"; exec "$@"', "container"],
        "python": sys.executable,
        "sample": {"array": 2},
        "train": {"config_file": "zero3", "sbatch": {"nodes": 2}},
    }
    (folder / "site.yaml").write_text(yaml.safe_dump(site))
    # The planted model has never seen a system message, and may know nothing under this one.
    words = ["submit", recipe, "--site", "site.yaml", "--prompt.system", AWKWARD, "--min_known_share=0"]
    status, out, _ = cli(*words)
    assert status == 0
    jobs = {name: job for job, name in map(str.split, out.splitlines())}
    assert list(jobs) == ["sft.sample", "sft.build", "sft.train", "evaluate"]
    assert f"Comment={AWKWARD}" in call("scontrol", "show", "job", jobs["evaluate"])
    status, _, errors = cli(*words)
    assert (status, "still has jobs in the queue" in errors) == (2, True)
    (folder / "questions.csv").rename(folder / "moved.csv")

    assert [final_states(job) for job in jobs.values()] == [["COMPLETED"] * n for n in (2, 1, 1, 1)], logs(folder)
    for line in ("Training on 2 ranks (DeepSpeedEngine, ZeRO-3)", "set up for run.sft.train", f"{AWKWARD} 1"):
        assert line in logs(folder)
    assert "tuned" in read_json(folder / "run/metrics.json")["sets"]["test"]
    assert not (folder / "injected").exists()
    (folder / "moved.csv").rename(folder / "questions.csv")
    status, out, errors = cli(*words)
    assert (status, out, "Every stage" in errors) == (0, "", True)


def test_a_chain_that_slurm_refuses_in_part_leaves_nothing_queued(planted, folder, cli):
    flags = ["--site.sbatch.hold=true", "--site.train.sbatch.partition=nowhere"]
    status, out, errors = cli("submit", tiny.write_recipe(folder, planted), *flags)
    assert (status, out) == (2, "")
    assert "partition" in errors
    assert call("squeue", "--noheader") == ""
