"""Sending a reply up to the client's limits, without a sentence that the model doubts, and saying how it was judged."""

from bisect import bisect_right
from dataclasses import replace

from data_builders.grading import attempted_answer, is_refusal, standing_reply
from data_builders.grading.replies import before_doubt
from honesty_train.chat.replies import GrowingReply
from honesty_train.chat.sentences import HeldSentences, sentences_and_lines
from honesty_train.model.prompt.template import PLAIN_TEMPLATE
from honesty_train.model.writing import Writing
from honesty_train.responder.events import Answer, Finished, Sentence, Text
from honesty_train.responder.judging import Judgment
from honesty_train.responder.replying import Replying, Steps, more


def passed_on(replying: Replying, writing: Writing, judgment: Judgment | None) -> Steps[Finished]:
    """Sends the reply as it grows."""
    request, tools, wanted, prompt_format = replying.request, replying.outlet.tools, replying.wanted, replying.format
    if judgment and judgment.abstained and not judgment.withheld and replying.holds_the_rest:
        return sent_whole(replying, judgment.reply.text, judgment)
    stops = [*request.stop, *["\nQuestion:"] * (PLAIN_TEMPLATE in prompt_format.tokenizer.chat_template)]
    is_json, refusals = writing.order.schema is not None, replying.system.recipe.refusals
    shown = GrowingReply(prompt_format, () if is_json else stops, thinks=prompt_format.thinks and not is_json)
    held = HeldSentences(refusals[0]) if replying.holds_sentences and not is_json else None
    sent, ending = 0, ""  # tokens, and what stands in for a doubted sentence
    while True:
        cut = len(writing.tokens) > wanted or (len(writing.tokens) == wanted and writing.finish != "stop")
        whole, written = cut or bool(writing.finish), writing.first(wanted)
        words = tools.words(written, whole=whole) if request.tools else written
        said = shown.answer_in(words)
        if held:
            held.read(replying.in_words(writing).text, whole=bool(writing.finish))
            if held.cleared(said) != said:
                said, ending, whole = held.cleared(said), held.ending, bool(held.ending)
        if new := shown.grow(said, whole=whole):
            start = max(0, words.rfind(shown.text))
            sent = max(sent, bisect_right(writing.ends, start) if start else 0)
            last = bisect_right(writing.ends, start + len(shown.text) - 1) + 1
            replying.send(Text(new, writing.tokens[sent:last] if request.top_logprobs is not None else ()))
            sent = last
        if whole or shown.stopped:
            break
        yield from more(writing)
    cut, count = cut or writing.finish == "length", min(wanted, len(writing.tokens))
    calls = tools.calls(written, request.tools)[: request.most_calls] if request.tools and not ending else []
    if ending and not shown.stopped:
        ending, tokens, cut = _within(replying, ending, wanted - sent)
        replying.send(Text(shown.grow(shown.text + ending, whole=True)))
        count = sent + tokens
        if judgment and held and held.withdraws_all:
            judgment = Judgment(judgment.reply, abstained=True)
    elif words != written and not (calls or cut or shown.stopped):  # a broken call is shown as the text that it is
        replying.send(Text(shown.grow(shown.answer_in(written), whole=True)))
    abstained = bool(shown.text) and not (is_json or calls) and is_refusal(shown.text, refusals)
    answer, sentences = Answer(shown.text, abstained, None), _sentences(replying, shown.text)
    end = Finished(answer, cut and not shown.stopped, replying.prompt_tokens, count, calls, sentences)
    return with_judgment(replying, end, judgment) if judgment and (judgment.reply.text or not calls) else end


def sent_whole(replying: Replying, text: str, judgment: Judgment, *, cut: bool = False) -> Finished:
    """Sends a text that is ready."""
    if replying.holds_sentences:
        held = HeldSentences(replying.system.recipe.refusals[0])
        held.read(text, whole=True)
        text, cut = held.cleared(text) + held.ending, cut and not held.ending
        if held.withdraws_all:
            judgment = replace(judgment, abstained=True, passed=False)
    shown = text
    for stop in replying.request.stop:
        shown = shown.partition(stop)[0].rstrip()
    cut = cut and shown == text
    shown, tokens, is_too_long = _within(replying, shown, replying.wanted)
    replying.send(Text(shown))
    answer, sentences = Answer(shown, False, None), _sentences(replying, shown)
    end = Finished(answer, cut or is_too_long, replying.prompt_tokens, tokens, sentences=sentences)
    return with_judgment(replying, end, judgment)


def with_judgment(replying: Replying, end: Finished, judgment: Judgment) -> Finished:
    """The guarantee is about all that was graded, and no more: the first sentence, or else the whole answer."""
    request, system, reply, text = replying.request, replying.system, judgment.reply, end.answer.text
    as_graded = text.startswith(reply.text) if system.judges_itself else text == reply.text and not end.cut
    withdraws_all = replying.may_doubt and before_doubt(standing_reply(text))[1]
    abstained, passed = judgment.abstained or withdraws_all, judgment.passed and not withdraws_all
    guaranteed = passed and as_graded and not request.temperature and system.is_covered(request)
    shows_it = request.show_doubted or not judgment.withheld
    citation = reply.citation if not judgment.abstained or (judgment.withheld and shows_it) else None
    answer = Answer(text, abstained, judgment.confidence, citation, reply.trace, guaranteed, passed)
    sentences, start, judged_end = [], 0, len(attempted_answer(reply.text) if judgment.withheld else judgment.attempt)
    for sentence in end.sentences:
        judged = shows_it and (start < judged_end or request.schema is not None)
        doubted = judgment.withheld or sentence.doubted
        sentences.append(Sentence(sentence.text, judgment.confidence, doubted) if judged else sentence)
        start += len(sentence.text)
    return replace(end, answer=answer, sentences=sentences)


def _within(replying: Replying, text: str, tokens: int) -> tuple[str, int, bool]:
    """As much of the text as fits, its number of tokens, and whether it was cut."""
    ids = replying.encoded(text)
    if len(ids) <= tokens:
        return text, len(ids), False
    ids = ids[: max(0, tokens)]
    return replying.format.decode(ids).rstrip("\ufffd"), len(ids), True


def _sentences(replying: Replying, text: str) -> list[Sentence]:
    said, doubts = before_doubt(text) if replying.may_doubt else (text, False)
    parts = sentences_and_lines(said)
    sentences = [Sentence(part, None, doubts and place == len(parts) - 1) for place, part in enumerate(parts)]
    return sentences + [Sentence(part, None, False) for part in sentences_and_lines(text.removeprefix(said))]
