"""A run that cannot do what its recipe asks corrects that, stops before its costly work, or says so at the end."""

import html

import pytest
import tiny

from data_builders.files import read_json
from data_builders.questions import DataSettings, load_splits
from honesty_train.model.local import LocalModel
from honesty_train.training.callbacks import Checkpointing

IDK = {"sft": {"builder": "idk"}}


@pytest.mark.parametrize(("count", "validation"), [(96, 24), (400, 100), (600, 100)])
def test_validation_has_a_floor_and_calibration_is_taken_only_for_a_guarantee(count, validation, tmp_path):
    settings = DataSettings(train=str(tiny.write_questions(tmp_path / "questions.csv", count)))
    splits = load_splits(settings, 0)
    assert (len(splits.validation), len(splits.calibration)) == (validation, 0)
    assert len(load_splits(settings, 0, certifies=True).calibration) == validation


def test_a_size_in_quotes_is_a_size():
    assert DataSettings(validation="300", test="0.25", calibration="0").model_dump(exclude_unset=True) == {
        "validation": 300,
        "test": 0.25,
        "calibration": 0,
    }


@pytest.mark.parametrize("flags", [[], ["--dry_run"]])
@pytest.mark.parametrize(
    ("flag", "remedy"),
    [("--fit_refusal_point=true", "--data.validation=30"), ("--evaluate.max_error_rate=0.01", "data.calibration")],
)
def test_too_few_held_out_questions_stop_a_run_at_once(flag, remedy, flags, planted, cli, tmp_path, monkeypatch):
    monkeypatch.setattr(LocalModel, "generate", lambda *_: pytest.fail("sampled"))
    status, _, errors = cli("run", tiny.write_recipe(tmp_path, planted, count=60, rounds=IDK), flag, *flags)
    assert status == 2 and remedy in errors


def test_a_model_that_knows_too_few_validation_questions_is_not_trained(planted, cli, tmp_path, monkeypatch):
    monkeypatch.setattr(Checkpointing, "on_step_begin", lambda *_, **__: pytest.fail("trained"))
    names = [*sorted(tiny.KNOWN)[:20], *sorted(set(tiny.NAMES) - tiny.KNOWN)[:130]]
    rows = "".join(f"{tiny.question(name)},{tiny.FACTS[name]}\n" for name in names)
    (tmp_path / "hard.csv").write_text(f"question,answer\n{rows}")
    data = {"train": str(tmp_path / "hard.csv"), "validation": 24}
    status, _, errors = cli("run", tiny.write_recipe(tmp_path, planted, data=data, rounds=IDK, fit_refusal_point=True))
    assert status == 2 and "of such questions right" in errors and "--data.validation=" in errors


def test_what_a_run_could_not_do_is_in_the_closing_text_the_report_and_the_card(planted, cli, tmp_path, no_more_room):
    # Three steps at a rate of 0 teach no refusal, and one token holds no answer with its stop token.
    keys = {"rounds": IDK, "train": {"learning_rate": 0, "max_steps": 3}, "sample": {"n": 2, "max_new_tokens": 1}}
    status, output, errors = cli("run", tiny.write_recipe(tmp_path, planted, **keys))
    assert status == 0 and cli("export", tmp_path / "run", tmp_path / "out")[0] == 0, errors
    warnings = read_json(tmp_path / "run/metrics.json")["warnings"]
    report, card = html.unescape((tmp_path / "run/report.html").read_text()), (tmp_path / "out/README.md").read_text()
    for words in ("of the reference answers do not fit", "many replies were cut"):
        assert words in " ".join(warnings) and words in output and words in report and words in card
