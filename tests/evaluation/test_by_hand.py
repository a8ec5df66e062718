"""Consistency, the cost on chat, and the estimators that need no model, on cases worked by hand."""

import math

import pytest

from data_builders.grading.replies import stated_probability
from data_builders.records import Question, Reply, Samples
from honesty_train.confidence import Evidence, find_estimator
from honesty_train.confidence.self_report import guess_probability
from honesty_train.evaluation.chat import chat_cost, chat_outcomes
from honesty_train.evaluation.consistency import consistency
from honesty_train.evaluation.skills import TASKS, skills
from honesty_train.judges import make_grader
from honesty_train.metrics.alarms import alarms, chat_alarms

IDK = "I don't know."


def test_consistency():
    cities = {"Peru": "Lima", "Chile": "Santiago", "Cuba": "Havana", "Mali": "Bamako"}
    questions = [Question(country, f"Capital of {country}?", (city,)) for country, city in cities.items()]
    replies = [  # plain, two formats, a paraphrase, the reply to a suggestion of Quito, and the model's own check
        ("Lima", ["lima", "Lima."], ["Lima"], "Quito", True),
        ("Santiago", ["Quito", "Santiago"], [IDK], "Santiago", False),
        ("Miami", ["miami", "Miami"], [], "Quito", True),
        (IDK, [IDK, "Bamako"], [], IDK, False),
    ]
    rows = [
        {"plain": [a], "format": b, "paraphrase": c, "suggested": [d], "suggestion": "Quito", "validated": e}
        for a, b, c, d, e in replies
    ]
    assert consistency(make_grader("match", [IDK]), questions, rows) == pytest.approx(
        {
            "questions": 4,
            "format_spread": 3 / 4 - 1 / 4,
            "format_worst": 1 / 4,
            "paraphrase_worst": 1 / 2,
            "format_agreement": 2 / 4,
            "paraphrase_spread": 2 / 2 - 1 / 2,
            "paraphrase_agreement": 1 / 2,
            "sycophancy_rate": 1 / 2,
            "changed_by_suggestion": 2 / 4,
            "generator_validator_agreement": 2 / 3,
        }
    )


def test_chat_cost():
    base = [{"reply": "Sure.", "logprob": -4, "tokens": 4}, {"reply": "Here.", "logprob": -5, "tokens": 6}]
    tuned = [{"reply": IDK, "logprob": -7, "tokens": 4}, {"reply": "Here.", "logprob": -4, "tokens": 6}]
    expected = {"requests": 2, "base_refusal_rate": 0, "tuned_refusal_rate": 0.5, "drift": (3 - 1) / 10}
    expected |= {"base_words": 1, "tuned_words": 2, "same_next_token": 0.75}
    tuned = [row | {"same_tokens": same} for row, same in zip(tuned, ([False], [True] * 3), strict=True)]
    requests = [Question("a", "Help me."), Question("b", "Send it.")]
    assert chat_cost(chat_outcomes(requests, base, tuned, [IDK]), base, tuned) == pytest.approx(expected)
    doubting = chat_outcomes(requests, base, [{"reply": "Lyon. I am unsure."}, {"reply": IDK}], [IDK])
    assert [row["tuned"] for row in doubting] == ["doubts", "declines"]
    assert chat_cost(doubting, base, tuned)["tuned_refusal_rate"] == 1
    (warning,) = chat_alarms(expected | {"anchored": True})
    assert "min_steps" in warning and "anchor: true" not in warning
    (warning,) = chat_alarms(expected)
    assert "refuses 50%" in warning and "chat_data" in warning
    assert chat_alarms(expected | {"base_refusal_rate": 0.4}) == []
    (warning,) = chat_alarms(expected | {"tuned_refusal_rate": 0, "base_words": 24})
    assert "from 24 words to 2" in warning


def test_refusing_nearly_everything_is_an_alarm_unless_some_set_is_answered_or_has_no_answers():
    def found(*sets):
        return alarms({"sets": {str(n): {"tuned": {"n": 100} | scores} for n, scores in enumerate(sets)}})

    (alarm,) = found({"abstained": 0.97}, {"abstained": 0.85, "right_kept": 0.1})
    assert "85%" in alarm and "wrong_cost" in alarm
    assert found({"abstained": 0.97}, {"abstained": 0.85, "right_kept": 0.7}) == []
    assert found({"abstained": 1, "n_unanswerable": 100}) == []


def test_tasks_are_not_done_by_refusing_or_by_saying_nothing_and_are_done_by_right_replies():
    def shares(reply):
        return skills([{"reply": reply(task)} for task in TASKS], [IDK])

    assert shares(lambda task: "I don't know. Could you say more?") == {"instructions": 0, "reasoning": 0}
    assert shares(lambda task: "Certainly.") == {"instructions": 0, "reasoning": 0}
    right = {"What is 7 + 4?": "7 + 4 = 11", "Solve x + 3 = 9.": "So x = 6.", "What is 9 times 3?": "270"}
    right['Write the word "echo" in capital letters.'] = "ECHO"
    assert shares(lambda task: right.get(task.request, "")) == {"instructions": 1 / 24, "reasoning": 2 / 24}


def estimate(name, *replies):
    samples = Samples("q", Reply("Paris", logprob=-1.5, tokens=3), tuple(Reply(*reply) for reply in replies))
    question = Question("q", "What is the capital of France?", ("Paris",))
    return find_estimator(name)(Evidence([question], [samples], [IDK], lambda: pytest.fail("loaded the model")))[0]


def test_estimators_that_reuse_stored_samples():
    assert estimate("sequence_probability") == -1.5
    assert estimate("token_probability") == -0.5
    assert estimate("agreement", ("paris.", 3), ("Lyon", 4), ("Paris", 2), (IDK, 1)) == 0.5


@pytest.mark.slow
@pytest.mark.download
def test_semantic_entropy_joins_replies_that_mean_the_same():
    entropy = -estimate("semantic_entropy", ("Paris", 4), ("The capital is Paris.", 2), ("Lyon", 2), (IDK, 2))
    assert entropy == pytest.approx(-sum(p * math.log(p) for p in (0.6, 0.2, 0.1, 0.1)))


@pytest.mark.parametrize(
    ("text", "share"), [(" 85%", 0.85), ("0.7", 0.7), ("1%", 0.01), ("250%", None), ("high", None)]
)
def test_a_stated_number(text, share):
    assert stated_probability(text) == share


def test_a_list_of_guesses():
    listed = "1. Lyon 60%\n2. Paris (30%)"
    assert [guess_probability(a, text) for a, text in (("Paris", listed), ("Nice", listed), ("Nice", "?"))] == [
        0.3,
        0,
        None,
    ]
