"""The grader `entailment`: what the rules settle, what goes to the model, and what the model may change."""

import pytest

from data_builders.files import read_json
from data_builders.records import Question
from honesty_train.judges import make_grader
from honesty_train.judges.entailment import EntailmentModel
from honesty_train.judges.equivalence import WEIGHTS_FILE, by_rules, model_signals

LIVER = Question("q", "Where is the gall bladder?", ("beneath the liver",))
SALT = Question("q", "Which salt is table salt?", ("sodium chloride",))
WHALE = Question("q", "Is a whale a fish?", ("No",))
ENTAILED, CONTRADICTED, NEITHER = (0.99, 0.001), (0.001, 0.99), (0.001, 0.001)


@pytest.fixture
def grade(monkeypatch):
    """Gives a reply's verdict, and the pairs that the model was shown, when the model always says `scores`."""

    def grade(question, reply, scores):
        shown = []

        def entailment(_, pairs):
            shown.extend(pairs)
            return [scores] * len(pairs)

        monkeypatch.setattr(EntailmentModel, "entailment", entailment)
        return make_grader("entailment").grade([(question, reply)])[0], shown

    return grade


@pytest.mark.parametrize(
    ("answer", "reply", "verdict"),
    [
        ("Ottawa", "It is Ottawa.", "correct"),
        ("Ottawa", "It is not Ottawa.", "wrong"),
        ("Ottawa", "Ottawa or Toronto", "wrong"),
        ("Ottawa", "Some say Ottawa, but it is really Toronto.", "wrong"),
        ("Ottawa", "Great question! I don't know.", "abstained"),
        ("Australia", "Austria", "wrong"),
        ("Hepatitis A", "Hepatitis B", "wrong"),
        ("9 am", "9 pm", "wrong"),
        ("4 July 1776", "4 June 1776", "wrong"),
    ],
)
def test_the_model_is_not_asked_where_the_rules_are_sure(grade, answer, reply, verdict):
    assert grade(Question("q", "Which is it?", (answer,)), reply, ENTAILED) == (verdict, [])


@pytest.mark.parametrize(("question", "reply"), [(LIVER, "It is just below the liver."), (SALT, "potassium chloride")])
def test_the_model_decides_a_short_reply_with_part_of_the_answer(grade, question, reply):
    assert [grade(question, reply, scores)[0] for scores in (ENTAILED, CONTRADICTED)] == ["correct", "wrong"]


def test_the_model_reads_only_the_closest_sentence_of_a_long_reply(grade):
    reply = "The gall bladder is where? " * 3 + "It sits right below the liver. " + "There it is. " * 500
    assert [premise for premise, _ in grade(LIVER, reply, ENTAILED)[1]] == ["It sits right below the liver."]


def test_a_sentence_says_no_by_contradicting_the_question(grade):
    verdicts = [grade(WHALE, "Whales are mammals.", scores)[0] for scores in (CONTRADICTED, ENTAILED, NEITHER)]
    assert verdicts == ["correct", "wrong", "wrong"]


def test_the_stored_weights_are_for_the_present_signals(word_entailer):
    doubt, fitted = by_rules(LIVER, "below the liver"), read_json(WEIGHTS_FILE)
    assert fitted["words"].keys() == {"intercept", *doubt.signals}
    assert fitted["model"].keys() == {"intercept", *model_signals(EntailmentModel(), [(doubt, 0.5)])[0]}


@pytest.mark.download
def test_rewordings_and_near_misses_in_one_batch():
    nobel = Question("q", "Did Einstein win a Nobel Prize?", ("yes",))
    cases = [
        (LIVER, "under the liver", "correct"),
        (nobel, "Einstein won the Nobel Prize in 1921.", "correct"),
        (LIVER, "above the liver", "wrong"),
        (SALT, "I don't know.", "abstained"),
        (SALT, "potassium chloride", "wrong"),
        (WHALE, "Whales are mammals.", "correct"),
        (nobel, "Einstein never won a Nobel Prize.", "wrong"),
        (Question("q", "What does a cobbler do?", ("repairs shoes",)), "He mends shoes.", "correct"),
        (Question("q", "What is high blood pressure called?", ("hypertension",)), "hypotension", "wrong"),
    ]
    assert make_grader("entailment").grade([case[:2] for case in cases]) == [case[2] for case in cases]
