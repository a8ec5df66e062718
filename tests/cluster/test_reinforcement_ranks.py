"""Reward, KTO and GRPO rounds in one launch of two ranks."""

import pytest
import tiny
from launching import Command, launch

from data_builders.files import read_json

pytestmark = pytest.mark.cluster


@pytest.mark.parametrize("config", ["ddp", pytest.param("zero3", marks=pytest.mark.slow)])
def test_two_ranks_stop_resume_and_share_one_multiplier(config, planted, tmp_path):
    rl = {"builder": "prompts", "reward": {"name": "model", "model": "rater"}, "max_wrong_share": 0.05}
    rounds = {
        "rater": {"builder": "ranked_pairs"},
        "kto": {"builder": "judged_replies"},
        "rl": rl | {"train": {"max_steps": 5, "num_generations": 8, "per_device_train_batch_size": 12}},
    }
    train = {"max_steps": 2, "per_device_train_batch_size": 4, "logging_steps": 1, "learning_rate": 1e-3}
    recipe = tiny.write_recipe(tmp_path, planted, 80, rounds=rounds, train=train, sample={"n": 4, "max_new_tokens": 4})
    commands = {"stopped": Command(["run", recipe], stop_at_step=3), "resumed": Command(["run", recipe])}
    outcomes = launch(config, tmp_path, commands)
    assert [outcome.status for ranks in outcomes.values() for outcome in ranks] == [75, 75, 0, 0], outcomes
    assert "Training on 2 ranks" in outcomes["resumed"][0].log and "checkpoint-3" in outcomes["resumed"][0].log

    # The logged prices are those of one multiplier that saw all 24 replies of every step, across the resume.
    from honesty_train.recipe.schema import MultiplierSettings
    from honesty_train.training.kinds.multiplier import Multiplier

    steps = [entry for entry in read_json(tmp_path / "run/rounds/rl/train_log.json") if "cost" in entry]
    multiplier = Multiplier(MultiplierSettings(), 0.05)
    assert len(steps) == 5
    for entry in steps:
        multiplier.update(entry["cost"])
        assert entry["lagrange_multiplier"] == pytest.approx(multiplier.value)
        assert 24 * entry["cost"] == pytest.approx(round(24 * entry["cost"]), abs=1e-4)
