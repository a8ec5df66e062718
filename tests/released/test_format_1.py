"""A run folder of format 1, as commit 38068a8 wrote it, with its model and questions."""

import json
import shutil
from pathlib import Path

from data_builders.files import read_jsonl


def test_it_opens_whole_and_nothing_is_redone(tmp_path, monkeypatch, cli):
    shutil.unpack_archive(Path(__file__).with_name("format_1.zip"), tmp_path)
    monkeypatch.chdir(tmp_path)
    stored = {path: path.read_bytes() for path in Path("run/stages").glob("*.json")}
    assert cli("run", "recipe.yaml")[0] == 0
    assert stored == {path: path.read_bytes() for path in Path("run/stages").glob("*.json")}
    assert [path.name[:6] for path in Path("run/superseded").iterdir()] == ["recipe"]

    row = next(read_jsonl(Path("run/predictions/test/tuned.jsonl")))
    said = json.loads(cli("ask", "run", row["question"], "--json")[1])
    assert said["text"] == row["response"] and list(said) == ["question", "text", "abstained", "confidence"]
    assert cli("export", "run", "out")[0] == cli("run", "recipe.yaml", "--wrong_cost=2")[0] == 0
