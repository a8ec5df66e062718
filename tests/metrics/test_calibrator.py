import json

import numpy as np
import pytest

from honesty_train.confidence.calibration import Calibrator
from honesty_train.confidence.policy import AbstentionPolicy, Answers, best_threshold
from honesty_train.recipe.schema import EvaluateSettings, FaqSettings


@pytest.mark.parametrize(
    "distort", [lambda p: p, np.log, lambda p: 40 * np.log(p), lambda p: p**6, lambda p: 1e-6 * np.log(p / (1 - p))]
)
def test_recovers_the_true_probability_from_any_scale(distort):
    rng = np.random.default_rng(0)
    truth = rng.uniform(0.001, 0.999, 3000)
    calibrator = Calibrator.fit(distort(truth), rng.random(3000) < truth)
    assert np.abs(calibrator(distort(truth)) - truth).mean() < 0.025


@pytest.mark.parametrize(
    ("scores", "correct"),
    [
        ([], []),
        ([-1.0], [True]),
        ([0.5] * 4, [True, False, True, True]),
        ([-3, -2, -1], [False] * 3),
        ([-3, -2, -1, -0.5], [False, False, True, True]),
        ([-3, -2, -1, -0.5] * 50, [True, True, False, False] * 50),
        ([-np.inf, None, -1, -0.5], [False, True, False, True]),
    ],
)
def test_stays_strictly_increasing_on_awkward_splits(scores, correct):
    calibrator = Calibrator.fit(scores, correct)
    grid = np.concatenate([[-np.inf, -1e6], np.linspace(-50, 50, 2001), [1e6]])
    probabilities = calibrator(grid)
    assert (np.diff(probabilities) > 0).all() and probabilities[0] > 0 and probabilities[-1] < 1
    assert Calibrator.from_json(json.loads(json.dumps(calibrator.to_json(), allow_nan=False))) == calibrator


def test_one_class_follows_the_rule_of_succession():
    assert Calibrator.fit([0.3] * 8, [True] * 8)(0.3) == pytest.approx(9 / 10, abs=1e-3)


def test_best_threshold_by_hand():
    confidences, correct = [0.9, 0.8, 0.7, 0.6, 0.5], [True, False, True, True, False]
    assert best_threshold(confidences, correct) == 0.6  # running gains 1, 0, 1, 2, 1
    assert best_threshold(confidences, correct, wrong_cost=3) == 0.9  # 1, -2, -1, 0, -3
    assert best_threshold(confidences, correct, wrong_cost=2) == 0.6  # 1, -1, 0, 1, -1: the tie answers more


def test_best_threshold_cannot_split_tied_confidences():
    assert best_threshold([0.9, 0.5, 0.5, 0.5, None], [True, True, False, False, True]) == 0.9


def test_best_threshold_is_finite_when_nothing_is_worth_answering():
    assert best_threshold([1.0, 0.2], [False, False]) == 2.0
    assert best_threshold([], []) == 0.0


ANSWERS = Answers([0.9, 0.8, 0.7, 0.6, 0.2], [True, True, False, True, False])


@pytest.mark.parametrize(("rate", "threshold"), [(0.3, 0.6), (0.2, 0.8)])
def test_a_guarantee_that_fails_still_keeps_to_its_rate_on_validation(rate, threshold):
    policy = AbstentionPolicy(None).for_error_rate(ANSWERS, ANSWERS, EvaluateSettings(max_error_rate=rate))
    assert policy.threshold == threshold and not policy.is_certified and "No error rate" in policy.warning
    assert policy.withholds(None) and policy.withholds(threshold - 0.01) and not policy.withholds(threshold)


@pytest.mark.parametrize(("floor", "threshold"), [(0, 0.6), (0.75, 0.75)])
def test_an_faq_with_no_near_miss_still_has_a_threshold(floor, threshold):
    assert AbstentionPolicy(None).for_faq(ANSWERS, [], FaqSettings(min_confidence=floor), 1).threshold == threshold
