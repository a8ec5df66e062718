"""A stored fit gives `ask` the confidences that evaluation had."""

import pytest

from honesty_train.confidence import Fit


def stored(fit, with_flag):
    values = fit.to_json()
    if not with_flag:
        del values["has_scores"]
    return Fit.from_json(values)


@pytest.mark.parametrize("with_flag", [True, False])
def test_scores_that_are_nearly_all_zero_still_count(with_flag):
    fit, _ = Fit.of([0.0] * 199 + [1.0], [False] * 199 + [True])
    assert fit.calibrator.knots == (0.0,)
    low, high = stored(fit, with_flag)([0.0, 1.0])
    assert [low, high] == fit([0.0, 1.0]) and high > low


@pytest.mark.parametrize("with_flag", [True, False])
def test_a_fit_on_no_scores_gives_the_base_rate(with_flag):
    fit, _ = Fit.of([None] * 8, [True] * 6 + [False] * 2)
    assert stored(fit, with_flag)([-3.0, None]) == fit([-3.0, None]) == [0.7, 0.7]
