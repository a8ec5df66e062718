"""The decode step as a graph. Here a tape of torch's operations stands in for CUDA's; tests/gpu has the real one."""

import contextlib
import random

import numpy as np
import pytest
import tiny
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from honesty_train.model.local import LocalModel
from honesty_train.model.tree import replay, step
from honesty_train.model.tree.step import Sizes
from honesty_train.recipe.schema import SampleSettings
from honesty_train.training.doubt.sites import find_sites

rng = random.Random(0)
TRUNK = [rng.randrange(10, 200) for _ in range(60)]
PROMPTS = [TRUNK + [rng.randrange(10, 200) for _ in range(1 + index % 9)] for index in range(30)]
SAMPLING = SampleSettings(n=5, max_new_tokens=70, temperature=0.7, stop=["z"])


class Tape(TorchDispatchMode):
    """As a CUDA graph does, a replay runs the same operations on the same tensors, and none of the model's Python."""

    def __init__(self):
        super().__init__()
        self.operations, self.replays = [], 0

    def __torch_dispatch__(self, operation, _types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        if not operation.is_view:
            self.operations.append((operation, args, kwargs or {}, result))
        return result

    def replay(self):
        self.replays += 1
        for operation, args, kwargs, result in self.operations:
            for old, new in zip(tree_leaves(result), tree_leaves(operation(*args, **kwargs)), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


@pytest.fixture
def taping(monkeypatch):
    """Inside, steps are replayed. It gives the list of the tapes."""

    @contextlib.contextmanager
    def inside():
        tapes = []
        with monkeypatch.context() as patch:
            patch.setattr(replay, "SMALLEST", Sizes(2, 8, 2, 2))  # so that the steps outgrow their graphs
            patch.setattr(step, "SPARSE_DEVICES", ())
            patch.setattr(replay, "has_graphs", lambda _: True)
            patch.setattr(replay, "capturing", lambda tape, _: tapes.append(tape) or tape)
            patch.setattr(torch.cuda, "CUDAGraph", Tape)
            yield tapes

    return inside


def opened(architecture, tokenizer, **config):
    model = LocalModel.wrap(tiny.make_model(architecture, tokenizer, **config).eval(), tokenizer)
    model._batcher.budget = 12 * model._sampling_cost(SAMPLING, (PROMPTS[8], [0] * 6))  # so that prompts wait
    return model


def replies(model):
    drawn = model.generate(PROMPTS, list(map(str, PROMPTS)), SAMPLING, seed=0)
    return [(reply.text, reply.count) for own in drawn for reply in (own.greedy, *own.replies)]


@pytest.mark.parametrize("architecture", ["llama", "qwen3", "gemma3_text", "gemma2"])
def test_replayed_steps_draw_the_same_replies(architecture, tokenizer, taping):
    model = opened(architecture, tokenizer)
    with taping() as tapes:
        replayed = replies(model)
    assert replayed == replies(model)
    assert len(tapes) > 1 and sum(tape.replays for tape in tapes) > 3 * len(tapes)


def test_a_replay_brings_the_recorded_states_up_to_date(tokenizer, taping):
    model = opened("llama", tokenizer)
    model._batcher.budget //= 8
    names = [site.gate for sites in find_sites(model.model) for site in sites]

    def record():
        return model.record(PROMPTS, names, 20, enough=lambda text: len(text) % 11 == 10)

    with taping() as tapes:
        replayed = record()
    assert sum(tape.replays for tape in tapes) > 20
    for ours, plain in zip(replayed, record(), strict=True):
        assert ours.ids == plain.ids and np.abs(ours.states - plain.states).max() < 0.01


def test_a_model_that_waits_for_the_host_or_has_hooks_is_never_captured(tokenizer, taping):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}  # it reads the largest position
    waiting, hooked, steps = opened("llama", tokenizer, rope_parameters=rope), opened("llama", tokenizer), []
    hooked.model.lm_head.register_forward_hook(lambda *_: steps.append(1))
    with taping() as tapes:
        drawn = replies(waiting), replies(hooked)
    assert not tapes and len(steps) > 4 * replay.PATIENCE
    assert drawn == (replies(waiting), replies(hooked))


def test_a_graph_that_gives_other_logits_is_dropped(tokenizer, taping, monkeypatch, caplog):
    model = opened("llama", tokenizer)
    monkeypatch.setattr(Tape, "replay", lambda tape: tape.operations[-1][-1].zero_())
    with taping() as tapes:
        replayed = replies(model)
    assert replayed == replies(model) and len(tapes) == 1 and "other logits" in caplog.text
