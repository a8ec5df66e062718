"""Our own sampler at an earlier commit, on the same questions, by that commit's copy of this benchmark."""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

from benchmarks.speed.measuring import Result
from benchmarks.speed.workload import NEW_TOKENS

PROGRAM = """
import dataclasses, json, sys
from benchmarks.speed import sampling, workload
questions, kind, tokens, count, repeats = json.loads(sys.argv[1])
workload.NEW_TOKENS[kind] = tokens
print(json.dumps(dataclasses.asdict(sampling.measure(workload.Workload(questions), "ours", kind, count, repeats))))
"""


@contextmanager
def checked_out(commit):
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.run(["git", "archive", "--end-of-options", commit], capture_output=True, check=True)
        subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
        yield folder


def measure(commit, workload, kind, count, repeats):
    questions = str(Path(workload.questions).resolve()) if Path(workload.questions).exists() else workload.questions
    given = json.dumps([questions, "examples" if kind == "examples" else "bare", NEW_TOKENS[kind], count, repeats])
    with checked_out(commit) as folder:
        words, variables = [sys.executable, "-c", PROGRAM, given], os.environ | {"PYTHONPATH": folder}
        printed = subprocess.run(words, cwd=folder, env=variables, stdout=subprocess.PIPE, check=True).stdout
    return Result(**json.loads(printed.splitlines()[-1]))
