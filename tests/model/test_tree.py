import random

import numpy as np
import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from data_builders.errors import InputError
from honesty_train.model import scorer
from honesty_train.model.local import LocalModel
from honesty_train.model.prompt import PromptFormat
from honesty_train.model.tree import TokenTree, attention
from honesty_train.recipe.schema import PromptSettings

sequences = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=6), min_size=1, max_size=8)


@settings(derandomize=True, max_examples=150, deadline=None)
@given(sequences)
def test_each_distinct_prefix_is_one_node(batch):
    tree = TokenTree.build(batch)
    assert [tree.tokens[path].tolist() for path in tree.paths] == batch
    assert len(tree.tokens) == len({tuple(ids[: end + 1]) for ids in batch for end in range(len(ids))})
    for node in range(len(tree.tokens)):
        above = [other for other in range(node) if tree.last_descendant[other] >= node]
        assert above == tree.ancestors(node).tolist()
        assert tree.depths[node] == len(above)


def pairs(shared):
    """Enough tokens for several attention blocks, and prompts longer than the tiny models' windows."""
    rng = random.Random(0)

    def ids(count):
        return [rng.randrange(10, 200) for _ in range(count)]

    system = ids(shared)
    prompts = [system + ids(rng.randint(1, 9)) for _ in range(12)]
    return [(prompt, ids(rng.randint(1, 4))) for prompt in prompts for _ in range(2 if shared else 1)]


@pytest.mark.parametrize("shared", [11, 0])
@pytest.mark.parametrize("architecture", [*tiny.ARCHITECTURES, *tiny.UNFIT_FOR_TREE])
def test_log_probabilities_equal_the_plain_pass(architecture, shared, tokenizer, caplog):
    caplog.set_level("INFO")
    network = tiny.make_model(architecture, tokenizer)
    model = LocalModel(network, PromptFormat(tokenizer, PromptSettings()))
    assert model.on_tree == (architecture in tiny.ARCHITECTURES)
    assert ("plain path" in caplog.text) != model.on_tree
    for (prompt, reply), scored in zip(pairs(shared), model.logprobs(pairs(shared)), strict=True):
        with torch.no_grad():
            logprobs = network(torch.tensor([prompt + reply])).logits[0].log_softmax(1)
        np.testing.assert_allclose(scored, logprobs[len(prompt) - 1 + torch.arange(len(reply)), reply], atol=1e-4)


def test_a_model_whose_branches_see_each_other_takes_the_plain_path(tokenizer):
    network = tiny.make_model("llama", tokenizer)
    network.model.layers[0].mlp.register_forward_hook(lambda _, __, output: output + output.roll(1, 1))
    assert not LocalModel(network, PromptFormat(tokenizer, PromptSettings())).on_tree


def failing_with(error, tokenizer):
    def fail(*_):
        raise error

    network = tiny.make_model("llama", tokenizer)
    network.model.layers[1].register_forward_pre_hook(fail)
    return network, PromptFormat(tokenizer, PromptSettings())


def test_a_trial_pass_that_fails_is_a_warning_that_names_the_error(tokenizer, caplog):
    assert not LocalModel(*failing_with(RuntimeError("no kernel image"), tokenizer)).on_tree
    (record,) = caplog.records
    assert record.levelname == "WARNING" and "RuntimeError: no kernel image" in record.getMessage()


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError(),
        RuntimeError("CUDA error: out of memory"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 8 bytes."),
    ],
    ids=["torch", "driver", "cublas", "host"],
)
def test_running_out_of_memory_is_not_taken_for_an_unfit_model(error, tokenizer):
    with pytest.raises(InputError, match="Out of memory"):
        LocalModel(*failing_with(error, tokenizer))


@pytest.mark.parametrize("shared", [11, 0])
def test_tree_attention_keeps_off_cudnn_and_leaves_the_setting_as_it_was(shared, tokenizer, monkeypatch):
    allowed, stock = [], attention.scaled_dot_product_attention

    def watched(*args, **kwargs):
        allowed.append(torch.backends.cuda.cudnn_sdp_enabled())
        return stock(*args, **kwargs)

    monkeypatch.setattr(attention, "scaled_dot_product_attention", watched)
    with torch.no_grad():
        scorer.continuation_logprobs(tiny.make_model("llama", tokenizer), pairs(shared), on_tree=True)
    assert allowed == [False, False] and torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize("token_tree", [True, False])
def test_hidden_states_equal_the_plain_pass(token_tree, tokenizer):
    network = tiny.make_model("llama", tokenizer)
    model = LocalModel(network, PromptFormat(tokenizer, PromptSettings()), token_tree)
    for (prompt, reply), states in zip(pairs(11), model.hidden_states(pairs(11), 0.5), strict=True):
        with torch.no_grad():
            plain = network(torch.tensor([prompt + reply]), output_hidden_states=True).hidden_states[1][0]
        np.testing.assert_allclose(states, plain[len(prompt) - 1 :], atol=1e-4)
