"""Time a question and peak memory as a run grows: python benchmarks/growth.py QUESTION_FILE...

`default` on the 135M model: it samples, labels and builds every question, and trains for a fixed number of steps.
"""

import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from tabulate import tabulate

from data_builders.files import write_jsonl
from data_builders.questions import ReadSettings, read_questions

SIZES = (1_000, 10_000)
STEPS = 20


def measure(source: Path, count: int) -> list[str]:
    from honesty_train.pipeline.commands import make_plan, run_command

    data = {"train": str(source), "max_train": count, "test": 100, "validation": 100, "calibration": 0}
    keys = {"data": data, "sample.max_new_tokens": 8, "train.max_steps": STEPS}
    plan = make_plan("default", keys | {"output_dir": str(source.with_name(f"run_{count}"))})
    if len(plan.train) < count:
        raise SystemExit(f"The files hold only {len(plan.train):,} training questions; {count:,} are needed.")

    def timed(*commands: str) -> tuple[float, float]:
        started = time.perf_counter()
        for command in commands:
            run_command(plan, command)
        return time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 2**30

    timed("build", "train")  # the warm-up
    (labelling, first_peak), (training, peak) = timed("sample", "build"), timed("train")
    return [f"{count:,}", f"{1000 * labelling / count:.1f}", f"{first_peak:.2f}", f"{training:.1f}", f"{peak:.2f}"]


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "questions.jsonl")
        write_jsonl(source, (q.to_json() for file in sys.argv[1:] for q in read_questions(file, ReadSettings())))
        rows = []
        for count in SIZES:
            with ProcessPoolExecutor(1) as pool:  # a process each, so that peak memory is its own
                rows.append(pool.submit(measure, source, count).result())
    header = ["questions", "labelling, ms a question", "peak GiB", f"{STEPS} steps, s", "peak GiB"]
    print(tabulate(rows, header, "github", disable_numparse=True))
