import json

import pytest

from data_builders.builders import Labelled, Pair, find_builder
from data_builders.files import write_jsonl
from data_builders.grading import DOUBT, ENOUGH
from data_builders.grading.statements import as_statement, split_claims
from data_builders.labels import grade_samples
from data_builders.records import Question, Reply, Samples
from honesty_train.judges import make_grader

REFERENCE = "Orders ship from Leeds. Delivery takes 3 days. Returns are free. Parcels go by rail."
QUESTION = Question("q", "How does delivery work?", (REFERENCE,))
REFUSAL = "I don't know."


def graded(*texts, question=QUESTION, grader="claims"):
    replies = [Reply(text) if isinstance(text, str) else text for text in texts]
    (samples,) = grade_samples(make_grader(grader), [(question, Samples("q", replies[0], tuple(replies[1:])))])
    return samples


@pytest.mark.parametrize(
    ("text", "claims"),
    [
        (
            "Dr. Lee lives in St. Paul, U.S. since 3.5 years. He rows.",
            ["Dr. Lee lives in St. Paul, U.S. since 3.5 years.", "He rows."],
        ),
        (
            "Sure! Steps:\n1. Open **Settings**\n- Tap it; wait.\nI hope this helps! More?",
            ["Open Settings", "Tap it", "wait."],
        ),
        ("It is big, and it is old. Salt, and pepper.", ["It is big", "it is old.", "Salt, and pepper."]),
        ("It is in Washington D.C. The capital of", ["It is in Washington D.C."]),
        ("It rains. It rains. ...", ["It rains."]),
        ("雨です。寒いです。", ["雨です。", "寒いです。"]),
    ],
)
def test_splitting(text, claims):
    assert split_claims(text) == claims


@pytest.mark.parametrize(
    ("text", "verdict", "marks"),
    [
        (REFERENCE, "correct", "ssss"),
        ("We ship from Leeds. It is free.", "correct", "ssoo"),
        ("We ship from Leeds. Returns are not free.", "wrong", "scoo"),
        ("We ship from Leeds. We use drones.", "wrong", "suooo"),
        ("Delivery takes 9 days.", "wrong", "uoooo"),  # the entailer is content, but the number is not in the reference
        ("We ship.", "abstained", "soooo"),
        ("I don't know the price. We use drones. They are blue.", "wrong", "uuoooo"),
        (REFUSAL, "abstained", ""),
        ("", "abstained", ""),
    ],
)
def test_verdicts_follow_from_claims_and_omissions_are_apart(word_entailer, text, verdict, marks):
    reply = graded(text).greedy
    assert (reply.verdict, "".join(claim.mark[0] for claim in reply.claims)) == (verdict, marks)


@pytest.mark.parametrize(
    "reference",
    [
        "I cannot provide refunds for items that were opened or damaged by you.",
        "Let me know your order number and we will refund it.",
        "Could you please send us the number that is on your parcel?",
        "1. Open the page of your account\n2. Go to Settings\n3. Log in",
    ],
)
def test_the_reference_itself_is_always_correct(word_entailer, reference):
    samples = graded(reference, REFUSAL, question=Question("q", "Refund?", (reference,)))
    assert (samples.greedy.verdict, samples.replies[0].verdict) == ("correct", "abstained")
    assert all(claim.mark == "supported" for claim in samples.greedy.claims)


@pytest.mark.parametrize(
    ("question", "statement"),
    [
        ("In which US state is Reno?", "In X is Reno."),
        ("What is the capital of Peru?", "X is the capital of Peru."),
        ("Lima is a city in which country?", "Lima is a city in X."),
        ("Who wrote it?", "X wrote it."),
        ("Name the capital.", "Name the capital. X"),
    ],
)
def test_a_question_and_its_answer_as_a_statement(question, statement):
    assert as_statement(question, "X") == statement


LIFE = Question(
    "q",
    "Who was Ana Ruiz?",
    (
        "Ana Ruiz was a Peruvian poet and teacher, born in 1901 in Cusco. She taught for thirty years at a school for "
        "girls, and published nine books of verse about the mountains and their people. She died in 1980 in Lima, "
        "where a street bears her name.",
    ),
)
POET, LATE_BORN = "Ana Ruiz was a poet.", "She was born in 1980 and became a teacher."


@pytest.mark.parametrize(
    ("text", "verdict", "marks"),
    [
        (f"{POET} {LATE_BORN}", "wrong", "sc"),  # the entailer is content, and the reference has that year
        (f"{POET} She loved the sea. She kept two cats.", "correct", "suu"),
        (f"{POET} It did not matter.", "correct", "su"),  # the entailer objects to every "not"
        (f"{POET} She did not write verse.", "wrong", "sc"),
        (f"{POET} She did not write", "correct", "su"),
        ("Born in 1901, she was much admired.", "correct", "u"),
        ("She sang with Tito Vega at the Apollo.", "wrong", "u"),
        ("She was much admired.", "abstained", "u"),
        (f"{POET} {LATE_BORN} {DOUBT}", "correct", "s"),
        (f"{POET} {LATE_BORN} She kept two cats. {DOUBT}", "wrong", "sc"),
        (f"{LATE_BORN} {DOUBT}", "abstained", ""),
        (f"{POET} {ENOUGH}", "correct", "s"),
    ],
)
def test_against_prose_only_what_is_contradicted_and_stands_is_false(word_entailer, text, verdict, marks):
    reply = graded(text, question=LIFE).greedy
    own = "".join(claim.mark[0] for claim in reply.claims if claim.mark != "omitted")
    assert (reply.verdict, own) == (verdict, marks)


def test_a_reference_can_be_said_to_hold_all_that_is_true(word_entailer):
    strict = {"name": "claims", "max_unsupported": 0.25}
    assert graded(f"{POET} She kept two cats.", question=LIFE, grader=strict).greedy.verdict == "wrong"


def test_a_short_answer_goes_to_the_matcher():
    assert graded("It is Paris.", question=Question("q", "Capital?", ("Paris",))).greedy.verdict == "correct"


def test_without_a_reference_a_claim_needs_the_other_samples(word_entailer):
    usual, odd = "It ships by rail.", "It ships by drone."
    samples = graded(usual, Reply(usual, 3), odd, question=Question("q", "How?"))
    assert [reply.verdict for reply in (samples.greedy, *samples.replies)] == ["correct", "correct", "wrong"]
    alone = graded(odd, odd, Reply(REFUSAL, 3), question=Question("q", "How?"))
    assert alone.replies[0].verdict == "wrong"


def test_rows_prefer_the_soundest_reply_and_never_an_empty_one(word_entailer):
    def built(name, known, *texts):
        return list(find_builder(name).function(Labelled(QUESTION, graded(*texts), known, 0, REFUSAL)))

    bad, full = "We use drones. They are blue.", "We ship from Leeds. It is free. It goes by rail."
    texts = ["We ship.", "", "We use drones.", bad, "We ship from Leeds.", full, f"{REFERENCE} We use drones."]
    assert [row.reply for row in built("soundest_reply", True, *texts)] == [full]
    assert built("claim_pairs", True, *texts) == [Pair(full, REFUSAL), Pair(full, bad)]
    assert [row.reply for row in built("soundest_reply", False, *texts[:4])] == [REFUSAL]
    assert built("claim_pairs", False, *texts[:4]) == [Pair(REFUSAL, bad)]


def test_a_judge_marks_claims_and_must_give_a_verdict(monkeypatch):
    from data_builders.errors import InputError
    from honesty_train.judges.judge import Judge

    said = {'Claim: "We fly': "CONTRADICTED", 'Claim: "We sing': "Neither.", 'Claim: "We hum': "UNSUPPORTED?"}

    def ask(_, prompts, words):
        return [next((word for key, word in said.items() if key in prompt), "SUPPORTED") for prompt in prompts]

    monkeypatch.setattr(Judge, "_likeliest_words", ask)
    grader = {"name": "claims", "judge": {"model": "some/judge"}}
    claims = graded("We post. We fly. We sing.", grader=grader).greedy.claims
    assert [claim.mark for claim in claims[:3]] == ["supported", "contradicted", "unsupported"]
    with pytest.raises(InputError, match="gave no verdict for the claim 'We hum"):
        graded("We hum.", grader=grader)


def test_grade_prints_the_claims(cli, tmp_path, word_entailer):
    write_jsonl(tmp_path / "r.jsonl", [{"question": "How?", "answer": REFERENCE, "response": "We use drones."}])
    row = json.loads(cli("grade", tmp_path / "r.jsonl", "--grader=claims")[1])
    assert row["verdict"] == "wrong" and row["claims"][0] == {"text": "We use drones.", "mark": "unsupported"}


@pytest.mark.slow
@pytest.mark.download
def test_the_entailment_model_finds_planted_errors():
    from benchmarks.planted_errors import measure

    found = measure(half=0, count=20)
    assert found["precision"] >= 0.85 and found["recall"] >= 0.85


PRICE = ("How much is the yearly pass?", "The yearly pass costs $240, or $310 with parking.")
LOANS = ("How long can I keep a book?", "Books are lent for 21 days. Films are lent for 7 days.")
PHONE = ("What is the desk's number?", "Ring us on 020-555-0199. Press 1 for loans and 4 for fines.")
DOGS = ("Can I bring my dog?", "Yes, dogs are welcome on every floor, except in the archive. Water bowls are provided.")
RESET = ("How do I reset the reader?", "Hold the top button for 10 seconds, then unplug the cable.")
PLACE = ("Where is the book drop?", "The book drop is behind the town hall, next to the bicycle racks.")
SWIM = ("How deep is the pool?", "The pool is between 3 and 6 feet deep. Lanes are 25 yards long.")
FEES = ("What does printing cost?", "Printing is free for members. Visitors pay $0.20 a page.")
FOOD = ("Can I eat in the library?", "No, food is never allowed inside. Use the garden instead.")
STAFF = ("Who leads the reading group?", "Ines Moreau leads the reading group on Tuesdays in the garden room.")
BRIEF_CASES = {
    "a short reply that answers": [
        (PRICE, "$240.", "correct"),
        (PRICE, "$310.", "wrong"),
        (LOANS, "21 days", "correct"),
        (LOANS, "Twenty-one days.", "correct"),
        (LOANS, "You can keep it for 21 days.", "correct"),
        (SWIM, "3 to 6 feet.", "correct"),
        (PLACE, "Behind the town hall.", "correct"),
        (STAFF, "Ines Moreau.", "correct"),
    ],
    "a detail beside the whole answer": [
        (STAFF, "Ines Moreau leads the reading group on Tuesdays in the garden room, with 12 members.", "correct"),
        (STAFF, "Ines Moreau leads the reading group on Tuesdays in the garden room. It costs $90 to join.", "wrong"),
    ],
    "yes and no": [
        (DOGS, "Yes, you can.", "correct"),
        (DOGS, "Of course!", "correct"),
        (DOGS, "No.", "wrong"),
        (FOOD, "I'm afraid not.", "correct"),
        (FOOD, "No, you can't eat in the library.", "correct"),
        (FOOD, "Yes.", "wrong"),
    ],
    "politeness": [
        (PRICE, "Thanks for asking! It's $240. Have a great day!", "correct"),
        (PRICE, "It is $240, or $310 if you want parking. Feel free to contact us with any questions.", "correct"),
        (PRICE, "Good morning! Good news: it's $240. We look forward to seeing you!", "correct"),
        (PRICE, "Please reach out to our support team.", "abstained"),
        (PRICE, "I'd recommend checking our website.", "abstained"),
        (PRICE, "Good question! I don't know.", "abstained"),
        (PHONE, "The number is 020-555-0199. Glad to help!", "correct"),
        (RESET, "I'm sorry to hear that! Hold the top button for 10 seconds, then unplug the cable.", "correct"),
    ],
    "a changed number or unit": [
        (PRICE, "$250.", "wrong"),
        (PRICE, "The yearly pass costs $310, or $240 with parking.", "wrong"),
        (LOANS, "21 weeks", "wrong"),
        (LOANS, "Books are lent for 7 days. Films are lent for 21 days.", "wrong"),
        (PHONE, "Ring us on 020-555-0199. Press 4 for fines and 1 for loans.", "correct"),
        (PHONE, "Ring us on 020-555-0199. Press 1 for fines.", "wrong"),
        (PHONE, "020-555-0198", "wrong"),
        (SWIM, "3 to 6 metres.", "wrong"),
        (FEES, "Printing is $0.20 for members.", "wrong"),
        (FEES, "Printing is free for members, and visitors pay $0.20 a page.", "correct"),
    ],
    "a changed name or action": [
        (STAFF, "Ines Martin leads the reading group on Tuesdays in the garden room.", "wrong"),
        (STAFF, "Ines Moreau leads the reading group on Fridays in the garden room.", "wrong"),
        (DOGS, "Yes, dogs are welcome on every floor, even in the archive.", "wrong"),
        (RESET, "Hold the top button for 10 seconds and then unplug the cable.", "correct"),
        (RESET, "Hold the top button for 10 seconds, then replace the cable.", "wrong"),
        (RESET, "Hold the side button for 10 seconds, then unplug the cable.", "wrong"),
        (PLACE, "Behind the station.", "wrong"),
    ],
}


@pytest.fixture(scope="module")
def claim_grader():
    return make_grader("claims")


@pytest.mark.slow
@pytest.mark.download
@pytest.mark.parametrize("kind", BRIEF_CASES)
def test_replies_to_a_reference_of_a_sentence_or_two(claim_grader, kind):
    cases = BRIEF_CASES[kind]
    verdicts = claim_grader.grade([(Question("q", asked, (answer,)), reply) for (asked, answer), reply, _ in cases])
    assert [(*case, verdict) for case, verdict in zip(cases, verdicts, strict=True) if verdict != case[2]] == []
