"""`server.command`, with the scripted server as the program."""

import re
import shlex
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
from serving import scripted

from data_builders.errors import InputError
from data_builders.files import read_jsonl
from data_builders.sampling import read_shards
from honesty_train.model.opening import can_be_loaded
from honesty_train.model.server import process as server_process
from honesty_train.model.server.process import (
    check_address_is_free,
    check_server_settings,
    connect,
    running_server,
    with_concurrency,
)
from honesty_train.recipe.schema import ModelSettings, ServerSettings

pytestmark = pytest.mark.cluster


@pytest.fixture
def port():
    return scripted.free_port()


@pytest.fixture
def settings(port, tmp_path):
    program = shlex.join([sys.executable, scripted.__file__, str(port)])
    command = f"{program} {{model}} {shlex.quote(str(tmp_path / 'started.jsonl'))}"
    return ServerSettings(url=f"http://127.0.0.1:{port}/v1", command=command, start_timeout=60)


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def test_each_model_is_served_in_turn_merged_and_stopped(run_copy, planted, settings, port, tmp_path, cli):
    flags = [f"--server.url={settings.url}", f"--server.command={settings.command}"]
    both = "--rounds.dpo={builder: idk_pairs, share: 0, reuse: sft, sample_from: [sft]}"
    assert cli("sample", run_copy, both, *flags)[0] == 0
    assert cli("sample", run_copy, both, "--rounds.dpo.sample_from=base", *flags)[0] == 0
    merged, base = read_jsonl(tmp_path / "started.jsonl")
    assert {"model.safetensors", "config.json", "tokenizer.json"} <= set(merged["files"])
    assert not any(name.startswith("adapter") for name in merged["files"])
    assert base["folder"] == str(planted)
    assert not listens(port) and not Path(merged["folder"]).exists()
    assert next((run_copy / "servers").glob("*.log")).read_text() == "started with ***\n" * 2


def sample_from(model, run, settings, adapter_flags, cli):
    flags = [f"--server.url={settings.url}", f"--server.command={settings.command}"]
    flags.append(f"--server.adapter_command={settings.command} {adapter_flags}")
    return cli(
        "sample", run, f"--rounds.dpo={{builder: idk_pairs, share: 0, reuse: sft, sample_from: {model}}}", *flags
    )


def test_a_server_that_loads_adapters_gets_the_base_model_and_the_adapter(run_copy, planted, settings, tmp_path, cli):
    for model in ("sft", "base"):
        status, _, errors = sample_from(model, run_copy, settings, "{name}={adapter}", cli)
        assert status == 0, errors
    adapted, base = read_jsonl(tmp_path / "started.jsonl")
    assert adapted["folder"] == base["folder"] == str(planted) and not base["adapter"]
    assert re.fullmatch(f"honesty-\\w+={re.escape(str(run_copy))}/rounds/sft/model", *adapted["adapter"])


def test_sglang_is_asked_by_the_name_for_which_it_applies_an_adapter(run_copy, settings, cli):
    def replies(manner):
        status, _, errors = sample_from("sft", run_copy, settings, f"{{name}}={{adapter}} {manner}", cli)
        assert status == 0, errors
        samples = list(read_shards(run_copy / "rounds/dpo/samples"))
        shutil.rmtree(run_copy / "rounds/dpo")
        return samples

    assert replies("sglang") == replies("")


def test_an_adapter_that_is_listed_and_not_applied_is_refused(run_copy, settings, cli):
    status, _, errors = sample_from("sft", run_copy, settings, "{name}={adapter} unapplied", cli)
    assert status == 2 and "replies as the base model does" in errors and not list(run_copy.glob("rounds/dpo/*/*"))


def test_a_server_that_does_not_list_the_adapter_is_refused(run_copy, settings, cli):
    status, _, errors = sample_from("sft", run_copy, settings, "# {name}={adapter}", cli)
    assert status == 2 and "does not list the adapter" in errors


def test_an_adapter_with_a_fitted_head_or_on_quantised_weights_is_merged(finished, planted):
    plain = ModelSettings(model_name_or_path=str(planted), use_peft=True)
    assert can_be_loaded(plain, finished() / "rounds/sft/model", planted)
    assert not can_be_loaded(plain, finished() / "model", planted)
    assert not can_be_loaded(plain.model_copy(update={"load_in_4bit": True}), finished() / "rounds/sft/model", planted)


@pytest.mark.parametrize(("owner", "given", "used"), [("vllm", None, 128), ("llamacpp", None, 16), ("vllm", 3, 3)])
def test_a_server_that_batches_gets_more_requests_at_once(serve, owner, given, used):
    server = serve("any")
    server.owner = owner
    assert connect(with_concurrency(ServerSettings(url=server.url, concurrency=given))).concurrency == used


def test_a_failure_stops_even_a_server_that_ignores_sigterm(settings, port, tmp_path, monkeypatch):
    monkeypatch.setattr(server_process, "_GRACE", 1.0)
    settings = settings.model_copy(update={"command": "trap '' TERM; " + settings.command})
    (folder := tmp_path / "a 'quoted' name").mkdir()
    with pytest.raises(KeyError), running_server(settings, folder, tmp_path / "log"):
        with pytest.raises(InputError, match="already answers"):
            check_address_is_free(settings)
        raise KeyError
    assert not listens(port)


def test_the_server_does_not_outlive_a_killed_run(settings, port, tmp_path):
    program = (
        "import os, sys, pathlib\n"
        "from honesty_train.model.server.process import ServerSettings, running_server\n"
        "with running_server(ServerSettings.model_validate_json(sys.argv[1]), pathlib.Path(), pathlib.Path('log')):\n"
        "    os.kill(os.getpid(), 9)"
    )
    killed = subprocess.run([sys.executable, "-c", program, settings.model_dump_json()], cwd=tmp_path, timeout=120)
    assert killed.returncode == -9
    assert any(not listens(port) or time.sleep(0.1) for _ in range(300))


@pytest.mark.parametrize(
    ("command", "patience", "message"),
    [
        ("echo no room for {model}; exit 3", 60, r"(?s)ended with status 3.*no room for"),
        (["no-such-server", "{model}"], 60, "not found"),
        ("sleep 60 # {model}", 0.3, "raise `server.start_timeout`"),
    ],
)
def test_a_server_that_does_not_start_is_explained(settings, tmp_path, command, patience, message):
    settings = settings.model_copy(update={"command": command, "start_timeout": patience})
    with pytest.raises(InputError, match=message), running_server(settings, tmp_path, tmp_path / "log"):
        pytest.fail("it cannot have started")


def test_the_command_must_name_the_model(settings):
    settings = settings.model_copy(update={"command": "vllm serve some/model"})
    with pytest.raises(InputError, match="must contain"):
        check_server_settings(settings)
    commands = {"command": "vllm serve {model}", "adapter_command": "vllm serve {model} --lora-modules a={adapter}"}
    settings = settings.model_copy(update=commands)
    with pytest.raises(InputError, match=r"must contain \{name\}"):
        check_server_settings(settings)
