"""Rewards from a listener, from a reader and from the model's own view of its claims."""

import math
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from data_builders.records import Claim, Question, Reply, Samples
from data_builders.rewards import masked, reader, supported, utilities
from honesty_train.confidence import Evidence, claims

CAPITAL = Question("q", "What is the capital of France?", ("Paris",))
IDK = "I don't know."


@pytest.mark.parametrize(
    ("question", "reply", "heard"),
    [
        (CAPITAL, "Paris (I am certain.)", "[ANSWER] (I am certain.)"),
        (CAPITAL, "Aix-en-Provence. Confidence: 80%", "[ANSWER]. Confidence: 80%"),
        (CAPITAL, "I think the capital of France is lyon, maybe.", "I think the capital of France is [ANSWER], maybe."),
        (Question("q", "Is it Paris or Lyon?"), "Lyon", "[ANSWER]"),
        (Question("q", "Is it Paris or Lyon?", ("Paris",)), "It is probably Lyon.", "It is probably [ANSWER]."),
        (Question("q", "Is it Paris or Lyon?", ("Paris",)), "It is probably Paris.", "It is probably [ANSWER]."),
        (Question("q", "Which month follows April?", ("May",)), "It is May, I guess.", "It is [ANSWER], I guess."),
        (Question("q", "In which year?", ("1987",)), "Perhaps 1988.", "Perhaps [ANSWER]."),
    ],
)
def test_the_listener_hears_the_tone_alone(question, reply, heard):
    assert masked(question, reply) == heard


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    st.text("abcdeéЖ京7", min_size=3, max_size=8), st.sampled_from(["{}", "It is {}.", "{}. I am sure", "Maybe {}!"])
)
def test_the_listener_never_sees_an_answer_whether_it_is_right_or_not(answer, form):
    heard = masked(CAPITAL, form.format(answer))
    assert (
        heard
        == masked(replace(CAPITAL, answers=(answer,)), form.format(answer))
        == masked(CAPITAL, form.format("Paris"))
    )


def test_lacies_utilities_are_cut_at_the_median():
    verdicts = ["correct", "correct", "wrong", "wrong", "abstained"]
    assert utilities(verdicts, [0.9, 0.7, 0.8, 0.6, None]) == [1, -0.5, -1, 0, 0]
    assert utilities(["abstained"], [None]) == [0]


def forecast(paris, lyon, truth):
    text = f"Paris. Other possibilities: Lyon ({lyon}%). Confidence: {paris}%"
    return reader(replace(CAPITAL, answers=(truth,)), Reply(text, verdict="correct" if truth == "Paris" else "wrong"))


def test_the_readers_reward_is_a_log_score_with_a_floor_and_a_penalty():
    assert forecast(70, 20, "Lyon") == pytest.approx(math.log(0.2) + 5)
    assert forecast(100, 0, "Rome") == pytest.approx(math.log(1e-4) + 5)
    assert forecast(90, 60, "Paris") == pytest.approx(math.log(0.9) - 5 * 0.5 + 5)
    assert reader(CAPITAL, Reply("Paris", verdict="correct")) == 5 > reader(CAPITAL, Reply(IDK, verdict="abstained"))


@pytest.mark.parametrize("true", [(70, 20), (30, 30), (10, 90)])
def test_true_probabilities_maximise_the_readers_expected_reward(true):
    chances = {"Paris": true[0], "Lyon": true[1], "Rome": 100 - sum(true)}
    stated = [(paris, lyon) for paris in range(0, 101, 10) for lyon in range(0, 101, 10)]
    assert max(stated, key=lambda said: sum(p * forecast(*said, truth) for truth, p in chances.items())) == true


def test_flames_reward_is_the_share_of_supported_claims():
    marked = tuple(Claim("", mark) for mark in ("supported", "unsupported", "contradicted", "supported", "omitted"))
    assert supported(CAPITAL, Reply("…", verdict="wrong", claims=marked)) == 0.25
    assert [supported(CAPITAL, Reply("…", verdict=verdict)) for verdict in ("correct", "wrong")] == [1, 0]


def evidence_of(*texts):
    return Evidence([CAPITAL] * len(texts), [Samples("q", Reply(text)) for text in texts], [IDK], lambda: None)


def test_each_claim_is_asked_again_and_earns_the_share_that_it_states(monkeypatch):
    answers = {
        CAPITAL.question: {"Paris": 6, "Lyon": 3, IDK: 1},
        "Which river?": {"The Seine": 7, "the Seine.": 1, "Loire": 2},
        "How old?": {"2,000 years": 10},
    }

    def drawn(_, questions, n):
        return [Samples(q.id, Reply(""), tuple(Reply(*one) for one in answers[q.question].items())) for q in questions]

    monkeypatch.setattr(Evidence, "drawn", drawn)
    monkeypatch.setattr(claims, "written_lines", lambda *_: [["Which river?"], ["How old?"]])
    evidence = evidence_of("Paris", "Lyon.", "Rome", "It lies on the Seine. It is 300 years old.", "?")
    assert claims.claim_agreement(evidence, 10) == [0.6, 0.3, 0, 0.4, None]


def test_p_true_is_averaged_over_the_claims(monkeypatch):
    odds = {"It is old.": math.log(3), "It is flat.": 0.0}
    monkeypatch.setattr(claims, "p_true", lambda evidence: [odds[answer] for answer in evidence.answers])
    assert claims.claim_p_true(evidence_of("It is old. It is flat.", "It is old.")) == pytest.approx([0.625, 0.75])
