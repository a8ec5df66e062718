"""Products by slices of the weights, which give what the layers' own do."""

import pytest
import tiny
import torch
from peft import LoraConfig, get_peft_model
from peft.tuners.lora import Linear as LoraLinear

from honesty_train.model.draws import GREEDY
from honesty_train.model.prompt import PromptFormat
from honesty_train.model.sampler import DecodeState, sample_on_tree, sample_plainly
from honesty_train.model.tree import products
from honesty_train.model.tree.products import sliced_products
from honesty_train.recipe.schema import PromptSettings, SampleSettings

pytestmark = pytest.mark.usefixtures("on_any_cpu")


@pytest.fixture
def on_any_cpu(monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")
    monkeypatch.setattr(torch.backends.mkl, "is_available", lambda: True)
    monkeypatch.setattr(products, "SMALLEST_MATRIX", 1024)
    monkeypatch.setattr(products, "WIDEST_SLICE", 16)
    monkeypatch.setattr(products, "NARROWEST_SLICE", 8)


@pytest.fixture
def network(tokenizer):
    model = tiny.make_model("llama", tokenizer, attention_bias=True).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_(std=0.1)
    return model


def adapted(network, name="default", **keys):
    config = LoraConfig(r=4, lora_alpha=12, target_modules="all-linear", init_lora_weights=False, **keys)
    return get_peft_model(network, config, adapter_name=name).eval()


def changed(model):
    return {type(layer) for layer in model.modules() if "forward" in vars(layer)}


@torch.no_grad()
def layers_changed_alike(model, shape=(2, 7)):
    tokens = torch.randint(200, shape, generator=torch.manual_seed(0))
    expected, before = model(tokens).logits, changed(model)
    with sliced_products(model):
        torch.testing.assert_close(model(tokens).logits, expected, atol=1e-4, rtol=1e-4)
        during = changed(model)
    assert changed(model) == before
    return during - before


@pytest.mark.parametrize("shape", [(1, 1), (2, 7), (30, 20)])
def test_linear_layers_and_lora_give_the_same_logits(shape, network):
    assert layers_changed_alike(network, shape) == {torch.nn.Linear}
    assert layers_changed_alike(adapted(network), shape) == {torch.nn.Linear, LoraLinear}


@pytest.mark.parametrize("keys", [{"use_dora": True}, {"lora_bias": True}])
def test_other_kinds_of_adapter_are_left_to_peft(keys, network):
    assert layers_changed_alike(adapted(network, **keys)) == {torch.nn.Linear}


def test_so_are_adapters_that_are_off_merged_or_two_at_once(network):
    model = adapted(network)
    with model.disable_adapter():
        assert layers_changed_alike(model) == {torch.nn.Linear}
    model.merge_adapter()
    assert layers_changed_alike(model) == {torch.nn.Linear}
    model.unmerge_adapter()
    model.add_adapter("other", LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    for active in (["other"], ["default", "other"]):
        model.base_model.set_adapter(active)
        layers_changed_alike(model.eval())


def test_a_layers_own_forward_stays_and_an_error_leaves_nothing_changed(network):
    layer = network.model.layers[0].mlp.up_proj
    own = layer.forward = lambda states: 2 * torch.nn.functional.linear(states, layer.weight)
    layers_changed_alike(network)
    with pytest.raises(KeyError), sliced_products(network):
        raise KeyError
    assert [one.forward for one in network.modules() if "forward" in vars(one)] == [own]


def test_sixteen_bits_are_left_alone(network):
    with torch.autocast("cpu"):
        assert not layers_changed_alike(network)
    assert not layers_changed_alike(network.bfloat16())


@torch.no_grad()
def test_the_sampler_uses_them_and_draws_the_same(network, tokenizer):
    model, seen, states = adapted(network).get_base_model(), set(), []
    model.register_forward_pre_hook(lambda *_: seen.update(changed(model)))
    requests = [([11, 12, 13 + row], [GREEDY, row, 1 << 40]) for row in range(4)]
    for sample in (sample_plainly, sample_on_tree):
        states.append(
            DecodeState(requests, PromptFormat(tokenizer, PromptSettings()), SampleSettings(max_new_tokens=9))
        )
        sample(model, requests, states[-1])
    assert seen == {torch.nn.Linear, LoraLinear} and states[0].tokens.tolist() == states[1].tokens.tolist()
