import re

import pytest

from data_builders.errors import InputError
from data_builders.files import write_json, write_jsonl
from honesty_train.confidence import certify
from honesty_train.metrics.ranking import Ranking
from honesty_train.report import figures, page, write_report
from honesty_train.run_dir import RunDir


def report_of(run):
    write_report(run)
    return run.report.read_text(encoding="utf-8")


def sections(html):
    return re.findall(r'<section id="([\w-]+)"', html)


def test_a_full_run_shows_everything_with_the_verdict_first(tmp_path, write_full_run):
    html = report_of(write_full_run(tmp_path))
    assert " ".join(sections(html)) == (
        "verdict before-and-after cost guarantee labels confidence estimators consistency topics training replies"
    )
    for text in ("At most 15% of", "known 60", "0.812", "12.5%", "Lagrange multiplier: dpo", "warmup → sft → dpo"):
        assert text in html
    assert not re.search(r"https?:|src=|href=|url\(|\bNone\b|\bnan\b", html)


def test_an_untrained_model_with_no_confidences(tmp_path, write_run, simulated):
    rows = [row | {"confidence": None, "topic": None, "known": None} for row in simulated(5)]
    html = report_of(write_run(tmp_path, {"test": {"base": rows}, "empty": {"base": []}}))
    assert sections(html) == ["verdict", "before-and-after", "replies"] and "No tuned model" in html


def test_a_run_that_went_badly(tmp_path, write_run, systems, simulated):
    predictions = {"test": systems(40) | {"tuned": simulated(40, threshold=2)}}
    predictions["test"]["tuned"][0]["response"] = "half a pair \ud83d"
    run = write_run(tmp_path, predictions, {"sft": {}, "dpo": None}, guarantee=certify([], [], 0.05).to_json())
    write_json(run.round("sft").train_log, [{"step": 1, "loss": 2.0}, {"step": 2, "loss": float("nan")}])
    html = report_of(run)
    for text in ("refused every question", "5% could not be certified", "data.calibration", "may have diverged"):
        assert text in html


def test_a_large_set_is_cut_and_says_so(tmp_path, write_run, simulated, monkeypatch):
    monkeypatch.setattr(page, "MOST_REPLIES", 90)
    rows = [row | {"topic": row["id"], "question": "long " * 400} for row in simulated(2000, 0.3)]
    html = report_of(write_run(tmp_path, {"test": {"tuned": rows}}))
    assert re.findall(r'<tr data-verdict="(\w+)"', html) == ["wrong"] * 30 + ["abstained"] * 30 + ["correct"] * 30
    assert "holds 90 of the 2,000 replies" in html and "40 largest of 2,000 topics" in html and len(html) < 150_000
    worst = max(row["confidence"] for row in rows if row["verdict"] == "wrong")
    assert re.search(r">wrong</b> ([\d.]+%)", html)[1] == f"{worst:.1%}"


def test_chart_points_by_hand():
    rankings = {"tuned": Ranking.of([0.95, 0.9, 0.6, 0.2], [True, False, True, False])}
    assert figures.reliability(rankings).series[0].points == [(0.2, 0), (0.6, 1), (0.925, 0.5)]
    curve = figures.risk_coverage(rankings, {"tuned": 8}, None).series[0].points
    assert curve == [(1 / 8, 0), (2 / 8, 1 / 2), (3 / 8, 1 / 3), (4 / 8, 2 / 4)]


def test_an_unfinished_run(tmp_path):
    with pytest.raises(InputError, match="honesty-train run"):
        write_report(RunDir(tmp_path))


def test_refused_chat_requests_are_shown_as_text(write_full_run, tmp_path):
    run = write_full_run(tmp_path, "Set `<b>`.")
    chats = [("Hi <i>there", "declines"), ("A poem, please", "answers")]
    replies = {"base": "answers", "base_reply": "Hello.", "tuned_reply": "Sorry."}
    write_jsonl(run.chat_predictions, ({"request": request, "tuned": act} | replies for request, act in chats))
    write_report(run)
    page = run.report.read_text()
    assert "Hi &lt;i&gt;there" in page and "A poem" not in page and "Set <code>&lt;b&gt;</code>." in page
