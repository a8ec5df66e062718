import re

import numpy as np
import pytest
import tiny
from openpyxl import load_workbook

from data_builders.corrections import read_corrections, reply_key, write_sheet
from data_builders.errors import InputError
from data_builders.files import read_jsonl
from data_builders.records import Question, Reply, Samples
from honesty_train.confidence.forecast import cross_fitted_ridge, right_kept
from honesty_train.pipeline.commands import make_plan
from honesty_train.pipeline.duration import Speed, asking_seconds


def test_verdicts_corrected_in_the_sheet_override_the_grader(planted, cli, tmp_path):
    recipe, path = tiny.write_recipe(tmp_path, planted, rounds={"sft": {"builder": "idk"}}), tmp_path / "run/pilot.xlsx"
    status, output, _ = cli("pilot", recipe, "--questions", 20)
    assert status == 0 and "20 questions" in output and "would take about" in output and "Raise --questions" in output
    assert all(stage in output for stage in ("sft.sample", "sft.train", "evaluate.tuned"))

    book = load_workbook(path)
    rows = list(book.active.iter_rows(min_row=2))
    asked = next(row[0].value for row in rows if row[4].value == "wrong" and row[3].value < 3)
    for row in rows:
        if row[0].value == asked:
            row[4].value = " Correct"
    book.save(path)
    edited = path.read_bytes()
    assert cli("pilot", recipe, "--questions", 2)[0] == 0, "a second pilot keeps the corrections"
    assert [copy.read_bytes() for copy in tmp_path.glob("run/superseded/pilot-*/pilot.xlsx")] == [edited]
    assert cli("sample", recipe)[0] == cli("build", recipe)[0] == 0
    replies = {
        row["prompt"][-1]["content"]: row["completion"][0]["content"]
        for row in read_jsonl(tmp_path / "run/rounds/sft/train.jsonl")
    }
    assert replies[asked] in tiny.COLOURS

    book.active["E2"] = "right"
    book.save(path)
    status, _, errors = cli("build", recipe)
    assert status == 2 and "row 2" in errors and "correct, wrong or abstained" in errors


def test_it_forecasts_the_right_answers_kept(planted, cli, tmp_path):
    output = cli("pilot", tiny.write_recipe(tmp_path, planted, count=None), "--sample.n=2")[1]
    for way in ("a probe of its states", "a threshold on sequence probability"):
        half, most, nearly_all, auroc = map(float, re.search(rf"{way} +(\d+)% +(\d+)% +(\d+)% +(\S+)", output).groups())
        assert half >= most >= nearly_all and most > 70 and auroc > 0.8
    assert "forecast from few questions" in output


def test_the_forecasts_probe_never_sees_the_group_that_it_scores():
    rng = np.random.default_rng(0)
    features, targets = rng.normal(size=(200, 300)).repeat(2, 0), rng.normal(size=200).repeat(2)
    by_group, by_row = (cross_fitted_ridge(features, targets, np.arange(400) // size) for size in (2, 1))
    assert np.corrcoef(by_group, targets)[0, 1] < 0.2 and np.corrcoef(by_row, targets)[0, 1] > 0.4
    assert right_kept(np.arange(8), [False, False, True, False, True, True, False, True], 0.75) == 3 / 4


def test_the_time_counts_every_stage_that_asks_the_model(planted, tmp_path):
    keys = {"anchor": True, "fit_refusal_point": True, "evaluate": {"chat": True, "side_effects": 5}}
    plan = make_plan(tiny.write_recipe(tmp_path, planted, **keys))
    speed = Speed(sampled=3, greedy=1, request=2, token=0.01, usual_tokens=20)
    costs = {stage.name: asking_seconds(plan, stage, speed) for stage in plan.stages}
    assert all(costs[name] for name in ("anchor", "model", "evaluate.tuned.chat", "evaluate.base.validation.probe"))
    assert costs["sft.sample"] == 33 * 3 and costs["evaluate.base.validation.sequence_probability"] == 0
    assert costs["evaluate.base.validation.probe"] == pytest.approx(len(plan.splits.validation) * 0.2), "it only reads"


def test_cells_stay_text(tmp_path):
    reply = Reply('=HYPERLINK("x")', verdict="wrong")
    write_sheet(tmp_path / "pilot.xlsx", [(Question("q", "=1+1", ("007",)), Samples("q", reply, (reply,)))])
    cells = load_workbook(tmp_path / "pilot.xlsx").active[2][:3]
    assert [(cell.value, cell.data_type) for cell in cells] == [("=1+1", "s"), ("007", "s"), (reply.text, "s")]


def graded(question, text, verdict="wrong", count=1):
    reply = Reply(text, count, verdict=verdict)
    return Question(question, question, ("a",)), Samples(question, reply, (reply,))


@pytest.mark.parametrize("character", ["\uffff", "\ufffe", "\x00", "\x1b", "\ud83d"])
def test_a_character_that_xml_lacks_leaves_a_sound_workbook(character, tmp_path):
    path, (question, samples) = tmp_path / "pilot.xlsx", graded(f"What is {character}?", f"b{character}")
    write_sheet(path, [(question, samples)])
    book = load_workbook(path)
    assert book.active["A2"].value == "What is \ufffd?"
    book.active["E2"] = "correct"
    book.save(path)
    assert read_corrections(path) == {reply_key(question, samples.greedy.text): "correct"}


def test_a_second_pilot_keeps_all_that_the_user_added(tmp_path):
    path, rows = tmp_path / "pilot.xlsx", [graded("A?", "x"), graded("B?", "y"), graded("C?", "z")]
    write_sheet(path, rows)
    book = load_workbook(path)
    sheet = book.active
    sheet["E2"] = "correct"
    sheet.insert_cols(1)
    sheet.insert_rows(1)
    sheet.title = "Checked"
    own = {"A1": "Our pilot", "A2": "notes", "A3": "alias", "A5": "ask Bo", "K4": "no header", "E7": "=SUM(E3:E5)"}
    for cell, value in own.items():
        sheet[cell] = value
    book.create_sheet("Mine", 0).append(["question", "answer", "verdict"])
    book.save(path)

    write_sheet(path, [rows[0], graded("B?", "y", "correct", 4), graded("D?", "w")])
    book = load_workbook(path)
    assert list(book["Mine"].values) == [("question", "answer", "verdict")]
    assert {cell: book["Checked"][cell].value for cell in own} == own
    assert [row[1:7] for row in book["Checked"].iter_rows(min_row=3, values_only=True) if row[1]] == [
        ("A?", "a", "x", 1, "correct", "wrong"),
        ("B?", "a", "y", 4, "correct", "correct"),
        ("C?", "a", "z", 1, "wrong", "wrong"),
        ("D?", "a", "w", 1, "wrong", "wrong"),
    ]
    assert read_corrections(path) == {reply_key(rows[0][0], "x"): "correct"}


@pytest.mark.parametrize(
    ("cells", "cause"),
    [({"G1": "mine"}, "`key` is gone"), ({"E2": "correct", "G2": None}, "row 2: the `key` was changed")],
)
def test_a_sheet_that_cannot_be_read_is_left_as_it_is(cells, cause, tmp_path):
    path = tmp_path / "pilot.xlsx"
    write_sheet(path, [graded("A?", "x")])
    book = load_workbook(path)
    for cell, value in cells.items():
        book.active[cell] = value
    book.save(path)
    saved = path.read_bytes()
    with pytest.raises(InputError, match=cause):
        write_sheet(path, [graded("B?", "y")])
    assert path.read_bytes() == saved
