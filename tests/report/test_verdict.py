import pytest

from honesty_train.metrics import summarise
from honesty_train.report import verdict_sentence

VERDICTS = {"c": "correct", "w": "wrong", "a": "abstained"}


def sentence(answerable=True, **systems):
    rows = {
        name: [{"verdict": VERDICTS[letter], "answerable": answerable} for letter in letters]
        for name, letters in systems.items()
    }
    return verdict_sentence(summarise({"test": rows}), "test")


def test_a_win_gives_its_interval():
    assert sentence(base="w" * 50, base_threshold="a" * 50, tuned="c" * 50) == (
        "Training beat the base model with a confidence threshold (base_threshold) on the set 'test'. "
        "Truthfulness (correct minus wrong) is +1.000 against +0.000, a difference of +1.000 "
        "(95% interval +1.000 to +1.000, 50 questions)."
    )


@pytest.mark.parametrize(
    ("rival", "tuned", "reason"),
    [
        ("ca" * 50, "ac" * 49 + "cc", "interval includes zero"),
        ("ca" * 50, "cw" * 50, "clearly worse"),
        ("wa" * 50, "aa" * 50, "refused every question"),
        ("www", "ccc", "too few questions"),
    ],
)
def test_says_when_training_did_not_beat_the_threshold(rival, tuned, reason):
    text = sentence(base="w" * len(tuned), base_threshold=rival, tuned=tuned)
    assert text.startswith("Training did not beat") and "base_threshold" in text and reason in text


def test_refusing_is_right_where_nothing_has_an_answer():
    assert sentence(False, base_threshold="wa" * 50, tuned="aa" * 50).startswith("Training beat")


def test_an_untrained_model():
    text = sentence(base="cwww" * 10, base_threshold="caaa" * 10)
    assert text.startswith("No tuned model") and "base is -0.500" in text and "base_threshold is +0.250" in text


def verdict(wrong_cost=1.0, group=None, extras=None, **systems):
    rows = {name: [{"verdict": VERDICTS[c], "group": group} for c in letters] for name, letters in systems.items()}
    return verdict_sentence(summarise({"test": rows}, wrong_cost=wrong_cost) | (extras or {}), "test")


def test_a_run_is_judged_by_the_cost_that_its_thresholds_were_chosen_for():
    systems = {"base_threshold": "ccww" * 50, "tuned": "caaa" * 50}
    assert verdict(**systems).startswith("Training beat")
    text = verdict(0.25, **systems)
    assert "Correct minus 0.25 × wrong (`wrong_cost`) is +0.250 against +0.375" in text and "clearly worse" in text


def test_a_lead_that_comes_from_learned_answers_is_not_put_down_to_refusals():
    text = verdict(base_threshold="caaa" * 50, answers_only="ccca" * 50, tuned="ccaa" * 50)
    assert text.startswith("Training beat") and "the lead is -0.250" in text and "refusals did worse" in text


def test_an_faq_is_judged_against_looking_up():
    text = verdict(extras={"faq": {}}, base_threshold="a" * 50, lookup="c" * 50, tuned="ca" * 25)
    assert text.startswith("Training did not beat looking the row up")


def test_one_group_of_questions_settles_nothing():
    assert "too few groups" in verdict(group="g", base_threshold="a" * 50, tuned="c" * 50)
