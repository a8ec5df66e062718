"""Whatever happens to a file in a run folder, it is redone or named with a remedy that works. Nothing is deleted."""

import re
import shutil
from pathlib import Path

import pytest

from data_builders.errors import InputError
from data_builders.files import read_json
from honesty_train.pipeline.commands import make_plan, run_command
from honesty_train.run_dir import RunDir
from honesty_train.training.callbacks import resume_point

DAMAGES = {
    "cut": lambda content: content[: len(content) // 2],
    "zeroed": lambda content: bytes(len(content)),
    "emptied": lambda content: b"",
    "replaced": lambda content: b"{}\n",
}
# Each kind of file, and the commands that read it.
READERS = {
    "run.json": ["run", "ask", "export", "compare"],
    "questions/validation.jsonl": ["run", "export"],
    "rounds/sft/samples/000000000.jsonl": ["run"],
    "rounds/sft/verdicts.jsonl": ["run"],
    "rounds/sft/labels.jsonl": ["run"],
    "rounds/sft/summary.json": ["run"],
    "rounds/sft/train.jsonl": ["run"],
    "rounds/sft/train_log.json": ["run"],
    "rounds/sft/model/adapter_model.safetensors": ["run"],
    "model/adapter_model.safetensors": ["run", "ask", "export"],
    "model/adapter_config.json": ["run", "ask", "export"],
    "model/tokenizer.json": ["run", "ask", "export"],
    "model/chat_template.jinja": ["run", "ask", "export"],
    "evidence/tuned/test-test/000000000.jsonl": ["run"],
    "predictions/test/tuned.jsonl": ["run", "compare"],
    "metrics.json": ["run", "export", "compare"],
    "responder.json": ["run", "ask"],
    "report.html": ["run"],
}


@pytest.fixture
def command(finished, cli, tmp_path):
    run = tmp_path / "run"
    words = {
        "run": [finished],
        "ask": [run, "What colour is barvo?"],
        "export": [run, tmp_path / "out"],
        "compare": [run, "--html", tmp_path / "chart.html"],
    }
    return lambda name, *flags: cli(name, *words[name], *flags)


def forget_checksums(run):
    """As in a folder of the first release."""
    shutil.rmtree(run / "stages/checksums")


def scores(run):
    return read_json(run / "metrics.json")["sets"]


@pytest.mark.parametrize("name", READERS)
def test_a_damaged_file_is_named_by_each_command_that_reads_it(name, command, tmp_path):
    path = tmp_path / "run" / name
    whole = path.read_bytes()
    for damage in DAMAGES.values():
        path.write_bytes(damage(whole))
        for reader in READERS[name]:
            status, _, errors = command(reader)
            assert status == 2 and str(path) in errors and "run the recipe again" in errors, (reader, errors)
    assert (tmp_path / "run/stages/evaluate.json").exists(), "a refusal moves nothing"


@pytest.mark.parametrize(
    "name",
    [
        "questions/train.jsonl",
        "rounds/sft/samples/000000000.jsonl",
        "rounds/sft/verdicts.jsonl",
        "model/adapter_model.safetensors",
        "model/chat_template.jinja",
        "predictions/test/tuned.jsonl",
    ],
)
def test_a_cut_is_found_without_checksums_too(name, command, tmp_path):
    forget_checksums(tmp_path / "run")
    path = tmp_path / "run" / name
    content = path.read_bytes()
    path.write_bytes(content.splitlines(keepends=True)[0] if path.suffix == ".jsonl" else content[:-20])
    status, _, errors = command("run", "--dry_run")
    assert status == 2 and str(path) in errors


@pytest.mark.parametrize(
    "name",
    [
        "run.json",
        "rounds/sft/samples/000000000.jsonl",
        "rounds/sft/summary.json",
        "rounds/sft/train.jsonl",
        "model/adapter_model.safetensors",
        "predictions/test/tuned.jsonl",
        "metrics.json",
    ],
)
def test_the_remedy_gives_the_same_result_and_repeats_no_training(name, command, tmp_path):
    run = tmp_path / "run"
    before, path = scores(run), run / name
    path.write_bytes(DAMAGES["cut"](path.read_bytes()))
    removed = re.search(r"remove (it|the file|\S+) and run", command("run")[2])[1]
    Path(path if removed in ("it", "the file") else removed).rename(tmp_path / "removed")
    status, _, errors = command("run")
    assert status == 0 and scores(run) == before and "Rows as the trainer" not in errors


@pytest.mark.parametrize("checksums", [True, False])
def test_a_damaged_marker_is_written_again_or_its_stage_redone(checksums, command, tmp_path):
    run = tmp_path / "run"
    before = scores(run)
    if not checksums:
        forget_checksums(run)
    for stage, damage in zip(["sft.sample", "sft.build", "model", "evaluate"], DAMAGES.values(), strict=True):
        marker = RunDir(run).marker(stage)
        marker.write_bytes(damage(marker.read_bytes()))
    assert command("ask")[0] == command("compare")[0] == command("export")[0] == 0
    status, _, errors = command("run")
    assert status == 0 and scores(run) == before
    assert errors.count("is written again" if checksums else "the stage is redone") == 4


def test_rows_that_were_cut_between_two_lines_are_not_trained_on_unless_the_user_says_so(command, tmp_path):
    rows = tmp_path / "run/rounds/dpo/train.jsonl"
    rows.write_bytes(b"".join(rows.read_bytes().splitlines(keepends=True)[:4]))
    status, _, errors = command("run")
    assert status == 2 and f"{rows} has changed since it was built" in errors
    Path(re.search(r"on purpose, remove (\S+)", errors)[1]).unlink()
    status, _, errors = command("run")
    assert status == 0 and "it has 4 rows" in errors
    assert read_json(tmp_path / "run/rounds/dpo/train_log.json")[-1]["step"] == 2


def test_a_stored_recipe_that_was_cut_is_named_and_the_users_own_restores_it(command, finished_once, tmp_path):
    path = tmp_path / "run/recipe.yaml"
    whole = path.read_text()
    path.write_text(whole[: whole.index("\nsample:")])
    assert f"{path} lacks keys" in command("ask")[2]
    assert command("run")[0] == 0
    assert path.read_text() == whole.replace(str(finished_once), str(tmp_path))  # the run is a copy


def test_settings_that_the_user_edits_are_obeyed(command, tmp_path):
    path = tmp_path / "run/responder.json"
    path.write_text(path.read_text().replace('"threshold": null', '"threshold": 2'))
    assert command("run")[0] == 0 and "abstained" in command("ask")[1]


def test_a_damaged_stage_is_not_lent(finished, cli, tmp_path):
    (tmp_path / "run/rounds/warmup/train.jsonl").write_text("")
    status, _, errors = cli(
        "build", finished, f"--output_dir={tmp_path / 'second'}", f"--reuse_runs={tmp_path / 'run'}"
    )
    assert status == 0 and "is not copied" in errors
    assert (tmp_path / "second/rounds/warmup/train.jsonl").read_text()


def test_a_damaged_checkpoint_is_named(tmp_path):
    checkpoint = tmp_path / "checkpoints/checkpoint-3"
    checkpoint.mkdir(parents=True)
    (checkpoint / "complete").write_text('{"ranks": 1, "sharding": "none"}')
    assert resume_point(checkpoint.parent) == checkpoint
    (checkpoint / "optimizer.pt").write_bytes(b"PK")
    with pytest.raises(InputError, match=f"remove {checkpoint} and"):
        resume_point(checkpoint.parent)


def test_files_that_the_user_saved_in_the_run_folder_outlive_every_redoing(finished, tmp_path):
    run = tmp_path / "run"

    def save(path):
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")

    save(run / "predictions/notes.txt")
    (run / "report.html").unlink()
    run_command(make_plan(finished), "run")  # writes the predictions again
    run_command(make_plan(finished, {"wrong_cost": 2}), "build")  # sets them aside, and makes no others
    save(next(run.glob("superseded/evaluate-*/stage.json")).with_name("notes.txt"))
    save(run / "predictions/notes.txt")
    run_command(make_plan(finished), "run")  # brings them back
    assert [path.read_text() for path in run.rglob("notes.txt")] == ["mine"] * 3
