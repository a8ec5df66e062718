"""Packed weights give the same results, and whatever needs the ordinary ones gets them."""

import copy

import pytest
import tiny
import torch

from honesty_train.model.loading.packing import PackedLinear, pack_weights

pytestmark = pytest.mark.skipif(
    torch.cuda.is_available() or not torch.cpu._is_avx512_bf16_supported(), reason="needs a CPU with bfloat16"
)
IDS = torch.arange(10, 30)[None]


@pytest.fixture
def models(tokenizer):
    plain = tiny.make_model("llama", tokenizer, attention_bias=True).bfloat16().eval()
    packed = copy.deepcopy(plain)
    pack_weights(packed)
    return plain, packed


def test_packed_weights_give_the_same_logits(models):
    plain, packed = models
    torch.testing.assert_close(packed(IDS).logits, plain(IDS).logits, atol=0.02, rtol=0.02)
    assert type(packed.model.layers[0].self_attn.q_proj) is PackedLinear


def test_a_weight_that_is_changed_is_the_one_that_counts(models):
    for model in models:
        model.model.layers[0].mlp.down_proj.weight.data *= -8
    torch.testing.assert_close(*(model(IDS).logits for model in models), atol=0.02, rtol=0.02)


def test_gradients_pass_through(models):
    gradients = []
    for model in models:
        embedded = model.get_input_embeddings()(IDS).detach().requires_grad_()
        gradients += torch.autograd.grad(model(inputs_embeds=embedded).logits[0, -1, 7], embedded)
    torch.testing.assert_close(*gradients)
