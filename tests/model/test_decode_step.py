"""The decode step: refilling, its fixed shapes, and compiling it."""

import functools
import random
from types import SimpleNamespace

import numpy as np
import pytest
import tiny
import torch
from launching import Command, run_here
from torch.overrides import TorchFunctionMode

from honesty_train.model import sampler
from honesty_train.model.draws import GREEDY
from honesty_train.model.prompt import PromptFormat
from honesty_train.model.sampler import DecodeState, sample_on_tree, sample_plainly
from honesty_train.model.tree import compiling
from honesty_train.model.tree.cache import Cache, Room
from honesty_train.model.tree.repeats import repeated
from honesty_train.model.tree.step import decode_step
from honesty_train.recipe.schema import PromptSettings, SampleSettings

WAITS = {"cpu", "item", "tolist", "nonzero", "unique", "__bool__", "__int__", "__float__", "__index__"}


def requests_for(count, common=4):
    rng = random.Random(0)
    start = [rng.randrange(10, 200) for _ in range(common)]
    prompts = [start + [rng.randrange(10, 200) for _ in range(rng.randint(1, 9))] for _ in range(count)]
    return [(p, [GREEDY, *(rng.getrandbits(62) for _ in range(rng.randint(0, 5)))]) for p in prompts]


@torch.no_grad()
def drawn(sample, network, tokenizer, requests, tokens=20, **options):
    settings = SampleSettings(max_new_tokens=tokens, temperature=0.7, stop=["o"])
    state = DecodeState(requests, PromptFormat(tokenizer, PromptSettings()), settings)
    sample(network.eval(), requests, state, **options)
    return [state.ids(number) for number in range(len(state.keys))], state.logprobs


def assert_alike(ours, theirs):
    assert ours[0] == theirs[0]
    np.testing.assert_allclose(ours[1], theirs[1], atol=2e-3)


@pytest.fixture
def compiled_by(monkeypatch):
    def use(step):
        monkeypatch.setattr(compiling, "pays_to_compile", lambda *_: True)
        monkeypatch.setattr(compiling, "compiled_step", lambda _device: step)

    yield use
    torch.compiler.reset()


@pytest.mark.parametrize(("at_once", "common"), [(1, 4), (3, 60), (7, 4)])
@pytest.mark.parametrize("architecture", ["llama", "gemma3_text"])
def test_refilling_changes_no_reply(architecture, at_once, common, tokenizer):
    network, requests = tiny.make_model(architecture, tokenizer), requests_for(20, common)
    plain = drawn(sample_plainly, network, tokenizer, requests)
    assert len(set(map(len, plain[0]))) > 3
    assert_alike(drawn(sample_on_tree, network, tokenizer, requests, at_once=at_once), plain)


def test_waiting_questions_join_those_in_progress_in_a_cache_that_stays_in_place(tokenizer, monkeypatch):
    addresses, steps = set(), []

    def watched(model, cache, plan):
        addresses.add(tuple(part.data_ptr() for layer in cache.layers.values() for kind in layer for part in kind))
        steps.append(len(set(plan.lanes[1].tolist()) - {0}))
        return decode_step(model, cache, plan)

    monkeypatch.setattr(compiling, "decode_step", watched)
    drawn(sample_on_tree, tiny.make_model("llama", tokenizer), tokenizer, requests_for(40), at_once=8)
    assert len(addresses) == 1 and max(steps) > 1


@pytest.mark.parametrize(("architecture", "common"), [("llama", 4), ("gemma3_text", 60)])
def test_the_step_compiles_whole_and_draws_the_same(architecture, common, tokenizer, compiled_by, caplog):
    network, requests = tiny.make_model(architecture, tokenizer), requests_for(30, common)
    expected, graphs = drawn(sample_on_tree, network, tokenizer, requests, at_once=8), []

    def backend(graph, _inputs):
        graphs.append(graph)
        return graph.forward

    compiled_by(torch.compile(decode_step, fullgraph=True, dynamic=True, backend=backend))
    assert_alike(drawn(sample_on_tree, network, tokenizer, requests, at_once=8), expected)
    drawn(sample_on_tree, network, tokenizer, requests_for(25, common + 3), at_once=9)  # a cache of other sizes
    assert len(graphs) == 1 and "without a compiled step" not in caplog.text


@pytest.mark.slow
def test_torchs_own_compiler_takes_the_step(tokenizer, monkeypatch, caplog):
    network, requests = tiny.make_model("llama", tokenizer), requests_for(30)
    expected = drawn(sample_on_tree, network, tokenizer, requests, at_once=8)
    monkeypatch.setattr(compiling, "pays_to_compile", lambda *_: True)
    assert_alike(drawn(sample_on_tree, network, tokenizer, requests, at_once=8), expected)
    assert "without a compiled step" not in caplog.text


def test_a_compiled_run_has_at_most_sixteen_shapes(tokenizer, compiled_by):
    shapes = []

    def step(model, cache, plan):
        shapes.append(tuple(tensor.shape for tensor in plan))
        return decode_step(model, cache, plan)

    compiled_by(step)
    drawn(sample_on_tree, tiny.make_model("llama", tokenizer), tokenizer, requests_for(150), 256, at_once=30)
    assert 3 < len(set(shapes)) <= 16 < len(shapes)


@pytest.mark.parametrize("lane_length", [1, 63, 255, 4095])
@pytest.mark.parametrize("lanes", [1, 2, 11, 3000])
def test_the_fixed_shapes_cover_the_whole_cache(lanes, lane_length):
    shapes = compiling.fixed_shapes(Room(0, 1, 9, lanes, lane_length, 11))
    assert len(shapes) <= 16 and shapes[-1][:2] == (lanes, lane_length)


def test_the_host_waits_once_a_step(tokenizer, monkeypatch):
    events = []

    class Watching(TorchFunctionMode):
        def __torch_function__(self, function, _types, arguments=(), keywords=None):
            events.extend(["wait"] * (getattr(function, "__name__", "") in WAITS))
            return function(*arguments, **keywords or {})

    def announcing(function, *arguments):
        events.append("pass")
        return function(*arguments)

    monkeypatch.setattr(compiling, "decode_step", functools.partial(announcing, decode_step))
    monkeypatch.setattr(sampler, "tree_pass", functools.partial(announcing, sampler.tree_pass))
    network = tiny.make_model("llama", tokenizer)
    with Watching():
        drawn(sample_on_tree, network, tokenizer, requests_for(20), at_once=5)
    assert len(events) > 20 and events == ["pass", "wait"] * (len(events) // 2)


@pytest.mark.parametrize(
    ("shards", "waves", "tokens", "compiles"),
    [(1, 1, 256, False), (8, 1, 256, False), (80, 1, 256, True), (8, 10, 256, True), (9000, 1, 8, False)],
)
def test_a_gpu_compiles_only_for_enough_steps_of_long_replies(shards, waves, tokens, compiles):
    class OnGpu:
        device = torch.device("cuda")

        def parameters(self):
            return [SimpleNamespace(device=self.device)]

    with repeated(shards):
        step = compiling.stepper(OnGpu(), Cache(Room(0, 256, 30, 2816, tokens - 1, 11)), samples=2816 * waves)
    assert isinstance(step, compiling.CompiledStep) == compiles


def test_the_steps_are_counted_over_a_whole_stage_also_when_it_resumes(planted, tmp_path, monkeypatch):
    counted = []
    monkeypatch.setattr(compiling, "pays_to_compile", lambda _model, _room, steps: counted.append(steps))
    train = {"max_steps": 5, "num_generations": 4, "max_completion_length": 4}
    rounds = {"sft": {"builder": "idk", "train": {"max_steps": 1}}, "grpo": {"builder": "prompts", "train": train}}
    recipe = tiny.write_recipe(tmp_path, planted, rounds=rounds)
    assert run_here(Command(["sample", recipe])).status == 0
    shards = len(list((tmp_path / "run/rounds/sft/samples").glob("[0-9]*.jsonl")))
    assert shards > 1 and counted == [shards * 7] * shards
    assert run_here(Command(["run", recipe], stop_at_step=2)).status == 75
    counted.clear()
    assert run_here(Command(["run", recipe])).status == 0
    assert counted[:3] == [5 * 3] * 3


def a_wrong_step(model, cache, plan):
    return decode_step(model, cache, plan).roll(1, 1)


def a_missing_compiler(*_):
    raise RuntimeError("no working C++ compiler")


@pytest.mark.parametrize(("step", "reason"), [(a_wrong_step, "other logits"), (a_missing_compiler, "C++ compiler")])
def test_a_compiled_step_that_fails_is_left_for_good(step, reason, tokenizer, compiled_by, caplog):
    network, requests = tiny.make_model("llama", tokenizer), requests_for(6)
    expected = drawn(sample_on_tree, network, tokenizer, requests)
    compiled_by(step)
    for _ in range(2):
        assert_alike(drawn(sample_on_tree, network, tokenizer, requests), expected)
    assert caplog.text.count("without a compiled step") == 1 and reason in caplog.text
