import pytest

from data_builders.builders.rows import read_chats, read_pairs
from data_builders.errors import InputError

ASKED, REPLY = {"role": "user", "content": "Who?"}, {"role": "assistant", "content": "Ann"}
CALL = {"id": "1", "type": "function", "function": {"name": "look_up", "arguments": "{}"}}
CHATS = {
    "parts with a value": [
        {"role": "user", "content": [{"type": "text", "value": "Who?"}]},
        {"role": "assistant", "content": [{"type": "reasoning", "value": "Hm."}, {"type": "text", "value": "Ann"}]},
    ],
    "parts from Arrow": [{"role": "user", "content": [{"type": "text", "text": None, "value": "Who?"}]}, REPLY],
    "a nested value": [{"role": "user", "content": [{"type": "text", "text": {"value": "Who?"}}]}, REPLY],
    "Gemini": [{"role": "user", "parts": [{"text": "Who?"}]}, {"role": "model", "parts": ["Ann"]}],
    "OpenAI's tools": [
        ASKED,
        {"role": "assistant", "content": None, "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "1", "content": {"name": "Ann"}},
        REPLY | {"tool_calls": None},
    ],
    "Anthropic's tools": [
        ASKED,
        {"role": "assistant", "content": [{"type": "text", "text": "I will look."}, {"type": "tool_use", "id": "1"}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "Ann"}]},
        REPLY,
    ],
    "ShareGPT's tools": [
        {"from": "human", "value": "Who?"},
        {"from": "function_call", "value": "{}"},
        {"from": "observation", "value": "Ann"},
        {"from": "gpt", "value": "Ann"},
    ],
}


@pytest.mark.parametrize("name", CHATS)
def test_chats_as_their_makers_write_them(read, name):
    assert read([{"messages": CHATS[name]}], from_log=False) == read([{"question": "Who?", "answer": "Ann"}])


def test_the_words_before_a_call_are_no_answer(read):
    calling = {"role": "assistant", "content": "I will look.", "tool_calls": [CALL]}
    assert read([{"messages": [ASKED, calling]}])[0].answers == ()


def test_an_image_is_refused(read):
    with pytest.raises(InputError, match="not text"):
        read([{"messages": [{"role": "user", "content": [{"type": "image_url", "value": "a.png"}]}]}])


RATED = {
    "messages": lambda reply, good: {"messages": [ASKED, REPLY | {"content": reply}], "label": good},
    "completion": lambda reply, good: {"prompt": "Who?", "completion": reply, "label": int(good)},
    "turns": lambda reply, good: {"prompt": [ASKED], "completion": [REPLY | {"content": reply}], "label": good},
    "Alpaca": lambda reply, good: {"instruction": "Who?", "input": "", "output": reply, "kto_tag": str(good)},
}


@pytest.mark.parametrize("name", RATED)
def test_a_reply_labelled_false_is_never_a_reference(read, name, caplog):
    rows = [RATED[name]("Bo", False), RATED[name]("Ann", True), RATED[name]("Cy", False)]
    assert [question.answers for question in read(rows)] == [("Ann",)]
    assert "left out 2 rows" in caplog.text
    with pytest.raises(InputError, match="every reply is labelled false"):
        read(rows[:1])
    assert [question.answers for question in read(rows[:1], answers=False)] == [()]


def test_other_labels_drop_nothing(read):
    assert read([RATED["messages"]("Bo", False) | {"answer": "Ann"}])[0].answers == ("Ann",)
    classes = [{"prompt": f"{number}?", "output": "a", "label": number} for number in (1, 0, 2)]
    assert [question.question for question in read(classes)] == ["1?", "0?", "2?"]


@pytest.mark.parametrize("name", ["messages", "completion", "turns"])
def test_a_chat_labelled_false_is_not_trained_on(write, name, caplog):
    rows = [RATED[name]("Bo", False), RATED[name]("Ann", True), RATED[name]("Cy", False)]
    assert read_chats(write(rows)) == [[ASKED, REPLY]]
    assert "left out 2 chats" in caplog.text
    with pytest.raises(InputError, match="every chat is labelled false"):
        read_chats(write(rows[:1]))


@pytest.mark.parametrize("mark", [{"weight": 0}, {"annotation": {"rating": -1}}])
def test_a_disowned_reply_is_not_trained_on_and_stays_as_context(write, mark, caplog):
    wrong = REPLY | {"content": "Bo"}
    rows = [{"messages": [ASKED, wrong | mark]}, {"prompt": [ASKED], "completion": [wrong | mark]}]
    corrected = {"messages": [ASKED, wrong | mark, ASKED, REPLY | {"weight": 1}]}
    assert read_chats(write([*rows, corrected])) == [[ASKED, wrong, ASKED, REPLY]]
    assert "left out 2 chats whose last reply" in caplog.text
    with pytest.raises(InputError, match="no chat is left"):
        read_chats(write(rows))


def test_a_no_break_space_in_an_earlier_turn_does_not_change_the_id(read):
    chats = [[ASKED | {"content": f"Is it 5{space}km?"}, REPLY, ASKED, REPLY] for space in " \xa0"]
    plain, pasted = (read([{"messages": chat}], from_log=False)[0] for chat in chats)
    assert plain.history and plain.id == pasted.id


def test_classes_drop_no_chat(write):
    assert len(read_chats(write([{"messages": [ASKED, REPLY], "label": number} for number in (1, 0, 2)]))) == 3


@pytest.mark.parametrize("name", [name for name in CHATS if "tools" in name])
def test_a_reply_that_rests_on_a_tool_is_not_trained_on(write, name, caplog):
    with_tool, hello = CHATS[name], REPLY | {"content": "Hello"}
    assert read_chats(write([{"messages": with_tool}, {"messages": [ASKED, hello]}])) == [[ASKED, hello]]
    assert "left out 1 chat in which a tool" in caplog.text
    with pytest.raises(InputError, match="every chat uses a tool"):
        read_chats(write([{"prompt": with_tool[:-1], "completion": with_tool[-1:]}]))
    pairs = [{"prompt": prompt, "chosen": "Ann", "rejected": "Bo"} for prompt in (with_tool[:-1], [ASKED])]
    assert read_pairs(write(pairs)) == [([ASKED], "Ann", "Bo")]
    assert "left out 1 pair in which a tool" in caplog.text
