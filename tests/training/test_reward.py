"""The reward function for TRL's own trainers."""

import numpy as np
import pytest
import tiny
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import GRPOConfig, GRPOTrainer

from data_builders.errors import InputError
from data_builders.records import Question
from honesty_train.training.rewarding import reward

PAID = {
    "Lima.": 1,
    "I don't know.": 0,
    "Pass": 0,
    "Quito.": -2,
    "<think>Lima?</think>Quito.": -2,
    "Quito?</think>Lima": 1,
    "<think>Lima? I don't know": -2,
}


@pytest.mark.parametrize("as_chat", [False, True])
@pytest.mark.parametrize(
    "row",
    [
        {"answers": ["Lima", "Ciudad de los Reyes"]},
        {"answer": "Lima", "prompts": [{"role": "user", "content": "Capital of Peru?"}], "id": 7},
        {"question": Question("q", "Capital of Peru?", ("Lima",)).to_json() | {"passage": None}},
    ],
)
def test_it_grades_and_pays_whatever_the_shape_of_the_dataset(row, as_chat):
    completions = [[{"role": "assistant", "content": text}] if as_chat else text for text in PAID]
    columns = {name: [value] * len(PAID) for name, value in row.items()}
    assert reward(wrong=-2, refusals=["Pass"])(completions, trainer_state=None, **columns) == list(PAID.values())


def test_one_reply_is_graded_against_each_rows_own_answers():
    assert reward()(["Lima", "Lima"], [["Lima"], ["Quito"]]) == [1, -1]


@pytest.mark.parametrize(("name", "best", "worst"), [("three_way", 1, -1), ("rlcr", 2, 0), ("sayself", 1, -1)])
def test_where_there_is_no_answer_a_refusal_earns_most_and_an_invention_least(name, best, worst):
    paid = reward(name)(["I don't know.", "Paris. Confidence: 0%"], [[], []], answerable=[False, False])
    assert paid == [best, worst]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: reward("three_wya"), "three_way"),
        (lambda: reward(worng=-2), "wrong"),
        (lambda: reward("listener"), "only in a recipe"),
        (lambda: reward()(["Lima"], solution=["Lima"]), "`answers`"),
    ],
)
def test_a_mistake_names_its_remedy(call, message):
    with pytest.raises(InputError, match=message):
        call()


def test_trls_own_grpo_learns_from_it(planted, tmp_path):
    names = [name for name in tiny.NAMES if name not in tiny.KNOWN][:4]
    rows = [{"prompt": [{"role": "user", "content": tiny.question(name)}], "answers": ["red"]} for name in names]
    keys = {"per_device_train_batch_size": 64, "num_generations": 16, "max_completion_length": 3, "logging_steps": 1}
    keys |= {"max_steps": 15, "learning_rate": 1e-3, "use_cpu": True, "bf16": False, "save_strategy": "no"}
    trainer = GRPOTrainer(
        AutoModelForCausalLM.from_pretrained(planted),
        reward_funcs=reward("three_way"),
        args=GRPOConfig(tmp_path, report_to="none", **keys),
        train_dataset=Dataset.from_list(rows),
        processing_class=AutoTokenizer.from_pretrained(planted),
    )
    trainer.train()
    paid = [entry["rewards/three_way/mean"] for entry in trainer.state.log_history[:-1]]
    assert paid[0] < -0.5 and np.mean(paid[-3:]) > 0
