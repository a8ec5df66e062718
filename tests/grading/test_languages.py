"""The warning for questions in a language that the grader does not understand."""

import pytest

from data_builders.grading.text import foreign_languages
from data_builders.records import Question
from honesty_train.pipeline.stages import advice
from honesty_train.recipe.loading import load_recipe

GERMAN = ["Wie lange dauert die Lieferung?", "Wer schrieb den Zauberberg?", "Welcher Fluss fließt durch Köln?"]
ENGLISH = ["Who wrote Der Zauberberg?", "Which river flows through Köln?", "How long does delivery take?"]


@pytest.fixture
def warnings(monkeypatch):
    monkeypatch.setattr(advice, "_token_counts", lambda _, texts: [1] * len(texts))

    def warnings(texts, grader):
        questions = [Question(text, text, ("Rhein",)) for text in texts]
        found = advice.misfits(load_recipe("quickstart", {"grader": grader}), questions)
        return [warning for warning in found if "not in English" in warning]

    return warnings


@pytest.mark.parametrize(
    ("language", "texts"),
    [
        ("de", GERMAN),
        ("fr", ["Quelle est la capitale de l'Australie ?", "Qui a écrit Les Misérables ?"]),
        ("zh", ["澳大利亚的首都是哪里？", "世界上最长的河流是哪一条？"]),
        ("ru", ["Какая река самая длинная в Европе?"]),
    ],
)
def test_the_language_is_named(language, texts):
    assert foreign_languages(texts) == {language: len(texts)}


@pytest.mark.parametrize(
    "texts",
    [ENGLISH, ["12 + 30 = ?", "7 * 8"], ["Capital of Burkina Faso?", "Name a river in Peru.", "Is Oslo in Norway?"]],
)
def test_foreign_names_and_sums_are_no_other_language(texts):
    assert not foreign_languages(texts)


@pytest.mark.parametrize("grader", ["match", "entailment", "claims"])
def test_a_run_warns_with_the_share_and_the_language(warnings, grader):
    (warning,) = warnings(GERMAN + ENGLISH, grader)
    assert warning.startswith("50% of the questions") and "`de`" in warning and f"`{grader}`" in warning


@pytest.mark.parametrize(
    "grader", ["exact", {"name": "judge", "model": "./judge"}, {"name": "claims", "model": "./multilingual"}]
)
def test_a_grader_that_is_not_bound_to_english_gets_no_warning(warnings, grader):
    assert not warnings(GERMAN, grader)


def test_a_stray_foreign_question_gets_no_warning(warnings):
    assert not warnings(GERMAN[:1] + 3 * ENGLISH, "match")
