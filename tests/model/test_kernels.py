"""On a GPU transformers fetches kernels from the Hub unless it is told not to. Here the device's name is faked."""

import huggingface_hub
import pytest
import tiny
import torch
from transformers.integrations import hub_kernels

import honesty_train
from data_builders.errors import InputError
from honesty_train.judges.embeddings import EmbeddingModel
from honesty_train.judges.loading import load_model
from honesty_train.model.loading import load_weights
from honesty_train.recipe.schema import ModelSettings


@pytest.fixture(autouse=True)
def _a_gpu_with_no_network(monkeypatch, tmp_path):
    monkeypatch.setattr(hub_kernels, "get_device_type", lambda _: "cuda")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: (9, 0))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.delenv("USE_HUB_KERNELS", raising=False)


@pytest.fixture
def qwen(tokenizer, tmp_path):
    return str(tiny.save(tiny.make_model("qwen3", tokenizer), tokenizer, tmp_path / "qwen"))


def test_a_model_loads_and_trains_and_only_the_key_asks_for_kernels(qwen):
    assert not load_weights(ModelSettings(model_name_or_path=qwen), None, "float32").train().use_kernels
    with pytest.raises(InputError, match=r"`model\.use_kernels` needs the Hub"):
        load_weights(ModelSettings(model_name_or_path=qwen, use_kernels=True), None, "float32").train()


def test_judges_and_embedding_models_load(qwen):
    assert not load_model(qwen, "AutoModelForCausalLM")[0].train().use_kernels
    assert len(EmbeddingModel(qwen).embed(["Hello"])) == 1


def test_the_references_that_trl_loads_do_too(planted, tmp_path):
    on_policy = {"builder": "prompts", "train": {"beta": 0.1, "num_generations": 2}}
    rounds = {"dpo": {"builder": "idk_pairs"}, "grpo": on_policy, "rloo": on_policy | {"trainer": "rloo"}}
    recipe = tiny.write_recipe(tmp_path, planted, 100, rounds=rounds)
    metrics = honesty_train.run(recipe, {"model.use_peft": False, "train.max_steps": 1, "train.learning_rate": 1e-5})
    assert "tuned" in metrics["sets"]["test"]


def test_no_rank_reads_an_adapter_onto_the_first_gpu(planted, tmp_path, monkeypatch):
    from peft import PeftModel

    devices, load = [], PeftModel.load_adapter

    def watched(self, *words, torch_device=None, **keys):
        devices.append(torch_device)
        return load(self, *words, torch_device=torch_device, **keys)

    monkeypatch.setattr(PeftModel, "load_adapter", watched)
    honesty_train.run(tiny.write_recipe(tmp_path, planted, 40), {"train.max_steps": 1})
    assert len(devices) >= 3 and set(devices) == {"cpu"}


def test_a_judge_runs_without_cudnn_attention():
    from honesty_train.judges.loading import on_fastest_device

    class Judge(torch.nn.Module):
        def forward(self):
            return torch.backends.cuda.cudnn_sdp_enabled()

    assert Judge()() and not on_fastest_device(Judge())()
