"""Servers differ in what they accept and in what they really do."""

from contextlib import closing

import numpy as np
import pytest
import tiny

from data_builders.errors import InputError
from honesty_train.model.local import LocalModel
from honesty_train.model.prompt import PromptFormat
from honesty_train.model.server.dialect import find_dialect
from honesty_train.model.server.endpoint import Endpoint
from honesty_train.model.server.model import Journal, ServerModel
from honesty_train.recipe.schema import PromptSettings, SampleSettings


@pytest.fixture
def prompt_format(tokenizer):
    return PromptFormat(tokenizer, PromptSettings())


@pytest.fixture
def server(serve, tokenizer):
    server = serve("m")
    server.encode = tokenizer.encode
    return server


def draw(server, prompt_format, names="ab", seed=0, then=None, **settings):
    """`then` is a fault that begins after the first probes."""
    with closing(Endpoint(server.url, retries=1)) as endpoint:
        model = ServerModel(endpoint, find_dialect(endpoint, prompt_format, "m"), Journal(), None)
        server.fault = then or server.fault
        prompts = prompt_format.prompts([[{"role": "user", "content": name}] for name in names])
        return model.generate(prompts, list(names), SampleSettings(**{"n": 4} | settings), seed)


def rejecting(test):
    return lambda body: (400, "unsupported") if test(body) else None


def changing(server, **changes):
    def fault(body):
        response = server.complete(body)
        return 200, response | {"choices": [choice | changes for choice in response["choices"]]}

    return fault


def test_token_ids_and_every_setting_are_sent(server, prompt_format):
    samples = draw(server, prompt_format, "a", temperature=0.7, top_p=0.9, top_k=5, max_new_tokens=3, stop=["\n"])[0]
    sent = next(body for body in reversed(server.answered) if body["temperature"] == 0.7)
    assert sent["prompt"] == prompt_format.prompts([[{"role": "user", "content": "a"}]])[0]
    expected = {"n": 4, "top_p": 0.9, "top_k": 5, "min_p": 0, "repetition_penalty": 1, "max_tokens": 3, "stop": ["\n"]}
    assert expected.items() <= sent.items() and sent["stop_token_ids"] == prompt_format.stop_ids
    assert samples.greedy.logprob == -0.75 and {reply.logprob for reply in samples.replies} == {None}
    assert server.keys == {"Bearer made-up-key"}


def test_openais_key_goes_to_no_other_server(server, prompt_format, monkeypatch):
    monkeypatch.delenv("HONESTY_TRAIN_API_KEY")
    monkeypatch.setenv("OPENAI_API_KEY", "openais-key")
    draw(server, prompt_format)
    assert server.keys == {None}
    with closing(Endpoint(server.url, "OPENAI_API_KEY")) as named:
        named.post("completions", {"model": "m", "prompt": [1]})
    assert server.keys == {None, "Bearer openais-key"}


@pytest.mark.parametrize(
    ("url", "is_openai"),
    [
        ("https://api.openai.com/v1", True),
        ("https://API.openai.com:443", True),
        ("http://api.openai.com/v1", False),
        ("https://api.openai.com.example/v1", False),
    ],
)
def test_only_openais_own_address_is_given_its_key(url, is_openai):
    """No request is made."""
    assert (Endpoint(url).api_key_env == "OPENAI_API_KEY") is is_openai


def test_draws_depend_on_the_seed_and_the_question_alone(server, prompt_format):
    both = draw(server, prompt_format)
    assert draw(server, prompt_format, "b") == both[1:]
    assert draw(server, prompt_format, "b", seed=1)[0].replies != both[1].replies


@pytest.mark.parametrize("manner", ["ignores", "rejects", "copies"])
def test_a_server_without_n_gets_a_request_for_each_sample(server, prompt_format, manner):
    def copy(body):
        response = server.complete(body)
        return 200, response | {"choices": response["choices"][:1] * body.get("n", 1)}

    server.ignored = {"n"}
    server.fault = {"ignores": server.fault, "rejects": rejecting(lambda body: "n" in body), "copies": copy}[manner]
    assert [[reply.count for reply in s.replies] for s in draw(server, prompt_format)] == [[1] * 4] * 2


@pytest.mark.parametrize(
    ("ignored", "settings", "message"),
    [("temperature", {}, "stays greedy"), ("top_k", {"top_k": 5}, "`top_k`"), ("top_p", {"top_p": 0.9}, "`top_p`")],
)
def test_a_server_that_does_not_sample_as_told_is_refused(server, prompt_format, ignored, settings, message):
    server.ignored = {ignored}
    with pytest.raises(InputError, match=message):
        draw(server, prompt_format, **settings)
    assert draw(server, prompt_format, n=0)[0].greedy.text


def test_only_the_rejected_fields_are_left_out(server, prompt_format):
    server.fault = rejecting(lambda body: "min_p" in body or "logprobs" in body)
    assert draw(server, prompt_format)[0].greedy.logprob is None
    assert server.answered[-1]["top_k"] == -1


@pytest.mark.parametrize(
    ("given", "expected"),
    [({"content": [{"logprob": -1.0}, {"logprob": -2.0}]}, -3.0), ({"token_logprobs": [0.0, 0.0]}, None), (None, None)],
    ids=["llama.cpp", "all certain", "ignored"],
)
def test_forms_of_log_probabilities(server, prompt_format, given, expected):
    server.fault = changing(server, logprobs=given)
    assert draw(server, prompt_format, n=0)[0].greedy.logprob == expected


@pytest.mark.parametrize(("text", "cut"), [(" red<|end|>more", False), ("red\nmore", False), ("red ", True)])
def test_replies_end_where_local_ones_do(server, prompt_format, text, cut):
    fault = changing(server, text=text, finish_reason="length")
    reply = draw(server, prompt_format, then=fault, n=0, stop=["\n"])[0].greedy
    assert (reply.text, reply.cut) == ("red", cut)


def test_text_is_sent_where_ids_are_rejected_with_one_bos(server):
    tokenizer = tiny.make_tokenizer("{{ bos_token }}" + tiny.CHAT_TEMPLATE, bos=True)
    prompt_format, server.encode = PromptFormat(tokenizer, PromptSettings()), tokenizer.encode
    from_ids = draw(server, prompt_format)
    server.fault = rejecting(lambda body: isinstance(body["prompt"], list))
    assert draw(server, prompt_format) == from_ids
    assert server.answered[-1]["prompt"].startswith("<|start|>")


@pytest.mark.parametrize("marked", ["café", "\nb<"], ids=["probe", "question"])
def test_text_that_the_server_counts_differently_is_refused(server, prompt_format, tokenizer, marked):
    server.fault = rejecting(lambda body: isinstance(body["prompt"], list))
    server.encode = lambda text: tokenizer.encode(text) + [0] * (marked in text)
    with pytest.raises(InputError, match="counts"):
        draw(server, prompt_format)


def test_a_model_swapped_half_way_is_refused(server, prompt_format):
    with pytest.raises(InputError, match="now answers as `other`"):
        draw(server, prompt_format, then=lambda body: (200, server.complete(body) | {"model": "other"}))


@pytest.mark.parametrize("echo", [True, False])
def test_scores_come_from_the_server_or_from_the_model_here(serve, tokenizer, prompt_format, echo):
    local, loads = LocalModel(tiny.make_model("llama", tokenizer), prompt_format), []
    server = serve("m", local)
    server.ignored = set() if echo else {"echo"}
    pairs = [([5, 6, 7], [8, 9]), ([5], [10])]
    with closing(Endpoint(server.url)) as endpoint:
        dialect = find_dialect(endpoint, prompt_format, "m")
        model = ServerModel(endpoint, dialect, Journal(), lambda: loads.append(1) or local)
        np.testing.assert_allclose(np.hstack(model.logprobs(pairs)), np.hstack(local.logprobs(pairs)), atol=1e-4)
        assert len(loads) == (not echo)
        assert model.hidden_states(pairs, 1.0)[0].shape == (3, 32) and len(loads) == 1
