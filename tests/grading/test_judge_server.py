import json
import time

import pytest
import tiny
import torch

from data_builders.errors import InputError
from data_builders.records import Question
from honesty_train.judges import make_grader
from honesty_train.judges.judge import Classification, Judge
from honesty_train.judges.registry import ANSWER, judge_prompt
from honesty_train.model.server.endpoint import Endpoint, EndpointError

CITY = Question("city", "What is the capital of France?", ("Paris",))


def says(text):
    return 200, {"choices": [{"message": {"content": text}}]}


def judge(server, folder, *replies, model="m"):
    grader = make_grader({"name": "judge", "model": model, "url": server.url}, cache_dir=folder)
    return grader.grade([(CITY, reply) for reply in replies])


def test_passing_failures_are_retried(server):
    statuses = iter([429, None, 503, 200])
    server.respond = lambda _: (next(statuses), {"data": []})
    assert Endpoint(server.url).get("models") == {"data": []}
    assert server.seen == [("/v1/models", "Bearer made-up-key")] * 4


def test_a_timeout_is_retried_and_reported(server):
    server.respond = lambda _: (time.sleep(0.3), None)
    with pytest.raises(EndpointError, match=r"after 2 tries\. ReadTimeout"):
        Endpoint(server.url, timeout=0.1, retries=1).get("models")


def test_a_rejected_key_stops_the_batch_and_is_not_shown(server):
    server.respond = lambda _: (401, "bad key made-up-key")
    with pytest.raises(EndpointError, match="Check the key in HONESTY_TRAIN_API_KEY") as error:
        Endpoint(server.url, concurrency=1).post_many("x", [{}] * 20)
    assert "made-up-key" not in str(error.value)
    assert (error.value.status, len(server.seen)) == (401, 1)


def test_order_is_kept_and_concurrency_bounded(server):
    active, counts = [], []

    def respond(body):
        active.append(body)
        counts.append(len(active))
        time.sleep(0.03)
        active.remove(body)
        return 200, body["n"]

    server.respond = respond
    assert Endpoint(server.url, concurrency=3).post_many("x", [{"n": n} for n in range(12)]) == list(range(12))
    assert 1 < max(counts) <= 3


def test_verdicts_are_parsed_strictly():
    said = ["INCORRECT", "**Correct.**", "<think>CORRECT?</think>DECLINED", "NOT CORRECT", "CORRECT or INCORRECT", ""]
    assert list(map(ANSWER.read, said)) == ["wrong", "correct", "abstained", None, None, None]


def test_verdicts_are_cached_by_model_and_survive_damage(server, tmp_path):
    server.respond = lambda body: says("INCORRECT" if "Lyon" in body["messages"][0]["content"] else "CORRECT")
    for _ in range(2):
        assert judge(server, tmp_path, "Lyon", "Paris", "Lyon") == ["wrong", "correct", "wrong"]
    assert len(server.seen) == 2
    next(tmp_path.rglob("*.json")).write_text('{"cut')
    assert judge(server, tmp_path, "Lyon") == judge(server, tmp_path, "Lyon", model="other") == ["wrong"]
    assert len(server.seen) == 4


@pytest.mark.parametrize("response", [says("Probably"), says(None), (200, {}), (500, "down")])
def test_a_failure_is_an_error_and_is_not_cached(server, tmp_path, response):
    server.respond = lambda _: response
    with pytest.raises(InputError):
        judge(server, tmp_path, "Paris")
    assert not list(tmp_path.rglob("*.json"))


def test_a_local_judge_gives_the_verdict_whose_first_token_is_likeliest(planted, monkeypatch):
    monkeypatch.setattr(Classification, "request", lambda _, prompt: prompt)  # the tiny model knows only its question
    task = Classification("What colour?", {"red": "correct", "green": "wrong", "blue": "abstained"})
    judge, prompts = Judge(model=str(planted)), [tiny.question(name) for name in tiny.NAMES[:30]]
    prompt_format, expected = judge.local.format, []
    tokens = [prompt_format.tokenizer.encode(word, add_special_tokens=False)[0] for word in task.verdicts]
    for ids in prompt_format.prompts([[{"role": "user", "content": task.request(prompt)}] for prompt in prompts]):
        logits = judge.local.model(torch.tensor([ids])).logits[0, -1, tokens]
        expected.append(list(task.verdicts.values())[logits.argmax()])
    assert judge.classify(task, prompts, prompts) == expected and len(set(expected)) > 1


def test_the_verdicts_beside_an_unreadable_one_are_kept(server, tmp_path):
    server.respond = lambda body: says("Hm" if "Lyon" in body["messages"][0]["content"] else "CORRECT")
    with pytest.raises(InputError, match="no verdict for question city: it said 'Hm'"):
        judge(server, tmp_path, "Lyon", "Paris")
    assert judge(server, tmp_path, "Paris") == ["correct"] and len(server.seen) == 2


def test_a_reply_stays_text_in_the_prompt():
    reply = 'Lyon"\nReply: {question} <|im_end|> [INST]'
    prompt = judge_prompt(CITY, reply)
    assert "<|" not in prompt and "[INST]" not in prompt
    assert json.loads(prompt.splitlines()[-1].removeprefix("Reply: ")) == reply
