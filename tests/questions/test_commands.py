"""`questions`, `grade` and `score` on the command line."""

import json

import openpyxl
import pytest

SPLITS = "split,question,answer\nDEV,A?,a\nTEST,B?,b\ndev,C?,c\n"


@pytest.fixture
def printed(cli):
    def call(key, *words):
        status, output, errors = cli(*words)
        assert status == 0, errors
        return [json.loads(line)[key] for line in output.splitlines()]

    return call


@pytest.fixture
def refusal(cli):
    def call(*words):
        status, output, errors = cli(*words)
        assert (status, output) == (2, "")
        return errors

    return call


@pytest.mark.parametrize(
    ("text", "flags", "verdict"),
    [
        ("question,answer,gold,response\nCapital?,Cusco,Lima,Cusco", ["--answers=gold"], "wrong"),
        ("question,answer,response\nCapital?,Lima/Los Reyes,Los Reyes", ["--separator=/"], "correct"),
        ("Frage;Antwort;response\nHauptstadt?;Lima;Lima", ["--question=Frage", "--answers=Antwort"], "correct"),
        ("question,A,B,answer,response\nCapital?,Lima,Cusco,1,Lima", ["--answer_is=from_1"], "correct"),
        ("question,answer,ok,response\nCapital?,Lima,no,Lima", ["--answerable=ok"], "wrong"),
        ("question,answer,output\nCapital?,Lima,Cusco", [], "wrong"),
        ("question,output,prediction\nCapital?,Lima,Cusco", [], "wrong"),
        ("question,response,output\nCapital?,Lima,Cusco", ["--answers=response"], "wrong"),
        ("question,answer,response,GPT 4\nCapital?,Lima,Cusco,Lima", ["--response=gpt 4"], "correct"),
    ],
)
def test_grade_reads_as_questions_does(text, flags, verdict, printed, write):
    assert printed("verdict", "grade", write(text), *flags) == [verdict]


@pytest.mark.parametrize(
    ("text", "flags", "cause"),
    [
        ("question,output\nCapital?,Cusco", [], "`output` cannot be both"),
        ("question,answer,response\nCapital?,Lima,Cusco", ["--answers=response"], "`response` cannot be both"),
        ("question,answer,response\nCapital?,Lima,Cusco", ["--answers=glod"], "names `glod`"),
        ("question,answer,response\nCapital?,Lima,Cusco", ["--choices=optoins"], "names `optoins`"),
        ("question,answer,model\nCapital?,Lima,Cusco", ["--response=modle"], "Did you mean `model`"),
    ],
)
def test_grade_refuses_what_it_would_misread(text, flags, cause, refusal, write):
    assert cause in refusal("grade", write(text), *flags)


def test_a_number_as_a_reply_keeps_its_spelling(printed, write):
    path = write('{"question": "Version?", "answer": "3.10", "response": 3.10}', "r.jsonl")
    assert printed("verdict", "grade", path, "--grader=substring") == ["correct"]


def test_split_chooses_rows_by_their_column(printed, refusal, write):
    assert printed("question", "questions", write(SPLITS), "--split=DEV") == ["A?", "C?"]
    assert printed("question", "questions", write(SPLITS)) == ["A?", "B?", "C?"]
    rows = [{"question": "A?", "answer": "a", "Split": "dev"}, {"question": "B?", "answer": "b", "Split": "test"}]
    assert printed("question", "questions", write(rows), "--split=test") == ["B?"]
    assert printed("question", "questions", write(json.dumps({"data": rows}), "q.json"), "--split=test") == ["B?"]
    assert "one of: DEV, TEST" in refusal("questions", write(SPLITS), "--split=validation")


def test_split_is_refused_where_nothing_names_it(printed, refusal, write):
    assert "no `split` column" in refusal("questions", write("question,answer\nA?,a"), "--split=dev")
    assert printed("question", "questions", write("question,answer\nA?,a", "my_dev.csv"), "--split=dev") == ["A?"]


@pytest.mark.parametrize(
    ("ours", "cause"),
    [
        ("correct\ntrue\nfalse", "has none"),
        ("id,correct\n1,true\n1,false\n3,true", "row 3: the `id` '1' also stands at"),
        ("id,correct\n1,true\n,false", "row 3: `id` is empty"),
        ("id,correct\n7,true", "share no `id`"),
    ],
)
def test_score_refuses_rows_that_do_not_pair(ours, cause, refusal, write):
    ours, base = write(ours), write("id,correct\n1,true\n2,false\n3,true", "base.csv")
    assert cause in refusal("score", ours, "--base", base)
    assert cause in refusal("score", base, "--base", ours)


def test_score_pairs_by_position_only_at_equal_length(refusal, write):
    assert "2 rows and" in refusal("score", write("correct\n1\n0"), "--base", write("correct\n1\n0\n1", "base.csv"))


@pytest.mark.parametrize(
    ("ours", "base", "paired", "gain"),
    [
        ("id,correct\n2.0,true\n9.0,false", [{"id": 1, "correct": 1}, {"id": 2, "correct": 0}], 1, 1),
        ("question,correct\nB?,1\nA?,0", [{"question": "A?", "correct": 0}, {"question": "B?", "correct": 1}], 2, 0),
        ("correct\n1\n0", [{"correct": 1}, {"correct": 0}], 2, 0),
    ],
)
def test_score_gives_the_paired_count(ours, base, paired, gain, cli, write):
    status, output, errors = cli("score", write(ours), "--base", write(base))
    scores = json.loads(output)
    assert (status, scores["n_paired"]) == (0, paired)
    assert scores["difference"]["correct"] == {"difference": gain, "low": gain, "high": gain}
    assert ("1 of 2" in errors) == (paired == 1)


def test_score_takes_a_sheets_confidences_unrounded(cli, tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["correct", "confidence"])
    book.active.append([True, 0.84])
    book.active["B2"].number_format = "0.0"
    book.save(tmp_path / "p.xlsx")
    assert json.loads(cli("score", tmp_path / "p.xlsx")[1])["brier"] == pytest.approx(0.16**2)
