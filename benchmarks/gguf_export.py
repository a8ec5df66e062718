"""What quantising does on the test questions: python benchmarks/gguf_export.py RUN_DIR OUT [TYPE...]

Each type is exported to OUT/TYPE, unless it is there already. The default types are Q8_0 and Q4_K_M.
"""

import logging
import sys
from contextlib import closing
from pathlib import Path

from tabulate import tabulate

from data_builders.corrections import CorrectedGrader, read_corrections
from data_builders.errors import InputError
from data_builders.files import read_jsonl
from data_builders.records import Question
from honesty_train.evaluation.systems import Graded
from honesty_train.judges import make_grader
from honesty_train.pipeline.commands import export
from honesty_train.recipe.loading import load_run_recipe
from honesty_train.responder import System
from honesty_train.run_dir import RunDir


def shares(verdicts: list[str]) -> list[str]:
    return [f"{verdicts.count(verdict) / len(verdicts):.1%}" for verdict in ("correct", "wrong")]


def behind_the_threshold(verdicts: list[str]) -> list[str]:
    answered = len(verdicts) - verdicts.count("abstained")
    return [f"{answered / len(verdicts):.1%}", f"{verdicts.count('wrong') / answered:.1%}" if answered else ""]


def main(run_dir: str, out: str, *kinds: str) -> None:
    run = RunDir.open(run_dir)
    recipe = load_run_recipe(run)
    name = next(iter(recipe.data.test_sets()))
    questions = [Question.from_json(row) for row in read_jsonl(run.test_set(name))]
    grader = CorrectedGrader(make_grader(recipe.grader, recipe.refusals, run.judge_cache), read_corrections(run.pilot))
    own = [row["verdict"] for row in read_jsonl(run.prediction_file(name, "tuned"))]
    rows = [["the run", "", *shares(own), ""]]
    if run.prediction_file(name, "tuned_guaranteed").is_file():
        rows[0] += behind_the_threshold(
            [r["verdict"] for r in read_jsonl(run.prediction_file(name, "tuned_guaranteed"))]
        )
    for kind in kinds or ("Q8_0", "Q4_K_M"):
        folder = Path(out, kind)
        if not folder.exists():
            export(run_dir, folder, gguf=True, quantize=kind)
        with closing(System(folder, trust_remote_code=True)) as system:
            samples, raws = system.evidence(questions)
        graded = Graded.of(grader, questions, [drawn.greedy for drawn in samples], {"raw": raws})
        same = sum(ours == theirs for ours, theirs in zip(own, graded.verdicts, strict=True)) / len(own)
        size = next(folder.glob("*.gguf")).stat().st_size / 1e6
        rows.append([kind, f"{size:.0f}", *shares(list(graded.verdicts)), f"{same:.1%}"])
        if system.policy.is_certified:
            confidences = graded.confidences("raw", system.policy.fit)
            rows[-1] += behind_the_threshold([r["verdict"] for r in graded.rows(confidences, system.policy, "")])
    header = [
        f"{len(own)} questions",
        "MB",
        "correct",
        "wrong",
        "same verdict",
        "guaranteed: answered",
        "of those wrong",
    ]
    print(tabulate([row + [""] * (len(header) - len(row)) for row in rows], header, "github", disable_numparse=True))


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    logging.basicConfig(format="%(message)s")
    logging.getLogger("honesty_train").setLevel(logging.INFO)
    try:
        main(*sys.argv[1:])
    except InputError as error:
        sys.exit(str(error))
