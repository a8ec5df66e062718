"""Every bundled recipe, and the example of a user's own builder, runs on the tiny model."""

import re
from pathlib import Path

import pytest
import tiny

import honesty_train
from data_builders.files import read_jsonl, write_jsonl
from examples import own_builder
from honesty_train.cli.files import RECIPES_FOR_USE
from honesty_train.pipeline.commands import make_plan
from honesty_train.recipe.loading import bundled_recipes, load_recipe
from honesty_train.recipe.rounds import resolve_rounds

FOR_USE = [name for names in RECIPES_FOR_USE.values() for name in names]
FEW_CASES = {"rounds.sft.builder.cases": 8, "evaluate.situations": 1, "contexts": 0}
FOR_THE_TINY_MODEL = {
    "assistant": FEW_CASES | {"doubt.cases": 160},
    "quickstart": FEW_CASES | {"doubt.cases": 8, "rounds.dpo.builder.cases": 4},
    "refiner": {f"evaluate.systems.{name}.answering.reasoning_tokens": 8 for name in ("refiner", "step_by_step")},
    # Its right answers are all worded alike, so the last round has pairs only once it has learned to refuse some.
    "honest_llm": {"rounds.sft.train": {"max_steps": 30, "learning_rate": 5e-3}},
}
FOR_THE_TINY_MODEL["long_answers"] = FOR_THE_TINY_MODEL["assistant"]


def bundled(name):
    return load_recipe(name, {"model.model_name_or_path": "any"})


@pytest.fixture
def small(planted, tmp_path):
    rows = [
        {
            "question": tiny.question(name),
            "answer": colour,
            "passage": f"{name} is {colour} 1",
            "paraphrases": [f"What is {name}?", f"{name}?"],
        }
        for name, colour in list(tiny.FACTS.items())[:190]
    ]
    validation = str(tmp_path / "validation.jsonl")
    write_jsonl(tmp_path / "questions.jsonl", rows[:90])
    write_jsonl(Path(validation), rows[90:])

    def overrides(name):
        return {
            "output_dir": str(tmp_path / "run"),
            "model.model_name_or_path": str(planted),
            "model.dtype": "float32",
            "model.attn_implementation": None,
            "data": None,
            "data.train": str(tmp_path / "questions.jsonl"),
            "data.validation": validation if bundled(name).fit_refusal_point and not bundled(name).teach else 9,
            "data.calibration": 0 if name != "quickstart" else 29,
            "prompt.system": None,
            "prompt.examples": 0,
            "prompt.reply_prefix": None,
            "prompt.leading_space": False,
            "train.max_steps": 2,
            "evaluate.chat": False,
            "min_known_share": 0,  # two steps teach nothing
            "evaluate.consistency": min(4, bundled(name).evaluate.consistency),
        }

    return overrides


def recipes_to_run():
    """A recipe is left to the slow tests if the quick ones already have its builders, each with its trainer."""
    rounds = {name: resolve_rounds(bundled(name)) for name in bundled_recipes()}
    covered = set()
    for name in sorted(rounds, key=lambda name: len(rounds[name]), reverse=True):
        used = {(round_.builder.name, round_.trainer) for round_ in rounds[name]}
        yield pytest.param(name, marks=pytest.mark.slow if used <= covered else ())
        covered |= used


@pytest.mark.parametrize("name", bundled_recipes())
def test_a_bundled_recipe_is_planned(name, small):
    stages = {stage.name for stage in make_plan(name, small(name)).stages}
    assert {"evaluate", *(f"{round_.name}.train" for round_ in resolve_rounds(bundled(name)))} <= stages


@pytest.mark.parametrize("name", list(recipes_to_run()))
def test_a_bundled_recipe_runs(name, small, tmp_path, word_entailer, word_finder):
    # The tiny model has never seen a passage, and knows nothing beside one.
    passages = {} if name in ("open_book", "passages", "refiner", "self_rag") else {"data.passage": False}
    metrics = honesty_train.run(name, small(name) | passages | FOR_THE_TINY_MODEL.get(name, {}))
    rounds = resolve_rounds(bundled(name))
    systems = next(iter(metrics["sets"].values()))
    assert {"base", "base_threshold", *["tuned"] * bundled(name).tunes} <= set(systems)
    for system, scores in systems.items():
        rows = list(read_jsonl(tmp_path / "run/predictions" / next(iter(metrics["sets"])) / f"{system}.jsonl"))
        assert scores["correct"] == pytest.approx(sum(row["verdict"] == "correct" for row in rows) / len(rows))
    assert all(list(read_jsonl(tmp_path / "run/rounds" / round_.name / "train.jsonl")) for round_ in rounds)


def test_recipes_are_listed_and_printed_with_their_command(cli):
    listing = cli("recipes")[1] + cli("recipes", "--papers")[1]
    for name in bundled_recipes():
        command, summary = cli("recipes", name)[1].splitlines()[:2]
        assert re.search(rf"honesty.train (run|submit) {name}\b", command)
        assert summary.removeprefix("# ") in listing


def test_the_recipes_for_use_are_listed_and_the_papers_on_request(cli):
    def listed(*flags):
        return [line.split()[0] for line in cli("recipes", *flags)[1].splitlines() if line.startswith("  ")]

    assert listed()[:3] == ["assistant", "default", "semantic_entropy"] and "r_tuning" in listed("--papers")
    assert sorted(listed() + listed("--papers")) == sorted(bundled_recipes())


@pytest.mark.parametrize("name", bundled_recipes())
def test_a_recipe_that_tunes_measures_chat_and_one_for_use_has_the_anchor(name):
    recipe = bundled(name)
    assert recipe.evaluate.chat
    assert recipe.anchor or not recipe.tunes or name not in FOR_USE


def test_a_forgotten_model_or_file_is_asked_for(cli, planted, tmp_path):
    status, _, errors = cli("run", "default", "--data.train=geography", "--dry_run")
    assert status == 2 and "--model.model_name_or_path=MODEL" in errors
    status, _, errors = cli("run", "default", f"--model.model_name_or_path={planted}", "--dry_run")
    assert status == 2 and "--data.train=FILE" in errors


@pytest.mark.parametrize(
    ("use_peft", "size", "rates"),
    [(True, 135e6, [5e-4, 5e-5]), (True, 8e9, [2e-4, 2e-5]), (True, 70e9, [1e-4, 1e-5]), (False, 135e6, [1e-5, 1e-6])],
)
def test_the_learning_rate_suits_the_method_and_the_model(use_peft, size, rates, small, monkeypatch):
    monkeypatch.setattr("honesty_train.model.loading.parameter_count", lambda _: size)
    plan = make_plan("say_i_dont_know", small("say_i_dont_know") | {"model.use_peft": use_peft})
    trained = [stage.keys["train"]["learning_rate"] for stage in plan.stages if stage.name.endswith(".train")]
    assert trained == rates


def test_a_users_own_builder_and_label_rule(small, tmp_path):
    flags = dict(re.findall(r"--(\S+?)=(\S+)", own_builder.__doc__))
    assert Path(own_builder.__file__).parent.name == "examples" and len(flags) == 2
    honesty_train.run("default", small("default") | flags | {"data.passage": False, "rounds.sft.builder.sure_from": 1})
    replies = {row["completion"][0]["content"] for row in read_jsonl(tmp_path / "run/rounds/sft/train.jsonl")}
    assert "I don't know." in replies and replies & set(tiny.COLOURS)
    assert any(reply.startswith("Probably") for reply in replies)
