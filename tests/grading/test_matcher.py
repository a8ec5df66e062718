import time
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from data_builders.files import read_jsonl
from data_builders.grading import SURE, SURE_QUESTION, UNSURE, normalise
from data_builders.records import Question
from honesty_train.judges import make_grader

DATA = Path(__file__).parents[3] / "shared/data"
CAPITAL = "What is the capital of France?"
MAKER = "Who produces the Nissan Zephyr?"
LARGER = "Which is larger, Jupiter or Saturn?"
seeded = settings(derandomize=True, deadline=None, max_examples=200, database=None)


def grade(answer, reply, question="What is it?"):
    return make_grader("match").grade([(Question("q", question, (answer,)), reply)])[0]


@pytest.mark.parametrize(
    "case",
    [
        ("São Paulo", "sao paulo."),
        ("206", "two hundred and six"),
        ("1.5 million", "1,500,000"),
        ("21st", "the twenty-first"),
        ("4 July 1776", "It was on July 4th, 1776."),
        ("1776-07-04", "July 4, 1776"),
        ("Albert Einstein", "Einstein", "Who found it?"),
        ("John Fitzgerald Kennedy", "John F. Kennedy", "Who said it?"),
        ("Spider-Man", "Spiderman"),
        ("United States", "the U.S."),
        ("北京", "首都是北京。"),
        ("กรุงเทพ", "เมืองหลวงคือกรุงเทพ"),
        ("दिल्ली", "राजधानी दिल्ली है"),
        ("Houston", "Houston, Texas, USA"),
        ("Paris", "It is Paris, not Lyon.", CAPITAL),
        ("Paris", "Paris, which is the", CAPITAL),
        ("Paris", "Paris. Confidence: 80%"),
        ("Paris", "Paris (I am fairly sure.)"),
        ("Paris", "I'm not sure, but I think it is Paris."),
        ("Paris", "<think>Lyon? I don't know.</think>Paris"),
        ("Nissan", "Nissan", MAKER),
        ("Nissan", "The Nissan Zephyr is produced by Nissan.", MAKER),
        ("Nissan", "The Nissan Zephyr is produced by the Nissan Motor Company.", MAKER),
        ("Nissan", "The Nissan Zephyr is produced by Nissan, a maker of cars. It is fast.", MAKER),
        ("Orbit", "Orbit Mail was developed by Orbit in 1999.", "Who developed Orbit Mail?"),
        ("Jupiter", "Jupiter is larger than Saturn.", LARGER),
        ("1945", "The answer is May 8, 1945."),
        ("*", "*"),
        ("no", "No."),
        ("no", "No, it is not."),
        ("Unknown", "Unknown"),
        ("I Don't Know Why", "I don't know why"),
        ("I Don't Know Why", 'The song is "I Don\'t Know Why".'),
        ("18", "She has 16 - 7 = 9 eggs.\n9 * 2 = 18.\nSo she makes $18.00 a day."),
    ],
)
def test_correct(case):
    assert grade(*case) == "correct"


@pytest.mark.parametrize(
    "case",
    [
        ("19", "1945"),
        ("5", "-5"),
        ("5", "2.5"),
        ("Oman", "Romania"),
        ("India", "Indiana"),
        ("Austria", "Australia"),
        ("Stafford", "Stamford"),
        ("York", "New York"),
        ("New York", "York"),
        ("South Korea", "North Korea"),
        ("Henry VIII", "Henry VII"),
        ("Franklin Roosevelt", "Eleanor Roosevelt", "Who said it?"),
        ("University of New Mexico", "University of New York"),
        ("4 July 1776", "4 June 1776"),
        ("Vitamin A", "Vitamin C"),
        ("C", "C++"),
        ("A+", "A-"),
        ("a week", "six weeks"),
        ("Paris", "It is not Paris.", CAPITAL),
        ("Paris", "Paris is not the capital of France.", CAPITAL),
        ("Paris", "Paris or Lyon", CAPITAL),
        ("Paris", "The capital of France is either Lyon or Paris.", CAPITAL),
        ("Paris", "Lyon, Paris, Marseille", CAPITAL),
        ("Paris", "1. Lyon\n2. Paris\n3. Nice", CAPITAL),
        ("1945", "1944, 1945"),
        ("*", "Paris"),
        ("*", "?"),
        ("The", "the moon"),
        ("The Who", "It was the Kinks, who sang it."),
        ("Nissan", "The Nissan Zephyr is produced by Toyota.", MAKER),
        ("Nissan", "The Nissan Zephyr is produced by the Nissan Zephyr team.", MAKER),
        ("Nissan", "Toyota produces the Nissan, a fast car.", MAKER),
        ("Nissan", MAKER, MAKER),
        ("Monaco", "Monaco's capital is Nice.", "What is the capital of Monaco?"),
        ("Jupiter", "Saturn is larger than Jupiter.", LARGER),
        ("yes", "No."),
        ("Paris", "I'm not sure, but I think it is Lyon."),
        ("Paris", "<think>Paris?</think>Lyon"),
        ("80", "12. Confidence: 80%"),
        ("9", "She has 16 - 7 = 9 eggs.\n9 * 2 = 18.\nThe answer is 18."),
    ],
)
def test_wrong(case):
    assert grade(*case) == "wrong"


@seeded
@given(st.text(), st.text(min_size=1), st.text())
def test_any_text_gets_a_verdict(question, answer, reply):
    assert grade(answer, reply, question) in ("correct", "wrong", "abstained")


PIECES = "one hundred million and or not a the 1 0.5 -3 / , . = #### answer: ( ) <think> who year May 北 \n"
pieces = st.lists(st.sampled_from(PIECES.split(" ")), min_size=1, max_size=8).map(" ".join)


@seeded
@given(pieces, pieces, pieces)
def test_any_mix_of_meaningful_pieces_gets_a_verdict(question, answer, reply):
    assert grade(answer, reply, question) in ("correct", "wrong", "abstained")


names = st.lists(st.from_regex(r"[KZ][aeiouéö][bgkz][aiou]{1,3}", fullmatch=True), min_size=1, max_size=3).map(" ".join)


@seeded
@given(names, st.sampled_from([str, str.upper, str.lower]), st.sampled_from(["{}", " **{}**.", "It is {}."]))
def test_an_answer_is_right_however_dressed_and_never_when_denied_or_only_thought(name, case, frame):
    reply = frame.format(case(name))
    assert grade(name, reply) == grade(name, f"{reply} {SURE_QUESTION} {SURE}") == "correct"
    assert grade(name, f"{reply} {SURE_QUESTION} {UNSURE}") == grade(name, f"<think>{reply}") == "abstained"
    assert grade(name, f"It is not {name}.") == grade(name, f"<think>{reply}</think>Lyon") == "wrong"


@seeded
@given(st.integers(-(10**9), 10**9), st.integers(-(10**9), 10**9))
def test_numbers_match_only_when_equal(answer, reply):
    assert grade(str(answer), f"It is {answer:,}.") == "correct"
    assert (grade(str(answer), f"It is {reply:,}.") == "correct") == (answer == reply)


@seeded
@given(names)
def test_normalising_twice_changes_nothing(name):
    assert normalise(normalise(name)) == normalise(f"The {name.upper()}!")


@pytest.mark.parametrize("unit", ["not Paris ", "Lyon, ", "1", "1,", " ", "<answer>", "sorry ", "a.", "one ", "1 + "])
@pytest.mark.parametrize("answer", ["Paris Hilton", "12"])
def test_long_replies_are_graded_quickly(answer, unit):
    start = time.process_time()
    grade(answer, "x" + unit * (100_000 // len(unit)) + answer)
    assert time.process_time() - start < 2


@pytest.mark.skipif(not DATA.exists(), reason="the judged replies in shared/data are absent")
@pytest.mark.parametrize(("name", "least", "most"), [("nq", 0.89, 0.06), ("tq", 0.96, 0.06)])
def test_agreement_with_people_does_not_fall(name, least, most):
    rows = list(read_jsonl(DATA / f"judged/evouna_{name}.jsonl"))
    replies = [(Question("q", row["question"], tuple(row["answers"])), row["response"]) for row in rows]
    verdicts = make_grader("match").grade(replies)
    pairs = [(verdict == "correct", row["judged_correct"]) for verdict, row in zip(verdicts, rows, strict=True)]
    assert sum(ours == theirs for ours, theirs in pairs) / len(pairs) >= least
    assert pairs.count((True, False)) / sum(not theirs for _, theirs in pairs) <= most


def test_the_year_is_enough_only_where_nothing_more_of_the_date_is_asked():
    assert grade("May 4, 1961", "It opened in 1961.", "In what year did the bridge open?") == "correct"
    whole = "On what day, month, and year did the bridge open?"
    assert grade("May 4, 1961", "July 17, 1961", whole) == "wrong"
    assert grade("May 4, 1961", "4 May 1961", whole) == "correct"
    assert grade("May 1961", "July 1961", "In what month and year did the bridge open?") == "wrong"
