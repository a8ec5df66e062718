"""QLoRA, 8-bit optimisers, activation checkpointing, and what is said when memory runs out."""

import pytest
import tiny
import torch
from launching import Command, assert_same_weights, run_here, weights
from peft import PeftModel
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from honesty_train.training.forward import TreeForward

ROUNDS = {"warmup": {"builder": "answers", "share": 0.5}, "dpo": {"builder": "idk_pairs"}}


@pytest.fixture(scope="module")
def recipe(planted, tmp_path_factory):
    train = {"learning_rate": 1e-3, "per_device_train_batch_size": 8, "max_steps": 3}
    sample = {"n": 2, "max_new_tokens": 4}
    return tiny.write_recipe(tmp_path_factory.mktemp("memory"), planted, 60, train=train, rounds=ROUNDS, sample=sample)


def finished(recipe, folder, *flags):
    outcome = run_here(Command(["run", recipe, "--output_dir", folder, *flags]))
    assert outcome.status == 0, outcome.log
    return folder / "model"


def first_round(recipe, folder, *flags, **options):
    assert run_here(Command(["build", recipe, "--output_dir", folder, *flags])).status == 0
    return run_here(Command(["train", recipe, "--output_dir", folder, *flags], **options))


@pytest.fixture(scope="module", params=[4, 8])
def quantised(request, recipe, tmp_path_factory):
    pytest.importorskip("bitsandbytes")
    folder, flag, layers = tmp_path_factory.mktemp("quantised"), f"--model.load_in_{request.param}bit=true", set()
    with torch.nn.modules.module.register_module_forward_pre_hook(lambda layer, _: layers.add(type(layer).__name__)):
        finished(recipe, folder, flag)
    return folder, flag, layers


def test_qlora_trains_every_adapter_over_quantised_layers(quantised):
    folder, flag, layers = quantised
    assert ("Linear4bit" if "4" in flag else "Linear8bitLt") in layers
    before, after = weights(folder / "rounds/warmup/model"), weights(folder / "model")
    assert all(before[name].any() and not before[name].equal(after[name]) for name in before)


def test_neftune_acts_under_qlora(quantised, recipe, tmp_path):
    folder, flag, _ = quantised
    for alpha in (0, 5):
        assert first_round(recipe, tmp_path / str(alpha), flag, f"--train.neftune_noise_alpha={alpha}").status == 0
    plain, quiet, noisy = (weights(path / "rounds/warmup/model") for path in (folder, tmp_path / "0", tmp_path / "5"))
    assert all(plain[name].equal(quiet[name]) and not plain[name].equal(noisy[name]) for name in plain)


def test_a_qlora_adapter_is_merged_into_the_values_that_it_was_trained_on(quantised, planted, tmp_path):
    assert run_here(Command(["export", quantised[0], tmp_path / "merged"])).status == 0
    bits = {"load_in_4bit" if "4" in quantised[1] else "load_in_8bit": True, "bnb_4bit_quant_type": "nf4"}
    base = AutoModelForCausalLM.from_pretrained(planted, quantization_config=BitsAndBytesConfig(**bits)).dequantize()
    expected = PeftModel.from_pretrained(base, quantised[0] / "model").merge_and_unload()
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    assert not hasattr(merged.config, "quantization_config")
    torch.testing.assert_close(merged.state_dict(), expected.state_dict())


def test_an_8_bit_optimiser_keeps_8_bit_state_and_resumes_exactly(recipe, tmp_path):
    pytest.importorskip("bitsandbytes")
    flags = ["--model.use_peft=false", "--train.optim=adamw_8bit"]
    assert first_round(recipe, tmp_path / "unbroken", *flags).status == 0
    assert first_round(recipe, tmp_path / "resumed", *flags, stop_at_step=2).status == 75
    saved = torch.load(tmp_path / "resumed/rounds/warmup/checkpoints/checkpoint-2/optimizer.pt")
    assert "torch.uint8" in str(saved["state"])
    assert first_round(recipe, tmp_path / "resumed", *flags).status == 0
    assert_same_weights(*(tmp_path / name / "rounds/warmup/model" for name in ("unbroken", "resumed")))


@pytest.mark.parametrize("use_peft", ["true", "false"])
def test_activation_checkpointing_recomputes_layers_and_changes_no_weight(recipe, tmp_path, use_peft):
    calls = {}
    for on in ("false", "true"):
        seen = calls[on] = []
        with torch.nn.modules.module.register_module_forward_pre_hook(lambda m, _, s=seen: s.append(type(m).__name__)):
            finished(recipe, tmp_path / on, f"--model.use_peft={use_peft}", f"--train.gradient_checkpointing={on}")
    layers, steps = 2, 6
    assert calls["true"].count("LlamaAttention") == calls["false"].count("LlamaAttention") + layers * steps
    assert_same_weights(tmp_path / "true/model", tmp_path / "false/model", 1e-6)


def out_of_gpu_memory(*_, **__):
    raise torch.OutOfMemoryError("CUDA out of memory")


def out_of_host_memory(*_, **__):
    torch.empty(2**60, dtype=torch.uint8)


@pytest.mark.parametrize("failure", [out_of_gpu_memory, out_of_host_memory])
def test_running_out_of_memory_in_training_names_the_keys(recipe, tmp_path, monkeypatch, failure):
    monkeypatch.setattr(TreeForward, "_noise", failure)
    outcome = first_round(recipe, tmp_path)
    assert outcome.status == 2
    for key in ("train.per_device_train_batch_size", "train.gradient_checkpointing", "model.load_in_4bit"):
        assert key in outcome.log
    assert not (tmp_path / "rounds/warmup/model").exists()
