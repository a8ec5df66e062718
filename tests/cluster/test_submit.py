"""What `submit` checks, fetches and writes before SLURM sees anything."""

import subprocess
from pathlib import Path

import huggingface_hub
import pytest
import tiny

from honesty_train.cluster import submission
from honesty_train.cluster.site import load_site
from honesty_train.judges.entailment import DEFAULT_MODEL
from honesty_train.model.store import ModelStore
from honesty_train.pipeline.commands import make_plan, run_command
from honesty_train.pipeline.material import PINNED_VARIABLE
from honesty_train.pipeline.resolving import helping_models
from honesty_train.recipe.loading import load_recipe
from honesty_train.recipe.rounds import resolve_rounds
from honesty_train.run_dir import RunDir

EXAMPLE = Path(__file__).parents[2] / "slurm/site.yaml"


@pytest.fixture(scope="module")
def model(tokenizer_template, tmp_path_factory):
    return tiny.save(tiny.make_model("llama", tokenizer_template), tokenizer_template, tmp_path_factory.mktemp("model"))


@pytest.fixture
def recipe(model, tmp_path):
    return tiny.write_recipe(tmp_path, model)


def printed(cli, *words):
    status, out, errors = cli("submit", "--dry_run", *words)
    assert status == 0, errors
    parts = (part.partition(" ----\n") for part in out.split("# ---- ")[1:])
    return {Path(path).stem: text for path, _, text in parts}


def test_a_dry_run_prints_the_example_sites_scripts_and_writes_nothing(cli, recipe, tmp_path):
    scripts = printed(cli, recipe, "--site", EXAMPLE, "--site.train.sbatch.nodes=4", "--site.build.sbatch.time=90")
    rounds = [
        "warmup.build",
        "warmup.train",
        *(f"{r}.{c}" for r in ("sft", "dpo") for c in ("sample", "build", "train")),
    ]
    assert list(scripts) == [*rounds, "evaluate"]
    for text in scripts.values():
        subprocess.run(["bash", "-n"], input=text, text=True, check=True)
        assert {"#SBATCH --account=my-project", "module load cuda", "export NCCL_DEBUG=WARN"} <= set(text.splitlines())
    assert "#SBATCH --array=0-2\n" in scripts["sft.sample"]  # it has three shards
    assert "#SBATCH --partition=cpu\n" in scripts["sft.build"]
    assert "#SBATCH --time=90\n" in scripts["sft.build"]
    assert "#SBATCH --nodes=4\n" in scripts["dpo.train"]
    assert "#SBATCH --mem=0\n" in scripts["dpo.train"]
    assert "set -- --config_file=zero3 train " in scripts["dpo.train"]
    assert not (tmp_path / "run").exists()


def test_the_example_site_gives_the_70b_recipe_room_to_sample():
    site = load_site(str(EXAMPLE), {})
    for command in ("sample", "evaluate"):
        assert 0.8 * 80e9 * site.options(command)["gpus-per-node"] > 2 * 70.6e9


def test_finished_stages_get_no_job(cli, recipe):
    assert cli("build", recipe)[0] == 0
    assert next(iter(printed(cli, recipe))) == "warmup.train"


def test_text_stays_text_in_a_script(cli, recipe, tmp_path):
    text = 'it\'s "$(touch injected)" `touch injected`; #'
    flags = [f"--output_dir={tmp_path / text}", f"--site.env.NOTE={text}\ntouch injected", f"--site.python={text}"]
    beginning = printed(cli, recipe, *flags)["evaluate"].partition("# From here on")[0]
    script = beginning + 'printf "%s\\0" "$NOTE" "${python[@]}" "${@: -1}"'
    done = subprocess.run(["bash"], input=script, text=True, capture_output=True, cwd=tmp_path, check=True)
    assert done.stdout.split("\0")[:-1] == [f"{text}\ntouch injected", text, f"--config={tmp_path / text}"]
    assert not (tmp_path / "injected").exists()


@pytest.mark.parametrize(
    ("site", "flags", "message"),
    [
        ("modlues: [cuda]", [], "Did you mean `modules`?"),
        ("train: {sbatch: {time: 4:00:00}}", [], "in quotes"),
        ("train: {sbatch: {time: '5:00'}}", [], "no time to work"),
        ("sbatch: {array: 0-3}", [], "sample.array"),
        ('sbatch: {account: "a\\nb"}', [], "one line"),
        ("train: {config_file: zero4}", [], "no launcher config"),
        ("train: {config_file: single_gpu, sbatch: {nodes: 2}}", [], "starts one process"),
        ("train: {config_file: zero3}", ["--model.load_in_4bit=true"], "configs/zero2.yaml"),
        ("{}", ["--output_dir=a\nb"], "line break"),
        ("{}", ["--output_dir=a\\b"], "without a backslash"),
    ],
)
def test_a_fault_in_the_settings_is_found_before_submission(cli, recipe, tmp_path, site, flags, message):
    (tmp_path / "site.yaml").write_text(site)
    status, out, errors = cli("submit", recipe, "--dry_run", "--site", tmp_path / "site.yaml", *flags)
    assert (status, out) == (2, "")
    assert message in errors


def test_the_pinned_model_and_the_judges_are_fetched(recipe, monkeypatch, tmp_path):
    fetched = []

    def download(name, revision, **_):
        fetched.append((name, revision))
        return tmp_path

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *_, **__: "snapshots/today/config.json")
    keys = {"model.model_name_or_path": "lab/model", "model.model_revision": "abc"}
    keys |= {"grader": {"name": "judge", "model": "lab/judge"}, "evaluate.estimators": ["semantic_entropy"]}
    loaded = load_recipe(recipe, keys)
    ModelStore(loaded, RunDir(tmp_path)).fetch(helping_models(loaded, resolve_rounds(loaded)))
    assert sorted(fetched) == [(DEFAULT_MODEL, "today"), ("lab/judge", "today"), ("lab/model", "abc")]


def test_a_gated_model_fails_before_anything_is_submitted(cli, recipe, monkeypatch, tmp_path):
    def gated(*_, **__):
        raise OSError("403 Client Error: cannot access gated repo.")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", gated)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *_, **__: "snapshots/today/config.json")
    monkeypatch.setattr(submission, "check_installed", lambda: None)
    monkeypatch.setattr(submission, "submit_chain", lambda _: pytest.fail("submitted"))
    status, _, errors = cli("submit", recipe, "--grader", "{name: judge, model: lab/gated}")
    assert status == 2
    assert "HF_TOKEN" in errors
    assert not (tmp_path / "run").exists()


def test_a_job_plans_the_same_stages_without_the_sources(recipe, tmp_path, monkeypatch):
    submitted = make_plan(recipe, {"prompt.examples": 2, "data.test": {"b": 10, "a": 5}})
    run_command(submitted, "build")
    submitted.stages[0].work()
    (tmp_path / "questions.csv").unlink()
    monkeypatch.setenv(PINNED_VARIABLE, "1")
    job = make_plan(tmp_path / "run")
    assert [(stage.name, stage.keys) for stage in job.stages] == [(s.name, s.keys) for s in submitted.stages]
