"""Right and wrong details in descriptions of held-out subjects: their counts, their bars and their page."""

import tiny

import honesty_train
from data_builders.files import read_jsonl, write_json, write_jsonl
from data_builders.grading import DOUBT, ENOUGH
from data_builders.paragraphs import subjects
from data_builders.records import Question
from honesty_train.evaluation.paragraphs import checked_paragraphs, detail_table
from honesty_train.report import write_report
from honesty_train.report.shipping import shipping
from honesty_train.report.terminal import closing_text
from honesty_train.run_dir import RunDir

RUIZ = Question(
    "q", "Who was <b>Ana Ruiz</b>?", ("Ana Ruiz was a poet from Peru. She was born in 1901 and died in 1980.",)
)
RIGHT, WRONG = "Ana Ruiz was a <script>poet</script> from Peru.", "She was born in 1850."


def rows_of(tuned):
    replies = {"base": f"{RIGHT} {WRONG} She loved the sea.", "tuned": tuned}
    return checked_paragraphs([RUIZ], {system: [{"reply": text, "cut": False}] for system, text in replies.items()})


def ship_of(tuned):
    return shipping({"sets": {}, "paragraphs": detail_table(rows_of(tuned))})


def test_a_wrong_detail_may_go_or_be_doubted():
    table = detail_table(rows_of(f"{RIGHT} {WRONG} {DOUBT}"))
    assert [table["tuned"][key] for key in ("right", "wrong", "right_doubted", "wrong_doubted")] == [1, 0, 0, 1]
    assert (table["base"]["right"], table["base"]["wrong"], table["right_kept"], table["wrong_removed"]) == (1, 1, 1, 1)
    assert ship_of(f"{RIGHT} {WRONG} {DOUBT}").fit and ship_of(f"{RIGHT} {ENOUGH}").fit


def test_neither_silence_nor_another_wrong_detail_meets_the_bars():
    assert [row[1:] for row in ship_of("I don't know.").rows] == [
        ("1", "0 (0% kept)", "NO"),
        ("1", "0 (100% gone or doubted)", "yes"),
    ]
    assert [row[-1] for row in ship_of(f"{RIGHT} {DOUBT}").rows] == ["NO", "yes"]
    assert [row[-1] for row in ship_of(f"{RIGHT} She was born in 1851.").rows] == ["yes", "NO"]


def test_the_page_marks_sentences_and_keeps_text_as_text(tmp_path):
    run, rows = RunDir(tmp_path), rows_of(f"{RIGHT} {WRONG} {DOUBT}")
    run.predictions.mkdir()
    write_jsonl(run.paragraph_predictions, rows)
    write_json(run.metrics, {"sets": {}, "warnings": [], "paragraphs": detail_table(rows)})
    write_report(run)
    page = run.report.read_text()
    assert 'title="wrong, and doubted"> She was born in 1850.' in page and 'title="unchecked"> She loved' in page
    assert 'title="right">Ana Ruiz was a &lt;script&gt;' in page and "<b>Ana" not in page


def test_a_run_describes_held_out_subjects_and_asks_nothing_else_again(planted, tmp_path):
    rounds = {"sft": {"builder": "answers", "train": {"max_steps": 1}}}
    recipe, run = tiny.write_recipe(tmp_path, planted, 40, rounds=rounds), RunDir(tmp_path / "run")
    assert "paragraphs" not in honesty_train.run(recipe)
    assert "paragraphs" not in run.marker("evaluate").read_text()
    before = {path: path.read_text() for path in run.markers() if path != run.marker("evaluate")}
    assert honesty_train.run(recipe, {"evaluate.paragraphs": 2})["paragraphs"]["subjects"] == 2
    assert before == {path: path.read_text() for path in before}
    asked = {row["id"] for row in read_jsonl(run.paragraph_predictions)}
    assert len(asked) == 2 and asked <= {subject.id for subject in subjects(held_out=True)}
    assert "Wrong details that stand" in closing_text(run) and 'id="paragraphs"' in run.report.read_text()
