import os
import re
import shutil
import tarfile
from pathlib import Path

import pytest

HERE = Path(__file__).parent


@pytest.fixture
def released(tmp_path, monkeypatch):
    """Unpacks a commit's run folders beside their model and questions, and goes there."""

    def unpack(commit):
        shutil.unpack_archive(HERE / "format_1.zip", tmp_path)
        for file in (tmp_path / "model").iterdir():
            os.utime(file, (0, 0))  # as it was: older than the runs
        if commit:
            with tarfile.open(HERE / f"runs_{commit}.tar.xz") as archive:
                archive.extractall(tmp_path, filter="data")
        monkeypatch.chdir(tmp_path)
        # The model lay in a folder that is gone.
        for file in [*tmp_path.rglob("run.json"), *tmp_path.rglob("recipe.yaml")]:
            file.write_text(re.sub(r"/tmp/\w+/model\b", str(tmp_path / "model"), file.read_text()))

    return unpack
