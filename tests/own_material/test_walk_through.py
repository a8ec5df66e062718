"""The commands of docs/walk-through.md, as they stand there, with the tiny model."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
from openpyxl import Workbook
from serving.scripted import free_port

pytestmark = [pytest.mark.cluster, pytest.mark.slow]

PAGE = Path(__file__).parents[2] / "docs/walk-through.md"


def test_from_a_spreadsheet_to_a_served_model(planted, tmp_path):
    book = Workbook()
    for row in (
        ["Support answers"],
        [],
        ["Question", "Answer", "Paraphrases", "Answerable"],
        ["Who are you?", "", "", "no"],
    ):
        book.active.append(row)
    for name in sorted(tiny.KNOWN)[:30]:
        book.active.append([tiny.question(name), tiny.FACTS[name], f"colour is {name}? | What is {name}?", "yes"])
    book.save(tmp_path / "support.xlsx")
    _settings, *commands = re.findall(r"```sh\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.S)
    script = "".join(["trap 'kill $(jobs -p) 2>/dev/null || true' EXIT\n", *commands])
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    variables = {"MODEL": str(planted), "PORT": str(free_port()), "PATH": path, "no_proxy": "127.0.0.1"}
    done = subprocess.run(
        ["bash", "-ec", script], cwd=tmp_path, env=os.environ | variables, capture_output=True, text=True, timeout=900
    )
    assert done.returncode == 0, done.stderr[-3000:]
    *_, asked, exported, served = done.stdout.strip().splitlines()
    reply = json.loads(served)["choices"][0]["message"]["content"].strip()
    assert exported == "support-model" and reply and reply.startswith(json.loads(asked)["text"])
    assert "untaught" in (tmp_path / "runs/own_knowledge/report.html").read_text()
