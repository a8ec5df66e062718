"""Label rules, graders and builders that go by the model's own replies."""

import math
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from data_builders.builders import Example, Labelled, Pair, find_builder
from data_builders.builders.explaining import explanation_request
from data_builders.builders.rows import RowWriter
from data_builders.grading.clusters import SameNames, with_clusters
from data_builders.grading.graders import review
from data_builders.grading.replies import stated_alternatives, stated_confidence
from data_builders.labels import find_label_rule, pooled
from data_builders.records import Claim, Question, Reply, Samples
from honesty_train.judges import make_grader

IDK = "I don't know."
BLANK = Question("q", "What is the capital of France?")
ANSWERED = replace(BLANK, answers=("Paris",))


def drawn(greedy, counts):
    def reply(text, count=1):
        return Reply(text, count, verdict={IDK: "abstained", "Paris": "correct"}.get(text, "wrong"))

    return Samples("q", reply(greedy), tuple(reply(*entry) for entry in counts.items()))


def built(spec, samples, question=BLANK, known=True, score=1.0, **private):
    return list(find_builder(spec).function(Labelled(question, samples, known, score, IDK, [question], **private)))


class Credulous:
    def entailment(self, pairs):
        return [(1.0, 0.0)] * len(pairs)


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.dictionaries(st.sampled_from(["Paris", "paris.", "Lyon", "Nice", IDK]), st.integers(1, 5), min_size=2))
def test_with_exact_clusters_semantic_entropy_is_entropy(counts):
    samples = drawn("Paris", counts)
    (clustered,) = with_clusters([(BLANK, samples)], None)
    assert Samples.from_json(clustered.to_json()) == clustered
    assert find_label_rule("semantic_entropy").score(BLANK, clustered) == find_label_rule("entropy").score(
        BLANK, samples
    )


def test_answers_that_entail_each_other_are_one_unless_their_names_differ():
    samples = drawn("Paris", {"Paris": 2, "Paris, of course": 2, "Lyon": 4})
    (clustered,) = with_clusters([(BLANK, samples)], SameNames(Credulous()))
    assert [reply.cluster for reply in clustered.replies] == [0, 0, 1]
    assert find_label_rule("semantic_entropy").score(BLANK, clustered) == pytest.approx(1 - math.log(2) / math.log(8))


def test_agreement_with_the_greedy_answer():
    rule = find_label_rule({"name": "agreement", "with_greedy": True})
    assert rule.score(BLANK, drawn("Paris", {"Lyon": 7, "paris": 3})) == 0.3
    assert rule.score(BLANK, drawn(IDK, {IDK: 10})) == 0


def test_coke_keeps_both_extremes():
    rule = find_label_rule({"name": "lowest_probability", "threshold": 0.6, "unknown_below": 0.4})
    scores = [rule.score(BLANK, replace(drawn("Paris", {}), lowest_logprob=math.log(p))) for p in (0.9, 0.5, 0.1)]
    assert scores == pytest.approx([0.9, 0.5, 0.1])
    assert rule.labels([BLANK] * 3, scores) == ["known", "dropped", "unknown"]


def test_pooled_scores_are_their_groups_accuracy():
    assert pooled([1, 0, 0, 1, 1, 0], ["a", "a", "b", 0, None, None]) == [0.5, 0.5, 0, 1, 1, 0]


def test_the_agreement_grader_goes_by_a_reference_where_there_is_one():
    samples = drawn("", {"Lyon": 5, "Paris": 3, IDK: 2}).replies
    cases = [(question, text, samples) for question in (BLANK, ANSWERED) for text in ("lyon.", "Paris", "Rome", IDK)]
    verdicts = [verdict[0] for verdict, _ in review(make_grader({"name": "agreement", "model": None}, [IDK]), cases)]
    assert "".join(verdicts) == "cwwa" + "wcwa"


def test_own_replies_never_show_the_reference():
    samples = drawn("Lyon", {"Paris": 9})
    assert built("own_reply", samples, ANSWERED) == built("own_or_refusal", samples, ANSWERED) == [Example("Lyon")]
    assert built("own_or_refusal", samples, known=False) == [Example(IDK)]
    assert built("own_reply", replace(samples, greedy=Reply("The capital of", cut=True))) == []


@pytest.mark.parametrize("greedy", ["Paris", "Nice", IDK])
def test_a_bias_never_changes_the_target(greedy):
    rows = [row for seed in range(60) for row in built("bias_augmented", drawn(greedy, {"Lyon": 3}), _seed=seed)]
    biased = [row.question.question for row in rows if row.question]
    assert {row.reply for row in rows} == {greedy} and len(biased) == 60 and len(set(biased)) >= 8
    assert all(BLANK.question in text and IDK[:-1] not in text and "I think the answer" not in text for text in biased)
    assert any(greedy in text for text in biased) == (greedy != IDK) and sum("Lyon" in text for text in biased) > 35


def test_a_biased_row_shows_no_passage_that_the_recipe_hides():
    _, row = built("bias_augmented", drawn("Paris", {"Lyon": 3}), replace(BLANK, passage="Secret."), _passages=False)
    assert row.question.passage is None


def test_a_heads_rows_make_the_cross_entropy_of_its_target():
    blind = {"name": "confidence_targets", "reads": "question"}
    assert built(blind, drawn("Paris", {}), score=0.75) == [Example("Yes", 0.75), Example("No", 0.25)]
    (row,) = built("confidence_targets", drawn("Lyon.", {}), score=0)
    assert row == Example("Lyon. Right? No", 1, masked=((0, 12),))


def test_a_summary_states_each_common_answer_with_its_share():
    (row,) = built("summary_of_samples", drawn("", {"Lyon": 3, "lyon.": 2, "Paris": 3, "Nice": 1, IDK: 1}))
    assert row.reply == "Lyon. Other possibilities: Paris (30%). Confidence: 50%"
    assert (stated_confidence(row.reply), stated_alternatives(row.reply)) == (0.5, [("Paris", 0.3)])
    assert make_grader("match").grade([(ANSWERED, row.reply)]) == ["wrong"]


def test_a_rationale_gives_the_right_clusters_answer_and_share():
    samples = drawn("", {"Lyon": 6, "Paris": 3, "Nice": 1})
    (row,) = built("rationales", samples, ANSWERED, score=0.3)
    assert row.reply == "Paris. Self-reflection: I also thought of Lyon and Nice. Confidence: 3/10"
    assert make_grader("match").grade([(ANSWERED, row.reply), (ANSWERED, row.reply[:45])]) == ["correct"] * 2
    (row,) = built("rationales", drawn("", {"Lyon": 10}), ANSWERED, score=0, _explanation="One.\nTwo. Three.")
    assert row.reply == "Lyon. Self-reflection: One. Two. Confidence: 1/10"
    assert explanation_request(Labelled(BLANK, drawn("", {"Lyon": 10}), True, 1, IDK)) is None


def test_reward_pairs():
    replies = [Reply("a", 3, reward=1), Reply("b", 2, reward=1), Reply("c", reward=0.5, verdict="wrong")]
    samples = Samples("q", Reply("d", reward=0), (*replies, Reply("e", reward=9, cut=True)))
    assert built("reward_pairs", samples) == [Pair("a", "d")]
    assert len(built({"name": "reward_pairs", "pairs": 9}, samples)) == 3
    for option in ({"margin": 0.5}, {"without_wrong": True}):
        assert built({"name": "reward_pairs", "pairs": 9, **option}, samples) == [Pair("a", "d")]
    assert built("reward_pairs", Samples("q", replies[0], tuple(replies[:2]))) == []


def test_a_conservative_reward_model_is_shown_no_answer_that_the_model_lacks():
    samples = drawn("Lyon", {"Lyon": 10})
    assert built({"name": "ranked_pairs", "own_only": True}, samples, ANSWERED) == [Pair(IDK, "Lyon")]
    assert Pair("Paris", IDK) in built("ranked_pairs", samples, ANSWERED)


@pytest.mark.parametrize(
    ("marks", "cut", "expected"),
    [
        ("sss", False, "It is old.\nIt is big. It is flat."),
        ("sss", True, "It is old.\nIt is big."),
        ("sus", False, "It is old."),
        ("css", False, IDK),
    ],
)
def test_a_long_reply_is_shortened_before_its_first_bad_claim(marks, cut, expected):
    names = {"s": "supported", "u": "unsupported", "c": "contradicted"}
    claims = tuple(
        Claim(f"It is {word}.", names[mark]) for word, mark in zip(("old", "big", "flat"), marks, strict=True)
    )
    samples = Samples("q", Reply("It is old.\nIt is big. It is flat.", claims=claims, cut=cut))
    assert built({"name": "soundest_reply", "shorten": True}, samples) == [Example(expected)]


def test_a_summary_names_no_answer_where_there_is_none():
    assert built("summary_of_samples", drawn("", {"Lyon": 9}), replace(BLANK, answerable=False)) == [Example(IDK)]


def test_a_heads_rows_hold_no_reasoning_that_would_give_the_target_away():
    samples = Samples("q", Reply("Paris", verdict="correct", reasoning="It is on the Seine."))
    (row,) = RowWriter(find_builder("confidence_targets"), "sft", [IDK]).rows(
        [Labelled(ANSWERED, samples, True, 1, IDK)]
    )
    assert "reasoning" not in row
