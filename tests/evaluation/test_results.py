"""From graded replies to results: which estimator a baseline gets, what validation shows, and what is certified."""

from dataclasses import replace

import numpy as np
import pytest

from data_builders.records import Question, Reply
from honesty_train.evaluation.results import SystemResults, results
from honesty_train.evaluation.systems import Graded, served_policy
from honesty_train.recipe.schema import Recipe


def recipe(**keys):
    return Recipe(output_dir="run", model={"model_name_or_path": "m"}, rounds={"sft": {"builder": "idk"}}, **keys)


def graded(seed, size=300):
    """Half are right. `sharp` tells which, and `sequence_probability` is noise."""
    rng = np.random.default_rng(seed)
    right = rng.random(size) < 0.5
    verdicts = ["correct" if mark else "wrong" for mark in right]
    raws = {"sequence_probability": rng.random(size).tolist(), "sharp": (right + rng.normal(0, 0.2, size)).tolist()}
    questions = [Question(f"{seed}-{place}", "What?", ("That",)) for place in range(size)]
    return Graded(questions, [Reply("That", verdict=verdict) for verdict in verdicts], verdicts, verdicts, raws)


def replied(validation=None, test=None, **keys):
    return SystemResults(validation or graded(0), None, {"test": test or graded(1)}, {}, **keys)


def test_the_baseline_takes_the_best_estimator_and_both_thresholds():
    metrics = results(recipe(wrong_cost=1e-3), {"base": replied(takes_the_best=True), "tuned": replied()}).metrics
    assert metrics["confidence"] == {"base": "sharp", "tuned": "sequence_probability"}
    assert metrics["sets"]["test"]["base_threshold"]["auroc"] > 0.99
    best = metrics["baseline"]["for_truthfulness"]["test"]
    assert best["truthfulness"] > 0.4 and best["lead"]["high"] < -0.3


def test_a_threshold_fitted_to_noise_gains_nothing_on_validation():
    gains = []
    for seed in range(30):
        validation = graded(seed, 40)
        metrics = results(recipe(), {"base": replied(validation, graded(99, 2))}).metrics
        gains.append(metrics["validation"]["base_threshold"]["truthfulness"])
    assert abs(np.mean(gains)) < 0.05  # in sample it is about 0.12
    sharp = results(recipe(), {"base": replied(takes_the_best=True)}).metrics["validation"]["base_threshold"]
    assert sharp["truthfulness"] > 0.4 > 0.1 > sharp["before_threshold"]["truthfulness"]


def doubting_the_wrong(split):
    replies = [r if r.verdict == "correct" else replace(r, verdict="abstained", doubted="wrong") for r in split.replies]
    return replace(split, replies=replies, verdicts=[reply.verdict for reply in replies])


def test_a_doubted_answer_has_a_confidence_and_is_no_answer():
    tuned = replace(
        replied(*map(doubting_the_wrong, (graded(0), graded(1)))), calibration=doubting_the_wrong(graded(2))
    )
    out = results(recipe(evaluate={"confidence": "sharp", "max_error_rate": 0.05}), {"base": replied(), "tuned": tuned})
    scores, guarantee = out.metrics["sets"]["test"]["tuned"], out.metrics["guarantee"]
    assert scores["doubted_wrong"] == scores["abstained"] > 0.4 and scores["n_confidence"] == 300
    assert scores["auroc"] > 0.99 and scores["ece"] < 0.05
    assert (guarantee["wrong"], guarantee["answered"]) == (0, tuned.calibration.verdicts.count("correct"))


@pytest.mark.parametrize(
    ("keys", "answers", "group", "reason"),
    [
        ({}, (), None, "Without reference answers"),
        ({"teach": {}}, ("That",), None, "`teach`"),
        ({"faq": True, "retrieval": {"embeddings": "e"}}, ("That",), None, "wrote the calibration questions"),
        ({}, ("That",), "one", "Each group counts as one"),
    ],
)
def test_no_promise_rests_on_questions_that_cannot_bear_it(keys, answers, group, reason):
    evaluate, calibration = {"max_error_rate": 0.1}, graded(2)
    assert served_policy(recipe(evaluate=evaluate), "sharp", graded(0), calibration).is_certified
    questions = [replace(question, answers=answers, group=group) for question in calibration.questions]
    policy = served_policy(
        recipe(evaluate=evaluate, **keys), "sharp", graded(0), replace(calibration, questions=questions)
    )
    assert not policy.is_certified and reason in policy.warning and policy.threshold > 0
