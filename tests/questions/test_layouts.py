import pytest

from data_builders.errors import InputError
from data_builders.questions import question_from_row, questions_from_rows
from data_builders.records import Question
from data_builders.tables.cells import as_bool

Q = {"question": "Who?"}
SQUAD = {**Q, "id": "1", "title": "Mills", "context": "Ann built it."}
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Who?"}]
ROWS = {
    "TriviaQA": ({**Q, "answer": {"aliases": ["A.", "Ann"], "value": "Ann", "type": "x"}}, {"answers": ("Ann", "A.")}),
    "NQ-open": ({**Q, "answer": ["Ann", "*"]}, {"answers": ("Ann", "*")}),
    "PopQA": (
        {**Q, "subj": "Mill", "prop": "builder", "obj": "Ann", "possible_answers": '["A.", "Ann"]'},
        {"answers": ("Ann", "A."), "topic": "builder"},
    ),
    "MMLU": (
        {**Q, "subject": "sums", "choices": ["1", "2", "3", "None"], "answer": 2},
        {"answers": ("3",), "choices": ("1", "2", "3", "None"), "topic": "sums"},
    ),
    "ARC": (
        {**Q, "choices": {"text": ["Ann", "Bo"], "label": ["1", "2"]}, "answerKey": "1"},
        {"answers": ("Ann",), "choices": ("Ann", "Bo")},
    ),
    "option columns": (
        {**Q, "Option A": "Ann", "Option B": "Bo; Cy", "Option C": "", "Correct": "(b)"},
        {"answers": ("Bo; Cy",), "choices": ("Ann", "Bo; Cy")},
    ),
    "SQuAD 2": (
        {**SQUAD, "answers": {"text": ["Ann", "Ann"], "answer_start": [0, 0]}},
        {"answers": ("Ann",), "passage": "Ann built it.", "group": "Mills"},
    ),
    "SQuAD 2, impossible": (
        {**SQUAD, "answers": {"text": [], "answer_start": []}},
        {"answers": (), "answerable": False, "passage": "Ann built it.", "group": "Mills"},
    ),
    "GSM8K": ({**Q, "answer": "600 * 2 = 1200\n#### 1,200"}, {"answers": ("1,200",)}),
    "a heading": ({**Q, "answer": "Ann\n#### Notes"}, {"answers": ("Ann\n#### Notes",)}),
    "a rated chat": (
        {"messages": [*CHAT, {"role": "assistant", "content": "Ann"}], "label": True},
        {"answers": ("Ann",), "history": (CHAT[0],)},
    ),
    "ShareGPT": ({"conversations": [{"from": "human", "value": "Who?"}], "answer": "Ann"}, {"answers": ("Ann",)}),
    "no answers": ({**Q, "id": 7}, {"answers": ()}),
    "Python list": ({**Q, "answer": "['Ann', \"O'Neil\"]"}, {"answers": ("Ann", "O'Neil")}),
    "NumPy list": ({**Q, "answer": "['Ann' 'Bo']"}, {"answers": ("Ann", "Bo")}),
    "an interval": ({**Q, "answer": "[0, 1]"}, {"answers": ("[0, 1]",)}),
    "one answer": ({**Q, "answer": "Ann; Bo"}, {"answers": ("Ann; Bo",)}),
    "several answers": ({**Q, "answers": "Ann; Bo, Jr."}, {"answers": ("Ann", "Bo, Jr.")}),
    "numbered answers": ({**Q, "answer 1": "Ann", "answer 2": "", "answer 3": "Bo"}, {"answers": ("Ann", "Bo")}),
}


@pytest.mark.parametrize("name", ROWS)
def test_layouts_need_no_key_and_printed_questions_read_back(read, name):
    row, fields = ROWS[name]
    [question] = read([row])
    assert question.to_json() == {"id": question.id, **Q, **fields}
    if name != "no answers":
        assert read([question.to_json()]) == [question]


def test_rows_in_memory_are_read_as_a_files_are(read):
    rows = [{"Question": "Who?", "answers": "Ann|Bo"}, {"Question": "Why?", "answerable": False}]
    assert questions_from_rows(iter(rows)) == read(rows)
    assert questions_from_rows([Q])[0].answers == ()
    with pytest.raises(InputError, match="holds no questions"):
        questions_from_rows([])
    with pytest.raises(InputError, match="row 2: expected a dict"):
        questions_from_rows([Q, "Who?"])


def test_keys_name_nested_columns(read):
    row = {"item": {"Text": "Who?"}, "gold": [{"name": "Ann"}, {"name": "Bo"}], "context": "x", "skip": "no"}
    [question] = read([row], question="item.text", answers="gold.name", passage=False, unanswerable="skip")
    assert (question.question, question.answers, question.passage) == ("Who?", ("Ann", "Bo"), None)


@pytest.mark.parametrize("key", ["question", "answers", "group", "answerable"])
def test_a_key_that_names_no_column_is_refused(read, key):
    with pytest.raises(InputError, match=f"`{key}` names `artcle`.*Did you mean `article`"):
        read([{**Q, "answer": "Ann", "article": "x"}], **{key: "artcle"})


def test_separator(read):
    assert read([{**Q, "answer": "Ann / Bo"}], separator="/")[0].answers == ("Ann", "Bo")
    assert read([{**Q, "answers": "Ann; Bo"}], separator=False)[0].answers == ("Ann; Bo",)


def test_ignoring_answers_keeps_the_unanswerable_mark(read):
    questions = read([{"prompt": "A?", "label": ["b"]}, {"prompt": "C?", "label": "NEC"}], answers=False)
    assert [(q.answers, q.answerable) for q in questions] == [((), True), ((), False)]


@pytest.mark.parametrize(
    ("choices", "answer", "answer_is", "expected"),
    [(["Ann", "Bo"], 1, "from_1", "Ann"), (["B", "A"], "A", "text", "A"), (["B", "A"], "A", "letter", "B")],
)
def test_an_ambiguous_option_is_never_guessed(read, choices, answer, answer_is, expected):
    rows = [{**Q, "options": choices, "answer": answer}]
    with pytest.raises(InputError, match=f"answer_is: {answer_is}"):
        read(rows)
    assert read(rows, answer_is=answer_is)[0].answers == (expected,)


def test_withheld_answers_are_refused(read):
    with pytest.raises(InputError, match="withheld"):
        read([{**Q, "answer": {"value": "<unk>", "aliases": []}}])
    with pytest.raises(InputError, match="none of the 2 options"):
        read([{**Q, "subject": "x", "choices": ["a", "b"], "answer": -1}])


def test_ids_follow_what_the_model_is_shown(read):
    rows = [{"q": "Who's there?"}, {"q": " WHO’S  there"}, {"q": "Who's there?", "passage": "Ann is."}]
    first, same, other = (question.id for question in read(rows))
    assert first == same != other


def test_rows_to_grade():
    assert question_from_row({**Q, "answers": ["Ann"], "response": "Bo"}, "here").answers == ("Ann",)
    assert not question_from_row({**Q, "answers": [], "answerable": "No"}, "here").answerable
    with pytest.raises(InputError, match="here"):
        question_from_row(Q, "here")
    assert [as_bool(value, "") for value in (True, "FALSE", 1.0, " 0")] == [True, False, True, False]
    with pytest.raises(InputError, match=r"here.*'maybe'"):
        as_bool("maybe", "here")


@pytest.mark.parametrize(
    ("given", "read"), [(3, 3), ("0", 0), (2.0, 2), ("hard", None), (0.5, None), (True, None), ([1], None), ("", None)]
)
def test_difficulty_is_kept_where_it_is_a_whole_number_and_is_no_part_of_the_id(given, read):
    row = {"question": "What is the capital of Peru?", "answer": "Lima"}
    plain, rated = questions_from_rows([row, row | {"Difficulty": given}])
    assert (rated.difficulty, rated.id) == (read, plain.id)
    assert rated.to_json().get("difficulty") == read
    assert Question.from_json(rated.to_json()) == rated
