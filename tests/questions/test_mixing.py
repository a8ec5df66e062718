"""`data.mix_in` adds training questions, and changes nothing that is held out."""

from dataclasses import replace

import pytest
import tiny

from data_builders.errors import InputError
from data_builders.questions import DataSettings, load_splits
from honesty_train.pipeline.commands import make_plan
from honesty_train.recipe.loading import load_recipe


def rows(count, word="Mine", **more):
    return [{"question": f"{word} {number}?", "answer": word, **more} for number in range(count)]


def splits(**keys):
    return load_splits(DataSettings(validation=10, calibration=10, **keys), 0)


def test_only_training_grows(write):
    mine = write(rows(100))
    alone, mixed = splits(train=mine), splits(train=mine, mix_in="general_knowledge")
    assert replace(mixed, train=mixed.train[:60], notes=[]) == replace(alone, notes=[])
    assert len(mixed.train) == 60 + 1197
    assert "general_knowledge: mixed 1,197 questions into training." in mixed.notes


def test_max_train_counts_each_source(write):
    others = {"path": write([{"q": f"Other {number}?", "a": "b"} for number in range(9)], "o.jsonl"), "question": "q"}
    train = splits(train=write(rows(100)), mix_in=["geography", others | {"answers": "a"}], max_train=20).train
    assert len(train) == 20 + 20 + 9
    assert sum(question.answers == ("Mine",) for question in train) == 20


def test_a_question_of_your_own_never_comes_in_again(write):
    mine = write(rows(100))
    reworded = [
        {"question": f"Say {number}?", "answer": "x", "paraphrases": [f"Mine {number}?"]} for number in range(100)
    ]
    others = write([*rows(100), *reworded, *rows(3, "New")], "others.jsonl")
    added = splits(train=mine, mix_in=others).train[60:]
    assert sorted(question.question for question in added) == ["New 0?", "New 1?", "New 2?"]


def test_the_group_of_a_test_question_stays_out(write):
    test = write(rows(5, "Test", group="g"), "test.jsonl")
    others = write([*rows(4, "Kin", group="g"), *rows(3, "New", group="h")], "others.jsonl")
    train = splits(train=write(rows(100)), test=test, mix_in=others).train
    assert {question.answers[0] for question in train} == {"Mine", "New"}


def test_it_needs_training_questions_to_add_to(write):
    with pytest.raises(InputError, match=r"`data\.train`, which is not set"):
        splits(test=write(rows(100)), mix_in="general_knowledge")


def test_the_flag_takes_a_name_a_list_or_null():
    for value, sources in (("cities", ["cities"]), (["a.csv", "cities"], ["a.csv", "cities"]), (None, [])):
        assert load_recipe("quickstart", {"data.mix_in": value}).data.mix_in == sources


def test_the_base_model_is_measured_as_without_it(planted, tmp_path):
    recipe = tiny.write_recipe(tmp_path, planted, 40, prompt={"examples": 3}, rounds={"sft": {"builder": "answers"}})
    alone, mixed = (
        {stage.name: stage.keys for stage in make_plan(recipe, keys).stages}
        for keys in ({}, {"data.mix_in": "general_knowledge"})
    )
    assert alone["evaluate.base.validation"] == mixed["evaluate.base.validation"]
    assert alone["sft.build"] != mixed["sft.build"]


def test_material_to_teach_is_not_mixed(planted, write, tmp_path):
    keys = {"model.model_name_or_path": str(planted), "data.train": write(rows(9)), "output_dir": str(tmp_path / "run")}
    with pytest.raises(InputError, match=r"`data\.mix_in` as your own"):
        make_plan("own_knowledge", keys | {"data.mix_in": "general_knowledge"})
