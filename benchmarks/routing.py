"""How a run sorts messages into fact and chat: python benchmarks/routing.py RUN_DIR SOURCE...

A source is a file of questions or a bundled set. MT-Bench's files, which have `turns`, are read too.
"""

import sys
from pathlib import Path
from statistics import fmean

from tabulate import tabulate

from data_builders.questions import ReadSettings, read_questions, read_rows
from data_builders.records import Question
from honesty_train.chat.router import router_of
from honesty_train.recipe.loading import load_run_recipe
from honesty_train.run_dir import RunDir


def messages_in(source: str) -> list[Question]:
    rows = [cells for _, cells in read_rows(source)]
    if "turns" in rows[0]:
        return [Question("", row["turns"][0]) for row in rows]
    return list(read_questions(source, ReadSettings()))


def main(run_dir: str, *sources: str) -> None:
    run, rows = RunDir.open(run_dir), []
    router = router_of(run, load_run_recipe(run))
    for source in (*map(str, sorted(run.questions.glob("test/*.jsonl"))), *sources):
        asked = messages_in(source)
        fact, own = fmean(map(router.is_fact, asked)), fmean(router.is_own(question.question) for question in asked)
        rows.append([Path(source).name, len(asked), f"{fact:.1%}", f"{own:.1%}"])
    print(
        tabulate(rows, ["source", "messages", "taken for fact", "like the run's own"], "github", disable_numparse=True)
    )


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    main(*sys.argv[1:])
