"""A fault on one rank is reported once, and ends the launch even where the other rank waits inside the line."""

import os
import re
import subprocess
import sys

import pytest

PROGRAM = """
import datetime, sys
from honesty_train import runtime
from honesty_train.cli import main
from honesty_train.selfcheck import checklist, lines

def fail():
    if runtime.rank() == 1:
        raise RuntimeError("bad link")
    return "fine"

lines.PATIENCE = datetime.timedelta(seconds=10)
checklist.checklist = lambda *_: [
    lines.Line("sound", lambda: "fine", ""),
    lines.Line("apart", fail, "Mend it."),
    lines.Line("together", lambda: str(runtime.gather(fail())), "Mend it."),
]
sys.exit(main(["check"]))
"""


@pytest.mark.slow
@pytest.mark.cluster
def test_a_fault_on_the_second_rank_is_reported_and_ends_the_launch(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    words = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", "program.py"]
    environment = os.environ | {"TMPDIR": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(words, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=900)
    assert done.returncode
    printed = [re.sub(" +", " ", line).strip() for line in done.stdout.splitlines()]
    # The launcher may end the first rank before it has said this.
    assert printed[5:6] in ([], ["FAILED together rank 0 lost touch with another rank"])
    assert printed[:5] == [
        "ok sound fine",
        "FAILED apart on rank 1: RuntimeError: bad link",
        "Mend it.",
        "FAILED together on rank 1 alone: RuntimeError: bad link",
        "Mend it.",
    ], done.stderr
    (log,) = tmp_path.glob("honesty-train-check-*/rank1.log")
    assert "in fail" in log.read_text()
