"""The method that CONTRIBUTING.md adds, read out of the page and put where the page says."""

import re
import runpy
import shutil
from pathlib import Path

from data_builders import builders
from honesty_train.recipe import loading

ROOT = Path(__file__).parents[2]
FILE_BLOCK = re.compile(r"```(?:python|yaml)\n# (\S+)\n(.*?)```", re.S)  # its first line names its file


def test_the_pages_method_passes_the_pages_test(planted, tmp_path, monkeypatch, cli):
    checkout = tmp_path / "checkout"
    shutil.copytree(ROOT / "recipes", checkout / "recipes")
    blocks = dict(FILE_BLOCK.findall((ROOT / "CONTRIBUTING.md").read_text(encoding="utf-8")))
    for name, text in blocks.items():
        assert (ROOT / name).parent.is_dir()
        (checkout / name).parent.mkdir(parents=True, exist_ok=True)
        (checkout / name).write_text(text, encoding="utf-8")

    monkeypatch.setattr(loading, "shipped", lambda folder: checkout / folder)
    monkeypatch.setattr(builders, "__path__", [*builders.__path__, str(checkout / "data_builders/builders")])
    ((name, function),) = runpy.run_path(f"{checkout}/data_builders/builders/__init__.py")["BUILDERS"].items()
    monkeypatch.setitem(builders.BUILDERS, name, function)

    summary = blocks[f"recipes/papers/{name}.yaml"].splitlines()[1].removeprefix("# ")
    assert summary in cli("recipes", "--papers")[1]
    defined = runpy.run_path(f"{checkout}/tests/builders/test_{name}.py")
    (test,) = (value for key, value in defined.items() if key.startswith("test_"))
    test(planted, tmp_path)
