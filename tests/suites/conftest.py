import threading

import pytest
from serving.scripted import Scripted

from data_builders.files import read_json


class Chat(Scripted):
    """A chat server whose replies come from `reply`, a function of the request that gives a text or a message."""

    def complete(self, body):
        self.answered.append(body)
        text = "Hello." if body["messages"][-1]["content"] == "Hello." else self.reply(body)
        message = text if isinstance(text, dict) else {"content": text}
        return {"choices": [{"message": message, "finish_reason": "stop"}]}


@pytest.fixture
def chat_server(monkeypatch):
    """Starts a server. A mapping gives the reply to a last message that holds its key."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("HONESTY_TRAIN_API_KEY", "made-up-key")
    started = []

    def start(replies, name="scripted"):
        def look_up(body):
            asked = body["messages"][-1]["content"]
            return next(reply for key, reply in replies.items() if key in asked)

        started.append(server := Chat(name))
        server.reply = replies if callable(replies) else look_up
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        return server

    yield start
    for server in started:
        server.shutdown()
        server.server_close()


@pytest.fixture
def measure(cli, chat_server, tmp_path):
    """The scores of a scripted server on one suite, through the command line. `judged` scripts a judge."""

    def run(suite, source, replies, *flags, judged=None):
        run.server = chat_server(replies)
        if judged is not None:
            run.judge = chat_server(judged | {"Good morning.": "A"})
            flags += ("--judge.model=umpire", f"--judge.url={run.judge.url}")
        out = tmp_path / "out"
        status, printed, errors = cli("benchmark", run.server.url, f"--{suite}={source}", "--output_dir", out, *flags)
        assert status == 0, errors
        run.printed = " ".join(printed.split())
        run.results = read_json(out / "metrics.json")["suites"][suite]
        scores = run.results["systems"]["model"]
        return {key: value for key, value in scores.items() if key not in ("intervals", "undefined")}

    return run
