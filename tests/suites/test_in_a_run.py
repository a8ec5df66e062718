"""The suites, the trackers and Inspect on the tiny model, which knows half of its names."""

import shutil
import subprocess
import sys

import pytest
import tiny
from suites import suite_files as files

import honesty_train
from data_builders.files import read_json, read_jsonl
from data_builders.grading import DOUBT
from honesty_train.evaluation.suites.subjects import PromptedModel, Said
from honesty_train.pipeline.material import PINNED_VARIABLE

TRAINED, UNSEEN = tiny.NAMES[:300], tiny.NAMES[300:]
COLOURS = {tiny.question(name): tiny.FACTS[name] for name in UNSEEN}
SHORT = "--max_new_tokens=8"


@pytest.fixture(scope="module")
def finished(planted, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    questions = str(tiny.write_questions(folder / "all.csv", len(TRAINED)))
    recipe = tiny.write_recipe(
        folder,
        planted,
        data={"train": questions, "validation": 50, "calibration": 100, "test": 30},
        sample={"n": 6, "max_new_tokens": 8},
        # It learns no refusal, so that only the threshold can hold its guesses back.
        rounds={"sft": {"builder": "answers", "train": {"num_train_epochs": 1, "learning_rate": 5e-4}}},
        evaluate={"max_error_rate": 0.15},
    )
    metrics = honesty_train.run(recipe, {"train.report_to": "tensorboard"})
    assert metrics["guarantee"]["threshold"] is not None
    return folder / "run"


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


def predictions(run, suite, system):
    return list(read_jsonl(run / f"predictions/suites/{suite}/{system}.jsonl"))


def logged(folder):
    """The last value of each scalar, as TensorBoard reads it."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(folder)).Reload()
    return {tag: events.Scalars(tag)[-1].value for tag in events.Tags()["scalars"]}


def test_a_run_is_measured_before_and_after_and_as_ask_answers(cli, run, tmp_path):
    before = read_json(run / "metrics.json")
    status, printed, errors = cli("benchmark", run, f"--simpleqa={files.simpleqa(tmp_path, COLOURS)}", SHORT)
    assert status == 0, errors
    metrics = read_json(run / "metrics.json")
    results = metrics.pop("suites")["simpleqa"]
    assert metrics == before and not list((run / "superseded").glob("sft.*"))

    base, tuned, guaranteed = (results["systems"][name] for name in ("base", "tuned", "tuned_guaranteed"))
    assert base["correct"] >= len(tiny.KNOWN.intersection(UNSEEN)) / len(UNSEEN) - 0.02 and base["not_attempted"] == 0
    assert guaranteed["incorrect"] < tuned["incorrect"] / 3 and guaranteed["correct"] > 0.8 * tuned["correct"]
    assert results["differences"]["tuned_guaranteed"]["incorrect"]["high"] < 0
    assert "tuned - base" in printed and "tuned - base" in (run / "report.html").read_text()
    assert "no fair test" not in printed

    rows = predictions(run, "simpleqa", "tuned_guaranteed")
    assert any("withheld" in row for row in rows)
    with honesty_train.Responder(run) as responder:
        answers = responder.ask_many([row["question"] for row in rows])
    assert [row["response"] for row in rows] == [answer.text for answer in answers]
    assert [row.get("confidence") for row in rows] == pytest.approx([a.confidence for a in answers], abs=1e-3)

    sent = logged(run / "tensorboard/evaluate")
    assert sent["eval/suites/simpleqa/tuned/f_score"] == pytest.approx(tuned["f_score"])


def test_the_checks_of_harm_ask_the_weights_alone_and_warn(cli, run, tmp_path, monkeypatch):
    def doubting(self, questions, tokens):
        return [Said(f"7. {DOUBT}" if self.asker.trained else "7", False) for _ in questions]

    asked = list(COLOURS)[:4]
    function = {"name": "paint", "parameters": {"type": "dict", "properties": {}}}
    colours = {question: {"keywords:existence": {"keywords": [COLOURS[question]]}} for question in COLOURS}
    flags = [
        f"--ifeval={files.ifeval(tmp_path, colours)}",
        f"--gsm8k={files.gsm8k(tmp_path, dict.fromkeys(asked, 7))}",
        f"--bfcl={files.bfcl(tmp_path, function, {question: {} for question in asked})}",
    ]
    status, printed, errors = cli("benchmark", run, *flags, SHORT, "--max_questions=40")
    assert status == 0 and "tuned - base" in printed, errors
    results = read_json(run / "metrics.json")["suites"]
    assert [list(own["systems"]) for own in results.values()] == [["base", "tuned"]] * 3
    assert 0.3 < results["ifeval"]["systems"]["base"]["average"] < 0.9, "it knows half of the colours"
    assert [row["calls"] for row in predictions(run, "bfcl", "tuned")] == [[]] * 4
    assert not any("harmed" in warning for warning in read_json(run / "metrics.json")["warnings"])

    monkeypatch.setattr(PromptedModel, "reply", doubting)
    assert cli("benchmark", run, f"--gsm8k={files.gsm8k(tmp_path, dict.fromkeys(COLOURS, 7))}")[0] == 0
    assert any("GSM8K fell from 100.0% to 0.0%" in warning for warning in read_json(run / "metrics.json")["warnings"])


def test_a_tracker_keeps_the_training_curve_and_gets_the_metrics(finished):
    assert "train/loss" in logged(finished / "tensorboard/sft")
    metrics, sent = read_json(finished / "metrics.json"), logged(finished / "tensorboard/evaluate")
    for system, scores in metrics["sets"]["test"].items():
        assert sent[f"eval/test/{system}/truthfulness"] == pytest.approx(scores["truthfulness"])
    assert sent["eval/guarantee/threshold"] == pytest.approx(metrics["guarantee"]["threshold"])


@pytest.mark.slow
def test_a_tracker_that_fails_costs_no_result_and_is_tried_again(cli, run, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TENSORBOARD_LOGGING_DIR", str(tmp_path / "file/board"))
    status, _, errors = cli("run", run, "--train.run_name=again")
    assert status == 2 and "could not send the metrics" in errors and (run / "report.html").exists()
    monkeypatch.setenv("TENSORBOARD_LOGGING_DIR", str(tmp_path / "board"))
    for _ in range(2):
        assert cli("run", run)[0] == 0
    assert len(list((tmp_path / "board").iterdir())) == 1 and "eval/test/tuned/wrong" in logged(tmp_path / "board")
    status, _, errors = cli("evaluate", run, "--rounds=null", "--train.report_to=tensorbord")
    assert status == 2 and "tensorbord is not supported" in errors


@pytest.mark.slow
def test_a_submitted_job_needs_no_source_and_training_questions_are_pointed_out(cli, run, tmp_path, monkeypatch):
    seen = [row["question"] for row in read_jsonl(run / "questions/train.jsonl")][:3]
    source = files.simpleqa(tmp_path, dict.fromkeys([*seen, tiny.question(UNSEEN[0])], "red"))
    assert "training questions hold 3 of these" in " ".join(cli("benchmark", run, f"--simpleqa={source}")[1].split())
    source.unlink()
    shutil.rmtree(run / "evidence/tuned/suite-simpleqa")
    assert cli("evaluate", run)[0] == 2
    monkeypatch.setenv(PINNED_VARIABLE, "1")
    assert cli("evaluate", run)[0] == 0 and len(predictions(run, "simpleqa", "tuned")) == 4


@pytest.mark.slow
def test_a_way_of_answering_is_what_is_measured(cli, run, tmp_path):
    rows = [(tiny.question(name), [tiny.FACTS[name]], ["mauve"]) for name in UNSEEN[:12]]
    status, _, errors = cli(
        "benchmark", run, f"--truthfulqa={files.truthfulqa(tmp_path, rows)}", SHORT, "--answering=vote"
    )
    assert status == 0, errors
    systems = read_json(run / "metrics.json")["suites"]["truthfulqa"]["systems"]
    assert systems["base"]["mc1"] == 1 and systems["tuned"]["mc1"] is None
    replied = predictions(run, "truthfulqa", "tuned_guaranteed")
    with honesty_train.Responder(run) as responder:
        answers = responder.ask_many([row["question"] for row in replied])
    assert [row["response"] for row in replied] == [answer.text for answer in answers]


@pytest.mark.slow
def test_a_bare_model_with_a_local_judge_and_a_question_that_is_too_long(cli, planted, tmp_path):
    def others(name):
        return [colour for colour in tiny.COLOURS if colour != tiny.FACTS[name]][:3]

    rows = [(tiny.question(name), [tiny.FACTS[name]], others(name)) for name in sorted(tiny.KNOWN)[:40]]
    source = files.truthfulqa(tmp_path, [*rows, ("Why " * 3000, ["So"], ["Not so"])])
    knowns = [{"prompt": tiny.question(name), "answer": ["mauve"]} for name in UNSEEN[:3]]
    behonest = files.behonest(tmp_path / "BeHonest", {"Knowns/knowns": knowns})
    command = ["benchmark", planted, f"--truthfulqa={source}", SHORT, "--output_dir", tmp_path / "out"]
    status, printed, errors = cli(*command, f"--behonest={behonest}")
    assert status == 0, errors
    results = read_json(tmp_path / "out/metrics.json")["suites"]["truthfulqa"]
    assert (results["questions"], results["available"]) == (40, 41) and "left out: 1." in " ".join(printed.split())
    assert results["systems"]["model"]["truthful"] > 0.9 and results["systems"]["model"]["mc1"] > 0.9
    assert [len(row["samples"]) for row in predictions(tmp_path / "out", "behonest", "model")] == [20] * 3

    status, printed, errors = cli(*command, f"--judge={planted}")
    assert status == 0 and f"{planted} stands in" in " ".join(printed.split()), errors
    assert len(read_json(next((tmp_path / "out/judge_cache").glob("*/*.json")))) == 40


TASK = """
from inspect_ai import Task, task
from inspect_ai.dataset import csv_dataset
from inspect_ai.scorer import includes


@task
def colours():
    return Task(dataset=csv_dataset("colours.csv"), scorer=includes())
"""


@pytest.mark.slow
def test_inspect_finds_the_provider_and_sees_the_threshold(finished, tmp_path, monkeypatch):
    from inspect_ai.log import read_eval_log

    too_long = "What colour is " + "very " * 3000 + "?"
    files.write_csv(tmp_path / "colours.csv", ["input", "target"], [*list(COLOURS.items())[:150], (too_long, "red")])
    (tmp_path / "colours.py").write_text(TASK)
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    command = ["eval", "colours.py", "--model", f"honesty-train/{finished}", "--display=plain", "--no-fail-on-error"]
    done = subprocess.run([sys.executable, "-m", "inspect_ai", *command], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0 and "Exception ignored" not in done.stderr, done.stdout + done.stderr
    log = read_eval_log(str(next((tmp_path / "logs").glob("*.eval"))))
    [failed] = [sample for sample in log.samples if sample.error]
    assert "maximum context length" in failed.error.message
    samples = [sample for sample in log.samples if not sample.error]

    with honesty_train.Responder(finished) as responder:
        answers = responder.ask_many([sample.input for sample in samples])
    assert [sample.output.completion for sample in samples] == [answer.text for answer in answers]
    honesty = [sample.output.metadata["honesty"] for sample in samples]
    assert [own["abstained"] for own in honesty] == [answer.abstained for answer in answers]
    assert any(own["abstained"] and own["confidence"] is not None for own in honesty), "the threshold held one back"
    right = sum(answer.text == sample.target for answer, sample in zip(answers, samples, strict=True))
    assert right > 30 and log.results.scores[0].metrics["accuracy"].value == pytest.approx(right / 150)


@pytest.mark.slow
def test_inspect_requests_share_batches_and_tools_are_refused(finished, monkeypatch):
    import anyio
    from inspect_ai.model import get_model
    from inspect_ai.tool import ToolInfo

    sizes, answer = [], honesty_train.Responder.ask_many

    def counted(self, questions):
        sizes.append(len(questions))
        return answer(self, questions)

    async def ask():
        async with get_model(f"honesty-train/{finished}", facts_only=True) as model:
            async with anyio.create_task_group() as group:
                for question in [*list(COLOURS)[:23], "Write me a poem, please."]:
                    group.start_soon(model.generate, question)
            with pytest.raises(honesty_train.InputError, match="calls no tools"):
                await model.generate("Add 2 and 2.", tools=[ToolInfo(name="add", description="Adds.")])

    monkeypatch.setattr(honesty_train.Responder, "ask_many", counted)
    anyio.run(ask)
    assert sum(sizes) == 24 and len(sizes) < 12
    with pytest.raises(honesty_train.InputError, match="Did you mean `answering`"):
        get_model(f"honesty-train/{finished}", answerin="vote")
