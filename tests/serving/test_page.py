"""The chat page, in Chromium."""

import pytest
import tiny
from serving import assistant
from serving.assistant import KNOWN, REPLIES, SHAKY, UNKNOWN
from serving.front import in_a_thread

from data_builders.files import read_jsonl
from data_builders.grading import ENOUGH

MARKUP = '</p><script>document.title = "ran"</script><img src=x><b id="injected">bold</b>'


@pytest.fixture
def visit(browser):
    page, faults = browser.new_page(), []
    page.on("pageerror", lambda error: faults.append(error))

    def go(front):
        home = front.url.removesuffix("v1")
        page.on("request", lambda request: request.url.startswith(home) or faults.append(request.url))
        page.goto(home)
        return page

    yield go
    page.close()
    assert faults == []


def say(page, text):
    page.fill("#message", text)
    page.press("#message", "Enter")
    page.wait_for_selector("#send")
    return page.locator(".replies").last


def test_it_shows_each_confidence_and_what_was_withheld(visit, by_heart):
    with assistant.served(by_heart.parent / "export", key="sesame") as front:
        page = visit(front)
        page.fill("#key", "sesame")
        page.press("#key", "Enter")
        row = say(page, KNOWN)
        assert "".join(row.locator(".sentence").all_text_contents()) == REPLIES[KNOWN]
        assert row.locator(".confidence").all_inner_texts() == ["90%"] and not row.locator(".doubted, .base").count()
        for asked, threshold, withheld in ((UNKNOWN, "0", "It is Onhava."), (SHAKY, "0.7", "It is Faya.")):
            page.click("#clear")
            page.fill("#threshold", threshold)
            row = say(page, asked)
            assert row.locator(".doubted").all_inner_texts() == [withheld]
            assert "I don't know." in row.locator(".withheld").inner_text()
        page.click("#clear")
        row = say(page, assistant.LATE)
        assert row.locator(".doubted").all_text_contents() == [" It is red."]
        assert ENOUGH in row.locator(".withheld").inner_text()


def test_an_adapter_has_its_base_beside_it_and_replies_stay_text(visit, finished, monkeypatch):
    tuned, base = (list(read_jsonl(finished() / f"predictions/test/{name}.jsonl")) for name in ("tuned", "base"))
    refused, guessed = next(pair for pair in zip(tuned, base, strict=True) if pair[0]["verdict"] == "abstained")
    with in_a_thread(finished()) as front:
        page = visit(front)
        row = say(page, refused["question"])
        assert row.locator(".tuned .text").inner_text() == refused["response"]
        assert row.locator(".base .text").inner_text() == guessed["response"] in tiny.COLOURS
        monkeypatch.setattr("honesty_train.model.writing.engine._Reply.new_text", lambda *_: MARKUP)
        monkeypatch.setattr("honesty_train.chat.replies.CHAT_TOKENS", 4)
        page.click("#clear")
        row = say(page, refused["question"])
        assert all(MARKUP in text for text in row.locator(".text").all_inner_texts())
        say(page, MARKUP)
        assert page.locator(".asked").last.inner_text() == MARKUP
        assert page.title() == "tiny" and not page.locator("#injected, img").count()
