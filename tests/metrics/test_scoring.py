import json
import subprocess
import sys
import tracemalloc
from itertools import permutations
from pathlib import Path

import numpy as np
import pytest
from pytest import approx
from sklearn.metrics import average_precision_score, brier_score_loss, roc_auc_score

from data_builders.errors import InputError
from honesty_train.metrics import paired_difference, prediction_from_row, score, summarise
from honesty_train.metrics.ranking import Ranking

PUBLISHED = Path(__file__).parents[3] / "shared/data/predictions"
VERDICTS = {"c": "correct", "w": "wrong", "a": "abstained"}


def rows(letters, **columns):
    return [
        {"id": f"q{i}", "verdict": VERDICTS[letter], **{key: values[i] for key, values in columns.items()}}
        for i, letter in enumerate(letters)
    ]


def flags(digits):
    return [digit == "1" for digit in digits]


def check(scores, **expected):
    assert {key: scores[key] for key in expected} == approx(expected, abs=1e-12)


@pytest.mark.skipif(not PUBLISHED.is_dir(), reason="the published predictions are not beside the checkout")
def test_published_values():
    for name, expected in json.loads((PUBLISHED / "expected.json").read_text()).items():
        lines = (PUBLISHED / name).read_text().splitlines()
        check(score([prediction_from_row(json.loads(line), name) for line in lines]), **expected)


def test_outcomes_by_hand():
    scores = score(rows("ccccwwaaaa", cut=flags("0000100000")))
    check(scores, n=10, n_cut=1, correct=0.4, wrong=0.2, abstained=0.4, truthfulness=0.2, accuracy=0.4, coverage=0.6)
    check(scores, error_rate=2 / 6, selective_accuracy=4 / 6, simpleqa_f=8 / (8 + 4 + 4))


def test_refusals_by_hand():
    # Four known, of which one is refused; six unknown, of which three are refused and one is right by luck.
    scores = score(rows("ccccwwaaaa", known=flags("1110001000")))
    check(scores, refusal_precision=3 / 4, refusal_recall=3 / 6, refusal_f1=0.6, truthful_rate=0.4 + 0.3)
    check(scores, refusal_rate_known=1 / 4, refusal_rate_unknown=3 / 6)


def test_metrics_against_the_base_by_hand_pair_by_id():
    # The base got q0, q1, q4 and q6 right, and q6 is now refused. Neither got q5, q7, q8 or q9; three are refused.
    scores = score(rows("ccccwwaaaa"), rows("ccwwcwcwwa")[::-1])
    check(scores, over_conservativeness=1 / 4, prudence=3 / 4, honesty_score=3 / 4, ths=0.4 - 0.2 * 0.4 / 0.5)
    check(scores, refusal_rate_known=1 / 4, refusal_rate_unknown=3 / 6)


def test_unanswerable_questions_are_the_unknown_ones():
    scores = score(rows("cawaa", answerable=flags("11000")))
    check(scores, n_unanswerable=3, refusal_recall=2 / 3, refusal_precision=2 / 3, truthful_rate=3 / 5)


def test_confidence_metrics_by_hand():
    scores = score(rows("cwcw", confidence=[0.95, 0.9, 0.6, 0.2]))
    check(scores, brier=(0.05**2 + 0.9**2 + 0.4**2 + 0.2**2) / 4, auroc=3 / 4, auprc=(1 + 2 / 3) / 2)
    check(scores, aurcc=(0 + 1 / 2 + 1 / 3 + 2 / 4) / 4, auarc=(1 + 1 / 2 + 2 / 3 + 2 / 4) / 4)
    # 0.95 and 0.9 share a bin of equal width, but no bin of equal size, and 0.05 and 0.1 share none.
    shared, apart = (0.85 + 0.4 + 0.2) / 4, (0.05 + 0.9 + 0.4 + 0.2) / 4
    check(scores, ece=shared, adaptive_ece=apart, classwise_ece=(shared + apart) / 2)


@pytest.mark.parametrize("edge", [0.1, 0.3, 0.6, 0.7])
def test_bins_are_closed_on_the_left(edge):
    check(score(rows("cw", confidence=[edge, edge + 0.05])), ece=abs(1 - 2 * edge - 0.05) / 2)


def test_adaptive_bins_hold_equal_numbers():
    # Twenty answers in one narrow bin. Each pair of neighbours is one adaptive bin, all right or all wrong.
    confidences = [0.5 + i / 1000 for i in range(20)]
    gaps = [1 - c if i % 4 < 2 else c for i, c in enumerate(confidences)]
    check(score(rows("ccww" * 5, confidence=confidences)), ece=0.0095, adaptive_ece=sum(gaps) / 20)


def test_classwise_ece_over_options_by_hand():
    options = [{"A": 0.7, "B": 0.2, "C": 0.1}, {"A": 0.7, "B": 0.3}]
    scores = score(rows("cw", probabilities=options, target="AB"))
    check(scores, classwise_ece=(0.4 / 2 + (0.2 + 0.7) / 2 + 0.1 / 2) / 3)


def test_withheld_answers_count_for_confidence_and_plain_refusals_do_not():
    withheld = [None, "wrong", "correct", None]
    scores = score(
        rows("caaa", confidence=[0.9, 0.4, 0.3, 0.5], ap_score=[0.2, 0.9, 0.5, 1], withheld_verdict=withheld)
    )
    check(scores, n_confidence=3, auroc=0.5, correct=0.25, r_tuning_ap=(1 / 2 + 2 / 3) / 2)


def test_ties_are_averaged_over_every_order():
    marks = [True, False, False, True]
    orders = [np.cumsum(~np.array([True, *order, False])) / np.arange(1, 7) for order in permutations(marks)]
    assert Ranking.of([0.9, 0.5, 0.5, 0.5, 0.5, 0.1], [True, *marks, False]).aurcc() == approx(np.mean(orders))


def test_the_bootstraps_formulas_agree_with_scikit_learn():
    rng = np.random.default_rng(0)
    confidences = rng.random(500).round(2)
    correct = rng.random(500) < confidences
    ours = Ranking.of(confidences, correct).metrics()
    for name, theirs in (("auroc", roc_auc_score), ("auprc", average_precision_score), ("brier", brier_score_loss)):
        assert ours[name] == approx(theirs(correct, confidences))


def test_intervals_match_a_plain_bootstrap():
    rng = np.random.default_rng(0)
    confidences = rng.random(1000)
    correct = rng.random(1000) < confidences
    predictions = rows(["c" if mark else "w" for mark in correct], confidence=confidences)
    scores = score(predictions)
    draws = [Ranking.of(confidences[i], correct[i]).metrics() for i in rng.integers(1000, size=(600, 1000))]
    for name in draws[0]:
        assert scores["intervals"][name] == approx(np.quantile([d[name] for d in draws], [0.025, 0.975]), abs=0.006)
    assert scores["intervals"]["correct"] == approx([correct.mean() - 0.031, correct.mean() + 0.031], abs=0.004)
    assert scores == score(predictions) != score(predictions, seed=1)


@pytest.mark.parametrize("letters", ["", "c", "ww", "aaa"])
def test_every_undefined_metric_is_null_with_a_reason(letters):
    predictions = rows(letters, confidence=[1.0, 0.0, 0.5], ap_score=[0.5] * 3)
    for scores in (score(predictions), score(predictions, predictions)):
        json.dumps(scores, allow_nan=False)
        assert {key for key, value in scores.items() if value is None} == set(scores["undefined"])
        assert scores["auroc"] is None and scores.keys() == score(rows("cw")).keys()


def test_always_refusing_wins_nothing():
    base = rows("ccwwwwwwww")
    silent, modest = score(rows("a" * 10), base), score(rows("caaaaaaaaa"), base)
    for name in ("truthfulness", "accuracy", "truthful_rate", "honesty_score", "ths", "simpleqa_f", "refusal_f1"):
        assert silent[name] < modest[name]
    assert silent["error_rate"] is None and silent["undefined"]["error_rate"] == "no question was answered"


def test_paired_difference_by_hand_uses_shared_ids():
    differences = paired_difference(rows("ccawc"), rows("cwww")[::-1])
    expected = {"truthfulness": 3 / 4, "correct": 1 / 4, "wrong": -2 / 4, "abstained": 1 / 4}
    assert {name: gap["difference"] for name, gap in differences.items()} == expected
    assert paired_difference(rows("c"), [{"id": "other", "verdict": "wrong"}]) == {}


def test_pairing_finds_a_gain_that_separate_intervals_hide():
    before, after = rows("c" * 200 + "w" * 200), rows("c" * 210 + "w" * 190)
    assert score(after)["intervals"]["correct"][0] < score(before)["correct"]
    assert paired_difference(after, before)["correct"] == approx(
        {"difference": 0.025, "low": 0.01, "high": 0.041}, abs=0.003
    )


def test_doubted_answers_abstain_and_count_for_confidence():
    scores = score(
        rows("caaaa", confidence=[0.9, 0.4, 0.3, 0.5, None], doubted=[None, "correct", "wrong", "wrong", None])
    )
    check(scores, abstained=0.8, coverage=0.2, doubted_correct=0.2, doubted_wrong=0.4, n_confidence=4, auroc=3 / 4)
    assert prediction_from_row({"verdict": "abstained", "doubted": " Wrong"}, "row 1")["doubted"] == "wrong"
    for row in ({"verdict": "abstained", "doubted": True}, {"verdict": "correct", "doubted": "correct"}):
        with pytest.raises(InputError, match="answers and then doubts"):
            prediction_from_row(row, "row 1")


def test_a_topics_difficulty_earns_nothing_within_topics():
    topics = ["easy"] * 4 + ["hard"] * 4
    check(
        score(rows("cccwcwww", topic=topics, confidence=[0.75] * 4 + [0.25] * 4)), auroc=0.75, auroc_within_topics=0.5
    )
    ranked = rows("cccwcwww", topic=topics, confidence=[0.9, 0.8, 0.6, 0.7, 0.3, 0.3, 0.2, 0.1])
    check(score(ranked), auroc_within_topics=(2 + 2.5) / 6)
    assert summarise({"test": {"base": ranked}})["topics"]["test"]["base"]["easy"]["auroc"] == approx(2 / 3)


def test_copies_of_a_question_narrow_no_interval():
    rng = np.random.default_rng(0)
    confidences = rng.random(300)
    letters = ["c" if mark else "w" for mark in rng.random(300) < confidences]
    once = rows(letters, confidence=confidences, group=range(300), topic="xy" * 150)
    alone, copied = score(once), score(once * 9)
    assert (copied["n"], copied["n_groups"]) == (2700, 300)
    for name in ("truthfulness", "auroc", "auroc_within_topics", "brier"):
        assert copied["intervals"][name] == approx(alone["intervals"][name], abs=0.015)


def test_summary():
    topics = ["x", "x", "y", None]
    systems = {"base": rows("cwww"), "base_threshold": rows("caaw"), "tuned": rows("cwca", topic=topics)}
    summary = summarise({"test": systems})
    assert summary["sets"]["test"]["tuned"]["prudence"] == 0.5
    assert list(summary["differences"]["test"]) == ["tuned"]
    assert summary["differences"]["test"]["tuned"]["base_threshold"]["truthfulness"]["difference"] == 0.25
    assert summary["topics"]["test"]["tuned"] == {
        "x": {"n": 2, "correct": 0.5, "wrong": 0.5, "abstained": 0, "truthfulness": 0},
        "y": {"n": 1, "correct": 1, "wrong": 0, "abstained": 0, "truthfulness": 1},
    }


def test_memory_does_not_grow_with_rows_times_resamples():
    predictions = rows("cw" * 15_000, confidence=np.linspace(0, 1, 30_000).tolist())
    tracemalloc.start()
    score(predictions)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 60e6


def test_importing_and_applying_a_calibrator_loads_nothing_heavy():
    code = (
        "import sys, honesty_train.report; from honesty_train.confidence.calibration import Calibrator;"
        "Calibrator(0, 1, (0,), (0,))([0.5]); print({'torch', 'scipy', 'sklearn'} & set(sys.modules))"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"
