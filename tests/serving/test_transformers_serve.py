"""A real server: it takes text alone, ignores `n` and `logprobs`, and samples only through `generation_config`."""

import json
import sys
from contextlib import closing
from pathlib import Path

import pytest
from serving.scripted import free_port

from data_builders.files import read_jsonl
from data_builders.records import Question
from honesty_train.model.language_model import Asker
from honesty_train.model.opening import open_model
from honesty_train.model.server.process import connect, running_server
from honesty_train.recipe.loading import load_run_recipe
from honesty_train.recipe.schema import SampleSettings, ServerSettings
from honesty_train.run_dir import RunDir

pytestmark = [pytest.mark.cluster, pytest.mark.slow]


@pytest.fixture(scope="module")
def served(finished, tmp_path_factory):
    port, program = free_port(), str(Path(sys.executable).with_name("transformers"))
    command = [program, "serve", "{model}", "--host=127.0.0.1", f"--port={port}", "--device=cpu"]
    settings = ServerSettings(url=f"http://127.0.0.1:{port}/v1", command=command, start_timeout=300)
    with running_server(settings, finished().parent / "export", tmp_path_factory.mktemp("serve") / "log"):
        yield settings


def predictions(run):
    return list(read_jsonl(run / "predictions/test/tuned.jsonl"))


def test_any_chat_client_gets_the_runs_replies(served, finished):
    rows = predictions(finished())
    bodies = [{"messages": [{"role": "user", "content": row["question"]}]} for row in rows]
    with closing(connect(served)) as endpoint:
        choices = [response["choices"][0] for response in endpoint.post_many("chat/completions", bodies)]
    assert {choice["finish_reason"] for choice in choices} == {"stop"}
    assert sum(c["message"]["content"].strip() == row["response"] for c, row in zip(choices, rows, strict=True)) >= 95


def test_ask_and_evaluate(served, run_copy, cli):
    before = predictions(run_copy)
    status, output, _ = cli("ask", run_copy, before[0]["question"], "--json", "--server.url", served.url)
    assert (status, json.loads(output)["text"]) == (0, before[0]["response"])
    assert cli("evaluate", run_copy, "--server.url", served.url)[0] == 0
    assert sum(a["verdict"] == b["verdict"] for a, b in zip(before, predictions(run_copy), strict=True)) >= 95
    # Nothing was calibrated, so a log-probability computed here must not pass for a confidence.
    answered = next(row for row in predictions(run_copy) if row["verdict"] == "correct")
    assert json.loads(cli("ask", run_copy, answered["question"], "--json")[1])["confidence"] == answered["confidence"]


def test_samples_vary_and_repeat_with_the_seed(served, finished):
    run, question = RunDir(finished()), Question("odd", "Write anything.")
    settings = SampleSettings(n=8, temperature=1.5, top_k=20, max_new_tokens=6, stop=["\n"])
    with open_model(load_run_recipe(run, {"url": served.url}), run, run.model) as model:
        first, again, other = (Asker(model, settings, seed).sample([question])[0] for seed in (0, 0, 1))
    assert sum(reply.count for reply in first.replies) == 8 and len(first.replies) > 1
    assert first == again and first.replies != other.replies and first.greedy == other.greedy
