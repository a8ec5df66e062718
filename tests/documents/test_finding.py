import sys

import pytest

from data_builders.documents import is_documents, read_documents
from data_builders.errors import InputError
from data_builders.questions import ReadSettings
from data_builders.questions.columns import NAMES
from data_builders.records import Passage
from data_builders.retrieval import read_passages
from data_builders.tables.recognising import QUESTION_COLUMNS

QUIZ = "question,answer\nWho?,Ann\n"
TEXT_FILES = {
    QUIZ: False,
    "My quiz\n\nQuestion\tAnswer\nWho?\tAnn\n": False,
    'question,answer\n"Who?,Ann\nWhen?,May\n': False,
    "Frage;Antwort\nWer?;Ann\nWann?;Mai\n": False,
    "Who wrote it?\tAnn did.\nWhen was that?\tIn May.\n": False,
    "question\nName the author.\n": False,
    "Who wrote it?\nWhen was that?\n": False,
    "passage\nAnn wrote it.\n": False,
    "We open at nine.": True,
    "Hours\n\nWe open at nine.\nWe close at five.\n": True,
    "On Mondays, we open at nine.\nOn Sundays, we rest.\n": True,
    "Dear all,\nwe open at nine, and close\nat five, unless, as in May, it\nrains.\n": True,
    "Q: Who wrote it?\nA: Ann did.\n\nQ: When?\nA: In May.\n": True,
}


@pytest.mark.parametrize("text", TEXT_FILES)
def test_a_text_file_is_a_table_or_a_document(write, text):
    assert is_documents(write("a.txt", text)) == TEXT_FILES[text]


FOLDERS = {
    "a data set and its card": ({"README.md": "Hi.", "LICENSE.txt": "Free.", "quiz.csv": "Frage,Antwort\na,b"}, False),
    "a data set and its paper": ({"paper.pdf": "x", "notes.md": "Hi.", "quiz.csv": QUIZ}, False),
    "a data set in splits": ({"paper.pdf": "x", "data/train.csv": "Frage,Antwort\na,b"}, False),
    "a table of passages": ({"notes.md": "Hi.", "wiki.jsonl": '{"text": "Hi."}'}, False),
    "hidden documents": ({".git/a.md": "Hi.", "~$a.docx": "x"}, False),
    "a lone README": ({"README.md": "Hi."}, True),
    "documents further down": ({"a/b/c.html": "Hi."}, True),
    "documents and a price list": ({"manual.pdf": "x", "prices.csv": "model,price\nCity,900"}, True),
}


@pytest.mark.parametrize("name", FOLDERS)
def test_a_folder_is_a_data_set_or_documents(write, tmp_path, name):
    files, expected = FOLDERS[name]
    for path, content in files.items():
        write(path, content)
    assert is_documents(str(tmp_path)) == expected


def test_other_sources_are_no_documents(write):
    assert not any(map(is_documents, ["geography", "owner/name", "missing.pdf", write("a.csv", QUIZ)]))


def test_every_name_of_a_question_column_marks_a_table():
    assert QUESTION_COLUMNS.issuperset(NAMES["question"])


def test_a_folder_is_cited_from_its_root_and_says_what_it_left_out(write, tmp_path, caplog):
    write("help/returns.md", "# Refunds\n\nThey take a week.")
    write("index.html", "<nav><a href='help'>Help</a></nav>")
    for name in ("logo.png", ".DS_Store", "~$draft.docx", ".git/notes.md"):
        write(name, "x")
    passages = read_passages(str(tmp_path), ReadSettings())
    assert passages == [Passage("help/returns.md, Refunds", "Refunds\nThey take a week.")]
    assert [record.getMessage().partition(": ")[2] for record in caplog.records] == [
        "left out what is no Markdown, text, HTML, PDF or Word document: logo.png.",
        "found only headings, navigation or scripts in index.html.",
    ]


def test_an_encoding_is_never_guessed(write):
    source = write("a.txt", "The café opens at nine.".encode("cp1252"))
    with pytest.raises(InputError, match=r"a\.txt, line 1: .* set `encoding`"):
        read_passages(source, ReadSettings())
    assert read_passages(source, ReadSettings(encoding="cp1252")) == [Passage("a.txt", "The café opens at nine.")]


def test_without_the_extra_one_message_says_what_to_install(write, monkeypatch):
    monkeypatch.setitem(sys.modules, "pypdfium2", None)
    with pytest.raises(InputError, match=r'pip install "\.\[documents\]"'):
        read_documents(write("a.md", "Hi."))
