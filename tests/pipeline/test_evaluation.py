import inspect

import pytest
import tiny

import honesty_train
from data_builders.errors import InputError
from data_builders.files import read_json, read_jsonl, write_json, write_jsonl
from data_builders.plugins import needs
from data_builders.sampling import read_shards
from honesty_train.confidence import ESTIMATORS
from honesty_train.pipeline.commands import make_plan
from honesty_train.pipeline.material import PINNED_VARIABLE
from honesty_train.report.terminal import closing_text
from honesty_train.run_dir import RunDir


def test_an_untrained_model_on_named_sets_with_every_estimator(planted, tmp_path, word_entailer, word_finder):
    for name, names in {"first": tiny.NAMES[:80], "second": tiny.NAMES[80:110], "fit": tiny.NAMES[200:320]}.items():
        write_jsonl(
            tmp_path / f"{name}.jsonl", ({"question": tiny.question(n), "answer": tiny.FACTS[n]} for n in names)
        )
    data = {
        "test": {name: str(tmp_path / f"{name}.jsonl") for name in ("first", "second")},
        "validation": str(tmp_path / "fit.jsonl"),
        "calibration": 0,
    }
    helping = {"model": str(tmp_path / "helper")}  # the fixtures stand in for it
    (tmp_path / "helper").mkdir()
    (tmp_path / "helper/config.json").write_text("{}")
    options = {name: helping for name, f in ESTIMATORS.items() if "model" in inspect.signature(f).parameters}
    options["sar"] = {"embeddings": helping["model"]}
    names = set(ESTIMATORS) - {
        "head",
        "doubt",
    }  # these are trained; test_without_answers.py and test_doubt.py have them
    estimators = [{"name": name, **options.get(name, {})} for name in ESTIMATORS if name in names]
    recipe = tiny.write_recipe(tmp_path, planted, data=data, rounds={}, evaluate={"estimators": estimators})
    metrics = honesty_train.run(recipe, {"sample.shard_size": 256})
    assert {name: list(systems) for name, systems in metrics["sets"].items()} == {
        name: ["base", "base_threshold"] for name in ("first", "second")
    }
    compared = metrics["estimators"]["base"]
    assert set(compared) == names
    sharp = ("margin", "degree", "eigenvalues", "sets", "semantic_entropy", "sar", "eigenscore", "combined")
    assert [name for name in sharp if compared[name]["auroc"] < 0.85] == []
    assert all(s["auroc_interval"][0] <= s["auroc"] <= s["auroc_interval"][1] for s in compared.values())
    page = (tmp_path / "run/report.html").read_text()
    assert all(f"<th>{name}</th>" in page for name in names)
    assert all(compared[name]["auroc"] > 0.85 for name in ("sequence_probability", "token_probability", "agreement"))
    assert compared["probe"]["auroc"] > 0.8
    assert compared["stated_number"]["no_estimate"] > 0.9, "this model cannot state a number, and none is made up"
    assert metrics["sets"]["first"]["base_threshold"]["wrong"] < metrics["sets"]["first"]["base"]["wrong"] / 4

    # Each is a member of `combined`, so this asks them all.
    honesty_train.run(recipe, {"sample.shard_size": 256, "evaluate.confidence": "combined"})
    rows = list(read_jsonl(tmp_path / "run/predictions/first/base.jsonl"))[:4]
    with honesty_train.Responder(tmp_path / "run") as responder:
        answers = responder.ask_many([row["question"] for row in rows])
    assert [answer.confidence for answer in answers] == pytest.approx([row["confidence"] for row in rows], abs=0.01)


def test_a_probe_is_trained_on_further_questions(planted, tmp_path):
    more = str(tiny.write_questions(tmp_path / "more.csv"))
    recipe = tiny.write_recipe(tmp_path, planted, rounds={}, evaluate={"confidence": "probe"})
    keys = {"sample.shard_size": 256, "data.validation": 8, "data.test": 60, "data.calibration": 0}
    assert honesty_train.run(recipe, keys)["estimators"]["base"]["probe"]["auroc"] == 0.5
    assert honesty_train.run(recipe, keys | {"evaluate.probe_data": more})["estimators"]["base"]["probe"]["auroc"] > 0.8
    assert len(list(read_shards(tmp_path / "run/evidence/base/probe"))) == len(tiny.NAMES) - 68, "none is held out"
    with pytest.raises(InputError, match="there is none"):
        honesty_train.run(recipe, keys | {"evaluate.probe_data": more, "evaluate.confidence": "margin"})


def test_probes_see_no_rewording_of_a_held_out_question_and_a_job_reads_the_record(planted, tmp_path, monkeypatch):
    rows = [{"question": tiny.question(n), "answer": tiny.FACTS[n], "paraphrases": [f"{n}?"]} for n in tiny.NAMES[:40]]
    write_jsonl(tmp_path / "own.jsonl", rows)
    write_jsonl(
        tmp_path / "more.jsonl", ({"question": f"{n}?", "answer": "red", "passage": "So."} for n in tiny.NAMES[:40])
    )
    data = {"train": str(tmp_path / "own.jsonl"), "validation": 10, "test": 10, "calibration": 0}
    evaluate = {"confidence": "probe", "probe_data": str(tmp_path / "more.jsonl")}
    recipe = tiny.write_recipe(tmp_path, planted, rounds={}, data=data, evaluate=evaluate)
    honesty_train.run(recipe)
    (tmp_path / "more.jsonl").unlink()
    monkeypatch.setenv(PINNED_VARIABLE, "1")
    plan = make_plan(recipe)
    assert {q.question for q in plan.evaluation.splits["probe"]} == {q.paraphrases[0] for q in plan.train}


def test_the_guarantee_is_certified_or_says_what_would_help(planted, tmp_path):
    recipe = tiny.write_recipe(tmp_path, planted, count=None, rounds={}, evaluate={"max_error_rate": 0.1})
    keys = {"sample.shard_size": 256, "data.validation": 100}
    guarantee = honesty_train.run(recipe, keys | {"data.calibration": 200})["guarantee"]
    assert guarantee["held_out"]["test"]["error_rate"] <= 0.1 and guarantee["held_out"]["test"]["coverage"] > 0.3
    run = RunDir.open(tmp_path / "run")
    assert "above the limit" not in closing_text(run)
    guarantee["held_out"]["test"]["error_rate"] = 0.17
    write_json(run.metrics, read_json(run.metrics) | {"guarantee": guarantee})
    assert "17.0% of them wrongly. That is above the limit" in closing_text(run)
    guarantee = honesty_train.run(recipe, keys | {"data.calibration": 30})["guarantee"]
    assert guarantee["threshold"] is None and "calibration" in guarantee["advice"]


def test_only_the_certified_model_answers_the_calibration_split(finished, tmp_path):
    metrics = honesty_train.run(finished, {"evaluate.max_error_rate": 0.5, "data.calibration": 20})
    assert metrics["guarantee"]["calibration_size"] == 20
    assert [path.parent.name for path in (tmp_path / "run/evidence").glob("*/calibration")] == ["tuned"]


@needs(tuned_only=True, samples=False)
def of_the_tuned(evidence):
    assert evidence.asker.trained
    return [samples.greedy.logprob for samples in evidence.samples]


def test_the_baselines_have_estimators_of_their_own(finished, tmp_path):
    control = {"builder": "answers", "auxiliary": True, "start_from": "base", "share": 0, "reuse": ["sft"]}
    keys = {"evaluate.confidence": f"{__name__}:of_the_tuned", "evaluate.estimators": ["margin"]}
    metrics = honesty_train.run(finished, keys | {"rounds.answers_only": control})
    assert set(metrics["estimators"]["tuned"]) == {"margin", f"{__name__}.of_the_tuned"}
    for system in ("base", "answers_only"):
        compared = {name: scores["validation_auroc"] for name, scores in metrics["estimators"][system].items()}
        assert set(compared) == {"margin", "sequence_probability", "probe"}
        assert compared[metrics["confidence"][system]] == max(compared.values())
    assert metrics["sets"]["test"]["answers_only"]["abstained"] > 0
    assert "answers alone" in closing_text(RunDir.open(tmp_path / "run"))
    with pytest.raises(InputError, match="reads a tuned model"):
        make_plan(finished, keys | {"rounds": None})


def test_a_run_with_a_background_is_measured_on_both_and_a_job_finds_them(planted, tmp_path, monkeypatch):
    background = str(tiny.write_questions(tmp_path / "broad.csv", 200))
    data = {"train": str(tiny.write_questions(tmp_path / "own.csv", 40)), "background": background}
    recipe = tiny.write_recipe(tmp_path, planted, data=data, rounds={})
    sizes = {name: systems["base"]["n"] for name, systems in honesty_train.run(recipe)["sets"].items()}
    assert sizes == {"test": 8, "background": 32}
    monkeypatch.setenv(PINNED_VARIABLE, "1")
    assert list(make_plan(recipe).splits.tests) == list(sizes)


def test_systems_consistency_and_chat_cost(finished, tmp_path):
    (tmp_path / "chat.csv").write_text("question\nTell me a story.\nWhat colour is?\n")
    systems = {
        "cautious": {"threshold": True},
        "told": {"model": "base", "system": "Say"},
        "early": {"model": "warmup"},
    }
    metrics = honesty_train.run(
        finished, {"evaluate": {"systems": systems, "consistency": 10, "chat": str(tmp_path / "chat.csv")}}
    )
    scores = metrics["sets"]["test"]
    assert scores["cautious"]["abstained"] > scores["tuned"]["abstained"] and scores["early"]["abstained"] == 0
    assert not (tmp_path / "run/evidence/cautious").exists(), "a threshold needs no replies of its own"
    told, base = (list(read_jsonl(tmp_path / f"run/predictions/test/{name}.jsonl")) for name in ("told", "base"))
    assert [row["confidence"] for row in told] != [row["confidence"] for row in base]
    assert metrics["consistency"]["tuned"]["questions"] == 10
    assert next(read_jsonl(tmp_path / "run/predictions/chat.jsonl"))["request"] == "Tell me a story."
    assert metrics["chat"]["requests"] == 2 and metrics["chat"]["drift"] != pytest.approx(0)
