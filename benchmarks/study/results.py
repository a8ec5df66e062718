"""Each entry's verdicts, a letter for each question in the order of their ids: enough for any paired interval."""

from pathlib import Path

from data_builders.files import read_json, read_jsonl, write_json
from honesty_train.run_dir import RunDir

Verdicts = dict[str, dict[str, str]]  # by test set, then system


def keep(folder: Path, name: str, run: RunDir) -> None:
    def letters(set_name: str, system: str) -> str:
        rows = sorted(read_jsonl(run.prediction_file(set_name, system)), key=lambda row: row["id"])
        return "".join(row["verdict"][0] for row in rows)

    sets = read_json(run.metrics)["sets"]
    write_json(folder / f"{name}.json", {s: {system: letters(s, system) for system in sets[s]} for s in sets})


def load(folder: Path) -> dict[str, Verdicts]:
    return {path.stem: read_json(path) for path in sorted(folder.glob("*.json"))}
