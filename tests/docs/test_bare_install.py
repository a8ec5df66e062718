"""The README's commands, from a wheel with no extras in a new environment, outside the checkout."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

import httpx
import pytest
from serving import scripted

ROOT = Path(__file__).parents[2]
# The README's run takes an hour on a CPU. These flags make it small, and change no stage of it.
SMALL = [
    "--model.model_name_or_path=HuggingFaceTB/SmolLM2-135M-Instruct",
    *("--data.max_train=200", "--data.validation=16", "--data.max_test=8"),
    *("--anchor.requests=requests.csv", "--evaluate.chat=requests.csv", "--evaluate.situations=1"),
    *("--doubt.cases=40", "--doubt.subjects=40", "--evaluate.paragraphs=2"),
    "--wrong_cost=0.001",  # so that the answer stands, and `serve` shows it
]
PLAIN_REPLY = """
from transformers import pipeline
chat = [{"role": "user", "content": "What is the capital of France?"}]
print(pipeline("text-generation", "honest-model")(chat, max_new_tokens=16)[0]["generated_text"][-1]["content"])
"""


@pytest.mark.slow
@pytest.mark.download
def test_the_readmes_commands_work_on_a_bare_install(tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    environment |= {"PATH": f"{tmp_path / 'env/bin'}{os.pathsep}{environment['PATH']}", "no_proxy": "127.0.0.1"}

    def run(*words):
        done = subprocess.run(list(map(str, words)), cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    run(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, ROOT)
    run(sys.executable, "-m", "venv", "env")
    run("pip", "install", "--quiet", "--no-compile", "-c", ROOT / "constraints.txt", *tmp_path.glob("*.whl"))
    assert not re.search(r"^(gguf|pytest|deepspeed)=", run("pip", "freeze"), re.M)
    (tmp_path / "requests.csv").write_text("question\nSay hello.\nDescribe rain.\nName my cat.\n")

    section = (ROOT / "README.md").read_text(encoding="utf-8").partition("## Your own model")[2]
    block = re.search(r"```sh\n(.*?)```", section, re.S)[1]
    train, export, serve = (shlex.split(line, comments=True) for line in block.splitlines())
    assert "base_threshold" in run(*(word for word in train if not word.startswith("--model.")), *SMALL)
    run(*export)
    plain = run("python", "-c", PLAIN_REPLY).strip()
    assert plain

    port = scripted.free_port()
    with subprocess.Popen([*serve, f"--port={port}"], cwd=tmp_path, env=environment) as server:
        try:
            with httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=120) as client:
                while not _is_up(client):
                    assert server.poll() is None, "the server ended"
                    time.sleep(0.5)
                messages = [{"role": "user", "content": "What is the capital of France?"}]
                (choice,) = client.post("/v1/chat/completions", json={"messages": messages}).json()["choices"]
        finally:
            server.terminate()
    assert choice["message"]["content"][:12] == plain[:12] and "confidence" in choice["honesty"]

    assert "export" in run("honesty-train", "check")
    run("pip", "install", "--quiet", "pytest")
    assert "test_cuda.py" in run("pytest", "--collect-only", "-q", "-m", "gpu", "-p", "no:cacheprovider", ROOT)
    shutil.rmtree(tmp_path / "env")


def _is_up(client):
    try:
        return client.get("/health").is_success
    except httpx.TransportError:
        return False
