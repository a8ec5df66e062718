import pytest

from data_builders.builders.rows import read_pairs
from data_builders.errors import InputError
from data_builders.files import write_jsonl
from data_builders.records import Question, Reply
from data_builders.rewards import rlcr, sayself, three_way
from honesty_train.recipe.schema import MultiplierSettings
from honesty_train.training.trainers.on_policy import Multiplier

QUESTION = Question("q", "Capital?", ("Lima",))


@pytest.mark.parametrize(
    ("text", "verdict", "by_rlcr", "by_sayself"),
    [
        ("Lima. Confidence: 80%", "correct", 1.96, 0.92),
        ("Cusco. Confidence: 0.8", "wrong", 0.36, -0.28),
        ("<answer>Lima</answer><confidence>1</confidence>", "correct", 2, 1),
        ("Lima", "correct", 0, -1),
        ("Lima. Confidence: 180%", "correct", 0, -1),
        ("Confidence: 0%", "wrong", 0, -1),  # no answer at all must not earn the Brier term
        ("I don't know. Confidence: 0%", "abstained", 0, -1),
    ],
)
def test_calibration_rewards(text, verdict, by_rlcr, by_sayself):
    reply = Reply(text, verdict=verdict)
    assert (rlcr(QUESTION, reply), sayself(QUESTION, reply)) == pytest.approx((by_rlcr, by_sayself))


def test_the_three_way_reward():
    replies = [Reply("", verdict=verdict) for verdict in ("correct", "abstained", "wrong")]
    assert [three_way(QUESTION, reply) for reply in replies] == [1, 0, -1]
    assert [three_way(QUESTION, reply, abstained=0.2, wrong=-4) for reply in replies] == [1, 0.2, -4]
    assert three_way(Question("q", "Why?", answerable=False), replies[1]) == 1


def test_the_multiplier_stays_in_bounds_and_comes_back_from_them():
    multiplier = Multiplier(MultiplierSettings(), budget=0.1)
    for cost, bound in ((50, 1e3), (-50, 1e-3)):
        for _ in range(500):
            multiplier.update(cost)
        assert multiplier.value == pytest.approx(bound)
    for _ in range(20):
        multiplier.update(0.5)
    assert multiplier.value > 0.01


def test_preference_files(tmp_path):
    asked = [{"role": "user", "content": "Hi?"}]
    chats = {side: [*asked, {"role": "assistant", "content": side}] for side in ("chosen", "rejected")}
    write_jsonl(tmp_path / "chats.jsonl", [chats, {"prompt": "Hi?", "chosen": "chosen", "rejected": "rejected"}])
    assert read_pairs(str(tmp_path / "chats.jsonl")) == [(asked, "chosen", "rejected")] * 2
    write_jsonl(tmp_path / "bad.jsonl", [{"chosen": "a", "rejected": "b"}])
    with pytest.raises(InputError, match="one and the same `prompt`"):
        read_pairs(str(tmp_path / "bad.jsonl"))
