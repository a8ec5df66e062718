"""Launches and saved files that would go wrong silently are refused, with the remedy."""

import errno
import fcntl

import pytest
import torch
from launching import CONFIGS
from safetensors.torch import save_file

from data_builders.errors import InputError
from data_builders.files import write_json
from honesty_train.pipeline.engine import locks
from honesty_train.recipe.schema import ModelSettings
from honesty_train.training.callbacks import resume_point
from honesty_train.training.saving import check_weights
from honesty_train.training.sharding import check_launch

ZERO3 = {"ACCELERATE_USE_DEEPSPEED": "true", "ACCELERATE_DEEPSPEED_ZERO_STAGE": "3"}
FSDP = {"ACCELERATE_USE_FSDP": "true", "FSDP_STATE_DICT_TYPE": "FULL_STATE_DICT"}


@pytest.mark.parametrize("path", sorted(CONFIGS.glob("*.yaml")), ids=lambda path: path.stem)
def test_accelerate_reads_each_config_and_it_starts_with_its_command(path):
    from accelerate.commands.config.config_args import load_config_from_file

    assert path.read_text().startswith(f"# accelerate launch --config_file configs/{path.name} ")
    kinds = {"single_gpu": "NO", "ddp": "MULTI_GPU", "fsdp2": "FSDP"}
    assert load_config_from_file(str(path)).distributed_type == kinds.get(path.stem, "DEEPSPEED")


@pytest.mark.parametrize(
    ("environment", "keys", "remedy"),
    [
        (ZERO3, {"use_peft": True, "load_in_8bit": True}, "configs/zero2.yaml.*load_in_8bit=false"),
        (FSDP, {"use_peft": True, "load_in_4bit": True}, "configs/ddp.yaml.*load_in_4bit=false"),
        (ZERO3, {}, "zero3_save_16bit_model: true"),
        (FSDP | {"FSDP_STATE_DICT_TYPE": "SHARDED_STATE_DICT"}, {}, "FULL_STATE_DICT"),
        (FSDP, {}, "would run here as plain DDP"),
    ],
)
def test_a_launch_that_cannot_work_is_refused(planted, monkeypatch, environment, keys, remedy):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(InputError, match=remedy):
        check_launch(ModelSettings(model_name_or_path=str(planted), **keys))


@pytest.mark.parametrize(
    ("tensor", "message"), [(None, "No weights"), (torch.empty(0), "saved empty"), (torch.ones(2) / 0, "diverged")]
)
def test_missing_empty_or_diverged_weights_do_not_count_as_a_model(tmp_path, tensor, message):
    if tensor is not None:
        save_file({"fine": torch.ones(2), "other": tensor}, tmp_path / "model.safetensors")
    with pytest.raises(InputError, match=message):
        check_weights(tmp_path)


def test_training_does_not_resume_on_other_ranks(tmp_path):
    write_json(tmp_path / "checkpoint-4/complete", {"ranks": 16, "sharding": "zero3"})
    with pytest.raises(InputError, match="by 16 ranks under zero3, and this launch has one process"):
        resume_point(tmp_path)
    assert (tmp_path / "checkpoint-4").exists()


def test_a_file_system_without_locks_gives_a_warning_and_no_failure(tmp_path, monkeypatch, caplog):
    def flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", flock)
    locks._warn_once.cache_clear()
    with locks.lock(tmp_path / "lock") as taken:
        assert taken
    assert "has no locks" in caplog.text
