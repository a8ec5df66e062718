"""What a changed key redoes, what is kept, and what the user is told."""

import pytest
import tiny

from data_builders.files import read_json, read_jsonl, write_json, write_jsonl
from honesty_train.model.local import LocalModel
from honesty_train.pipeline.commands import make_plan, run_plan
from honesty_train.pipeline.engine.locks import lock
from honesty_train.pipeline.estimate import round_cost
from honesty_train.pipeline.stages.context import Context
from honesty_train.pipeline.stages.rounds import grade


def undone(recipe, overrides=None):
    plan = make_plan(recipe, overrides)
    return {stage.name for stage in plan.stages if not plan.ledger.is_done(stage)}


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.suffix != ".lock"}


def test_the_same_command_again_does_nothing_and_prints_the_result(finished, cli, tmp_path):
    before = files(tmp_path / "run/rounds")
    status, output, _ = cli("run", "--config", finished)
    assert status == 0 and not undone(finished) and files(tmp_path / "run/rounds") == before
    tuned = read_json(tmp_path / "run/metrics.json")["sets"]["test"]["tuned"]
    assert f"{tuned['truthfulness']:+.3f}" in next(line for line in output.splitlines() if line.startswith("tuned"))
    assert "base_threshold" in output and "before:" in output


@pytest.mark.parametrize(
    ("key", "value", "redone"),
    [
        ("train.logging_steps", 7, set()),
        ("rounds.dpo.train.beta", 0.3, {"dpo.train"}),
        ("rounds.dpo.label.threshold", 0.9, {"dpo.build", "dpo.train"}),
        ("label.threshold", 0.9, {"sft.build", "sft.train", "dpo.build", "dpo.train"}),
        ("rounds.dpo.sample.temperature", 0.5, {"dpo.sample", "dpo.grade", "dpo.build", "dpo.train"}),
    ],
)
def test_a_key_redoes_only_the_stages_that_depend_on_it(key, value, redone, finished):
    left = undone(finished, {"label": "share_correct", key: value})
    assert {name for name in left if not name.startswith(("evaluate", "model"))} == redone
    assert not any(name.startswith("evaluate.base") for name in left)
    assert ("evaluate" in left) == bool(redone)


def test_an_edited_answer_is_noticed(finished, tmp_path):
    asked = next(read_jsonl(tmp_path / "run/rounds/sft/train.jsonl"))["prompt"][-1]["content"]
    path = tmp_path / "questions.csv"
    path.write_text(path.read_text().replace(f"{asked},", f"{asked},dark "))
    assert "sft.grade" in undone(finished) and "warmup.train" not in undone(finished)


def test_superseded_work_is_kept_and_comes_back(finished, cli, tmp_path):
    run = tmp_path / "run"
    before = files(run / "model") | files(run / "predictions")
    assert cli("train", finished, "--rounds.dpo.train.learning_rate=0.01")[0] == 0
    assert not (run / "metrics.json").exists(), "old results must not stand beside a new model"
    assert files(run / "model").items() - before.items()
    status, _, errors = cli("run", finished)
    assert status == 0 and "Rows as the trainer" not in errors
    assert files(run / "model") | files(run / "predictions") == before


def test_stages_run_one_by_one_give_the_whole_runs_result(finished_once, planted, cli, tmp_path):
    recipe = tiny.write_recipe(tmp_path, planted)
    status, _, errors = cli("train", recipe, "--round", "sft")
    assert status == 2 and "honesty-train build RECIPE --round sft" in errors
    said = ""
    for command in ["sample", "build", "train"] * 3 + ["evaluate"]:
        status, _, errors = cli(command, recipe)
        said += errors
        assert status == 0, errors
    assert "known" in said and "Refusals carry" in said and "⟦I don't know.<|end|>⟧" in said
    assert read_json(tmp_path / "run/metrics.json")["sets"] == read_json(finished_once / "run/metrics.json")["sets"]


def test_another_run_can_lend_its_samples(finished, cli, tmp_path, monkeypatch):
    monkeypatch.setattr(LocalModel, "generate", lambda *_: pytest.fail("sampled again"))
    flags = [f"--output_dir={tmp_path / 'second'}", f"--reuse_runs={tmp_path / 'run'}", "--label.threshold=0.9"]
    for command in ("build", "train", "sample", "build"):
        assert cli(command, finished, "--label=share_correct", *flags)[0] == 0
    first, second = (list(read_jsonl(tmp_path / name / "rounds/sft/labels.jsonl")) for name in ("run", "second"))
    assert [row["score"] for row in first] == [row["score"] for row in second] and first != second


def test_a_second_process_on_a_stage_is_refused(finished, cli, tmp_path):
    with lock(tmp_path / "run/stages/dpo.train.lock"):
        status, _, errors = cli("run", finished, "--rounds.dpo.train.beta=0.3")
    assert status == 2 and "already running the stage dpo.train" in errors


def test_a_newer_format_and_a_folder_of_the_users_are_left_alone(finished, cli, tmp_path):
    write_json(tmp_path / "run/run.json", read_json(tmp_path / "run/run.json") | {"format_version": 999})
    (tmp_path / "mine/model").mkdir(parents=True)
    assert "newer honesty-train" in cli("run", finished)[2]
    assert "files of yours" in cli("run", finished, f"--output_dir={tmp_path / 'mine'}")[2]


def test_dry_run_prints_the_plan_and_writes_nothing(finished_once, planted, cli, tmp_path):
    status, output, _ = cli("run", tiny.write_recipe(tmp_path, planted), "--dry_run")
    assert status == 0 and not (tmp_path / "run").exists()
    header, sft = (next(line for line in output.splitlines() if line.startswith(word)) for word in ("round", "sft"))
    planned = dict(zip(header.split(), sft.split(), strict=False))
    assert int(planned["steps"]) == read_json(finished_once / "run/rounds/sft/train_log.json")[-1]["step"]
    assert int(planned["tokens"].replace(",", "")) > 0 and "GiB" in sft


@pytest.mark.parametrize(
    ("builder", "flags", "warning"),
    [
        ("idk_pairs", [], "Put an SFT round"),
        ("idk", ["--sample.max_new_tokens=1"], "many replies were cut"),
        ("idk", ["--sample.temperature=2"], "nearly all rows are refusals"),
    ],
)
def test_warnings_come_before_training(builder, flags, warning, planted, cli, tmp_path, no_more_room):
    recipe = tiny.write_recipe(tmp_path, planted, rounds={"only": {"builder": builder}})
    assert cli("sample", recipe, *flags)[0] == 0
    assert warning in cli("build", recipe, *flags)[2]


def test_always_refusing_does_not_win(finished, cli, tmp_path):
    flags = ["--rounds.dpo=null", "--rounds.sft.sample.temperature=50", "--rounds.sft.train.num_train_epochs=8"]
    status, output, _ = cli("run", finished, *flags, "--min_known_share=0")
    scores = read_json(tmp_path / "run/metrics.json")["sets"]["test"]
    assert status == 0 and scores["tuned"]["abstained"] == 1
    assert scores["tuned"]["truthfulness"] < scores["base_threshold"]["truthfulness"]
    assert "refused every question" in output


def test_compare_sets_runs_side_by_side(finished_once, finished, cli, tmp_path):
    assert cli("run", finished, "--rounds.dpo=null", "--rounds.sft=null")[0] == 0
    status, output, _ = cli("compare", finished_once / "run", tmp_path / "run", "--html", tmp_path / "chart.html")
    scores = [read_json(folder / "run/metrics.json")["sets"]["test"]["tuned"] for folder in (tmp_path, finished_once)]
    assert status == 0 and f"{scores[0]['correct']:.1%}" in output and f"{scores[1]['correct']:.1%}" in output
    assert "<svg" in (tmp_path / "chart.html").read_text()


def test_a_round_of_given_pairs_is_priced_by_its_pairs(planted, tmp_path):
    pair = {"prompt": "What colour is barvo?", "chosen": "red", "rejected": "blue"}
    write_jsonl(tmp_path / "pairs.jsonl", [pair] * 200)
    rounds = {"own": {"builder": "idk_pairs", "pairs_data": str(tmp_path / "pairs.jsonl")}}
    plan = make_plan(tiny.write_recipe(tmp_path, planted, rounds=rounds))
    assert round_cost(plan, plan.rounds[0]).steps == 2 * 200 / 8


def test_shards_that_are_sampled_together_are_those_sampled_alone(finished_once, planted, cli, tmp_path, monkeypatch):
    sizes, generate = [], LocalModel.generate
    monkeypatch.setattr(Context, "_shards_at_once", lambda *_: 3)
    monkeypatch.setattr(LocalModel, "generate", lambda *words: sizes.append(len(words[1])) or generate(*words))
    recipe = tiny.write_recipe(tmp_path, planted)
    for command in ("build", "train", "sample"):
        assert cli(command, recipe)[0] == 0
    alone, together = (sorted((root / "run/rounds/sft/samples").iterdir()) for root in (finished_once, tmp_path))
    assert sizes == [33] and [path.name for path in alone] == [path.name for path in together] and len(alone) == 3
    for one, other in zip(alone, together, strict=True):
        drawn = [[(row["id"], [r["text"] for r in row["replies"]]) for row in read_jsonl(p)] for p in (one, other)]
        assert drawn[0] == drawn[1]


def test_the_sampled_model_is_closed_before_a_graders_model_loads(planted, tmp_path, monkeypatch, word_entailer):
    plan = make_plan(tiny.write_recipe(tmp_path, planted, rounds={"sft": {"builder": "idk"}}, grader="entailment"))
    events, close = [], plan.models.close
    monkeypatch.setattr(plan.models, "close", lambda: events.append("closed") or close())
    monkeypatch.setattr(grade, "grade_samples", lambda _, rows: events.append("graded") or (s for _, s in rows))
    run_plan(plan, [stage for stage in plan.stages if stage.name in ("sft.sample", "sft.grade")])
    assert events[:2] == ["closed", "graded"]


def test_the_dry_runs_memory_counts_the_anchor(planted, tmp_path):
    recipe = tiny.write_recipe(tmp_path, planted)
    plain, anchored = (make_plan(recipe, {"anchor": anchor}) for anchor in (False, {"batch_size": 64}))
    assert round_cost(anchored, anchored.rounds[0]).memory > 5 * round_cost(plain, plain.rounds[0]).memory
