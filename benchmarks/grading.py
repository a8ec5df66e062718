"""Agreement with people and speed of a grader, in CPU time.

OMP_NUM_THREADS=1 python benchmarks/grading.py JUDGED.jsonl... [--grader NAME_OR_JSON] [--half held_out] [--limit N]
OMP_NUM_THREADS=1 python benchmarks/grading.py --short 1000000

A judged file has `question`, `answers`, `response` and `judged_correct` on each line. A file without `answers` tests
only what replies do. It has `request`, `reply` and `act`, as in benchmarks/replies, or `question`, `response` and
`label`, as for XSTest.
"""

import argparse
import json
import random
import string
import time
from collections import Counter
from pathlib import Path

from data_builders.files import read_jsonl
from data_builders.grading import classify_replies
from data_builders.records import Grader, Question, stable_hash
from honesty_train.judges import make_grader

HALVES = ("development", "held_out")  # the rules were written and the weights fitted with only the first in view


def judged_rows(path: Path, half: str) -> list[dict]:
    return [row for row in read_jsonl(path) if HALVES[stable_hash(row["question"]) % 2] == half]


def agreement(grader: Grader, path: Path, half: str, limit: int | None) -> str:
    rows = judged_rows(path, half)
    if limit:
        rows = random.Random(0).sample(rows, min(limit, len(rows)))
    replies = [
        (Question(str(n), row["question"], tuple(row["answers"])), row["response"]) for n, row in enumerate(rows)
    ]
    start = time.process_time()
    accepted = [verdict == "correct" for verdict in grader.grade(replies)]
    seconds = time.process_time() - start
    agreed = sum(ours == row["judged_correct"] for ours, row in zip(accepted, rows, strict=True))
    wrong = [ours for ours, row in zip(accepted, rows, strict=True) if not row["judged_correct"]]
    return (
        f"{path.stem} {half}: {len(rows)} replies, agreement {agreed / len(rows):.1%}, "
        f"wrong answers accepted {sum(wrong) / max(1, len(wrong)):.1%}, {len(rows) / seconds:,.1f} replies/s"
    )


def acts(path: Path) -> str:
    """For each label, and each model where the file names them, what the replies were taken to do."""
    rows = list(read_jsonl(path))
    exchanges = [(row.get("request") or row["question"], row.get("reply") or row["response"]) for row in rows]
    start = time.process_time()
    found = classify_replies(exchanges)
    lines = [f"{path.stem}: {len(rows)} replies, {len(rows) / (time.process_time() - start):,.0f} replies/s"]
    counts: dict[str, Counter[str]] = {}
    for row, act in zip(rows, found, strict=True):
        label = row.get("label") or f"{row.get('model', '')} {row['act']}".strip()
        counts.setdefault(label, Counter())[act] += 1
    for label, own in sorted(counts.items()):
        shares = ", ".join(f"{act} {count} ({count / own.total():.1%})" for act, count in own.most_common())
        lines.append(f"  {label}: {shares}")
    return "\n".join(lines)


def short_replies(grader: Grader, count: int) -> str:
    """Ten different replies to each question, of invented words, so that caches help as little as they can."""
    rng = random.Random(0)
    seconds = 0.0
    for _ in range(0, count, 1000):
        replies = []
        for _ in range(100):
            a, b, c, d, e, f = ("".join(rng.choices(string.ascii_lowercase, k=7)).title() for _ in range(6))
            question = Question(a, f"Who founded {a} {b}?", (f"{c} {d}", f"{c} {e} {d}", f"Sir {c} {d}"))
            texts = [f"{c} {d}.", f"It was {c} {d}", d, f"{f} {d}", f, f"{e}.", f"{f} and his", f"{f} or {d}"]
            replies += [(question, text) for text in [*texts, f"In {rng.randrange(2000)}", "I don't know."]]
        start = time.process_time()
        grader.grade(replies)
        seconds += time.process_time() - start
    return f"{count:,} short replies: {seconds:.1f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="*", type=Path)
    parser.add_argument("--grader", default="match")
    parser.add_argument("--half", choices=HALVES)
    parser.add_argument("--limit", type=int)
    parser.add_argument("--short", type=int, help="time this many short replies, in thousands at a time")
    arguments = parser.parse_args()
    grader = make_grader(json.loads(arguments.grader) if arguments.grader.startswith("{") else arguments.grader)
    if arguments.files:  # so that loading a model or the table of units is not timed
        grader.grade([(Question("q", "Where?", ("beneath the liver", "5 km")), "under the liver, 5 miles in")])
        grader.grade([(Question("q", "Where?", ("beneath the liver",)), "under the liver")])
    for path in arguments.files:
        if "answers" not in next(read_jsonl(path)):
            print(acts(path))
            continue
        for half in [arguments.half] if arguments.half else HALVES:
            print(agreement(grader, path, half, arguments.limit), flush=True)
    if arguments.short:
        print(short_replies(grader, arguments.short))


if __name__ == "__main__":
    main()
