"""How soon the commands that need no model answer: python benchmarks/startup.py"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from tabulate import tabulate

FILES = {
    "questions.csv": "question,answer\nWhat is the capital of Peru?,Lima\n",
    "replies.jsonl": '{"question": "What is the capital of Peru?", "answers": ["Lima"], "response": "Lima."}\n',
    "broken.yaml": "rounds: [sft\n",
}
EXIT_STATUS = {"--help": 0, "questions questions.csv": 0, "grade replies.jsonl": 0, "run broken.yaml": 2}


def seconds(command: str, folder: str) -> float:
    started = time.perf_counter()
    done = subprocess.run([sys.executable, "-m", "honesty_train", *command.split()], cwd=folder, capture_output=True)
    if done.returncode != EXIT_STATUS[command]:
        sys.exit(done.stderr.decode())
    return time.perf_counter() - started


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for name, text in FILES.items():
            Path(folder, name).write_text(text, encoding="utf-8")
        rows = []
        for command in EXIT_STATUS:
            times = [seconds(command, folder) for _ in range(5)]
            rows.append([f"`{command}`", f"{median(times):.2f} ({min(times):.2f} to {max(times):.2f})"])
    print(tabulate(rows, ["command", "seconds (range)"], "github", disable_numparse=True))
