"""A small trial before the real run: replies and verdicts to read, what tuning could gain, and the time it takes."""

import shutil
import time
from collections import Counter
from collections.abc import Sequence
from typing import get_args

import numpy as np

from data_builders.corrections import add_written, write_sheet
from data_builders.files import atomic, path_digest
from data_builders.labels import grade_samples
from data_builders.questions.identity import group_of
from data_builders.questions.splits import is_gradable, is_mixed_in
from data_builders.records import Question, Reply, Verdict
from data_builders.sampling import draw_samples
from honesty_train.confidence.forecast import answer_scores, right_kept
from honesty_train.confidence.heads import FOLDS
from honesty_train.judges import make_grader
from honesty_train.metrics import score
from honesty_train.model.language_model import Asker, Finisher
from honesty_train.pipeline.commands import with_written_questions
from honesty_train.pipeline.duration import describe_duration, measure_speed
from honesty_train.pipeline.material.writing import all_written
from honesty_train.pipeline.plan import Plan
from honesty_train.recipe.schema import BASE
from honesty_train.report.terminal import table
from honesty_train.run_dir import RunDir

FEWEST_OF_EACH = 20  # right answers and wrong ones, for a forecast
WRONG_REMOVED = (0.5, 0.75, 0.9)


def run_pilot(plan: Plan, count: int) -> str:
    plan = with_written_questions(plan)
    recipe, questions = plan.recipe, _questions(plan, count)
    grader = make_grader(recipe.grader, recipe.refusals, plan.run.judge_cache)
    try:
        asker = plan.models.asker(BASE, recipe.sample.model_copy(update={"decoding": None}))
        started = time.perf_counter()
        drawn = draw_samples(Finisher(asker), questions, recipe.sample.n)
        graded = list(grade_samples(grader, zip(questions, drawn, strict=True)))
        per_question = (time.perf_counter() - started) / len(questions)
        _keep_a_copy(plan.run)
        write_sheet(plan.run.pilot, zip(questions, graded, strict=True))
        written = list(all_written(recipe, plan.run))
        if written:
            add_written(plan.run.pilot, written)
        replies = [(question, samples.greedy) for question, samples in zip(questions, graded, strict=True)]
        speed, gain = measure_speed(plan, asker, replies, per_question), _gain(plan, asker, replies)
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
        f"{review}\n{gain}\n\n{describe_duration(plan, speed)}"
    )


def _questions(plan: Plan, count: int) -> list[Question]:
    """Those that can be graded, if any can. Up to half are the user's own, however many others are mixed in."""
    questions = plan.train or plan.splits.validation
    questions = list(filter(is_gradable, questions)) or questions
    own = [question for question in questions if not is_mixed_in(question)][: (count + 1) // 2]
    return list({question.id: question for question in (*own, *questions)}.values())[:count]


def _gain(plan: Plan, asker: Asker, replies: Sequence[tuple[Question, Reply]]) -> str:
    """What the model's states could buy, and what a threshold on its own probabilities buys with no training."""
    answers = [(question, reply) for question, reply in replies if reply.verdict != "abstained"]
    correct = [reply.verdict == "correct" for _, reply in answers]
    right, wrong = correct.count(True), correct.count(False)
    if plan.recipe.faq or plan.recipe.teach:
        return "The run gives the model its facts, so what it knows now forecasts nothing."
    if plan.recipe.server:
        return "There is no forecast of what tuning gains: it reads hidden states, which a server does not give."
    if min(right, wrong) < FEWEST_OF_EACH or len({group_of(question) for question, _ in answers}) < FOLDS:
        return (
            f"A forecast of what tuning gains takes {FEWEST_OF_EACH} right and {FEWEST_OF_EACH} wrong answers, in "
            f"{FOLDS} groups or more. There are {right} and {wrong}. Raise --questions."
        )
    scores = answer_scores(asker, answers)
    ways = {"a probe of its states": scores.probe, "a threshold on sequence probability": scores.sequence_probability}
    rows = []
    for name, values in ways.items():
        kept = [f"{right_kept(values, correct, removed):.0%}" for removed in WRONG_REMOVED]
        rows.append([name, *kept, _auroc(answers, values)])
    header = ["right answers kept by", *(f"{removed:.0%} of wrong removed" for removed in WRONG_REMOVED), "AUROC (95%)"]
    return (
        f"{table(header, rows)}\n"
        f"This is a forecast from few questions: {len(answers):,} answers, where the run trains on {len(plan.train):,} "
        "questions. A probe gains from more of them, and a threshold does not. It says nothing of other kinds of "
        "question, or of what training does to the answers themselves."
    )


def _auroc(answers: Sequence[tuple[Question, Reply]], values: np.ndarray) -> str:
    ranks = np.searchsorted(np.sort(values), values) / len(values)
    rows = [
        {"verdict": reply.verdict, "group": question.group, "confidence": rank}
        for (question, reply), rank in zip(answers, ranks, strict=True)
    ]
    scores = score(rows)
    low, high = scores["intervals"]["auroc"]
    return f"{scores['auroc']:.2f} ({low:.2f} to {high:.2f})"


def _keep_a_copy(run: RunDir) -> None:
    """openpyxl saves cells, formulas and styles again, but not every drawing that a spreadsheet program can make."""
    if run.pilot.exists():
        with atomic(run.superseded("pilot", path_digest(run.pilot)) / run.pilot.name) as scratch:
            shutil.copyfile(run.pilot, scratch)
