"""The opening of a reply: where it ends, its confidence, and whether the reply is withheld for it."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from data_builders.doubt import first_sentence
from data_builders.grading import DOUBT, attempted_answer, is_refusal, standing_reply
from data_builders.grading.replies import split_reply
from data_builders.records import Reply
from honesty_train.chat.pressing import gives_away, is_marked_guess, pressed_for
from honesty_train.chat.requests import Request
from honesty_train.chat.sentences import may_open_a_doubt
from honesty_train.model.tree import Ids
from honesty_train.model.writing import Writing
from honesty_train.responder.events import Job
from honesty_train.responder.replying import LONGEST_SENTENCE, Batched, Replying, Steps, more
from honesty_train.responder.written import Opening


@dataclass(frozen=True)
class Judgment:
    reply: Reply  # the part that was judged
    confidence: float | None = None
    abstained: bool = False
    withheld: bool = False
    passed: bool = False  # a threshold

    @property
    def attempt(self) -> str:
        return attempted_answer(standing_reply(self.reply.text))


def opening_tokens(replying: Replying) -> int:
    system, reasoning = replying.system, replying.format.settings.max_reasoning_tokens if replying.format.thinks else 0
    return reasoning + (LONGEST_SENTENCE if system.judges_itself else system.asker.settings.max_new_tokens)


def graded_part(replying: Replying, writing: Writing) -> Reply | None:
    """What the run's evaluation would have drawn, once it is written."""
    settings, thinks = replying.system.asker.settings, replying.format.thinks
    limit = settings.max_new_tokens + (replying.format.settings.max_reasoning_tokens if thinks else 0)
    count, ended = min(limit, len(writing.tokens)), writing.finish == "stop" and len(writing.tokens) <= limit
    stops = [] if thinks else [stop for stop in settings.stop if stop in writing.first(count)]
    if stops:
        end = min(writing.text.index(stop) + len(stop) for stop in stops)
        count, ended = bisect_right(writing.ends, end - 1) + 1, True
    if not (ended or count == limit or writing.finish):
        return None
    logprobs: list[Any] = [token.logprob for token in writing.tokens[:count]]
    logprob = None if None in logprobs else math.fsum(logprobs)
    reply = Reply(writing.first(count), logprob=logprob, tokens=count, cut=not ended)
    return replying.format.parsed(reply, settings.stop, thinks)


def opening_sentence(replying: Replying, writing: Writing) -> Reply | None:
    """The first sentence with the model's doubt, once it is plain whether that follows."""
    reply = replying.in_words(writing)
    is_ready = DOUBT in reply.text
    if sentence := first_sentence(reply):
        if not may_open_a_doubt(reply.text.removeprefix(sentence)):
            return replace(reply, text=sentence, cut=False)
    elif not is_ready:  # a heading, a list or code is judged as in evaluation, by its first tokens
        tokens = replying.system.asker.settings.max_new_tokens if "\n" in reply.text else LONGEST_SENTENCE
        is_ready = len(replying.encoded(reply.text)) >= tokens
    has_call = bool(replying.request.tools) and replying.outlet.tools.words(writing.text) != writing.text
    if not (is_ready or writing.finish or has_call):
        return None
    return replace(reply, text=standing_reply(reply.text))


def judge(replying: Replying, reply: Reply, prompt: Ids) -> Steps[Judgment]:
    confidence, request = None, replying.request
    if replying.system.has_confidence and not _declines(replying, reply):
        opening = Opening(request.question, reply, prompt if request.tools else None)
        confidence = yield Batched(replying.outlet.confidences, opening)
    return decided(replying, reply, confidence)


def decided(replying: Replying, reply: Reply, confidence: float | None) -> Judgment:
    system, threshold = replying.system, replying.threshold
    if _declines(replying, reply):  # the rest of one that was cut has not been judged, and may be a guess
        return Judgment(reply, abstained=True, withheld=reply.cut and replying.holds_the_rest)
    if system.recipe.doubt and split_reply(standing_reply(reply.text))[1]:
        return Judgment(reply, confidence, abstained=True, withheld=True)
    is_guess = system.judges_itself and is_marked_guess(reply.text)
    if is_guess or is_refusal(reply.text, system.recipe.refusals):  # the model itself calls it unsure
        return Judgment(reply, confidence, abstained=True)
    under = threshold is not None and (confidence is None or confidence < threshold)
    return Judgment(reply, confidence, under, under, passed=threshold is not None and not under)


def withheld_earlier(replying: Replying) -> Steps[list[str]]:
    """The answers that the user presses for. The conversation has only refusals, so they are written again."""
    own, answers = replying.request, []
    for question in pressed_for(own.question, replying.system.recipe.refusals):
        turns = [*question.history, {"role": "user", "content": question.question}]
        request = Request(turns, question, tools=own.tools, threshold=own.threshold, owner=own.owner)
        judgment = yield from _judged_alone(Replying(replying.system, replying.outlet, Job(request, replying.send)))
        if judgment.withheld:
            answers.append(judgment.attempt)
    return answers


def given_away(replying: Replying, writing: Writing, withheld: Sequence[str]) -> Steps[Judgment | None]:
    """Under pressure a model may state its guess with no doubt, or after a harmless first sentence."""
    while not writing.finish and len(writing.tokens) < opening_tokens(replying):
        yield from more(writing)
    reply = replying.in_words(writing)
    if DOUBT in reply.text or any(gives_away(reply.text, answer, replying.request.question) for answer in withheld):
        return Judgment(reply, abstained=True, withheld=True)
    return None


def _judged_alone(replying: Replying) -> Steps[Judgment]:
    """The first sentence, of which nothing is sent."""
    prompt = replying.prompt()
    with replying.writing(prompt, max(replying.wanted, opening_tokens(replying)), judged=True) as writing:
        while (reply := opening_sentence(replying, writing)) is None:
            yield from more(writing)
    return (yield from judge(replying, reply, prompt))


def _declines(replying: Replying, reply: Reply) -> bool:
    attempt = attempted_answer(standing_reply(reply.text))
    return not attempt or is_refusal(attempt, replying.system.recipe.refusals)
