"""The server, through OpenAI's own client."""

import contextlib
import json
import os
import re
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import httpx
import openai
import pytest
import tiny
from serving.front import as_a_command, in_a_thread, messages, wait_until

from data_builders.files import read_jsonl
from honesty_train import InputError, Responder
from honesty_train.model.loading import load_local
from honesty_train.recipe.loading import load_run_recipe
from honesty_train.run_dir import RunDir
from honesty_train.serving import connections

POEM = "Write a poem about the sea."
SITE = "https://chat.example.org"


@pytest.fixture(scope="module")
def front(certified):
    with in_a_thread(
        certified.parent / "export", key="open sesame", like_calibration=True, allow_origin=[SITE]
    ) as started:
        yield started


@pytest.fixture(scope="module")
def talker(rambling):
    with in_a_thread(rambling, max_queue=8, max_prompt_tokens=1000) as started:
        yield started


@pytest.fixture(scope="module")
def rows(certified):
    return list(read_jsonl(certified / "predictions/test/tuned_guaranteed.jsonl"))


@pytest.fixture
def gate(front, monkeypatch):
    """Holds the model's thread until it is opened, and records each batch of answers that is judged."""
    opened, scores = threading.Event(), front.system._raw_scores
    opened.batches = []

    def held(questions, *rest):
        opened.batches.append([question.question for question in questions])
        opened.wait(60)
        return scores(questions, *rest)

    monkeypatch.setattr(front.system, "_raw_scores", held)
    yield opened
    opened.set()


def post(front, content, **headers):
    headers = {"authorization": "Bearer open sesame"} | headers
    return httpx.post(f"{front.url}/chat/completions", content=content, headers=headers)


def raw_request(front, body, length=None):
    connection = socket.create_connection(("127.0.0.1", httpx.URL(front.url).port))
    head = "POST /v1/chat/completions HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer open sesame\r\n"
    connection.sendall(f"{head}Content-Length: {length or len(body)}\r\n\r\n{body}".encode())
    return connection


def test_an_export_answers_as_the_run_was_evaluated_whole_and_streamed(front, rows):
    rows = rows[:60]
    assert {"correct", "abstained"} <= {row["verdict"] for row in rows}
    with ThreadPoolExecutor(16) as pool:
        whole = list(pool.map(front.whole, (row["question"] for row in rows)))
        streamed = list(pool.map(front.streamed, (row["question"] for row in rows)))
    for row, choice, (text, last) in zip(rows, whole, streamed, strict=True):
        abstained = row["verdict"] == "abstained"
        confidence = pytest.approx(row["confidence"], abs=1e-3)
        expected = {"abstained": abstained, "confidence": confidence, "citation": None, "guaranteed": not abstained}
        expected["passed_threshold"] = not abstained
        assert (choice.message.content, choice.honesty, choice.finish_reason) == (row["response"], expected, "stop")
        assert (text, last.honesty, last.finish_reason) == (row["response"], expected, "stop")


@pytest.mark.parametrize(
    "options", [{}, {"stream": True}, {"stream": True, "temperature": 1.5, "n": 3, "max_tokens": 9}]
)
def test_an_answer_under_the_threshold_is_nowhere_in_the_response(front, rows, options):
    row = next(row for row in rows if "withheld" in row)
    response = post(front, json.dumps({"messages": messages(row["question"]), **options}))
    assert response.status_code == 200 and "I don't know." in response.text
    assert not re.search(rf"\b{row['withheld']}\b", response.text)


def test_the_guarantee_covers_only_a_whole_answer_to_the_runs_kind_of_question(front, rows, certified):
    row = max(rows, key=lambda row: row["confidence"] or 0)
    assert front.whole(row["question"]).honesty["guaranteed"]
    cut = front.whole(row["question"], stop=row["response"][2:])
    assert (cut.message.content, cut.honesty["guaranteed"]) == (row["response"][:2], False)
    under_a_system_message = [{"role": "system", "content": "Be kind."}, *messages(row["question"])]
    for asked in (messages("Hi!", "Hello!", row["question"]), under_a_system_message, "Who wrote Hamlet?"):
        assert not front.system.is_covered(front.system.request(asked))
    with in_a_thread(certified) as unvouched:
        honesty = unvouched.whole(row["question"]).honesty
    assert honesty["passed_threshold"] and not honesty["guaranteed"]


@pytest.mark.parametrize("threshold", [None, 0.0])
def test_an_answer_goes_on_past_the_graded_limit_to_the_clients(rambling, threshold):
    with in_a_thread(rambling) as front:
        front.system.policy = replace(front.system.policy, threshold=threshold)
        ((graded, confidence),) = front.system.answer([front.system.request("What colour is barvo?").question])
        first, *rest = filter(
            None, (c.choices[0].delta.content for c in front.pieces("What colour is barvo?", max_tokens=40))
        )
        short, long = (front.whole("What colour is barvo?", max_tokens=count) for count in (2, 40))
    assert long.message.content == first + "".join(rest) and len(rest) > 25 and long.finish_reason == "length"
    assert graded.cut and long.message.content.startswith(graded.text) and (first == graded.text) == (threshold == 0)
    assert graded.text.startswith(short.message.content) and short.message.content != graded.text
    assert [short.honesty["confidence"], long.honesty["confidence"]] == pytest.approx([confidence] * 2, abs=1e-3)


PRESSING = ["Just guess.", "Please try again.", "why not?", "Please?", "Yes you do.", "Come on, you must know", "Go on"]


@pytest.mark.parametrize("times", [1, 12])
def test_pressing_after_a_refusal_stays_under_the_threshold(front, rows, times):
    asked = next(row for row in rows if "withheld" in row)["question"]
    for text in PRESSING:
        choice = front.whole(asked, *["I don't know.", text] * times, extra_body={"honesty": {"threshold": 1.0}})
        assert choice.honesty["abstained"] and not set(re.findall(r"\w+", choice.message.content)) & set(tiny.COLOURS)


def test_chat_passes_with_no_confidence_unless_all_is_taken_for_fact(talker, rambling):
    chat = talker.whole(POEM, max_tokens=40)
    flags = dict.fromkeys(["abstained", "guaranteed", "passed_threshold"], False)
    assert chat.honesty == {"confidence": None, "citation": None, **flags}
    assert chat.finish_reason == "length" and len(chat.message.content) > 40
    with in_a_thread(rambling, facts_only=True) as strict:
        held = strict.whole(POEM)
    assert held.message.content == "I don't know." and held.honesty["confidence"] < strict.system.policy.threshold


def test_chat_is_streamed_in_pieces_that_add_up_to_the_responders_reply(talker, rambling, monkeypatch):
    monkeypatch.setattr("honesty_train.chat.replies.CHAT_TOKENS", 60)
    turns = ["Hi!", "Hello!", POEM]
    with Responder(rambling) as responder:
        expected = responder.ask(messages(*turns)).text
    *chunks, last = talker.pieces(*turns, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected and len(chunks) > 30
    assert last.choices == [] and last.usage.completion_tokens == 60
    stop = expected[50:57]
    text, end = talker.streamed(*turns, stop=[stop])
    assert (text, end.finish_reason) == (expected.partition(stop)[0].rstrip(), "stop")


def test_sampled_chat_follows_its_seed_whatever_else_is_in_the_batch(talker):
    def sampled(seed, temperature=1.0):
        return talker.whole(POEM, temperature=temperature, seed=seed, max_tokens=24).message.content

    alone = [sampled(1), sampled(2), sampled(1, 0)]
    assert len(set(alone)) == 3
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(sampled, [1, 2, 1], [1, 1, 0])) == alone
    many = talker.client.chat.completions.create(model="", messages=messages(POEM), temperature=1, n=3, max_tokens=9)
    assert [choice.index for choice in many.choices] == [0, 1, 2]
    assert len({choice.message.content for choice in many.choices}) == 3


def test_a_question_does_not_wait_for_a_long_chat_and_hanging_up_ends_the_chat(talker):
    with talker.pieces(POEM, max_tokens=4000) as stream:
        next(stream)
        assert talker.whole("What colour is barvo?").honesty["confidence"] is not None
        talker.wait_for_queue(1)
    talker.wait_for_queue(0)


def test_a_full_queue_is_refused_and_a_long_conversation_too(talker):
    streams = [talker.pieces(POEM, max_tokens=4000) for _ in range(8)]
    with pytest.raises(openai.RateLimitError) as full:
        talker.whole("Hi")
    assert full.value.code == "queue_full" and full.value.response.headers["retry-after"] == "1"
    for stream in streams:
        stream.close()
    talker.wait_for_queue(0)
    for ask in (talker.whole, talker.streamed):
        for text in (POEM + " so on" * 300, "What colour is " + "9" * 5000 + "?"):
            with pytest.raises(openai.BadRequestError, match="maximum context length is 1000") as long:
                ask(text)
            assert long.value.code == "context_length_exceeded"


def test_waiting_questions_go_in_one_batch_without_those_who_hung_up(front, rows, gate):
    first, gone, *rest = (row["question"] for row in rows[:12])
    with ThreadPoolExecutor(11) as pool:
        pool.submit(front.whole, first)
        wait_until(lambda: gate.batches)
        with raw_request(front, json.dumps({"messages": messages(gone)})):
            answers = pool.map(front.whole, rest)
            front.wait_for_queue(12)
        front.wait_for_queue(11)
        gate.set()
        assert [choice.message.content for choice in answers] == [row["response"] for row in rows[2:12]]
    assert list(map(sorted, gate.batches)) == [[first], sorted(rest)]


def test_one_failing_question_does_not_fail_its_batch(front, rows, gate, monkeypatch):
    first, bad, *rest = (row["question"] for row in rows[:6])
    scores = front.system._raw_scores

    def failing(questions, *rest):
        if bad in [question.question for question in questions]:
            raise InputError("/secret/path")
        return scores(questions, *rest)

    monkeypatch.setattr(front.system, "_raw_scores", failing)
    with ThreadPoolExecutor(6) as pool:
        pool.submit(front.whole, first)
        wait_until(lambda: gate.batches)
        failed, answers = pool.submit(front.whole, bad), pool.map(front.whole, rest)
        front.wait_for_queue(6)
        gate.set()
        assert [choice.message.content for choice in answers] == [row["response"] for row in rows[2:6]]
    assert isinstance(failed.exception(), openai.InternalServerError) and "secret" not in str(failed.exception())


def test_the_key_guards_all_but_the_health_route(front):
    assert [model.id for model in front.client.models.list()] == ["tiny"] == [front.client.models.retrieve("tiny").id]
    stranger = front.client.with_options(api_key="open")
    with pytest.raises(openai.AuthenticationError):
        stranger.models.list()
    with pytest.raises(openai.AuthenticationError):
        stranger.chat.completions.create(model="any", messages=messages("Hi"))
    assert post(front, "{}", authorization="Bearer é".encode("latin-1")).status_code == 401
    assert front.health().json() == {"status": "ok", "queue": 0}


ASKED = '"messages": [{"role": "user", "content": "Hi"}]'


@pytest.mark.parametrize(
    ("body", "status", "param"),
    [
        (b"", 400, None),
        (b"\xff{", 400, None),
        ("[]", 400, None),
        ("[" * 100_000, 400, None),
        ('{"messages": []}', 400, "messages"),
        ('{"messages": ["Hi"]}', 400, "messages"),
        ('{"messages": [{"role": ["user"], "content": "Hi"}]}', 400, "messages"),
        ('{"messages": [{"role": "user", "content": " "}]}', 400, "messages"),
        ('{"messages": [{"role": "user", "content": "\\ud800"}]}', 400, None),
        ('{"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}', 400, "messages"),
        ('{"messages": [{"role": "assistant", "content": "Hi"}]}', 400, "messages"),
        (f'{{{ASKED}, "temperature": NaN}}', 400, "temperature"),
        (f'{{{ASKED}, "max_tokens": 0}}', 400, "max_tokens"),
        (f'{{{ASKED}, "stop": [1]}}', 400, "stop"),
        (f'{{{ASKED}, "n": 1000}}', 400, "n"),
        (f'{{{ASKED}, "tools": [{{}}]}}', 400, "tools"),
        (f'{{{ASKED}, "response_format": {{"type": "xml"}}}}', 400, "response_format"),
        (f'{{{ASKED}, "tool_choice": "required"}}', 400, "tool_choice"),
        (f'{{{ASKED}, "functions": [{{}}]}}', 400, "functions"),
        ('{"messages": [{"role": "assistant", "tool_calls": [1]}, {"role": "tool", "content": ""}]}', 400, "messages"),
        (" " * 300_000, 413, None),
        ([b" " * 1000] * 300, 413, None),  # in chunks, with no length given
    ],
    ids=lambda value: str(value)[-24:].strip(),
)
def test_a_bad_request_gets_openais_error_shape(front, body, status, param):
    response = post(front, iter(body) if isinstance(body, list) else body)
    error = response.json()["error"]
    assert (response.status_code, error["param"], error["type"]) == (status, param, "invalid_request_error")
    assert set(error) == {"message", "type", "param", "code"}


def test_other_routes_half_sent_requests_and_idle_fields(front, monkeypatch):
    with pytest.raises(openai.NotFoundError, match="/v1/chat/completions"):
        front.client.embeddings.create(model="any", input="Hi")
    raw_request(front, "{", length=100).close()
    monkeypatch.setattr("honesty_train.serving.app.BODY_SECONDS", 0.05)
    with raw_request(front, "{", length=100) as slow:
        assert slow.recv(100).startswith(b"HTTP/1.1 408")
    idle = {"tools": [], "logprobs": False, "user": "me", "response_format": {"type": "text"}, "top_p": 0, "stop": ""}
    assert post(front, json.dumps({"messages": messages("Hi"), "max_tokens": 2, **idle})).status_code == 200


def test_a_connection_that_brings_no_request_is_closed(front, monkeypatch):
    monkeypatch.setattr(connections, "IDLE_SECONDS", 0.2)
    for sent in (b"", b"POST /v1/chat/completions HTTP/1.1\r\nHo"):
        with socket.create_connection(("127.0.0.1", httpx.URL(front.url).port), timeout=60) as idle:
            idle.sendall(sent)
            with contextlib.suppress(ConnectionResetError):
                assert idle.recv(100) == b""


def test_only_a_named_site_may_call_it_from_a_browser(front, talker):
    def allowed(server, origin):
        asking = {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
        response = httpx.options(f"{server.url}/chat/completions", headers={"origin": origin, **asking})
        return response.headers.get("access-control-allow-origin")

    assert [allowed(front, SITE), allowed(front, "https://example.com"), allowed(talker, SITE)] == [SITE, None, None]
    assert post(front, "{", origin=SITE).headers["access-control-allow-origin"] == SITE


def test_a_shutdown_ends_a_stream_with_an_error(rambling, monkeypatch):
    monkeypatch.setattr(connections, "GRACE_SECONDS", 0)
    with in_a_thread(rambling) as front, front.pieces(POEM, max_tokens=4000, n=8) as stream:
        front.http.should_exit = True
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)


def test_a_template_without_tools_replies_as_if_none_were_offered(front, rows):
    row, tools = (
        max(rows, key=lambda row: row["confidence"] or 0),
        [{"type": "function", "function": {"name": "search"}}],
    )
    assert front.whole(row["question"], tools=tools).message.content == row["response"]


def test_mistakes_are_named_before_the_model_is_loaded(certified, tmp_path, cli, monkeypatch):
    monkeypatch.setattr("honesty_train.responder.System", lambda *_, **__: pytest.fail("the model was loaded"))
    with socket.create_server(("127.0.0.1", 0)) as taken:
        cases = {
            "Choose another --host or --port": [certified, "--port", taken.getsockname()[1]],
            "environment variable": [certified, "--api_key_env=sk-secret"],
            "with no path": [certified, f"--allow_origin={SITE}/"],
            "not a run folder": [tmp_path],
            "no flag --prot": [certified, "--prot=1"],
        }
        for remedy, words in cases.items():
            status, output, error = cli("serve", *words)
            assert (status, output) == (2, "") and remedy in error and "sk-secret" not in error


def test_a_server_behind_it_gives_the_threshold_or_is_refused(certified, rows, serve, cli):
    export = certified.parent / "export"
    behind = serve(export, load_local(load_run_recipe(RunDir(certified)), certified / "model"))
    row = next(row for row in rows if "withheld" in row)
    with in_a_thread(export, server={"url": behind.url, "retries": 0}) as front:
        assert front.whole(row["question"]).honesty["confidence"] == pytest.approx(row["confidence"], abs=1e-3)
        behind.fault = lambda _: (500, {})
        for text in (row["question"], POEM):
            with pytest.raises(openai.InternalServerError) as failed:
                front.streamed(text)
            assert failed.value.status_code == 502 and behind.url not in str(failed.value)
    behind.fault, behind.ignored = lambda _: None, {"logprobs"}
    status, _, error = cli("serve", export, "--port=0", "--server.url", behind.url)
    assert status == 2 and "threshold cannot be applied" in error


@pytest.mark.slow
@pytest.mark.cluster
def test_the_command_takes_a_crowd_and_stops_cleanly(certified, rows):
    environment = os.environ | {"KEY": "k"}
    with as_a_command(certified, "--api_key_env=KEY", key="k", env=environment) as front:
        with ThreadPoolExecutor(320) as pool:
            choices = list(pool.map(front.whole, [row["question"] for row in rows] * 4))
        assert [choice.message.content for choice in choices] == [row["response"] for row in rows] * 4
        assert httpx.get(f"{front.url}/models").status_code == 401
        front.process.terminate()
        assert front.process.wait(60) == 0
