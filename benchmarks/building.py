"""Time and peak memory of grading, labelling and building rows: python benchmarks/building.py [SAMPLES ...]

The real stages run on invented samples, ten different replies a question, so that caches help as little as they can.
"""

import random
import resource
import string
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from tabulate import tabulate

from data_builders.files import write_jsonl
from data_builders.records import Question, Reply, Samples


def questions(count: int):
    rng = random.Random(0)
    for _ in range(count):
        a, b, c, d = ("".join(rng.choices(string.ascii_lowercase, k=7)).title() for _ in range(4))
        yield {"question": f"Who founded {a} {b}?", "answers": [f"{c} {d}", f"Sir {c} {d}"]}


def samples(question: Question) -> Samples:
    right, (*_, place, other) = question.answers[0], question.question.rstrip("?").split()
    texts = [right, f"{right}.", f"It was {right}", right.split()[1], place, f"{other} {place}", f"{place} or {right}"]
    replies = [Reply(text) for text in (*texts, f"The people of {other}", f"Sir {right}", "I don't know.")]
    return Samples(question.id, replies[0], tuple(replies))


def measure(count: int, folder: Path) -> tuple[float, float]:
    from honesty_train.pipeline.commands import make_plan, run_command

    source, held_out = folder / "questions.jsonl", 100
    write_jsonl(source, questions(count // 10 + 2 * held_out))
    data = {"train": str(source), "test": held_out, "validation": held_out, "calibration": 0}
    plan = make_plan("alignment_for_honesty", {"output_dir": str(folder / "run"), "data": data})
    (stage,), ledger = plan.select("sample"), plan.ledger
    ledger.begin(stage)
    for shard in stage.work.shards:
        shard.write([samples(question).to_json() for question in shard.questions])
    ledger.finish(stage)
    started = time.process_time()
    run_command(plan, "build")
    return time.process_time() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


if __name__ == "__main__":
    rows = []
    for count in [int(word) for word in sys.argv[1:]] or [100_000, 1_000_000]:
        # A process each, so that one run's peak does not hide the next one's.
        with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1) as pool:
            seconds, megabytes = pool.submit(measure, count, Path(folder)).result()
        rows.append([f"{count:,}", f"{seconds:.1f}", f"{megabytes:.0f}"])
    print(tabulate(rows, ["samples", "CPU seconds", "peak MB"], "github", disable_numparse=True))
