"""Recipes compared on equal terms. Runs each entry that has no result yet, then prints the tables."""

import argparse
import logging
from pathlib import Path

import honesty_train
from benchmarks.study import results, tables
from benchmarks.study.data import data_keys, write_study_data
from benchmarks.study.entries import ENTRIES
from data_builders.errors import InputError
from honesty_train.run_dir import RunDir

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def run_entry(name: str, work: Path, stored: Path) -> None:
    entry, folder = ENTRIES[name], work / name
    others = [str(path.parent) for path in sorted(work.glob("*/run.json")) if path.parent != folder]
    data = data_keys(work / "data", entry.sets) if entry.sets else {"data.train": "geography"}
    keys = {"output_dir": str(folder), "reuse_runs": others, "model.model_name_or_path": MODEL}
    honesty_train.run(entry.recipe, keys | data | entry.keys)
    results.keep(stored, name, RunDir.open(folder))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.study", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="ENTRY", help=f"only these, of: {', '.join(ENTRIES)}")
    parser.add_argument("--sources", type=Path, help="holds pararel/ and selfaware/; without it nothing is run")
    parser.add_argument("--work", type=Path, default=Path("runs/study"), help="for the run folders")
    parser.add_argument("--results", type=Path, default=Path("runs/results"), help="keeps the verdicts, to resume")
    arguments = parser.parse_args()
    unknown = set(arguments.names) - set(ENTRIES)
    if unknown:
        parser.error(f"there is no entry {unknown.pop()}")
    logging.basicConfig(format="%(message)s")
    logging.getLogger("honesty_train").setLevel(logging.INFO)
    try:
        if arguments.sources:
            write_study_data(arguments.sources, arguments.work / "data")
            for name in arguments.names or ENTRIES:
                if name not in results.load(arguments.results):
                    run_entry(name, arguments.work, arguments.results)
    except InputError as error:
        parser.exit(2, f"{error}\n")
    print(tables.all_tables(results.load(arguments.results)))


if __name__ == "__main__":
    main()
