"""A served model that judges its own answers, and calls tools."""

import json

import httpx
import openai
import pydantic
import pytest
from serving import assistant
from serving.assistant import FORECAST, KNOWN, PARTY, REPLIES, SHAKY, UNKNOWN, WEATHER
from serving.front import in_a_thread, messages

from data_builders.grading import DOUBT, ENOUGH


@pytest.fixture(scope="module")
def front(by_heart):
    with assistant.served(by_heart.parent / "export") as started:
        yield started


def honesty(**fields):
    return {"extra_body": {"honesty": fields}}


def test_tools_and_streaming(front):
    assistant.check_tools_and_streaming(front)


def test_the_first_sentence_is_held_until_it_is_judged_and_the_rest_streams(front):
    chunks = [chunk.choices[0] for chunk in front.pieces(KNOWN, **honesty(show_doubted=True))]
    first, *rest = filter(None, (chunk.delta.content for chunk in chunks))
    assert first.startswith("It is Lima.") and len(first) < 14 and len(rest) > 8
    assert chunks[-1].honesty["confidence"] == 0.9 and "router" not in vars(front.system)


@pytest.mark.parametrize(
    "options",
    [{}, {"stream": True}, {"max_tokens": 9}, {"stop": "."}, {"logprobs": True, "top_logprobs": 9, "stream": True}],
)
def test_no_limit_or_option_gets_a_doubted_answer_out(front, options):
    response = httpx.post(f"{front.url}/chat/completions", json={"messages": messages(UNKNOWN), **options})
    assert '"abstained":true' in response.text.replace(" ", "") and "I d" in response.text
    assert not any(part in response.text for part in ("It is", "Onh", '"token"', "Mind you"))


def test_a_client_can_see_a_doubted_answer_or_be_stricter(front):
    shown = front.whole(UNKNOWN, **honesty(show_doubted=True))
    assert (shown.message.content, shown.honesty["abstained"]) == (REPLIES[UNKNOWN], True)
    assert shown.honesty["sentences"] == [
        {"text": "It is Onhava.", "confidence": 0.2, "doubted": True},
        {"text": f" {DOUBT}", "confidence": None, "doubted": False},
    ]
    assert front.whole(SHAKY).message.content == REPLIES[SHAKY]
    strict, passed = (front.whole(asked, **honesty(threshold=0.7)) for asked in (SHAKY, KNOWN))
    assert (strict.message.content, strict.honesty["confidence"]) == ("I don't know.", 0.6)
    assert passed.honesty["passed_threshold"] and not passed.honesty["guaranteed"]
    with pytest.raises(openai.BadRequestError, match="treshold"):
        front.whole(KNOWN, **honesty(treshold=0.7))


def test_doubt_with_no_full_stop_withholds_and_a_late_one_withholds_only_its_sentence(front):
    curt, late = front.whole(assistant.CURT), front.whole(assistant.LATE, **honesty(threshold=0.5))
    assert (curt.message.content, late.message.content) == ("I don't know.", f"It is Lima. {ENOUGH}")
    assert curt.honesty["abstained"] and not late.honesty["abstained"] and late.honesty["passed_threshold"]


def test_a_client_cannot_be_laxer_than_the_run(by_heart):
    with assistant.served(by_heart.parent / "export", threshold=0.7) as front:
        assert front.whole(SHAKY, **honesty(threshold=0.1)).message.content == "I don't know."


def test_a_character_that_the_limit_cuts_is_left_out(front):
    texts = {front.whole(PARTY, max_tokens=count).message.content for count in range(4, 14)}
    assert texts == {"Yes", "Yes 🎉", "Yes 🎉🎂"}


def test_openais_parser_gets_an_object_or_a_refusal(front):
    class Reply(pydantic.BaseModel):
        sure: bool

    def parsed(asked):
        return front.client.chat.completions.parse(model="any", messages=messages(asked), response_format=Reply)

    assert isinstance(parsed(KNOWN).choices[0].message.parsed, Reply)
    assert parsed(FORECAST).choices[0].message.refusal == "I don't know."
    with pytest.raises(openai.BadRequestError, match="JSON schema"):
        front.whole(KNOWN, response_format={"type": "json_schema", "json_schema": {"schema": {"type": "colour"}}})


def test_under_a_threshold_a_refusal_that_runs_on_is_withheld(by_heart, monkeypatch):
    monkeypatch.setattr("honesty_train.responder.judging.is_refusal", lambda text, _: text.startswith("It is"))
    with in_a_thread(by_heart, facts_only=True) as front:
        assert front.whole(KNOWN, **honesty(threshold=0.01)).message.content == "I don't know."
        assert front.whole(KNOWN, **honesty(threshold=0.01, show_doubted=True)).message.content == REPLIES[KNOWN]


def test_under_a_threshold_tools_are_called_and_are_no_way_round_it(by_heart):
    with in_a_thread(by_heart, facts_only=True) as front:
        strict = {"tools": [WEATHER], **honesty(threshold=1.0)}
        (call,) = front.whole(FORECAST, **strict).message.tool_calls
        assert json.loads(call.function.arguments) == {"city": "Oslo"}
        assert front.whole(KNOWN, **strict).message.content == "I don't know."
