"""An FAQ's rows while its file is edited, and the requests that no row may answer."""

from types import SimpleNamespace

import pytest

from data_builders.faq import read_faq
from data_builders.questions.settings import Source
from data_builders.records import Passage
from data_builders.retrieval import Library, heading_and_body
from honesty_train.answering.finder import RULED_OUT, Finder, is_about_another_code
from honesty_train.answering.helpers import Helpers
from honesty_train.answering.live_rows import LiveRows
from honesty_train.judges.embeddings import EmbeddingModel
from honesty_train.judges.reader import Reader
from honesty_train.recipe.loading import load_recipe

SHEET = "question,answer\nWhen?,At nine.\nHow much?,It costs 12 pounds.\nWhere?,In Ely.\n"
ANSWERS = ["At nine.", "It costs 12 pounds.", "In Ely."]


@pytest.fixture
def after(tmp_path, word_finder):
    """Saves the sheet again, and gives the finder that a request would then get."""
    path = tmp_path / "faq.csv"
    path.write_text(SHEET)
    source = Source(path=str(path))
    recipe = load_recipe("faq_lookup", {"model.model_name_or_path": "unused", "data.train": str(path)})

    def start():
        return LiveRows(Helpers(recipe, None, read_faq(source), None), source)

    started = []

    def after(text):
        started[:] = started or [start()]
        path.write_text(text)
        return started[0].current()

    return after


EDITS = {
    "cut in an answer": (SHEET[: SHEET.index("2 pounds")], ANSWERS, "cut short"),
    "cut in a question": (SHEET[: SHEET.index("much")], ANSWERS, "cut short"),
    "cut in the last answer": (SHEET[:-3], ANSWERS, "cut short"),
    "edited, and then cut": (SHEET.replace("nine", "ten")[:-22], ["At ten.", *ANSWERS[1:]], "cut short"),
    "the last row removed": (SHEET.replace("Where?,In Ely.\n", ""), ANSWERS[:2], ""),
    "saved with no last line break": (SHEET.replace("Ely", "Ayr").strip(), [*ANSWERS[:2], "In Ayr."], ""),
    "a second answer": (SHEET + "how much,It costs 15.\n", ["At nine.", "In Ely.", "It costs 15."], "2 answers"),
    "a row with no answer yet": (SHEET.replace("nine", "ten") + "Why?,\n", ["At ten.", *ANSWERS[1:]], "row 5: left"),
}


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_applies_as_far_as_it_is_whole(after, name, caplog):
    text, answers, warning = EDITS[name]
    assert [heading_and_body(row)[1] for row in after(text).library.passages] == answers
    assert warning in caplog.text if warning else "WARNING" not in caplog.text


def test_a_save_embeds_only_what_changed(after, monkeypatch):
    embed, embedded = EmbeddingModel.embed, []
    monkeypatch.setattr(EmbeddingModel, "embed", lambda self, texts: embedded.extend(texts) or embed(self, texts))
    after(SHEET).on_topic(["Hi"])
    embedded.clear()
    after(SHEET + "\n").on_topic(["Hello"])
    finder = after(SHEET.replace("nine", "half past ten"))
    finder.on_topic(["Hello"])
    assert embedded == ["Hello", "Hello", "When?\nAt half past ten."]
    assert finder.library.search("half past ten")[0].id == "When?"


def finder_of(*headings, entailer=None):
    embeddings, rows = EmbeddingModel(), [Passage(heading, f"{heading}\nClean the filter.") for heading in headings]
    return Finder(Library(rows, 3, embeddings.embed), embeddings, Reader(), entailer=entailer)


@pytest.mark.parametrize(
    ("asked", "heading", "is_another"),
    [
        ("What is error E15?", "What is error E21?", True),
        ("What is error 503?", "What is error 429?", True),
        ("Does the X300 show E21?", "Does the X200 show E21?", True),
        ("it says e-021", "What is error E21?", False),
        ("My X200 shows E21", "What is error E21?", False),
        ("My X200 leaks", "Why does it leak?", False),
        ("Can my 7 year old swim?", "Can under-16s swim?", False),
    ],
)
def test_which_rows_are_about_another_code(asked, heading, is_another):
    assert is_about_another_code(asked, Passage("", f"{heading}\nYes.")) == is_another


def test_a_row_on_one_code_never_answers_another(word_finder):
    finder = finder_of("What does the error E21 mean?", "E40")
    assert finder.best_match("What does the error E15 mean?").support == RULED_OUT
    assert finder.best_match("What does the error E40 mean?").row.id == "E40"


def test_a_question_that_contradicts_its_row_has_less_support(word_finder):
    def support(*chances):
        entailer = SimpleNamespace(entailment=lambda pairs: [chances])
        return finder_of("Why does it shake?", entailer=entailer).best_match("Why does it shake?").support

    assert support(0.0, 1.0) < support(0.01, 0.01) < support(1.0, 0.0)


def test_a_question_about_the_firm_is_never_left_to_the_model(word_finder):
    firm = ["What is your phone number?", "Who is the managing director?", "Are you hiring?", "give me your email"]
    others = ["Who is the CEO of Apple?", "Do you know who wrote Emma?", "How are you?", "Can you write a poem?"]
    assert finder_of("Zorp blick?", "Quux fnord?").on_topic(firm + others) == [True] * 4 + [False] * 4
