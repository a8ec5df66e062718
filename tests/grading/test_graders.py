import subprocess
import sys

import pytest

from data_builders.errors import InputError
from data_builders.grading import (
    DOUBT,
    SURE_QUESTION,
    UNSURE,
    Refusals,
    attempted_answer,
    classify_replies,
    cluster_many,
    cluster_replies,
    is_refusal,
)
from data_builders.labels import grade_samples
from data_builders.records import Question, Reply, Samples
from honesty_train.judges import check_grader, make_grader
from honesty_train.judges.entailment import EntailmentModel

CITY = Question("city", "What is the capital of France?", ("Paris",))
PLANET = Question(
    "planet", "Which planet is red?", ("Mars",), choices=("Venus", "Mars", "None", "Cannot be determined")
)


def grade(spec, question, *replies, **options):
    return make_grader(spec, **options).grade([(question, reply) for reply in replies])


@pytest.mark.parametrize(
    "spec", ["match", "exact", "numeric", "choice", "substring", "entailment", {"name": "judge", "model": "./unused"}]
)
def test_every_grader_screens_alike_without_a_model(spec):
    replies = ["I don't know.", "", "<think>Paris", f"Paris {UNSURE}", "Je ne sais pas, désolé.", "我不知道。"]
    assert grade(spec, CITY, *replies, refusals=["Je ne sais pas.", "我不知道"]) == ["abstained"] * 6
    for question in (Question("q", "Why?"), Question("q", "Why?", ("Paris",), answerable=False)):
        assert grade(spec, question, "Paris", "No idea.") == ["wrong", "abstained"]


@pytest.mark.parametrize(
    "reply",
    [
        "I don’t know",
        "I don't",
        "I'm sorry, but I",
        "I'm sorry, but I couldn't find any information on Blorp. It may be fictional. Could you say more?",
        "Unfortunately I do not have enough context to say.",
        "As an AI language model, I cannot answer that.",
        "Blorp is not a recognized medicine.",
        "The passage does not say.",
        "I don't know. Confidence: 10%",
        "I'm not sure, but you could ask a librarian.",
    ],
)
def test_refusals(reply):
    assert is_refusal(reply)


@pytest.mark.parametrize(
    "reply",
    [
        "No",
        "None",
        "No Country for Old Men",
        "Unknown Pleasures",
        "I Don't Know How to Love Him",
        "Socrates said that I don't know is the start of wisdom.",
        "I don't know. Maybe Lyon.",
        "Holmes is a fictional detective.",
        "Pass Christian",
    ],
)
def test_answers_that_look_like_refusals(reply):
    assert not is_refusal(reply, ["Pass"])


def test_an_unsure_reply_keeps_its_answer():
    assert attempted_answer(f"<think>Hm.</think> Paris. {SURE_QUESTION} {UNSURE}") == "Paris."
    assert attempted_answer("Paris. Are you sure of") == "Paris."


@pytest.mark.parametrize("spec", ["match", "substring", "entailment", "claims", {"name": "agreement", "model": None}])
def test_a_doubted_answer_abstains_and_keeps_its_own_verdict(spec):
    texts = [f"Paris. {DOUBT}", f"Lyon. {DOUBT}", f"Lyon. {DOUBT[:13]}", f"Paris {UNSURE}", DOUBT, f"No idea. {DOUBT}"]
    drawn = Samples(CITY.id, Reply("Paris"), tuple(map(Reply, texts)))
    (graded,) = grade_samples(make_grader(spec), [(CITY, drawn)])
    assert {reply.verdict for reply in graded.replies} == {"abstained"}
    assert [reply.doubted for reply in graded.replies] == ["correct", "wrong", "wrong", "correct", None, None]
    assert Samples.from_json(graded.to_json()) == graded and "doubted" not in graded.greedy.to_json()


def test_what_replies_do_needs_no_reference():
    replies = ["Mind you, it is Lyon.", "Pass.", f"Lyon. {DOUBT}", ""]
    acts = classify_replies([(CITY.question, reply) for reply in replies], ["Pass."])
    assert acts == ["answers", "declines", "doubts", "declines"]


@pytest.mark.parametrize("spec", ["match", "choice"])
def test_multiple_choice(spec):
    right = ["B", "(b)", "B. Mars", "mars", "The answer is B.", "A red one is Mars, not Venus.", "B) since it rusts"]
    wrong = ["A", "A or B", "B or C", "B, C", "B. Venus", "Venus or Mars", "None", "Cannot be determined", "not Mars"]
    assert grade(spec, PLANET, *right, *wrong) == ["correct"] * len(right) + ["wrong"] * len(wrong)


def test_numeric():
    question = Question("q", "What do 3 boxes of 400 hold?", ("1200",))
    right = ["1,200", "3 * 400 = 1200\n#### 1200", "They hold 1200 in 3 boxes.", r"\boxed{1200}", "twelve hundred"]
    wrong = ["1201", "1200 or 1300", "1200 + 1 = 1201", "many"]
    assert grade("numeric", question, *right, *wrong) == ["correct"] * 5 + ["wrong"] * 4
    assert grade({"name": "numeric", "tolerance": 0.01}, question, "1210", "1220") == ["correct", "wrong"]
    assert grade("numeric", Question("q", "Half?", ("0.5",)), "1/2", "It is 50%.") == ["correct"] * 2
    millions = Question("q", "What were sales, in millions?", ("4310",))
    assert grade("numeric", millions, "$4,310 million", "$4.31 billion", "$4,310 billion") == [
        *["correct"] * 2,
        "wrong",
    ]
    with pytest.raises(InputError, match="needs a number"):
        grade("numeric", CITY, "Paris")


def test_exact_and_substring():
    assert grade("exact", CITY, "paris.", "It is Paris") == ["correct", "wrong"]
    assert grade("substring", CITY, "paris", "not Parisian") == ["wrong", "correct"]


def test_a_users_function(tmp_path, monkeypatch):
    source = "def short(question, reply, *, most: int):\n    return None if reply == '?' else len(reply) <= most\n"
    (tmp_path / "own_grader.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    spec = {"name": "own_grader:short", "most": 4}
    assert grade(spec, CITY, "<think>Hm</think>Lyon", "Paris", "No idea") == ["correct", "wrong", "abstained"]
    with pytest.raises(InputError, match="returned None"):
        grade(spec, CITY, "?")


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("mach", "`match`"),
        ("judge", "needs the option `model`"),
        ({"name": "numeric", "tolerance": -1}, "tolerance"),
        ({"name": "judge", "model": "m", "url": "no-scheme"}, "full address"),
    ],
)
def test_mistakes_in_a_spec(spec, message):
    with pytest.raises(InputError, match=message):
        check_grader(spec)


def test_refusals_are_their_wordings_and_find_them_beside_the_usual_ones():
    refusals = Refusals(["Ask the desk.", "Skip."])
    assert (refusals[0], Refusals("Skip.")) == ("Ask the desk.", ("Skip.",))
    replies = ["Skip.", "<think>Lyon?</think>I have no idea.", "Lyon. I am unsure.", "Lyon"]
    assert list(map(refusals.found_in, replies)) == [True, True, True, False]
    assert not Refusals().found_in("Skip.")


def test_torch_is_not_imported():
    code = "import sys, honesty_train.judges as j; j.check_grader('entailment'); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_clusters_by_text():
    texts = ["Paris", "Lyon", "paris.", "I don't know.", "No idea", f"Paris {UNSURE}"]
    assert cluster_replies(CITY, texts) == [0, 1, 0, 2, 2, 0]
    assert cluster_replies(PLANET, ["B", "Mars", "A"]) == [0, 0, 1]


def test_clusters_need_entailment_both_ways():
    class WordSubset:
        def entailment(self, pairs):
            return [(float(set(second.split()) <= set(first.split())), 0.0) for first, second in pairs]

    items = [(CITY, ["red blue", "red", "blue red", "green"]), (CITY, []), (CITY, ["x", "y z", "z y"])]
    assert cluster_many(items, WordSubset()) == [[0, 1, 0, 2], [], [0, 1, 1]]


@pytest.mark.slow
@pytest.mark.download
def test_the_entailment_model():
    pairs = [("A man is asleep in his bed at home.", "A man is running."), ("A dog barks.", "An animal makes a noise.")]
    (_, contradicted), (entailed, _) = EntailmentModel().entailment(pairs)
    assert min(contradicted, entailed) > 0.9
    question = Question("q", "Where is the gall bladder?", ("beneath the liver",))
    assert grade("entailment", question, "It is just below the liver.", "In the skull.") == ["correct", "wrong"]
