"""The walk-through in docs/own-material.md: its commands as they stand there, with the tiny model."""

import csv
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from openpyxl import Workbook
from serving.scripted import free_port

pytestmark = [pytest.mark.cluster, pytest.mark.download, pytest.mark.slow]

PAGE = Path(__file__).parents[2] / "docs/own-material.md"
HEADING = "## From a spreadsheet to a served assistant"


def test_from_a_spreadsheet_to_a_served_model(planted, tmp_path):
    book = Workbook()
    with open(PAGE.parents[1] / "examples/leisure_centre_faq.csv", newline="", encoding="utf-8") as file:
        _, *rows = csv.reader(file)
    for row in (["Support answers"], [], ["Question", "Answer"], *rows[18:]):
        book.active.append(row)
    book.save(tmp_path / "support.xlsx")
    section = PAGE.read_text(encoding="utf-8").partition(HEADING)[2].partition("\n## ")[0]
    _settings, *commands = re.findall(r"```sh\n(.*?)```", section, re.S)
    script = "".join(["trap 'kill $(jobs -p) 2>/dev/null || true' EXIT\n", *commands])
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    variables = {
        "MODEL": str(planted),
        "PORT": str(free_port()),
        "PATH": path,
        "SHEET": "support.xlsx",
        "no_proxy": "127.0.0.1",
    }
    done = subprocess.run(
        ["bash", "-ec", script], cwd=tmp_path, env=os.environ | variables, capture_output=True, text=True, timeout=900
    )
    assert done.returncode == 0, done.stderr[-3000:]
    *_, answered, declined, exported, served = done.stdout.strip().splitlines()
    cash = "We take cards and Apple Pay. We do not take cash."
    assert answered.startswith(cash) and answered.endswith("from Which payment methods do you take?)")
    assert declined.startswith("I don't know.  (abstained")
    assert exported == "support-model" and json.loads(served)["choices"][0]["message"]["content"] == cash
    assert "Answering from the FAQ" in (tmp_path / "runs/faq/report.html").read_text()
