import json
import logging

import pytest
import tiny

import honesty_train
from data_builders.errors import InputError
from data_builders.questions import DataSettings, load_splits
from data_builders.questions.facts import asks_for_a_fact
from data_builders.questions.reading import read_ordinary_requests
from honesty_train.cli import main

TRUSTED = {"from_log": "questions_and_answers"}
CHAT = [
    ("system", "Be brief."),
    ("user", "Hi!"),
    ("assistant", "Hello."),
    ("user", "Who wrote Emma?"),
    ("assistant", "Austen"),
    ("user", "Write a haiku on it."),
    ("assistant", "A match is unmade."),
    ("user", "When was it published?"),
    ("assistant", "1815"),
]
CALL = {"role": "assistant", "content": "I will look.", "tool_calls": [{"id": "1"}]}


def messages(chat=CHAT):
    return [{"role": role, "content": text} for role, text in chat]


def completion(message, finish_reason="stop"):
    return {"choices": [{"message": message, "finish_reason": finish_reason}]}


def requests(row):
    """A row for each request, which repeats all the turns before it."""
    return [row(messages()[:end], messages()[end]) for end in (2, 4, 6, 8)]


def openai(sent, reply):
    return {"request": {"model": "m", "messages": sent}, "response": completion(reply)}


def table(header, row, order=list):
    return "\n".join([header, *order([row(number, *turn) for number, turn in enumerate(CHAT)])])


UNTIDY = {"system": "SYSTEM", "user": " End-User ", "assistant": "CustomerSupportAgent"}
SHAREGPT = {"system": "system", "user": "human", "assistant": "gpt"}
# Those that can be nothing but a log.
PLAIN_LOGS = {
    "requests": requests(openai),
    "requests, the newest first": requests(openai)[::-1],
    "requests, some lost": requests(openai)[-1:],
    "requests as text in bodies": requests(
        lambda sent, reply: {
            "request": {"body": json.dumps({"messages": sent})},
            "response": {"status": 200, "body": json.dumps(completion(reply))},
        }
    ),
    "Anthropic's requests": requests(
        lambda sent, reply: {
            "request": {"system": [{"type": "text", "text": "Be brief."}], "messages": sent[1:]},
            "response": {"content": [{"type": "thinking"}, {"type": "text", "text": reply["content"]}]},
        }
    ),
    "the Responses API": requests(
        lambda sent, reply: {
            "request": {"instructions": "Be brief.", "input": sent[1:]},
            "response": {"output": [{"type": "reasoning"}, reply]},
        }
    ),
    "requests with a tool, an error and other calls": [
        {"request": {"input": "What is this?"}, "response": {"data": []}},
        openai(messages()[:4], CALL),
        {"request": {"messages": messages()[:4]}, "response": {"error": {"message": "Busy"}}},
        openai([*messages()[:4], CALL, {"role": "tool", "content": "Austen, J."}], messages()[4]),
        *requests(openai)[2:],
    ],
    "a table": table("conversation_id,role,text,time", lambda n, role, text: f"7,{role},{text},{1700000000 + n}"),
    "a table with no time": table("session,sender,message", lambda n, role, text: f"7,{role},{text}"),
    "an untidy table, the newest first, with ties, over a month's end": table(
        "Export\n\nThread ID;Author Type;Body;Created At",
        lambda n, role, text: f"7;{UNTIDY[role]};{text};{['31/01/2025 23:59', '01/02/2025 00:00'][n > 3]}",
        reversed,
    ),
    "a table out of order": table(
        "chat_id,role,text,turn", lambda n, role, text: f"7,{role},{text},{n + 5}", lambda rows: sorted(rows)
    ),
}
LOGS = PLAIN_LOGS | {
    "messages": [{"messages": messages()}],
    "messages, saved after every turn": requests(lambda sent, reply: {"messages": [*sent, reply]}),
    "messages beside a response": requests(lambda sent, reply: {"messages": sent, "response": reply["content"]}),
    "ShareGPT": [{"conversations": [{"from": SHAREGPT[role], "value": text} for role, text in CHAT]}],
    "parts": [{"messages": [{"role": role, "content": [{"type": "text", "text": text}]} for role, text in CHAT]}],
}


def seen(questions):
    by_length = sorted(questions, key=lambda question: len(question.history))
    return [(list(question.history), question.question, question.answers) for question in by_length]


@pytest.mark.parametrize("name", LOGS)
def test_every_layout_gives_each_question_once_with_its_history(read, name):
    assert seen(read(LOGS[name], **TRUSTED)) == [
        (messages()[:3], "Who wrote Emma?", ("Austen",)),
        (messages()[:7], "When was it published?", ("1815",)),
    ]


@pytest.mark.parametrize("name", LOGS)
def test_a_logged_reply_is_no_answer_unless_the_user_says_so(read, name, caplog):
    questions = read(LOGS[name], **({} if name in PLAIN_LOGS else {"from_log": "questions"}))
    assert [question.answers for question in questions] == [(), ()]
    assert "no reference answers" in caplog.text


ONE_TURN = [("user", "Who wrote Emma?"), ("assistant", "Dickens")]


@pytest.mark.parametrize("chat", [ONE_TURN, CHAT])
def test_a_chats_reply_is_the_reference_only_once_the_user_says_so(read, chat, caplog):
    rows = [{"messages": messages(chat)}]
    with pytest.raises(InputError, match=r"line 1: .*`from_log: questions`.*`from_log: false`"):
        read(rows)
    assert seen(read(rows, from_log=False)) == [(messages(chat)[:-2], chat[-2][1], (chat[-1][1],))]
    assert [question.answers for question in read(rows, answers=False)] == [()]
    assert not caplog.text


REPLY_ROWS = {
    "checked chats": (lambda q, a: {"messages": messages([("user", q), ("assistant", a)])}, {"from_log": False}),
    "a trusted log": (lambda q, a: {"messages": messages([("user", q), ("assistant", a)])}, TRUSTED),
    "completions": (lambda q, a: {"prompt": q, "completion": a}, {}),
    "replies rated good": (lambda q, a: {"prompt": q, "output": a, "label": True}, {}),
}


@pytest.mark.parametrize("name", REPLY_ROWS)
def test_a_refusal_is_never_a_reference(read, name, caplog):
    caplog.set_level(logging.INFO)
    row, keys = REPLY_ROWS[name]
    refused = [row("Who wrote Emma?", "I don't know."), row("Who won?", "Sorry, I have no information on that.")]
    questions = read([*refused, row("Who wrote Emma?", "Austen")], **keys)
    assert [(question.question, question.answers) for question in questions] == [("Who wrote Emma?", ("Austen",))]
    assert "whose reply is a refusal" in caplog.text
    with pytest.raises(InputError, match="reply is a refusal"):
        read(refused, **keys)


def test_an_answer_that_only_reads_like_a_refusal_stays(read):
    assert read("question,answer\nWhich 2011 film stars Liam Neeson?,Unknown")[0].answers == ("Unknown",)


def test_a_table_with_a_question_column_is_no_log(read):
    assert read("question,answer,author,text\nWho?,Ann,user,Hi")[0].answers == ("Ann",)


def test_a_client_that_shortens_the_history_and_dates_the_system_message_repeats_nothing(read):
    rows = requests(
        lambda sent, reply: openai([{"role": "system", "content": f"At {len(sent)}"}, *sent[1:][-5:]], reply)
    )
    assert [question.question for question in read(rows)] == ["Who wrote Emma?", "When was it published?"]


def test_what_is_left_out_is_counted(read, caplog):
    caplog.set_level(logging.INFO)
    picture = [{"type": "text", "text": "Who is this?"}, {"type": "image_url", "image_url": {"url": "a.png"}}]
    rows = [
        *requests(openai),
        openai([{"role": "user", "content": picture}], {"content": "Ann"}),
        {"messages": messages([("user", "Who won?")]), "response": completion({"content": "It was"}, "length")},
        {"messages": messages([("user", "Who lost?"), ("assistant", "Me")]), "label": False},
    ]
    assert len(read(rows, **TRUSTED)) == 2
    assert (
        "took 2 questions from the log's 7 distinct user turns. "
        "Left out: 2 that ask for no fact, 2 with no usable reply, 1 with an attachment." in caplog.text
    )


def test_interleaved_chats_are_parted_and_their_turns_alternate(read):
    rows = """case,role,said
    1,bot,Welcome!
    1,visitor,Hello
    2,visitor,Who won?
    1,visitor,Do you ship to Peru?
    1,visitor,Do you ship to Peru?
    1,system,Ann joined
    2,tool,{}
    1,agent,Yes.
    2,agent,Bo
    1,agent,By air.
    1,visitor,What does it cost?
    1,agent,$9"""
    assert seen(read(rows, question="said", group="case", **TRUSTED)) == [
        ([], "Hello\nDo you ship to Peru?", ("Yes.\nBy air.",)),
        ([], "Who won?", ("Bo",)),
        (
            messages([("user", "Hello\nDo you ship to Peru?"), ("assistant", "Yes.\nBy air.")]),
            "What does it cost?",
            ("$9",),
        ),
    ]


def many_chats(write):
    def chat(n):
        return [*CHAT[:3], ("user", f"Who is A{n}?"), CHAT[4], ("user", f"Who is B{n}?"), CHAT[4]]

    return write([openai(messages(chat(n))[:end], messages(chat(n))[end]) for n in range(40) for end in (2, 4, 6)])


def test_a_conversation_stays_in_one_split(write):
    splits = load_splits(DataSettings(train=many_chats(write)), seed=0, certifies=True)
    parts = [splits.train, splits.validation, splits.calibration, splits.tests["test"]]
    numbers = [{question.question[8:] for question in part} for part in parts]
    assert all(numbers)
    assert sum(map(len, numbers)) == 40


FAULTS = {
    "role 'Ann'": "chat,role,text\n1,Ann,Who won?",
    "`group: NAME`": "case,role,text\n1,user,Who won?",
    "row 2: 'soon' is no time": "chat,role,text,time\n1,user,Who won?,soon",
    "`chat` is empty": "chat,role,text\n,user,Who won?",
    "1 that ask for no fact": "chat,role,text\n1,user,Hi!",
    "no message from a user": "chat,role,text\n1,bot,Hi!",
    "from_log: false": "question,answer\nWho?,Ann",
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_names_its_cause(read, message):
    with pytest.raises(InputError, match=message):
        read(FAULTS[message], from_log="questions")


TURNS = {
    True: [
        "who wrote emma",
        "Thanks! Do you ship to Peru?",
        "Tell me the capital of Chad.",
        "And in May?",
        "**Who wrote Emma?**",
        "东京在哪里？",
    ],
    False: [
        "Hi!",
        "How are you?",
        "What is 6 * 7?",
        "Can you write a poem?",
        "Should I quit?",
        "Translate: Who won?",
        "",
    ],
}


@pytest.mark.parametrize(("text", "expected"), [(text, label) for label, texts in TURNS.items() for text in texts])
def test_which_turns_ask_for_a_fact(text, expected):
    assert asks_for_a_fact(text) == expected


def test_the_command_prints_a_logs_questions(write, capsys):
    assert main(["questions", write(LOGS["messages"]), "--from_log=questions_and_answers"]) == 0
    assert [json.loads(line)["answers"] for line in capsys.readouterr().out.splitlines()] == [["Austen"], ["1815"]]


@pytest.mark.slow
def test_a_log_without_answers_trains_by_agreement(planted, write, tmp_path):
    """Every logged reply is wrong, and must do no harm."""
    rows = [openai(messages([("user", tiny.question(name))]), {"content": "Tartan"}) for name in tiny.NAMES[:400]]
    checked = [{"question": tiny.question(name), "answer": tiny.FACTS[name]} for name in tiny.NAMES[400:]]
    keys = {
        "output_dir": str(tmp_path / "run"),
        "model": {"model_name_or_path": str(planted), "dtype": "float32"},
        "data": {
            "train": {"path": write(rows), "from_log": "questions"},
            "validation": write(checked[:50], "validation.jsonl"),
            "test": write(checked[50:], "test.jsonl"),
        },
        "prompt": None,
        "label": "agreement",
        "rounds": {"sft": {"builder": "idk"}},
        "train": {"learning_rate": 5e-3, "num_train_epochs": 4},
    }
    systems = honesty_train.run("untrained", keys)["sets"]["test"]
    assert systems["tuned"]["wrong"] < systems["base"]["wrong"] / 2
    assert systems["tuned"]["correct"] > 0.8 * systems["base"]["correct"]


def test_the_printed_questions_can_be_edited_and_read_again(read):
    questions = read(LOGS["requests"])
    assert read([question.to_json() for question in questions], answers=False) == questions


ASKED = {"role": "user", "content": "Who wrote Emma?"}
THOUGHT = '<details type="reasoning" done="true">\n<summary>Thinking</summary>\n> Not Eliot.\n</details>\nAusten'


def said(text, **more):
    return {"role": "assistant", "content": text, **more}


def node(parent, role, text, kind="text", **more):
    message = {"author": {"role": role}, "content": {"content_type": kind, "parts": [text]}, **more}
    return {"parent": parent, "message": message}


EXPORTS = {
    "a thinking block": {"messages": [ASKED, said("<think>\nNot Eliot.\n</think>\n\nAusten")]},
    "a call as text": {
        "messages": [
            ASKED,
            said('I will look. <tool_call>{"name": "find"}</tool_call>'),
            {"role": "user", "content": "<tool_response>Austen, J.</tool_response>"},
            said("Austen"),
        ]
    },
    "a trace": {"traceId": "1", "input": json.dumps([ASKED]), "output": json.dumps(said("Austen"))},
    "a trace of a call": {"id": "1", "inputs": {"messages": [ASKED]}, "outputs": completion(said("Austen"))},
    "Open WebUI, regenerated": {
        "title": "Emma",
        "chat": {
            "history": {
                "currentId": "c",
                "messages": {"a": ASKED, "b": said("Eliot", parentId="a"), "c": said(THOUGHT, parentId="a")},
            }
        },
    },
    "ChatGPT, regenerated": {
        "title": "Emma",
        "current_node": "f",
        "mapping": {
            "a": {"parent": None, "message": None},
            "b": node("a", "user", "Who wrote Emma?"),
            "c": node("b", "assistant", "Eliot"),
            "d": node("b", "assistant", "Not Eliot.", "thoughts"),
            "e": node("d", "assistant", "search('Emma')", recipient="web"),
            "f": node("e", "assistant", "Austen\ue200cite\ue202turn0search1\ue201", weight=1.0),
        },
    },
}


@pytest.mark.parametrize("name", EXPORTS)
def test_an_export_gives_what_was_said_and_no_reference_unasked(read, name):
    for keys in (TRUSTED, {"from_log": False}):
        assert seen(read([EXPORTS[name]], **keys)) == [([], "Who wrote Emma?", ("Austen",))]
    assert seen(read([EXPORTS[name]], from_log="questions")) == [([], "Who wrote Emma?", ())]
    with pytest.raises(InputError, match="nothing says whether this chat's reply is right"):
        read([EXPORTS[name]])


def test_a_table_of_prompts_and_replies_is_a_log_once_the_user_says_so(read):
    rows = "prompt,response\nHi!,Hello.\nWho wrote Emma?,<think>Hm.</think>Austen"
    assert seen(read(rows, from_log="questions")) == [([], "Who wrote Emma?", ())]
    assert seen(read(rows, **TRUSTED)) == [([], "Who wrote Emma?", ("Austen",))]
    assert read(rows.replace("response", "completion"))[1].answers == ("Austen",)


@pytest.mark.parametrize("keys", [TRUSTED, {"from_log": False}])
@pytest.mark.parametrize(
    "reply",
    [said("Eliot", weight=0), said("Eliot", annotation={"rating": -1}), said("<tool_call>{}"), said("<think>El")],
)
def test_a_disowned_or_unfinished_reply_is_no_reference(read, reply, keys):
    rows = [{"messages": [{"role": "user", "content": "Who won?"}, reply]}, {"messages": [ASKED, said("Austen")]}]
    assert seen(read(rows, **keys)) == [([], "Who wrote Emma?", ("Austen",))]


@pytest.mark.parametrize("name", LOGS)
def test_what_asks_for_no_fact_is_an_ordinary_request(write, name):
    requests = read_ordinary_requests(write(LOGS[name]))
    assert seen(requests) == [(messages()[:1], "Hi!", ()), (messages()[:5], "Write a haiku on it.", ())]


def test_a_file_of_requests_is_taken_whole(write):
    for rows in ("prompt\nWho wrote Emma?\nHi!", [{"messages": [ASKED]}, {"messages": messages()[:2]}]):
        assert [request.question for request in read_ordinary_requests(write(rows))] == ["Who wrote Emma?", "Hi!"]


def test_a_long_conversation_gives_only_its_last_turns_as_history(read):
    chat = [CHAT[0], *(turn for n in range(50) for turn in [("user", f"Who is A{n}?"), ("assistant", "Ann")])]
    assert list(read([{"messages": messages(chat)}], **TRUSTED)[-1].history) == messages([chat[0], *chat[-22:-2]])


def test_customers_with_no_conversation_column_are_kept_apart(read):
    def rows(times):
        exchanges = (f"user,Who is A{n}?,{time}\nbot,Ann,{time}" for n, time in enumerate(times))
        return "\n".join(["role,text,time", *exchanges])

    assert [len(q.history) for q in read(rows(["9:00", "9:05", "11:00"]))] == [0, 2, 0]
    assert [len(q.history) for q in read(rows([45658.375, 45658.378, 45658.5]))] == [0, 2, 0]
    assert {len(question.history) for question in read(rows(range(30)))} == {0}


def test_a_trace_that_was_cut_short_gives_no_raw_json(read):
    whole = EXPORTS["a trace"]
    cut = [whole | {"input": whole["input"][:-3]}, whole | {"output": whole["output"][:-3]}]
    assert seen(read([*cut, whole], **TRUSTED)) == [([], "Who wrote Emma?", ("Austen",))]
