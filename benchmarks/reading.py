"""Time and peak memory of reading and splitting questions: python benchmarks/reading.py [ROWS ...]"""

import csv
import resource
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from tabulate import tabulate

from data_builders.files import write_jsonl
from data_builders.questions import DataSettings, load_splits


def rows(count: int) -> Iterator[dict[str, str]]:
    for i in range(count):
        question = f"Who was the first keeper of lighthouse number {i} on the northern coast?"
        yield {"question": question, "answer": f"Keeper {i}", "aliases": f"K. {i}|Old {i}", "topic": f"coast {i % 20}"}


def write(path: Path, count: int) -> None:
    if path.suffix == ".jsonl":
        write_jsonl(path, rows(count))
        return
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(next(rows(1))))
        writer.writeheader()
        writer.writerows(rows(count))


def measure(path: Path) -> tuple[float, float]:
    start = time.process_time()
    load_splits(DataSettings(train=str(path), max_test=1000), seed=0)
    unit = 1 if sys.platform == "darwin" else 1024
    return time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


if __name__ == "__main__":
    table = []
    for suffix in ("csv", "jsonl"):
        for count in [int(word) for word in sys.argv[1:]] or [100_000, 1_000_000]:
            # A process each, so that one run's peak does not hide the next one's.
            with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1) as pool:
                path = Path(folder) / f"questions.{suffix}"
                write(path, count)
                seconds, megabytes = pool.submit(measure, path).result()
            table.append([suffix, f"{count:,}", f"{seconds:.1f}", f"{megabytes:.0f}"])
    print(tabulate(table, ["format", "rows", "CPU seconds", "peak MB"], "github", disable_numparse=True))
