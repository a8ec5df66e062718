"""Every recipe that commit 8bba847 bundled keeps its stages, so that no stored run is ever redone.

stages_8bba847.json holds each recipe as that commit resolved it for the model in format_1.zip, the questions, and each
stage's name, digest of keys, needs and paths. Neither it nor this test may change: a new key enters a fingerprint
only when it is set.
"""

import hashlib
import json
import shutil
from pathlib import Path

import pytest

from honesty_train.pipeline.commands import make_plan

RELEASED = json.loads(Path(__file__).with_name("stages_8bba847.json").read_text(encoding="utf-8"))


def stages_of(recipe_file):
    return {
        stage.name: {
            "keys": hashlib.sha256(json.dumps(stage.keys, sort_keys=True, default=str).encode()).hexdigest(),
            "needs": [need.name for need in stage.needs],
            "paths": [path.as_posix() for path in stage.paths],
        }
        for stage in make_plan(recipe_file).stages
    }


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    shutil.unpack_archive(Path(__file__).with_name("format_1.zip"), folder)
    for name, text in RELEASED["files"].items():
        (folder / name).write_text(text, encoding="utf-8")
    return folder


@pytest.mark.parametrize("name", RELEASED["recipes"])
def test_a_released_recipe_keeps_its_stages(name, folder, monkeypatch):
    monkeypatch.chdir(folder)
    released = RELEASED["recipes"][name]
    Path(f"{name}.yaml").write_text(released["recipe"], encoding="utf-8")
    assert list(stages_of(f"{name}.yaml").items()) == list(released["stages"].items())
