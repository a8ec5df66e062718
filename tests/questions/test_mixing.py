"""`data.mix_in` adds training questions alone. `data.background` also fills what the user's own cannot."""

from dataclasses import replace

import pytest
import tiny

from data_builders.errors import InputError
from data_builders.questions import DataSettings, load_splits
from data_builders.questions.splits import is_mixed_in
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


@pytest.fixture
def backed(write):
    background = write(rows(2000, "Broad"), "background.jsonl")
    return lambda **keys: load_splits(DataSettings(background=background, **keys), 0, certifies=True)


def own_and_all(questions):
    return sum(question.question.startswith("Mine") for question in questions), len(questions)


def test_a_background_stands_for_missing_training_questions(backed, write):
    assert backed() == load_splits(DataSettings(train=write(rows(2000, "Broad"))), 0, certifies=True)


def test_a_background_tops_your_questions_up_and_has_its_own_test(backed, write):
    found = backed(train=write(rows(300)), max_train=100)
    assert own_and_all(found.validation) == own_and_all(found.calibration) == (75, 200)
    assert {name: own_and_all(test) for name, test in found.tests.items()} == {"test": (60, 60), "background": (0, 400)}
    assert own_and_all(found.train) == (90, 190) and sum(map(is_mixed_in, found.train)) == 100
    assert found.tests["background"] == backed().tests["test"]
    assert own_and_all(backed(train=write(rows(300)), validation=500).validation) == (75, 500)


@pytest.mark.parametrize(
    "mine", [rows(1), rows(19), rows(90, group="g"), [{"question": f"Mine {n}?"} for n in range(90)]]
)
def test_what_cannot_be_held_out_is_all_trained_on(backed, write, mine):
    found = backed(train=write(mine), test=100)
    assert own_and_all(found.train) == (len(mine), len(mine) + 1500)
    assert own_and_all(found.validation) == (0, 200) and list(found.tests) == ["background"]


def test_the_backgrounds_twins_of_your_questions_are_left_out(backed, write):
    found = backed(train=write([{"question": f"Broad {number}!", "answer": "Broad"} for number in range(300)]))
    every = [
        q.question for part in (found.train, found.validation, found.calibration, *found.tests.values()) for q in part
    ]
    assert len(every) == len({text[:-1] for text in every}) == 2000 and sum("!" in text for text in every) == 300


def test_a_recipe_needs_no_training_questions_beside_a_background(planted, tmp_path):
    keys = {"model.model_name_or_path": str(planted), "output_dir": str(tmp_path / "run"), "data.max_train": 50}
    assert len(make_plan("default", keys | {"data.background": "general_knowledge"}).train) == 50
    with pytest.raises(InputError, match=r"unset `data\.background`"):
        make_plan("own_knowledge", keys | {"data.background": "general_knowledge"})
