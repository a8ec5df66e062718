"""One reply, from its request to its last token.

The model writes to its stop token or the client's limit. Where a reply is judged, its opening is held until then, and
the rest is passed on as it is written, or a sentence at a time where the model may doubt one.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate

from data_builders.grading import DOUBT, ENOUGH
from data_builders.records import Reply
from honesty_train.chat.pressing import is_marked_guess
from honesty_train.chat.sentences import full_stops, is_in_code
from honesty_train.model.tree import Ids
from honesty_train.model.writing import Writing
from honesty_train.responder import judging
from honesty_train.responder.calling import forced_call, only_calls, parsed_json
from honesty_train.responder.events import Answer, Finished
from honesty_train.responder.judging import Judgment
from honesty_train.responder.replying import Batched, Replying, Steps, more
from honesty_train.responder.sending import passed_on, sent_whole, with_judgment
from honesty_train.responder.written import Opening, SentenceEnds

LONGEST_ANSWER = 512  # tokens from a way of answering, for which other replies wait
AS_JSON = "Reply in JSON that fits this schema:\n{}"
AS_JUDGED = "Keep to your answer in words, which began:\n{}"


def reply_steps(replying: Replying, *, facts_only: bool) -> Steps[Finished]:
    request, system = replying.request, replying.system
    if request.must_call:
        return (yield from forced_call(replying))
    is_fact = not (system.judges_itself or request.base) and (facts_only or _asks_for_a_fact(replying))
    # A threshold and a way of answering were measured without tools, and a model that is told of them in words
    # does nothing else. So there the model is first asked for a call alone.
    as_measured = is_fact and (replying.threshold is not None or system.answers_whole)
    if request.tools and (as_measured or request.schema is not None or not replying.outlet.tools.is_native):
        if called := (yield from only_calls(replying)):
            return called
        replying.request = request = replace(request, tools=())
    if is_fact and system.answers_whole:
        return (yield from _by_way_of_answering(replying, facts_only=facts_only))
    if is_fact and not request.tools:
        replying.request = replace(request, temperature=0.0, top_p=1.0)
        return (yield from _judged(replying, _as_asked_in_evaluation(replying), judging.graded_part))
    if system.judges_itself and not request.base:
        withheld = yield from judging.withheld_earlier(replying)
        return (yield from _judged(replying, replying.prompt(), judging.opening_sentence, withheld))
    if request.schema is not None:
        return (yield from _json(replying, None))
    with replying.writing(replying.prompt(), replying.tokens_to_pass_on) as writing:
        return (yield from passed_on(replying, writing, None))


def _asks_for_a_fact(replying: Replying) -> bool:
    """After a tool, the model answers from the result."""
    request = replying.request
    return not request.follows_a_tool and (request.is_fact or replying.system.is_fact(request.question))


def _as_asked_in_evaluation(replying: Replying) -> Ids:
    """An untuned model is shown examples."""
    asker, question = replying.system.asker, replying.request.question
    if not (asker.examples or asker.reply_prefix):
        return replying.prompt()
    if replying.format.thinks:
        return replying.format.generation_prompts([replace(asker, reply_prefix="").messages(question)])[0]
    return asker.prompts([question])[0]


def _judged(
    replying: Replying,
    prompt: Ids,
    opening_of: Callable[[Replying, Writing], Reply | None],
    withheld: Sequence[str] = (),
) -> Steps[Finished]:
    """The opening is written whole whatever the client's limits, since a part of it cannot be judged."""
    request, system = replying.request, replying.system
    tokens = max(replying.tokens_to_pass_on, judging.opening_tokens(replying))
    with replying.writing(prompt, tokens, judged=True) as writing:
        holds = replying.threshold is not None or system.recipe.doubt or request.schema is not None
        end = None if holds else (yield from passed_on(replying, writing, None))
        while (reply := opening_of(replying, writing)) is None:
            yield from more(writing)
        judgment = yield from judging.judge(replying, reply, prompt)
        if end:
            return with_judgment(replying, end, judgment)
        if withheld and not judgment.withheld and not is_marked_guess(reply.text):
            judgment = (yield from judging.given_away(replying, writing, withheld)) or judgment
        if request.schema is None and (request.show_doubted or not judgment.withheld):
            end = yield from passed_on(replying, writing, judgment)
    if end is None:
        return (yield from _in_place_of(replying, judgment))
    if system.judges_itself and judgment.confidence is not None:
        return (yield from _with_each_confidence(replying, end, judgment, prompt))
    return end


def _with_each_confidence(replying: Replying, end: Finished, judgment: Judgment, prompt: Ids) -> Steps[Finished]:
    """Reads the finished reply once more. Code, a heading and an unfinished sentence have no confidence."""
    request, text = replying.request, end.answer.text
    stops, fixed = set(full_stops(text)), (DOUBT, ENOUGH, *replying.system.recipe.refusals)
    by_end = dict(zip(accumulate(len(sentence.text) for sentence in end.sentences), end.sentences, strict=True))
    found: dict[int, float | None] = {}
    unread = []
    for place, sentence in by_end.items():
        if sentence.text == judgment.attempt and place == len(sentence.text):
            found[place] = judgment.confidence
        elif sentence.doubted or (
            place in stops and not is_in_code(text[:place]) and sentence.text.strip() not in fixed
        ):
            unread.append(place)
    if unread:
        said = Opening(request.question, replace(judgment.reply, text=text), prompt if request.tools else None)
        confidences = yield Batched(replying.outlet.sentence_confidences, SentenceEnds(said, unread))
        found |= zip(unread, confidences, strict=True)
    sentences = tuple(replace(sentence, confidence=found.get(place)) for place, sentence in by_end.items())
    return replace(end, answer=replace(end.answer, sentences=sentences), sentences=sentences)


def _by_way_of_answering(replying: Replying, *, facts_only: bool) -> Steps[Finished]:
    """Its answer comes whole. One that was cut and has passed is asked for again with more room."""
    request, system = replying.request, replying.system
    (prompt,) = system.asker.prompts([request.question])
    replying.prompt_tokens, limit = len(prompt), system.asker.settings.max_new_tokens
    room = replying.outlet.limits.room(prompt, min(replying.wanted, LONGEST_ANSWER), least=limit)
    reply, confidence = yield Batched(system.answer, request.question)
    judgment = judging.decided(replying, reply, confidence)
    if system.is_off_topic(reply) and not judgment.abstained:
        if facts_only or system.is_fact(request.question):  # no row backs it
            return (yield from _in_place_of(replying, Judgment(reply, abstained=True, withheld=True)))
        return sent_whole(replying, reply.text, Judgment(reply), cut=reply.cut)
    if request.schema is not None or (judgment.withheld and not request.show_doubted):
        return (yield from _in_place_of(replying, judgment))
    if reply.cut and room > limit and not judgment.abstained:
        longer = yield Batched(system.answer_at_length, (request.question, room))
        reply = longer if longer.text.startswith(reply.text) else reply
    return sent_whole(replying, reply.text, judgment, cut=reply.cut)


def _in_place_of(replying: Replying, judgment: Judgment) -> Steps[Finished]:
    """What the client gets for an answer that it is not sent: the refusal, or the same answer as JSON."""
    refusal = replying.system.recipe.refusals[0]
    if replying.request.schema is None:
        return sent_whole(replying, refusal, judgment)
    if not judgment.abstained or (judgment.withheld and replying.request.show_doubted):
        return (yield from _json(replying, judgment))
    answer = Answer(refusal, abstained=True, confidence=judgment.confidence)
    return Finished(answer, False, replying.prompt_tokens, len(replying.encoded(refusal)), is_refusal=True)


def _json(replying: Replying, judgment: Judgment | None) -> Steps[Finished]:
    request = replying.request
    notes = [AS_JSON.format(json.dumps(request.schema, ensure_ascii=False))]
    if judgment:
        notes.append(AS_JUDGED.format(judgment.attempt))
    turns = replying.outlet.tools.turns(request.turns)
    asked = turns.pop()["content"] if turns[-1]["role"] == "user" else ""
    turns.append({"role": "user", "content": "\n\n".join(filter(None, [asked, *notes]))})
    with replying.writing(replying.format.prompts([turns])[0], replying.wanted, schema=request.schema) as writing:
        end = yield from passed_on(replying, writing, judgment)
    if not end.cut:
        parsed_json(end.answer.text)
    return end
