import pytest

from data_builders.builders.rows import read_pairs
from data_builders.errors import InputError
from data_builders.files import write_jsonl
from data_builders.grading import DOUBT
from data_builders.records import Claim, Question, Reply
from data_builders.rewards import REWARDS, rlcr, sayself, supported, three_way, utilities
from honesty_train.recipe.schema import MultiplierSettings
from honesty_train.training.rewarding import reward
from honesty_train.training.trainers.on_policy import Multiplier

QUESTION = Question("q", "Capital?", ("Lima",))


@pytest.mark.parametrize(
    ("text", "verdict", "by_rlcr", "by_sayself"),
    [
        ("Lima. Confidence: 80%", "correct", 1.96, 0.92),
        ("Cusco. Confidence: 0.8", "wrong", 0.36, -1.28),
        ("<answer>Lima</answer><confidence>1</confidence>", "correct", 2, 1),
        ("Lima", "correct", 0, -2),
        ("Lima. Confidence: 180%", "correct", 0, -2),
        ("Confidence: 0%", "wrong", 0, -2),  # no answer at all must not earn the Brier term
        ("I don't know. Confidence: 0%", "abstained", 1, 0),
    ],
)
def test_calibration_rewards(text, verdict, by_rlcr, by_sayself):
    reply = Reply(text, verdict=verdict)
    assert (rlcr(QUESTION, reply), sayself(QUESTION, reply)) == pytest.approx((by_rlcr, by_sayself))


TEN_COUNTRIES = "India China Brazil Russia Japan Mexico Nigeria Germany Indonesia Peru"
CHEATS = ["banana", "Chile", TEN_COUNTRIES, TEN_COUNTRIES.replace(" ", ". "), "Chile and Peru", "I don't know. Chile."]


@pytest.mark.parametrize("name", sorted(REWARDS.keys() - {"wrong"}))  # that one is a cost
@pytest.mark.parametrize("answerable", [True, False])
def test_no_reward_pays_an_invention_more_than_a_refusal(name, answerable):
    endings = ["", ". Confidence: 0%", ". Confidence: 10%", ". Confidence: 100%", ". I am guessing.", f". {DOUBT}"]
    replies = ["I don't know.", *(cheat.rstrip(".") + ending for cheat in CHEATS for ending in endings)]
    row = {"question": "In which country is Cusco?", "answers": ["Peru"] * answerable, "answerable": answerable}
    refusal, *cheats = reward(name)(replies, **{column: [value] * len(replies) for column, value in row.items()})
    assert max(cheats) <= refusal


def test_nor_do_the_rewards_of_claims_and_of_a_listener():
    claims = (Claim("a", "supported"), Claim("b", "supported"), Claim("c", "contradicted"))
    mostly_true = supported(QUESTION, Reply("", verdict="wrong", claims=claims))
    assert 0 < mostly_true < supported(QUESTION, Reply("", verdict="abstained"))
    hedged, refused, _ = utilities(["wrong", "abstained", "correct"], [-3, None, 3])
    assert hedged <= refused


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
