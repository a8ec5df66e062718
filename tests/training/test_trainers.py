"""What holds each trainer to TRL, and that a new trainer is one class and one line."""

import inspect

import pytest
import tiny
import trl

import honesty_train
from data_builders.files import read_json
from data_builders.records import Example
from data_builders.trainers import TRAINERS, TrainerKind
from honesty_train.training import trainers
from honesty_train.training.trainers.base import RoundTrainer

FROM_TRL = [name for name, kind in TRAINERS.items() if kind.by_gradient]
NEW_TRAINER = """
from honesty_train.training.trainers.sft import TreeSFTTrainer


class ShiftedTrainer(TreeSFTTrainer):
    def compute_loss(self, *args, **kwargs):
        return super().compute_loss(*args, **kwargs) + 1000
"""


@pytest.mark.parametrize("name", FROM_TRL)
def test_each_private_method_overrides_one_of_trls(name):
    bases = trainers.trainer_class(name).__mro__
    ours = [base for base in bases if base.__module__.startswith("honesty_train")]
    theirs = next(base for base in bases if base not in ours)
    private = {method for base in ours for method in vars(base) if method[0] == "_" and method[:2] != "__"}
    assert (
        theirs.__module__.startswith("trl") and {method for method in private if not hasattr(theirs, method)} == set()
    )


@pytest.mark.parametrize("name", FROM_TRL)
def test_what_a_round_asks_of_a_trainer_hides_nothing_of_trls(name):
    theirs = next(base for base in trainers.trainer_class(name).__mro__ if base.__module__.startswith("trl"))
    assert not [method for method in vars(RoundTrainer) if method[0] != "_" and hasattr(theirs, method)]


def test_the_private_names_that_we_read_exist(make_trainer):
    from peft.tuners import tuners_utils
    from peft.utils.transformers_weight_conversion import convert_peft_config_for_transformers

    trainer = make_trainer("sft", stock=True)
    assert {"_metrics", "_signature_columns"} <= vars(trainer).keys() and hasattr(trainer.args, "_n_gpu")
    assert hasattr(trainer.model, "_supports_attention_backend") and trainer.model.config._attn_implementation
    assert "self._step " in inspect.getsource(trl.GRPOTrainer)
    assert all(name in inspect.getsource(trl.RLOOTrainer) for name in ("self._step ", "self._buffered_inputs "))
    assert convert_peft_config_for_transformers.__name__ in inspect.getsource(tuners_utils)


def test_a_misspelt_key_is_named_before_any_work(planted, cli, tmp_path):
    status, _, errors = cli("run", tiny.write_recipe(tmp_path, planted), "--train.learnig_rate=1")
    assert status == 2 and "learning_rate" in errors and not (tmp_path / "run/rounds").exists()


def test_a_new_trainer_is_one_class_and_one_line(planted, tmp_path, monkeypatch):
    (tmp_path / "shifted.py").write_text(NEW_TRAINER)
    monkeypatch.setattr(trainers, "__path__", [*trainers.__path__, str(tmp_path)])
    monkeypatch.setitem(TRAINERS, "shifted", TrainerKind(Example, 4, "shifted:ShiftedTrainer"))
    rounds = {"new": {"builder": "answers", "trainer": "shifted", "train": {"max_steps": 2}}}
    assert "tuned" in honesty_train.run(tiny.write_recipe(tmp_path, planted, 40, rounds=rounds))["sets"]["test"]
    assert read_json(tmp_path / "run/rounds/new/train_log.json")[0]["loss"] > 1000
