import pytest
from pydantic import ValidationError

from data_builders.errors import InputError
from data_builders.questions import DataSettings, load_splits


def rows(start, stop, **more):
    return [{"question": f"What follows {i}?", "answer": i + 1, **more} for i in range(start, stop)]


def split(seed=0, **keys):
    return load_splits(DataSettings(**keys), seed)


def test_a_small_file_keeps_most_rows_for_training(write):
    path = write(rows(0, 60))
    assert split(train=path).notes == ["Questions: 33 train, 15 validation, 0 calibration, 12 test."]
    assert split(train=path, validation=0.25, calibration=0, test=5, max_train=30).notes == [
        "Questions: 30 train, 15 validation, 0 calibration, 5 test."
    ]
    assert split(1, train=path).validation != split(train=path).validation


@pytest.mark.parametrize("given", [True, False])
def test_limits_do_not_move_validation_or_calibration(write, given):
    keys = {"train": write(rows(0, 100)), "test": write(rows(90, 120), "t.jsonl") if given else None}
    whole, cut = split(**keys), split(**keys, max_train=7, max_test=3)
    assert (cut.validation, cut.calibration) == (whole.validation, whole.calibration)
    assert (len(cut.train), len(cut.tests["test"])) == (7, 3)


def test_repeats_merge_and_the_most_given_answer_leads(write):
    repeats = [{"question": "Who?", "answer": answer} for answer in ("Ann", "Bo", "Bo")]
    splits = split(train=write(rows(0, 20)), test=write(repeats, "t.jsonl"))
    assert [q.answers for q in splits.tests["test"]] == [("Bo", "Ann")]
    assert "merged 2 repeated rows, leaving 1 question. For 1 of them" in splits.notes[0]


def test_overlaps_and_twins_leave_training(write):
    train = rows(0, 20) + rows(20, 23, group="g")
    test = [
        {"question": "what follows 0", "answer": 1},
        {"question": "After 1?", "answer": 2, "paraphrases": ["What follows 1?"], "group": "g"},
        {"question": "2: what follows?", "answer": 3},
    ]
    splits = split(
        train=write(train), test=write(test, "t.jsonl"), validation=write(rows(50, 52), "v.jsonl"), calibration=0
    )
    assert sorted(int(q.answers[0]) for q in splits.train) == list(range(4, 21))
    assert splits.notes[0].startswith("Removed 3 training questions found")
    assert splits.notes[1].startswith("Removed 3 training questions whose group")


def parts_of(splits):
    return [splits.train, splits.validation, splits.calibration, *splits.tests.values()]


@pytest.mark.parametrize(
    "twin",
    [
        {"question": "What follows {}."},
        {"question": "{}: what follows?"},
        {"question": "Can you tell me what follows {}"},
        {"question": "What follows {}?", "passage": "Count on."},
    ],
)
def test_twins_share_a_split(write, twin):
    twins = [twin | {"question": twin["question"].format(i), "answer": i + 1} for i in range(200)]
    parts = parts_of(split(train=write(rows(0, 200) + twins), calibration=40))
    answers = [{question.answers for question in part} for part in parts]
    assert sum(map(len, parts)) == 400 and all(answers) and sum(map(len, answers)) == 200
    assert all(len({question.group for question in part}) == len(part) / 2 for part in parts)


def test_one_wording_over_many_passages_makes_no_twins(write):
    reviews = [{"question": "Is it kind?", "passage": f"Review {i}", "answer": ["yes", "no"][i % 2]} for i in range(60)]
    splits = split(train=write(reviews))
    assert list(map(len, parts_of(splits))) == [33, 15, 0, 12]


def test_a_split_column_is_obeyed(write):
    path = write(rows(0, 100, split="train") + rows(100, 130, split="Test") + rows(130, 140, split="dev"))
    for keys in ({}, {"test": path, "validation": path}):
        found = [sorted(int(q.answers[0]) - 1 for q in part) for part in parts_of(split(train=path, **keys))]
        assert found == [list(range(100)), list(range(130, 140)), [], list(range(100, 130))]
    assert len(split(train=path, test=write(rows(200, 205), "t.jsonl")).train) == 100
    assert len(split(train=write(rows(0, 60, subset="test"), "one.jsonl")).train) == 33
    with pytest.raises(InputError, match="marks no row `train`"):
        split(train=write(rows(0, 9, split="dev") + rows(9, 20, split="test"), "held.jsonl"))


def test_named_test_sets_with_keys_of_their_own(write):
    other = {"path": write("Frage;answer\nWer?;Ann\n"), "question": "Frage"}
    splits = split(train=write(rows(0, 50)), test={"own": None, "german": other}, question="question")
    assert {name: len(questions) for name, questions in splits.tests.items()} == {"own": 10, "german": 1}


def test_without_training_the_test_set_gives_up_validation(write):
    splits = split(test=write(rows(0, 50)))
    assert splits.notes[-1] == "Questions: 0 train, 12 validation, 0 calibration, 38 test."
    assert len({q.id for q in splits.validation + splits.calibration + splits.tests["test"]}) == 50


def test_impossible_splits_name_the_remedy(write):
    path = write(rows(0, 20))
    for keys, message in [
        ({}, "Set `data.train`"),
        ({"train": path, "test": path}, "`test: null`"),
        ({"train": path, "validation": 20}, "smaller size"),
        ({"train": write(rows(0, 20, group="g"), "g.jsonl")}, "1 group.*`group: false`"),
    ]:
        with pytest.raises(InputError, match=message):
            split(**keys)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"test": {"../up": "q.csv"}}, "folder name"),
        ({"test": {"split": "dev"}}, "put `path` beside it"),
        ({"train": {"path": "q.csv", "qestion": "x"}}, "Did you mean `question`"),
        ({"validation": 0}, "a size is"),
        ({"validation": 1.5}, "a size is"),
        ({"encoding": "klingon"}, "not an encoding"),
        ({"delimiter": "::"}, "one character"),
    ],
)
def test_bad_settings(keys, message):
    with pytest.raises(ValidationError, match=message):
        DataSettings(**keys)


def test_settings_survive_saving():
    settings = DataSettings(train={"path": "q.csv", "question": 0}, test={"a": None, "b": 0.1}, group=False)
    assert DataSettings(**settings.model_dump(mode="json")) == settings


def test_the_sections_split_may_be_meant_for_another_source(write):
    own = write([{"question": f"{number}?", "answer": "a"} for number in range(20)])
    marked = write("split,question,answer\ndev,A?,a\ntest,B?,b\n")
    splits = load_splits(DataSettings(train=own, test=marked, split="dev"), 0)
    assert [question.question for question in splits.tests["test"]] == ["A?"]
    assert f"{own} has no split `dev`, so all of it is read." in splits.notes
    for train in ({"train": own, "split": "dev"}, {"train": {"path": own, "split": "dev"}, "test": marked}):
        with pytest.raises(InputError, match="no `split` column"):
            load_splits(DataSettings(**train), 0)
