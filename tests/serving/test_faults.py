"""A server that fails, stalls or returns too few choices costs no finished sample and never yields a label."""

import json
import threading

import pytest
import tiny

from data_builders.files import read_jsonl
from data_builders.sampling import read_shards

QUESTIONS = 12  # those that the splits leave to train on
HEALTHY = 13  # requests for real questions: a shard of four takes eight, so the fault begins within the second


@pytest.fixture
def sampling(planted, serve, tmp_path, cli, tokenizer_template):
    """A server that holds the base model, and the command line on a recipe that samples through it."""
    server = serve(planted)
    server.is_real = lambda body: "What colour" in tokenizer_template.decode(body["prompt"])
    recipe = tiny.write_recipe(
        tmp_path,
        planted,
        data={"train": str(tiny.write_questions(tmp_path / "all.csv", 32)), "validation": 10, "test": 10},
        sample={"n": 4, "shard_size": 4},
        rounds={"sft": {"builder": "idk"}},
        server={"url": server.url, "concurrency": 1, "retries": 1},
    )
    return server, lambda command, *flags: cli(command, recipe, *flags)


def real(server):
    return [json.dumps(body) for body in server.answered if server.is_real(body)]


@pytest.mark.parametrize("fault", ["error", "dropped", "stall", "no choices", "aborted", "garbage", "key"])
def test_a_fault_yields_no_label_and_costs_no_sample(sampling, tmp_path, fault):
    server, command = sampling
    assert command("sample", f"--output_dir={tmp_path / 'unbroken'}")[0] == 0
    unbroken, over = real(server), threading.Event()
    responses = {
        "error": (500, "out of memory"),
        "dropped": (None, None),
        "stall": (None, None),
        "no choices": (200, {"choices": []}),
        "aborted": (200, {"choices": [{"text": "re", "finish_reason": "abort"}]}),
        "garbage": (200, ["?"]),
        "key": (401, "bad key made-up-key"),
    }

    def break_down(body):
        if len(real(server)) >= HEALTHY:
            over.wait(30 if fault == "stall" else 0)
            return responses[fault]

    server.answered, server.fault = [], break_down
    status, _, error = command("run", *["--server.timeout=1"] * (fault == "stall"))
    over.set()
    paths = tmp_path / "run/rounds/sft"
    assert status == 2 and "failed" in error and "made-up-key" not in error
    assert [path.name for path in paths.iterdir()] == ["samples"] and len(list(read_shards(paths / "samples"))) == 4
    assert command("build")[0] == 2
    assert not any(b"made-up-key" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())

    with (paths / "samples/.000000004.unfinished").open("a") as journal:
        journal.write('\n{"cut short by a ki')
    server.fault = lambda body: None
    assert command("sample")[0] == 0
    assert real(server) == unbroken  # nothing was asked for twice
    assert list(read_shards(paths / "samples")) == list(read_shards(tmp_path / "unbroken/rounds/sft/samples"))
    assert not list(paths.rglob("*.unfinished"))


def test_missing_choices_are_asked_for_again(sampling, tmp_path):
    server, command = sampling

    def one_short(body):
        response = server.complete(body)
        return 200, response | {"choices": response["choices"][: 3 if server.is_real(body) else None]}

    server.fault = one_short
    assert command("sample")[0] == 0
    rows = list(read_shards(tmp_path / "run/rounds/sft/samples"))
    assert [sum(reply["count"] for reply in row["replies"]) for row in rows] == [4] * QUESTIONS
    assert len(set(real(server))) == len(real(server)) == 3 * QUESTIONS


def test_samples_kept_under_other_settings_are_not_mixed_in(sampling):
    server, command = sampling
    server.fault = lambda body: (500, "down") if len(real(server)) >= 3 else None
    assert command("sample")[0] == 2
    server.answered, server.fault = [], lambda body: None
    assert command("sample", "--sample.n=3")[0] == 0
    assert len(real(server)) == 2 * QUESTIONS


def test_a_server_still_on_the_base_model_is_refused_for_the_next_round(run_copy, planted, serve, cli):
    server = serve(planted)
    next_round = "--rounds.dpo={builder: idk_pairs, share: 0, reuse: sft}"
    status, _, error = cli("run", run_copy, next_round, "--server.url", server.url)
    assert status == 2 and "rounds/sft/model" in error and "`server.command`" in error
    assert not server.answered and not list(run_copy.glob("rounds/dpo/*"))
    assert next(read_jsonl(run_copy / "rounds/sft/labels.jsonl"))


@pytest.mark.parametrize(
    "flag",
    [
        "--server.url={url}",
        "--server.api_key_env=made-up-key",
        "--server.command=serve {model} --api-key=made-up-key",
    ],
)
def test_a_key_in_the_recipe_is_refused_before_anything_is_written(sampling, tmp_path, flag):
    server, command = sampling
    status, _, error = command("sample", flag.replace("{url}", server.url.replace("//", "//user:made-up-key@")))
    assert status == 2 and "made-up-key" not in error and not (tmp_path / "run").exists()
