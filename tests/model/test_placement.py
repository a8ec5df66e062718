"""Every tensor is where CUDA needs it, on one simulated GPU and with the model spread over two."""

import random
from types import SimpleNamespace

import numpy as np
import pytest
import tiny
import torch
from accelerate import dispatch_model
from simulated_gpus import SimulatedGpus

from honesty_train import runtime
from honesty_train.model.batching import batch_bytes
from honesty_train.model.loading import placement, weight_bytes
from honesty_train.model.local import LocalModel
from honesty_train.model.prompt import PromptFormat
from honesty_train.recipe.loading import load_recipe
from honesty_train.recipe.schema import PromptSettings, SampleSettings

rng = random.Random(0)
TRUNK = [rng.randrange(10, 200) for _ in range(50)]
PROMPTS = [TRUNK + [rng.randrange(10, 200) for _ in range(1 + index % 3)] for index in range(5)]
PAIRS = [(prompt, reply) for prompt in PROMPTS for reply in ([20, 21, 22], [20, 30])]
FREE_BYTES = {0: 8 << 30, 1: 2 << 30}


@pytest.fixture
def gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (FREE_BYTES[device.index], 80 << 30))
    return SimulatedGpus()


def placed(network, count):
    if count == 1:
        return network.to("cuda:0")
    first = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.layers.0"], "cuda:0")
    second = dict.fromkeys(["model.layers.1", "model.norm", "lm_head"], "cuda:1")
    return dispatch_model(network, first | second, main_device="cuda:0")


def results(network, tokenizer, token_tree):
    model = LocalModel(network, PromptFormat(tokenizer, PromptSettings()), token_tree)
    assert model.on_tree == token_tree
    settings = SampleSettings(n=3, max_new_tokens=4, top_p=0.9, top_k=50, temperature=0.7)
    drawn = model.generate(PROMPTS, list("abcde"), settings, seed=0)
    texts = [[reply.text for reply in (samples.greedy, *samples.replies)] for samples in drawn]
    return texts, np.concatenate(model.logprobs(PAIRS)), np.concatenate(model.hidden_states(PAIRS, 0.5))


def test_the_simulation_refuses_what_cuda_refuses(gpus):
    with gpus:
        first, second, host = torch.ones(2, device="cuda:0"), torch.ones(2).to("cuda:1"), torch.ones(2)
        for mistake in (lambda: first + second, lambda: first * host, lambda: second[first.long()], first.numpy):
            with pytest.raises((RuntimeError, TypeError), match="cuda:0"):
                mistake()
        assert (second[host.long()] * torch.tensor(2)).view(1, 2).device == torch.device("cuda:1")


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize(("architecture", "token_tree"), [("llama", True), ("mistral", True), ("llama", False)])
def test_sampling_and_scoring_give_the_hosts_results(architecture, token_tree, count, tokenizer, gpus):
    texts, logprobs, states = results(tiny.make_model(architecture, tokenizer), tokenizer, token_tree)
    network = tiny.make_model(architecture, tokenizer)
    with gpus:
        network = placed(network, count)
        assert len({parameter.device for parameter in network.parameters() if parameter.is_cuda}) == count
        found = results(network, tokenizer, token_tree)
    assert found[0] == texts
    np.testing.assert_allclose(found[1], logprobs, atol=1e-4)
    np.testing.assert_allclose(found[2], states, atol=1e-4)


def test_a_batch_may_take_what_torch_has_cached(tokenizer, gpus, monkeypatch):
    monkeypatch.setattr(runtime, "free_memory", lambda: monkeypatch.setitem(FREE_BYTES, 0, 60 << 30))
    network = tiny.make_model("llama", tokenizer)
    with gpus:
        assert batch_bytes(placed(network, 1)) == 50 << 30


def test_batches_are_sized_by_the_fullest_gpu(tokenizer, gpus):
    network = tiny.make_model("llama", tokenizer)
    with gpus:
        assert batch_bytes(placed(network, 2)) == FREE_BYTES[1] // 2


@pytest.mark.parametrize(
    ("room", "asked_for", "second_half"), [(2, {"": 0}, 0), (0.7, "auto", 1), (0.3, "auto", "cpu")]
)
def test_only_a_model_too_large_for_one_gpu_is_spread_and_a_spill_is_announced(
    room, asked_for, second_half, planted, tmp_path, monkeypatch, caplog
):
    """`room` is the share of the model that each of two GPUs holds."""
    recipe = load_recipe(tiny.write_recipe(tmp_path, planted))
    network, maps = placement.load_merged(recipe.model, None), []
    network.hf_device_map = {"model.layers.0": 0, "model.layers.1": second_half}
    gpu = SimpleNamespace(total_memory=room * weight_bytes(recipe.model))
    cuda = SimpleNamespace(is_available=lambda: True, device_count=lambda: 2, get_device_properties=lambda _: gpu)

    def load(_settings, _folder, device_map):
        maps.append(device_map)
        return network

    monkeypatch.setattr(placement, "torch", SimpleNamespace(cuda=cuda))
    monkeypatch.setattr(placement, "load_merged", load)
    placement.load_local(recipe, None)
    assert maps == [asked_for]
    assert ("do not fit the 2 GPUs" in caplog.text) == (second_half == "cpu")
