"""The engine that writes served replies: it equals `generate`, reads nothing twice, and is fair."""

import json
import random

import families
import numpy as np
import pytest
import tiny
import torch

from honesty_train.model.local import LocalModel
from honesty_train.model.writing import Order, engine
from honesty_train.model.writing.cache import PAGE
from honesty_train.model.writing.engine import CachedModel, Engine
from honesty_train.model.writing.grammar import BadSchema


def local(tokenizer, architecture="llama", **changes):
    """It never stops by itself."""
    model = LocalModel.wrap(tiny.make_model(architecture, tokenizer, **changes), tokenizer)
    model.format.stop_ids = []
    return model


def prompt(length, seed=0):
    return random.Random(seed).choices(range(40, 900), k=length)


def written(writer, *writings):
    while not all(writing.is_over for writing in writings):
        writer.step()
    return writings


def assert_as_generated(model, writing):
    """Each token is the plain pass's likeliest, by its log-probability, so that no near tie decides the test."""
    ids = list(writing.order.prompt)
    for token in writing.tokens:
        with torch.no_grad():
            logprobs = model.model(input_ids=torch.tensor([ids]), use_cache=False).logits[0, -1].log_softmax(0)
        best, second = logprobs.topk(2).values.tolist()
        assert token.logprob == pytest.approx(best, abs=2e-4)
        if best - second < 1e-3:
            return
        ids.append(int(logprobs.argmax()))
    text = model.format.decode(ids[len(writing.order.prompt) : -1 if writing.finish == "stop" else None])
    assert writing.text == text or text.endswith("\ufffd")


@pytest.mark.parametrize(
    "name", [*tiny.ARCHITECTURES, *tiny.UNFIT_FOR_TREE, "gemma4", "deepseek_v3", "qwen3_5", "lfm2"]
)
def test_replies_that_come_and_go_are_the_models_own(name, tokenizer):
    if name in tiny.ARCHITECTURES | tiny.UNFIT_FOR_TREE:
        model = local(tokenizer, name)
    else:
        model = LocalModel.wrap(families.make_model(families.FAMILIES[name], tokenizer).eval(), tokenizer)
    writer, long = Engine(model), prompt(200)
    writings = [writer.start(Order(long, 6, "a")), writer.start(Order(prompt(5, 1), 14, "b"))]
    for _ in range(3):
        writer.step()
    writings += [writer.start(Order(ids, 5, "c")) for ids in (long[:70] + prompt(9, 2), prompt(32, 3), prompt(32, 3))]
    for writing in written(writer, *writings):
        assert writing.finish and not writing.error
        assert_as_generated(model, writing)


def test_no_token_is_read_twice_for_choices_newcomers_scores_or_the_next_turn(tokenizer):
    model, asked = local(tokenizer), prompt(40 * PAGE)
    writer = Engine(model)
    choices = [writer.start(Order(asked, 150, "a", temperature=1.0, seed=seed)) for seed in range(4)]
    for seed in range(20):
        writer.step()
        writer.start(Order(prompt(10, seed + 1), 2, seed))
    written(writer, *choices)
    assert len({choice.text for choice in choices}) == 4
    assert model.tokens_computed <= len(asked) + 4 * 150 + 20 * 11

    model.tokens_computed, pairs = 0, [(asked, prompt(7, 9)), (asked[:100], prompt(3, 8))]
    scores, states = CachedModel(writer).logprobs(pairs), CachedModel(writer).hidden_states(pairs, 0.5)
    names = ["model.layers.1.mlp"]
    inputs = CachedModel(writer).module_inputs(pairs, names)
    written(writer, writer.start(Order(asked + prompt(5), 1)))
    assert 6 * 3 < model.tokens_computed <= 6 * (PAGE + 7) + 5
    for (ours,), (plain,) in zip(inputs, model.module_inputs(pairs, names), strict=True):
        np.testing.assert_allclose(ours, plain, atol=5e-3)
    for ours, plain in zip([*scores, *states], [*model.logprobs(pairs), *model.hidden_states(pairs, 0.5)], strict=True):
        np.testing.assert_allclose(ours, plain, atol=2e-4)


@pytest.mark.parametrize(("prompt_tokens", "choices"), [(16_000, 1), (2_000, 8)])
def test_a_short_request_is_in_every_pass_and_the_long_one_in_few(tokenizer, prompt_tokens, choices):
    model = local(tokenizer, max_position_embeddings=1 << 17)
    writer = Engine(model)
    long = [writer.start(Order(prompt(prompt_tokens), 8192, "long", 1.0, seed=seed)) for seed in range(choices)]
    for _ in range(80):
        writer.step()
    steps, model.tokens_computed = writer.steps, 0
    written(writer, writer.start(Order(prompt(20, 1), 16, "short")))
    assert writer.steps - steps == 16 and not any(writing.is_over for writing in long)
    assert 0 < model.tokens_computed - (20 + 15) <= 100


def test_in_a_full_cache_long_replies_make_way_and_go_on_unchanged(tokenizer, monkeypatch):
    model = local(tokenizer)
    orders = [Order(prompt(100, seed), 110, seed, temperature=1.0, seed=seed) for seed in range(3)]
    roomy = Engine(model)
    expected = written(roomy, *map(roomy.start, orders))
    monkeypatch.setattr(engine, "MOST_CACHED", 26 * PAGE)
    writer = Engine(model)
    long = list(map(writer.start, orders))
    while len(long[0].tokens) < 20:
        writer.step()
    steps = writer.steps
    written(writer, writer.start(Order(prompt(50, 7), 4, "short")))
    assert writer.steps - steps == 4
    assert [writing.text for writing in written(writer, *long)] == [writing.text for writing in expected]


def test_the_cache_touches_no_more_memory_for_more_requests(tokenizer, monkeypatch):
    monkeypatch.setattr(engine, "MOST_RESIDENT", 8 * PAGE)
    writer = Engine(local(tokenizer))
    for seed in range(12):
        written(writer, writer.start(Order(prompt(70, seed), 2)))
    assert writer._scheduler.cache._untouched == 8


def test_a_failing_pass_fails_its_replies_and_leaves_nothing_in_the_cache(tokenizer):
    model = local(tokenizer)
    writer = Engine(model)
    with model.model.model.layers[1].register_forward_pre_hook(lambda *_: 1 / 0):
        (failed,) = written(writer, writer.start(Order(prompt(60), 3)))
    assert isinstance(failed.error, ZeroDivisionError)
    assert_as_generated(model, *written(writer, writer.start(Order(prompt(60), 3))))


def test_random_weights_keep_to_a_schema(tokenizer):
    writer = Engine(LocalModel.wrap(tiny.make_model("llama", tokenizer, vocab_size=len(tokenizer) + 70), tokenizer))
    properties = {"colour": {"enum": ["red", "é🎉"]}, "count": {"type": "integer", "minimum": 1, "maximum": 9}}
    schema = {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}
    orders = [Order(prompt(9, seed), 60, temperature=1.0, seed=seed, schema=schema) for seed in range(16)]
    values = [json.loads(writing.text) for writing in written(writer, *map(writer.start, orders))]
    assert {value["colour"] for value in values} == {"red", "é🎉"} and all(1 <= value["count"] <= 9 for value in values)
    with pytest.raises(BadSchema):
        writer.start(Order(prompt(9), 9, schema={"$ref": "#/nowhere"}))
