from types import SimpleNamespace

import pytest

from data_builders.grading.replies import stated_confidence, without_confidence
from data_builders.records import Question, Reply, Samples
from data_builders.rewards import sayself
from honesty_train.confidence.self_report import stated_number


@pytest.mark.parametrize(
    ("ending", "share"),
    [
        (". Confidence: .1", 0.1),
        (". Confidence: .01", 0.01),
        (". Confidence: 80", 0.8),
        (". confidence: 80%", 0.8),
        (" Confidence 80%", 0.8),
        ("\n**Confidence:** 0.8.", 0.8),
        (". Confidence:\n80%", 0.8),
        (" (confidence: 8/10)", 0.8),
        (". Confidence: 0,8", 0.8),
        (". I am 75% sure.", 0.75),
        (".75% confident", 0.75),
        (". Confidence: 1", 1.0),
        (". Confidence: 1%", 0.01),
        (". Confidence: 0%", 0.0),
    ],
)
def test_the_grader_the_reward_and_the_estimator_read_one_confidence(ending, share):
    reply = Reply(f"Lima{ending}", verdict="correct")
    assert without_confidence(reply.text) == "Lima"
    assert sayself(Question("q", "Capital?"), reply) == pytest.approx(1 - 2 * (1 - share) ** 2)
    assert stated_number(SimpleNamespace(samples=[Samples("q", reply)])) == [pytest.approx(share)]


@pytest.mark.parametrize(
    "reply",
    [
        "Lima",
        "80%",
        "Confidence: 80%",
        "<think>Lima</think> Confidence: 80%",
        "Lima. Confidence: high",
        "Lima. Confidence: 180%",
        "Lima. Confidence: 1000",
        "Lima. Confidence: -0.5",
    ],
)
def test_no_confidence_is_read_without_an_answer_and_a_share(reply):
    assert stated_confidence(reply) is None
