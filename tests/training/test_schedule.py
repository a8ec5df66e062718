"""The floor on a round's steps, and the length of its rows."""

import pytest
import tiny

import honesty_train
from data_builders.files import read_json, write_jsonl
from honesty_train.training.schedule import plan_schedule


@pytest.mark.parametrize(
    ("rows", "keys", "expected"),
    [
        (5000, {}, (16, 1, 313)),
        (40, {}, (16, 20, 60)),
        (2000, {"ranks": 8}, (4, 1, 63)),
        (410, {"ranks": 8}, (2, 3, 78)),
        (410, {"ranks": 64}, (2, 15, 60)),
        (40, {"max_steps": 2}, (16, 1, 2)),
        (40, {"min_steps": 0, "epochs": 0.5}, (16, 0.5, 2)),
        (61, {"generations": 8, "ranks": 2, "may_shrink": False}, (16, 4, 60)),
    ],
)
def test_a_large_batch_is_halved_before_epochs_are_added(rows, keys, expected):
    assert plan_schedule(rows, **{"batch_size": 16, "min_steps": 60} | keys) == expected


def test_every_round_that_trains_by_epochs_takes_the_least_steps(planted, tmp_path):
    rounds = {
        "warmup": {"builder": "answers", "train": {"per_device_train_batch_size": 64}},
        "packed": {
            "builder": "answers",
            "train": {"packing": True, "max_length": 16, "per_device_train_batch_size": 64},
        },
        "dpo": {"builder": "idk_pairs"},
        "grpo": {"builder": "prompts", "train": {"num_generations": 2, "max_completion_length": 3}},
        "given": {"builder": "answers", "train": {"max_steps": 2}},
    }
    train = {"learning_rate": 1e-4, "per_device_train_batch_size": 16}
    honesty_train.run(
        tiny.write_recipe(tmp_path, planted, 120, rounds=rounds, train=train | {"num_train_epochs": 1}, min_steps=7)
    )
    steps = {name: read_json(tmp_path / f"run/rounds/{name}/train_log.json")[-1]["step"] for name in rounds}
    assert steps.pop("given") == 2 and all(7 <= count < 14 for count in steps.values()), steps


@pytest.mark.parametrize(("max_length", "trained"), [({}, 1), ({"max_length": 1024}, 0)])
def test_a_row_is_as_long_as_the_model_allows_unless_the_recipe_says(max_length, trained, planted, tmp_path):
    rows = [{"question": tiny.question(name), "answer": "red"} for name in tiny.NAMES[:20]]
    rows[0]["question"] = "? " * 700
    write_jsonl(tmp_path / "train.jsonl", rows)
    write_jsonl(tmp_path / "test.jsonl", [{"question": tiny.question(tiny.NAMES[-1]), "answer": "red"}])
    data = {name: str(tmp_path / f"{source}.jsonl") for name, source in (("train", "train"), ("test", "test"))}
    rounds = {"sft": {"builder": "answers", "train": {"num_train_epochs": 1} | max_length}}
    recipe = tiny.write_recipe(tmp_path, planted, rounds=rounds, data=data)
    honesty_train.run(recipe)
    paths = tmp_path / "run/rounds/sft"
    assert "? ? ?" in (paths / "train.jsonl").read_text()
    tokens = max(entry.get("num_tokens", 0) for entry in read_json(paths / "train_log.json"))
    assert (tokens > 1400, (paths / "shortfalls.json").exists()) == (trained, not trained)
