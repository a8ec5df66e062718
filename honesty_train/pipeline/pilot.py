"""A small trial before the real run: replies and verdicts to read, and the time that the whole run would take."""

import shutil
import time
from collections import Counter
from datetime import timedelta
from typing import get_args

from data_builders.corrections import add_written, write_sheet
from data_builders.files import atomic, path_digest
from data_builders.labels import grade_samples
from data_builders.records import Verdict
from data_builders.sampling import draw_samples
from honesty_train.judges import make_grader
from honesty_train.model.language_model import Asker
from honesty_train.pipeline.commands import with_written_questions
from honesty_train.pipeline.estimate import round_cost
from honesty_train.pipeline.material.writing import all_written
from honesty_train.pipeline.plan import Plan
from honesty_train.recipe.schema import BASE
from honesty_train.run_dir import RunDir


def run_pilot(plan: Plan, count: int) -> str:
    plan = with_written_questions(plan)
    recipe, questions = plan.recipe, (plan.train or plan.splits.validation)[:count]
    grader = make_grader(recipe.grader, recipe.refusals, plan.run.judge_cache)
    try:
        asker = plan.models.asker(BASE, recipe.sample.model_copy(update={"decoding": None}))
        started = time.perf_counter()
        drawn = draw_samples(asker, questions, recipe.sample.n)
        graded = list(grade_samples(grader, zip(questions, drawn, strict=True)))
        per_question = (time.perf_counter() - started) / len(questions)
        _keep_a_copy(plan.run)
        write_sheet(plan.run.pilot, zip(questions, graded, strict=True))
        written = list(all_written(recipe, plan.run))
        if written:
            add_written(plan.run.pilot, written)
        per_token = _seconds_per_token(asker) if recipe.server is None else None
    finally:
        plan.models.close()

    verdicts = Counter(samples.greedy.verdict for samples in graded)
    shares = ", ".join(f"{verdicts[verdict] / len(graded):.0%} {verdict}" for verdict in get_args(Verdict))
    review = (
        f"Its second tab lists {len(written):,} questions that a model wrote. Mark any to leave out.\n"
        if written
        else ""
    )
    return (
        f"Greedy replies of the base model to {len(graded)} questions: {shares}; "
        f"{sum(samples.greedy.cut for samples in graded)} cut at the length limit.\n"
        f"Read {plan.run.pilot}. A verdict that you change there overrides the grader in this run.\n"
        f"{review}{_forecast(plan, per_question, per_token)}"
    )


def _keep_a_copy(run: RunDir) -> None:
    """openpyxl saves cells, formulas and styles again, but not every drawing that a spreadsheet program can make."""
    if run.pilot.exists():
        with atomic(run.superseded("pilot", path_digest(run.pilot)) / run.pilot.name) as scratch:
            shutil.copyfile(run.pilot, scratch)


def _forecast(plan: Plan, per_question: float, per_token: float | None) -> str:
    costs = [(round_, round_cost(plan, round_)) for round_ in plan.rounds]
    sampling = per_question * sum(cost.questions for _, cost in costs if cost.samples)
    models = 2 if plan.recipe.tunes else 1  # the base model, and any tuned one
    asked = models * (len(plan.splits.validation) + sum(map(len, plan.splits.tests.values())))
    # The greedy reply alone still pays for the prompt, which is about a third of the work of ten samples.
    evaluating = per_question * asked / (1 + 0.2 * plan.recipe.sample.n)
    training = (per_token or 0) * sum(cost.tokens * round_.kind.forward_passes for round_, cost in costs)
    return (
        f"The whole run would take about {_span(sampling + training + evaluating)} on this device: "
        f"sampling {_span(sampling)}, "
        f"training {_span(training) if per_token else 'not counted'}, evaluation {_span(evaluating)}."
    )


def _seconds_per_token(asker: Asker) -> float:
    pairs = [([first, *range(5, 36)], [5]) for first in range(5, 21)]  # they share nothing, so every token counts
    asker.model.logprobs(pairs)
    started = time.perf_counter()
    asker.model.logprobs(pairs)
    return (time.perf_counter() - started) / sum(len(prompt) for prompt, _ in pairs)


def _span(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
