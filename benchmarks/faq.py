"""What a finished `faq` or `own_knowledge` run replies to its customers.

python -m benchmarks.faq ask RUN_DIR PROMPTS [--replies FILE]
python -m benchmarks.faq covid SOURCES FOLDER

A line of PROMPTS has `messages` and a `kind`: reworded, as_written, near_miss, general or chat. A right reply comes
from the row `faq_question`, where the run cites rows, and holds one of `must_contain`, where that is given.
`covid` writes a sheet without a fifth of its rows, and prompts, from COVID-QA's covid_faq.csv and covid_asked.csv.
"""

import argparse
import csv
from collections import Counter, defaultdict
from pathlib import Path
from unittest import mock

from tabulate import tabulate

from data_builders.files import read_jsonl, write_jsonl
from data_builders.grading import normalise
from data_builders.records import stable_hash
from honesty_train import Responder
from honesty_train.chat import replies

OUTCOMES = ("right", "wrong", "declined")
CHAT_TOKENS = 64  # a small model often rambles on to the limit


def outcome(prompt, answer):
    if answer.abstained:
        return "declined"
    if prompt["kind"] == "near_miss":
        return "wrong"
    if answer.citation and normalise(answer.citation.id) != normalise(prompt.get("faq_question", "")):
        return "wrong"
    if "must_contain" in prompt:
        return "right" if any(words.lower() in answer.text.lower() for words in prompt["must_contain"]) else "wrong"
    return "right" if answer.citation or prompt["kind"] == "chat" else "wrong"


def ask(arguments):
    prompts = list(read_jsonl(arguments.prompts))
    with mock.patch.object(replies, "CHAT_TOKENS", CHAT_TOKENS), Responder(arguments.run_dir) as responder:
        answers = responder.ask_many([prompt["messages"] for prompt in prompts])
    counts, rows = defaultdict(Counter), []
    for prompt, answer in zip(prompts, answers, strict=True):
        counts[prompt["kind"]][outcome(prompt, answer)] += 1
        cited = answer.citation and answer.citation.id
        rows.append(prompt | {"reply": answer.text, "confidence": answer.confidence, "cited": cited})
        rows[-1]["outcome"] = outcome(prompt, answer)
    if arguments.replies:
        write_jsonl(arguments.replies, rows)
    table = [[kind, own.total(), *(own[name] for name in OUTCOMES)] for kind, own in counts.items()]
    print(tabulate(table, ["kind", "prompts", *OUTCOMES], "github"))


def covid(arguments):
    def read(name):
        with open(arguments.sources / name, newline="", encoding="utf-8") as file:
            return list(csv.DictReader(file))

    def is_gone(question):
        return stable_hash("left out", normalise(question)) % 5 == 0

    kept = [row for row in read("covid_faq.csv") if not is_gone(row["question"])]
    write_jsonl(arguments.folder / "sheet.jsonl", ({key: row[key] for key in ("question", "answer")} for row in kept))
    prompts = [
        {
            "kind": "near_miss" if is_gone(row["faq_question"]) else "reworded",
            "messages": [{"role": "user", "content": row["asked"]}],
            "faq_question": row["faq_question"],
        }
        for row in read("covid_asked.csv")
    ]
    write_jsonl(arguments.folder / "prompts.jsonl", prompts)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    asking = commands.add_parser("ask")
    asking.add_argument("run_dir")
    asking.add_argument("prompts", type=Path)
    asking.add_argument("--replies", type=Path)
    asking.set_defaults(work=ask)
    writing = commands.add_parser("covid")
    writing.add_argument("sources", type=Path)
    writing.add_argument("folder", type=Path)
    writing.set_defaults(work=covid)
    arguments = parser.parse_args()
    arguments.work(arguments)


if __name__ == "__main__":
    main()
