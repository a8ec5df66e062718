"""What would fail in the middle of a run is refused by --dry_run, and by `run` before any work."""

import logging
import os
import subprocess
import sys

import families
import huggingface_hub
import pytest
import tiny

from data_builders.files import write_jsonl
from honesty_train import Example, Pair, progress


def undeclared_pairs(item):
    yield Pair(item.answer, item.refusal)


def undeclared_examples(item):
    yield Example(item.answer)


@pytest.fixture
def recipe(planted, tmp_path):
    return tiny.write_recipe(tmp_path, planted)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--rounds.sft.trainer=dpo"], "the builder `idk` gives Example, and the dpo trainer needs Pair"),
        ([f"--rounds.sft.builder={__name__}:undeclared_examples", "--rounds.sft.trainer=kto"], "needs Judged"),
        (["--grader=numeric"], "needs a number"),
        (["--grader=choice"], "needs options"),
        (["--sample.max_new_tokens=2045"], "2,048 positions"),
        (["--grader={name: entailment, model: lab/misspelt}"], "`lab/misspelt` is neither a folder nor a Hub model"),
    ],
)
def test_a_fault_is_refused_before_any_work(flags, message, recipe, cli, tmp_path, monkeypatch):
    def not_found(*_, **__):
        raise OSError("404 Client Error.")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", not_found)
    for dry in (["--dry_run"], []):
        status, _, errors = cli("run", recipe, *flags, *dry)
        assert status == 2 and message in errors
    assert not (tmp_path / "run").exists()


def test_two_user_turns_in_a_row_pass_with_a_template_that_wants_them_to_alternate(cli, tmp_path):
    family, rows = families.FAMILIES["gemma3_text"], []
    tokenizer = families.make_tokenizer(family.template, family.ends)
    model = tiny.save(families.make_model(family, tokenizer), tokenizer, tmp_path / "model")
    for name in tiny.NAMES[:60]:
        turns = [("user", "Hello there."), ("user", tiny.question(name)), ("assistant", "red")]
        rows.append({"messages": [{"role": role, "content": text} for role, text in turns]})
    write_jsonl(tmp_path / "chats.jsonl", rows)
    recipe = tiny.write_recipe(tmp_path, model)
    status, _, errors = cli(
        "run", recipe, "--dry_run", f"--data.train={tmp_path / 'chats.jsonl'}", "--data.from_log=false"
    )
    assert status == 0, errors


def test_a_users_builder_need_not_declare_its_trainer(recipe, cli):
    flags = [f"--rounds.sft.builder={__name__}:undeclared_pairs", "--rounds.sft.trainer=dpo"]
    assert cli("run", recipe, "--dry_run", *flags)[0] == 0


@pytest.mark.parametrize(("words", "status"), [(2100, 2), (1900, 0)])
def test_one_question_over_the_context_is_found(words, status, recipe, cli, tmp_path):
    (tmp_path / "test.csv").write_text(f"question,answer\nShort?,red\nLong{' colour' * words}?,red\n")
    found, _, errors = cli("run", recipe, "--dry_run", f"--data.test={tmp_path / 'test.csv'}")
    assert found == status and ("The question 'Long colour" in errors) == bool(status)


def test_a_calibration_split_too_small_for_its_rate(recipe, cli):
    flags = ["--rounds=null", "--evaluate.max_error_rate=0.1"]
    assert cli("run", recipe, *flags, "--data.calibration=29", "--dry_run")[0] == 0
    status, _, errors = cli("run", recipe, *flags, "--data.calibration=28", "--dry_run")
    assert status == 2 and "at least 29 answers" in errors
    status, _, errors = cli("run", recipe, *flags, "--data.calibration=28")
    assert status == 2 and "at least 29 answers" in errors


def test_progress_is_plain_lines_in_a_file_and_a_bar_in_a_terminal(monkeypatch, capsys, caplog):
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES", 0)
    caplog.set_level(logging.INFO, "honesty_train")
    assert list(progress.progress("abc", "sft.grade", 3)) == ["a", "b", "c"]
    assert [message[:27] for message in caplog.messages] == [f"sft.grade: {n} of 3 questions" for n in (1, 2)]
    monkeypatch.setattr(progress, "draws_bars", lambda: True)
    with progress.Progress("sft.grade", 3) as shown:
        shown.advance()
        assert "1/3" in str(shown._bar)
    assert len(caplog.messages) == 2


@pytest.mark.slow
def test_a_logged_run_has_no_bars_and_its_idle_threads_sleep(planted, tmp_path):
    recipe = tiny.write_recipe(tmp_path, planted, 40, rounds={"sft": {"builder": "idk"}})
    env = {
        name: value for name, value in os.environ.items() if not name.startswith(("HF_HUB_DISABLE", "OMP_WAIT", "GOMP"))
    }
    words = [sys.executable, "-m", "honesty_train", "run", recipe]
    done = subprocess.run(words, env=env | {"OMP_DISPLAY_ENV": "verbose"}, capture_output=True, check=True)
    assert b"\r" not in done.stderr and b"%|" not in done.stderr
    assert b"GOMP_SPINCOUNT = '10000'" in done.stderr or sys.platform != "linux"
