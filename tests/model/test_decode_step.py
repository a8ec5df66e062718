"""The decode step: refilling, waiting for the device, and precision."""

import functools
import random
import tracemalloc

import numpy as np
import pytest
import tiny
import torch
from torch.overrides import TorchFunctionMode

from honesty_train.model import sampler
from honesty_train.model.draws import GREEDY
from honesty_train.model.local import LocalModel
from honesty_train.model.prompt import PromptFormat
from honesty_train.model.sampler import DecodeState, sample_on_tree, sample_plainly
from honesty_train.model.tree import TokenTree, replay, step
from honesty_train.model.tree.cache import Branches, Cache, CacheShape, PrefillBlocks
from honesty_train.model.tree.step import Plan, StepBlocks, decode_step
from honesty_train.model.tree.support import why_unfit
from honesty_train.recipe.schema import PromptSettings, SampleSettings

WAITS = {"cpu", "item", "tolist", "nonzero", "unique", "__bool__", "__int__", "__float__", "__index__"}


def requests_for(count, common=4):
    rng = random.Random(0)
    start = [rng.randrange(10, 200) for _ in range(common)]
    prompts = [start + [rng.randrange(10, 200) for _ in range(rng.randint(1, 9))] for _ in range(count)]
    return [(p, [GREEDY, *(rng.getrandbits(62) for _ in range(rng.randint(0, 5)))]) for p in prompts]


@torch.no_grad()
def drawn(sample, network, tokenizer, requests, tokens=20, stop="o", **options):
    settings = SampleSettings(max_new_tokens=tokens, temperature=0.7, stop=[stop])
    state = DecodeState(requests, PromptFormat(tokenizer, PromptSettings()), settings)
    sample(network.eval(), requests, state, **options)
    return [state.ids(number) for number in range(len(state.keys))], state.logprobs


def assert_alike(ours, theirs):
    assert ours[0] == theirs[0]
    np.testing.assert_allclose(ours[1], theirs[1], atol=2e-3)


@pytest.fixture(params=["as on a CPU", "as on a GPU"])
def either_attention(request, monkeypatch):
    if request.param == "as on a GPU":
        monkeypatch.setattr(step, "SPARSE_DEVICES", ())


@pytest.mark.usefixtures("either_attention")
@pytest.mark.parametrize(("at_once", "common"), [(1, 4), (3, 60), (7, 4)])
@pytest.mark.parametrize("architecture", ["llama", "gemma3_text"])
def test_refilling_changes_no_reply(architecture, at_once, common, tokenizer):
    network, requests = tiny.make_model(architecture, tokenizer), requests_for(20, common)
    plain = drawn(sample_plainly, network, tokenizer, requests)
    assert len(set(map(len, plain[0]))) > 3
    assert_alike(drawn(sample_on_tree, network, tokenizer, requests, at_once=at_once), plain)


@pytest.mark.parametrize("architecture", ["llama", "gemma3_text"])
def test_attending_to_a_few_lanes_at_a_time_changes_no_reply(architecture, tokenizer, monkeypatch):
    network, requests = tiny.make_model(architecture, tokenizer), requests_for(12, common=60)
    monkeypatch.setattr(step, "KEYS_AT_ONCE", 1500)
    monkeypatch.setattr(step, "SPARSE_DEVICES", ())
    plain = drawn(sample_plainly, network, tokenizer, requests)
    assert_alike(drawn(sample_on_tree, network, tokenizer, requests, at_once=7), plain)


def test_waiting_questions_join_those_in_progress_in_a_cache_that_stays_in_place(tokenizer, monkeypatch):
    addresses, steps = set(), []

    def watched(model, cache, branches):
        addresses.add(tuple(states.data_ptr() for layer in cache.layers.values() for states in layer))
        steps.append(len(set(branches.drawn.tolist()) - {1}))
        return decode_step(model, cache, branches)

    monkeypatch.setattr(replay, "decode_step", watched)
    drawn(sample_on_tree, tiny.make_model("llama", tokenizer), tokenizer, requests_for(40), at_once=8)
    assert len(addresses) == 1 and max(steps) > 1


def test_short_replies_under_a_high_limit_fill_the_batch(tokenizer, monkeypatch):
    running = []

    def watched(model, cache, branches):
        running.append(len(branches.samples))
        return decode_step(model, cache, branches)

    monkeypatch.setattr(replay, "decode_step", watched)
    drawn(sample_on_tree, tiny.make_model("llama", tokenizer), tokenizer, requests_for(60), tokens=256, at_once=3)
    assert max(running) > 2 * 3 * 6  # twice as many as would fit if all reached the limit


@pytest.fixture
def restarted(monkeypatch):
    """The cache takes far more replies than it can finish. This list gets those that must start again."""
    restarts, restart, admissible = [], DecodeState.restart, Branches.admissible
    monkeypatch.setattr("honesty_train.model.tree.cache.overbooking", lambda _: 6)
    monkeypatch.setattr(Branches, "admissible", lambda self, sizes, _: admissible(self, sizes, expected=1))
    monkeypatch.setattr(DecodeState, "restart", lambda *given: restarts.append(restart(*given)))
    return restarts


@pytest.mark.usefixtures("either_attention")
def test_a_cache_that_runs_out_changes_no_reply(tokenizer, restarted):
    network, requests = tiny.make_model("llama", tokenizer), requests_for(14)
    plain = drawn(sample_plainly, network, tokenizer, requests, stop="z")
    assert_alike(drawn(sample_on_tree, network, tokenizer, requests, stop="z", at_once=1), plain)
    assert restarted


def test_a_reply_that_starts_again_is_recorded_once(tokenizer, restarted):
    model = LocalModel.wrap(tiny.make_model("llama", tokenizer).eval(), tokenizer)
    prompts = [prompt for prompt, _ in requests_for(14)]
    model._batcher.budget = 2 * model._sampling_cost(SampleSettings(n=0, max_new_tokens=20), ([0] * 13, [GREEDY]))
    recordings = model.record(prompts, [], 20, lambda _: False, likeliest=3)
    scored = model.likeliest_tokens([(p, own.ids) for p, own in zip(prompts, recordings, strict=True)], 3)
    assert restarted
    for own, (tokens, logprobs) in zip(recordings, scored, strict=True):
        assert own.likeliest[0].tolist() == tokens.tolist()
        np.testing.assert_allclose(own.likeliest[1], logprobs, atol=1e-3)


@pytest.mark.usefixtures("either_attention")
def test_the_host_waits_once_a_step(tokenizer, monkeypatch):
    events = []

    class Watching(TorchFunctionMode):
        def __torch_function__(self, function, _types, arguments=(), keywords=None):
            events.extend(["wait"] * (getattr(function, "__name__", "") in WAITS))
            return function(*arguments, **keywords or {})

    def announcing(function, *arguments, **keywords):
        events.append("pass")
        return function(*arguments, **keywords)

    monkeypatch.setattr(replay, "decode_step", functools.partial(announcing, decode_step))
    monkeypatch.setattr(sampler, "prefill", functools.partial(announcing, sampler.prefill))
    network = tiny.make_model("llama", tokenizer)
    with Watching():
        drawn(sample_on_tree, network, tokenizer, requests_for(20), at_once=5)
    assert len(events) > 20 and events == ["pass", "wait"] * (len(events) // 2)


@pytest.mark.usefixtures("either_attention")
def test_large_key_biases_cost_a_decode_step_no_more_precision_than_they_cost_sdpa():
    """Qwen2's keys have biases in the hundreds, so its scores are large numbers that differ little."""
    torch.manual_seed(0)
    query, key, value = torch.randn(3, 12, 2, 64)
    query[..., :4], key[..., :4] = 20, 100
    query, key, value = query.bfloat16(), key.bfloat16(), value.bfloat16()
    heads_first = [states.double().transpose(0, 1) for states in (query[-1:], key, value)]
    exact = torch.nn.functional.scaled_dot_product_attention(*heads_first)[:, 0]

    layer, prompt, only = torch.nn.Module(), list(range(11)), np.array([0])
    layer.config = None
    shape = CacheShape.planned([prompt], np.array([1]), steps=2, at_once=1)
    cache, branches = Cache(shape), Branches(shape)
    tree = TokenTree.build([prompt])
    blocks = PrefillBlocks(tree, cache, branches.admit(tree, only, only))
    blocks.attend(layer, query[:-1], key[:-1], value[:-1], 1 / 8, None, 0)
    branches.advance(only, np.array([True]))
    branches.place_last_tokens()
    with torch.autocast("cpu"):  # as in GRPO
        blocks = StepBlocks(cache, Plan.of(branches, torch.device("cpu")))
        (output,) = blocks.attend(layer, query[-1:], key[-1:], value[-1:], 1 / 8, None, 0)
    assert (output - exact).norm() < 0.01 * exact.norm()


def test_a_model_whose_decode_step_is_wrong_takes_the_plain_path(tokenizer, monkeypatch):
    network = tiny.make_model("llama", tokenizer)
    assert why_unfit(network) is None
    monkeypatch.setattr(StepBlocks, "attend", lambda _self, _layer, query, *_: query)
    assert "decode step" in why_unfit(network)


def test_a_long_prompt_needs_no_square_array(tokenizer):
    network, prompt = tiny.make_model("llama", tokenizer), [20] * 6000
    tracemalloc.start()  # it sees numpy's memory, and not torch's
    drawn(sample_on_tree, network, tokenizer, [(prompt, [GREEDY])], tokens=2)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < len(prompt) ** 2 / 4
