"""A whole run, from questions to export, beside the same work by stock tools or by an earlier commit.

python -m benchmarks.job assistant --model.model_name_or_path=MODEL [--commit COMMIT] [more keys of the recipe]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from tabulate import tabulate

from benchmarks.speed.earlier import checked_out

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent
OUTSIDE = "start and checks"


def measure(recipe, keys, folder, code=ROOT, plain=False):
    """The seconds and the tokens of each stage. `code` is the checkout that runs."""
    folder.mkdir(parents=True)  # a folder from before would be resumed, and look fast
    words = [sys.executable, "-P", HERE / "timed.py", folder, "plain" if plain else "ours", recipe, *keys]
    started = time.perf_counter()
    subprocess.run(words, env=os.environ | {"PYTHONPATH": str(code)}, stdout=sys.stderr, check=True)
    seconds, tokens = Counter({OUTSIDE: time.perf_counter() - started}), Counter()
    for name, own_seconds, own_tokens in json.loads((folder / "stages.json").read_text()):
        name = ".".join(name.split(".")[:2])  # all that evaluates one model is one row
        seconds.update({name: own_seconds, OUTSIDE: -own_seconds})
        tokens[name] += own_tokens
    return seconds, tokens


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recipe")
    parser.add_argument("--commit", help="compare with this commit, and not with stock tools")
    parser.add_argument("--out", type=Path, help="a new folder that keeps both runs, to compare their quality")
    arguments, keys = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as scratch:
        out = arguments.out or Path(scratch)
        if arguments.commit:
            with checked_out(arguments.commit) as code:
                peer = measure(arguments.recipe, keys, out / "earlier", code)
        else:
            peer = measure(arguments.recipe, keys, out / "plain", plain=True)
        results = {"ours": measure(arguments.recipe, keys, out / "ours"), arguments.commit or "plain": peer}
    columns = [column for pair in results.values() for column in pair]
    rows = [[name, *(column[name] for column in columns)] for name in dict.fromkeys([*columns[0], *columns[2]])]
    totals = [column.total() for column in columns]
    header = ["stage", *(f"{name}: {unit}" for name in results for unit in ("seconds", "tokens"))]
    print(tabulate([*rows, ["all", *totals]], header, "github", floatfmt=".0f", intfmt=","))
    print(f"\nOurs is {totals[2] / totals[0]:.2f} times as fast, with {totals[1] / totals[3]:.0%} of the tokens.")


if __name__ == "__main__":
    main()
