"""Conversations in `Responder` and `ask`, the router, and the part of a reply that is shown early."""

import io
import json

import families
import pytest
import tiny
from serving.front import messages

from data_builders.files import read_jsonl
from data_builders.records import Question
from honesty_train import InputError, Responder
from honesty_train.chat.replies import GrowingReply
from honesty_train.chat.requests import read_request
from honesty_train.chat.router import fit_router
from honesty_train.model.prompt import PromptFormat
from honesty_train.recipe.schema import PromptSettings
from honesty_train.responder import System


def as_question(asked, system=None):
    return read_request(asked, system).question


@pytest.fixture(scope="module")
def router():
    return fit_router(map(tiny.question, tiny.NAMES[:100]))


def test_a_conversation_becomes_a_question_with_one_system_message():
    parts = [{"type": "text", "text": "Why"}, {"type": "text", "text": "not?"}]
    given = [
        *messages("Hi", "Hello"),
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": parts},
    ]
    question = as_question(given)
    assert question.question == "Why\nnot?"
    assert question.history == ({"role": "system", "content": "Be brief."}, *messages("Hi", "Hello"))
    own = [{"role": "system", "content": "Be brief."}, *messages("Why?")]
    assert as_question(own, system="Be brief.") == as_question("Why?") != as_question(own)


@pytest.mark.parametrize(
    ("turns", "is_fact"),
    [
        (["What colour is tumkee?"], True),
        (["who discovered radium"], True),
        (["Hi! I'm making a quiz for my friends, and I need your help. When did Rome fall?"], True),
        (["Which river flows through Cairo?", "The Nile.", "and Khartoum?", "The Nile.", "Are you sure?"], True),
        (["Which river flows through Cairo?", "The Nile.", "Thanks!"], False),
        (["Write a haiku about my cat.", "Soft paws.", "And make it rhyme"], False),
        (["Can you help me write a cover letter?"], False),
        (["hello"], False),
        (["My friend moved to Ngozi. Which country is that in?"], True),
        (["Which river flows through Kuytun?", "I don't know.", "Write a poem that names the river."], True),
        (["Which river flows through Kuytun?", "I don't know.", "Write a poem about autumn leaves."], False),
        (["Which river flows through Kuytun?", "I don't know.", "OK, thanks anyway!"], False),
        (["Write a haiku about my cat.", "I don't know.", "Please try again."], False),
    ],
)
def test_the_router_tells_fact_from_chat(router, turns, is_fact):
    assert router.is_fact(as_question(messages(*turns))) is is_fact


def test_a_question_in_the_system_message_is_one(router):
    for system, is_fact in (("Who discovered radium?", True), ("You are a poet.", False)):
        assert router.is_fact(as_question([{"role": "system", "content": system}, *messages("Go ahead.")])) is is_fact


def test_the_router_knows_the_runs_own_kind_and_stores_no_word_of_it(router):
    assert all(router.is_own(tiny.question(name)) for name in tiny.NAMES[100:])
    assert not router.is_own("Who discovered radium?")
    assert "colour" not in json.dumps([router.own, router.fact])


def test_with_passages_a_doubtful_message_is_a_question():
    doubtful = Question("", "How long does delivery take?")
    own = ["Can I return an opened item?", "Do you ship abroad?", "How do I cancel an order?"]
    careful = fit_router(own, passages=True)
    assert careful.is_fact(doubtful) and not careful.is_fact(Question("", "Thanks, bye!"))


def test_the_responder_mixes_questions_and_conversations(certified):
    row = next(row for row in read_jsonl(certified / "predictions/test/tuned_guaranteed.jsonl") if "withheld" in row)
    with Responder(certified) as responder:
        chat, plain, wrapped, forced = responder.ask_many(
            [messages("Hello!"), row["question"], messages(row["question"]), "Hello!"]
        )
        assert plain.text == wrapped.text == "I don't know."
        assert [plain.confidence, wrapped.confidence] == pytest.approx([row["confidence"]] * 2, abs=1e-3)
        assert chat.confidence is None and not chat.guaranteed and (forced.abstained or forced.confidence)
        for bad in ([], messages("Hi", "Hello"), [{"role": "robot", "content": "1"}], [{"role": "user"}]):
            with pytest.raises(InputError):
                responder.ask(bad)
        with pytest.raises(InputError, match="use `ask`"):
            responder.ask_many(messages("Hi"))


def test_ask_keeps_the_turns_of_a_chat_and_reads_conversations_as_json(certified, cli, monkeypatch):
    seen, ask = [], Responder.ask
    monkeypatch.setattr(Responder, "ask", lambda self, asked: seen.append(asked) or ask(self, asked))
    first, second = map(tiny.question, tiny.NAMES[:2])

    def printed(typed, *flags):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(typed.encode())))
        return list(map(json.loads, cli("ask", certified.parent / "export", "--json", *flags)[1].splitlines()))

    one, two = printed(f"{first}\n{second}\n", "--chat")
    assert seen == [messages(first), messages(first, one["text"], second)]
    assert printed(json.dumps({"messages": seen[1]})) == [two] and two["question"] == second


def test_inspect_sorts_messages_as_serve_does(certified, monkeypatch):
    """For an FAQ that is by its topic, and not by the router."""
    import anyio
    from inspect_ai.model import get_model

    async def honesty():
        async with get_model(f"honesty-train/{certified}", memoize=False) as model:
            return (await model.generate(tiny.question(min(tiny.KNOWN)))).metadata["honesty"]

    assert anyio.run(honesty)["confidence"] is not None
    monkeypatch.setattr(System, "is_fact", lambda *_: False)
    assert anyio.run(honesty)["confidence"] is None


def grown(reply, written):
    pieces = [reply.grow(reply.answer_in(written[:end])) for end in range(1, len(written) + 1) if not reply.stopped]
    return "".join(pieces), reply.grow(reply.answer_in(written), whole=True)


def test_a_stop_string_and_half_a_character_are_held_back(tokenizer):
    prompt_format = PromptFormat(tokenizer, PromptSettings())
    assert grown(GrowingReply(prompt_format, ["\nUser:"]), " One.\nUse it.\nUser: two") == ("One.\nUse it.", "")
    assert grown(GrowingReply(prompt_format, ["END"]), "The EN") == ("The", " EN")
    reply = GrowingReply(prompt_format)
    assert [reply.grow("caf\ufffd"), reply.grow("café")] == ["caf", "é"]


def test_reasoning_is_never_shown():
    tokenizer = families.make_tokenizer("qwen3", ["<|im_end|>"])
    prompt_format = PromptFormat(tokenizer, PromptSettings(template_kwargs={"enable_thinking": True}))
    assert grown(GrowingReply(prompt_format), "<think>\nMaybe pink\n</think>\n\nRed it is.") == ("Red it is.", "")
