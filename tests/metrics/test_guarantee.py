import json
import re

import numpy as np
import pytest

from benchmarks.grouped_questions import Design, guarantee_trials, interval_trials
from data_builders.errors import InputError
from honesty_train.confidence import certify


def draw(rng, n):
    """Confidence u is uniform and an answer is wrong with probability (1 - u)²."""
    confidences = rng.random(n)
    return confidences, rng.random(n) > (1 - confidences) ** 2


def true_error_rate(threshold):
    return (1 - threshold) ** 2 / 3


def naive_threshold(confidences, correct, rate):
    order = np.argsort(-confidences)
    observed = np.cumsum(~correct[order]) / np.arange(1, len(order) + 1)
    return confidences[order][np.flatnonzero(observed <= rate)[-1]]


@pytest.mark.parametrize(("size", "least_coverage"), [(300, 0.3), (500, 0.4)])
def test_a_thousand_calibrations(size, least_coverage):
    rng = np.random.default_rng(0)
    ours, naive = [], []
    for _ in range(1000):
        calibration = draw(rng, size)
        threshold = certify(*calibration, 0.1, validation=draw(rng, 400)).threshold
        ours.append(1.0 if threshold is None else threshold)
        naive.append(naive_threshold(*calibration, 0.1))
    ours, naive = np.array(ours), np.array(naive)
    broken, naive_broken = (np.mean(true_error_rate(thresholds) > 0.1) for thresholds in (ours, naive))
    print(f"\n{size}: broken {broken:.1%}, certified {np.mean(ours < 1):.1%}, answered {np.mean(1 - ours):.1%}")
    print(f"naive: broken {naive_broken:.1%}, answered {np.mean(1 - naive):.1%}")
    assert broken <= 0.05 and naive_broken > 0.4
    assert np.mean(1 - ours) > least_coverage  # knowing the truth, 0.548 could be answered


@pytest.mark.parametrize("misleading_validation", [False, True])
def test_holds_where_every_threshold_is_slightly_too_risky(misleading_validation):
    rng = np.random.default_rng(0)
    certified = 0
    for _ in range(400):
        validation = draw(rng, 200) if misleading_validation else None
        guarantee = certify(rng.random(400), rng.random(400) > 0.105, 0.1, validation=validation)
        certified += guarantee.threshold is not None
    assert certified <= 0.05 * 400


def test_grouped_questions_break_neither_the_promise_nor_an_interval():
    many, few = Design(100, 10, 0.5), Design(5, 200, 0.2)
    broken, made = guarantee_trials(many, 100, by_group=True)
    assert broken <= 0.05 and made > 0.2
    assert guarantee_trials(few, 20, by_group=True) == (0, 0) and guarantee_trials(few, 60, by_group=False)[0] > 0.1
    assert interval_trials(few, 30, by_group=True) <= 0.1 and interval_trials(few, 30, by_group=False) > 0.3


def test_the_smallest_split_by_hand():
    # 0.95 ** 59 = 0.0485 passes a test at 5%; 0.95 ** 58 = 0.0510 does not.
    validation = ([0.9] * 100, [True] * 100)
    guarantee = certify([0.9] * 59 + [None], [True] * 59 + [False], 0.05, validation=validation)
    assert json.loads(json.dumps(guarantee.to_json())) == {
        "max_error_rate": 0.05,
        "level": 0.95,
        "threshold": 0.0,
        "calibration_size": 60,
        "answered": 59,
        "wrong": 0,
        "coverage": 59 / 60,
        "error_bound": pytest.approx(1 - 0.05 ** (1 / 59)),
        "advice": None,
    }
    short = certify([0.9] * 58, [True] * 58, 0.05, validation=validation)
    assert short.threshold is None and "too small" in short.advice


def test_without_validation_a_quarter_of_the_split_plans():
    guarantee = certify(*draw(np.random.default_rng(0), 2000), 0.1)
    assert guarantee.calibration_size == 1500 and 0.4 < guarantee.coverage < 0.55
    assert guarantee.wrong / guarantee.answered < guarantee.error_bound <= 0.1


def test_the_size_that_the_advice_names_is_enough():
    rng = np.random.default_rng(0)
    advice = certify(*draw(rng, 50), 0.1, validation=draw(rng, 1000)).advice
    size = int(re.search(r"too small.*about ([\d,]+) would", advice)[1].replace(",", ""))
    again = [certify(*draw(rng, size), 0.1, validation=draw(rng, 1000)).threshold for _ in range(50)]
    assert size < 700 and again.count(None) <= 12


def test_a_weak_model_is_told_what_it_could_promise():
    rng = np.random.default_rng(0)
    calibration, validation = ((rng.random(500), rng.random(500) > 0.3) for _ in range(2))
    advice = certify(*calibration, 0.05, validation=validation).advice
    rate = float(re.search(r"too weak.*max_error_rate: ([\d.]+)`", advice)[1])
    assert 0.25 <= rate <= 0.45 and certify(*calibration, rate, validation=validation).threshold is not None


@pytest.mark.parametrize(
    ("confidences", "reason"), [([], "too small"), ([0.5], "too small"), ([None] * 200, "attempted no answer")]
)
def test_answering_nothing_certifies_nothing(confidences, reason):
    guarantee = certify(confidences, [True] * len(confidences), 0.1)
    assert guarantee.threshold is None and reason in guarantee.advice


def test_a_rate_in_percent_is_refused():
    with pytest.raises(InputError, match=r"evaluate\.max_error_rate"):
        certify([0.5], [True], 5)
