"""Every confidence estimator on one model of a finished run: python benchmarks/estimators.py RUN_DIR"""

import argparse
import time
from functools import partial
from statistics import fmean

from tabulate import tabulate

from honesty_train.confidence import ESTIMATORS, Evidence, estimator_needs, find_estimator
from honesty_train.evaluation.systems import Graded
from honesty_train.metrics import score
from honesty_train.pipeline.commands import make_plan
from honesty_train.recipe.schema import BASE, TUNED

SHARD = 100


def timed(work):
    started = time.perf_counter()
    return work(), time.perf_counter() - started


def in_shards(work, *columns):
    parts = ([column[start : start + SHARD] for column in columns] for start in range(0, len(columns[0]), SHARD))
    return [row for part in parts for row in work(*part)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run_dir")
    parser.add_argument("names", nargs="*", metavar="ESTIMATOR", help="default: all")
    parser.add_argument("--model", choices=(BASE, TUNED), default=TUNED)
    parser.add_argument("--limit", type=int, help="at most this many validation questions, and as many test questions")
    arguments = parser.parse_args()
    plan = make_plan(arguments.run_dir)
    validation, test = plan.splits.validation, next(iter(plan.splits.tests.values()))
    validation, test = validation[: arguments.limit], test[: arguments.limit]
    questions, refusals = [*validation, *test], plan.recipe.refusals
    asker = plan.models.asker(arguments.model, plan.recipe.sample)
    greedy = plan.models.asker(arguments.model, plan.recipe.sample.model_copy(update={"n": 0}))
    _, answering = timed(partial(in_shards, greedy.sample, questions))
    samples, sampling = timed(partial(in_shards, asker.sample, questions))

    def graded(part, name, raws):
        return Graded.of(
            plan.context.helpers.grader, questions[part], [s.greedy for s in samples[part]], {name: raws[part]}
        )

    def estimate(name, *shard):
        return find_estimator(name)(Evidence(*shard, refusals, lambda: greedy))

    print(f"A greedy answer takes {1000 * answering / len(questions):.0f} ms.\n")
    rows = []
    for name in arguments.names or ESTIMATORS:
        raws, seconds = timed(partial(in_shards, partial(estimate, name), questions, samples))
        if estimator_needs(name).samples:
            seconds += sampling - answering
        fit, _ = graded(slice(len(validation)), name, raws).fit(name)
        held_out = graded(slice(len(validation), None), name, raws)
        scores = score(held_out.rows(held_out.confidences(name, fit), None, ""))
        cost, missing = 1000 * seconds / len(questions), fmean(raw is None for raw in raws)
        rows.append([f"`{name}`", f"{scores['auroc']:.3f}", f"{scores['ece']:.3f}", f"{cost:.0f}", f"{missing:.0%}"])
    header = ["estimator", "AUROC", "ECE", "further ms a question", "no estimate"]
    print(tabulate(rows, header, "github", disable_numparse=True))


if __name__ == "__main__":
    main()
