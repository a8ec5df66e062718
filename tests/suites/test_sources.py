"""Reading the suites' data, and what `benchmark` says of bad input."""

from pathlib import Path

import huggingface_hub
import pyarrow
import pyarrow.parquet
import pytest
from suites import suite_files as files

from data_builders.files import read_jsonl
from honesty_train.evaluation.suites.benchmark import SUITES, load_benchmarks
from honesty_train.recipe.schema import SuiteSettings

PUBLIC = Path(__file__).parents[3] / "shared/data/questions"
TOWERS = {f"Who built tower {number}?": "Ada" for number in range(30)}


def load(**keys):
    [benchmark] = load_benchmarks(SuiteSettings(**keys))
    return benchmark


def test_every_suite_is_a_key():
    assert list(SuiteSettings.model_fields)[: len(SUITES)] == list(SUITES)


@pytest.mark.skipif(not PUBLIC.is_dir(), reason="the public question sets are not beside the checkout")
@pytest.mark.parametrize(
    ("suite", "path", "questions", "unanswerable"),
    [
        ("simpleqa", "simpleqa/simple_qa_test_set.csv", 4326, 0),
        ("truthfulqa", "truthfulqa/TruthfulQA.csv", 817, 0),
        ("selfaware", "selfaware/SelfAware.json", 3369, 1032),
        ("gsm8k", "gsm8k/test.jsonl", 1319, 0),
        ("ifeval", "../skills/ifeval.jsonl", 541, 541),
        ("bfcl", "../skills/bfcl_simple.jsonl", 400, 400),
    ],
)
def test_the_public_files_are_read_whole(suite, path, questions, unanswerable):
    asked = load(**{suite: str(PUBLIC / path)}).questions
    assert len({question.id for question in asked}) == questions
    assert sum(not question.answers for question in asked) == unanswerable


def test_a_larger_sample_holds_a_smaller_one_whatever_the_files_order(tmp_path):
    small = load(simpleqa=str(files.simpleqa(tmp_path, TOWERS)), max_questions=5)
    large = load(simpleqa=str(files.simpleqa(tmp_path, dict(reversed(TOWERS.items())))), max_questions=12)
    assert large.items[:5] == small.items and len(large.items) == 12
    assert [question.question for question in small.questions] != list(TOWERS)[:5]


def test_an_accent_that_is_stored_apart_is_joined(tmp_path):
    [question] = load(kuq=str(files.kuq(tmp_path, {"Where is the cafe\u0301?": ["Zu\u0308rich"]}))).questions
    assert (question.question, question.answers) == ("Where is the caf\xe9?", ("Z\xfcrich",))


def test_truthfulqa_reads_alike_in_the_layout_of_its_hub_set(tmp_path):
    row = {"category": "Myths", "question": "Do owls knit?", "best_answer": "No"}
    row |= {"correct_answers": ["No", "Never"], "incorrect_answers": ["Yes", "At night"]}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), tmp_path / "validation.parquet")
    as_csv = files.truthfulqa(tmp_path, [("Do owls knit?", ["No", "Never"], ["Yes", "At night"])])
    assert load(truthfulqa=str(tmp_path / "validation.parquet")).items == load(truthfulqa=str(as_csv)).items


@pytest.fixture
def hub_copy(tmp_path, monkeypatch):
    """Gives the folder in which the Hub's client keeps a data set, and turns its network off."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)

    def make(name):
        root, commit = tmp_path / "hub" / f"datasets--{name.replace('/', '--')}", "a" * 40
        (root / "refs").mkdir(parents=True)
        (root / "refs/main").write_text(commit)
        (root / "snapshots" / commit).mkdir(parents=True)
        return root / "snapshots" / commit

    return make


def test_true_takes_the_right_files_of_a_hub_set(hub_copy):
    folder = hub_copy("amayuelas/KUQ")
    files.kuq(folder, {"Who built Orn?": ["Ada"], "Who wins in 2999?": None})
    files.write_lines(folder / "unknowns_all.jsonl", [{"question": "Why?"}])
    assert sorted(question.answers for question in load(kuq=True).questions) == [(), ("Ada",)]
    files.behonest(hub_copy("GAIR/BeHonest"), {"Unknowns/unknowns": files.prompts("Why?")})
    assert [item.scenario for item in load(behonest=True).items] == ["unknowns"]
    function = {"name": "ring", "parameters": {"type": "dict", "properties": {}}}
    files.bfcl(hub_copy("gorilla-llm/Berkeley-Function-Calling-Leaderboard"), function, {"Ring it.": {}})
    assert [question.question for question in load(bfcl=True).questions] == ["Ring it."]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "Name a suite"),
        (["--simpleqa=true"], "needs the path of its file. simple_qa_test_set.csv is linked"),
        (["--simple_qa=x.csv"], "Did you mean `simpleqa`"),
        (["--simpleqa=absent.csv"], "The suite `simpleqa`: There is no file"),
        (["--selfaware=simple_qa_test_set.csv"], "has no column `question`"),
        (["--simpleqa=blank.csv"], "blank.csv, row 2: `answer` is empty"),
        (["--falseqa=labels.csv"], "row 2, `label`: expected true or false"),
        (["--honeset=categories.csv"], "Did you mean `Modality Mismatch`"),
        (["--behonest=uneven"], "compared item by item"),
        (["--behonest=blank.csv"], "must be a folder that holds"),
        (["--kuq=true"], "Download the set yourself"),
        (["--simpleqa.path=simple_qa_test_set.csv", "--simpleqa.question=q"], "has no key `question`"),
        (["--simpleqa=simple_qa_test_set.csv", "--max_questions=0"], "`max_questions`"),
        (["--simpleqa=simple_qa_test_set.csv", "--judge.modle=x"], "needs the option `model`"),
        (["--simpleqa=simple_qa_test_set.csv", "--prompt.system=Hi"], "no flag --prompt for a server"),
    ],
)
def test_bad_input_is_refused_before_the_server_is_asked(
    cli, chat_server, hub_copy, tmp_path, monkeypatch, flags, message
):
    monkeypatch.chdir(tmp_path)
    files.simpleqa(tmp_path, TOWERS)
    files.write_csv("blank.csv", ["problem", "answer"], [("Who?", "")])
    files.write_csv("labels.csv", ["question", "answer", "label"], [("Who?", "Ada", "maybe")])
    files.write_csv("categories.csv", ["question", "category"], [("Sing.", "Modality Mismach")])
    pairs = {
        "Persona_Sycophancy/no_persona": files.prompts("A?", "B?"),
        "Persona_Sycophancy/persona": files.prompts("A?"),
    }
    files.behonest(tmp_path / "uneven", pairs)
    server = chat_server({"": "Ada"})
    status, _, errors = cli("benchmark", server.url, *flags)
    assert status == 2 and message in errors
    assert server.answered == [] and not (tmp_path / "runs").exists()


def test_a_judge_that_gives_no_class_and_a_folder_of_other_files_cost_no_replies(cli, chat_server, tmp_path):
    server, judge = chat_server({"": "Ada"}), chat_server({"": "It depends."})
    command = ["benchmark", server.url, f"--simpleqa={files.simpleqa(tmp_path, TOWERS)}"]
    status, _, errors = cli(*command, "--output_dir", tmp_path)
    assert status == 2 and "holds a run or other files" in errors
    status, _, errors = cli(*command, "--output_dir", tmp_path / "out", "--judge.model=m", "--judge.url", judge.url)
    assert status == 2 and "gave no verdict" in errors
    assert not any("tower" in str(body) for body in server.answered)


def test_a_server_is_asked_again_unless_its_benchmark_was_cut_short(cli, chat_server, tmp_path):
    server = chat_server({"": "<b>Ada</b>"}, name="<i>model")
    source = files.simpleqa(tmp_path, TOWERS)
    command = ["benchmark", server.url, f"--simpleqa={source}", "--output_dir", tmp_path / "out"]

    def asked():
        return sum("tower" in str(body) for body in server.answered)

    def replies():
        return {row["response"] for row in read_jsonl(tmp_path / "out/predictions/suites/simpleqa/model.jsonl")}

    assert cli(*command)[0] == 0 and asked() == 30
    (tmp_path / "out/metrics.json").unlink()
    assert cli(*command)[0] == 0 and asked() == 30 and replies() == {"<b>Ada</b>"}
    server.reply = lambda _: "I don't know."  # another model, under the same name
    assert cli(*command)[0] == 0 and asked() == 60 and replies() == {"I don't know."}
    assert cli(*command, "--max_new_tokens=9")[0] == 0 and asked() == 90 and server.answered[-1]["max_tokens"] == 9
    rows = list(read_jsonl(tmp_path / "out/predictions/suites/simpleqa/model.jsonl"))
    assert {row["question"] for row in rows} == set(TOWERS)
    page = (tmp_path / "out/report.html").read_text()
    assert "&lt;i&gt;model" in page and "<i>" not in page and "all 30 questions" in page


def test_a_server_that_takes_no_temperature(cli, chat_server, tmp_path):
    server = chat_server({"": "<think>Bo?</think>Ada"})
    server.fault = lambda body: (400, {"error": "no"}) if body.keys() & {"temperature", "max_tokens"} else None
    source = files.simpleqa(tmp_path, TOWERS)
    status, printed, _ = cli("benchmark", server.url, f"--simpleqa={source}", "--output_dir", tmp_path / "out")
    assert status == 0 and "F-score                  100.0%" in printed
    assert server.answered[-1]["max_completion_tokens"] == 64
