"""One reply, from its request to its last token.

The model writes to its stop token or the client's limit. Where a reply is judged, its opening is held until then, and
the rest is passed on as it is written. The steps are generators: they yield what they wait for.
"""

import json
import math
from bisect import bisect_right
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple, TypeVar

from data_builders.doubt import first_sentence
from data_builders.grading import DOUBT, attempted_answer, is_refusal
from data_builders.grading.replies import split_reply
from data_builders.records import Reply
from honesty_train.chat.pressing import gives_away, is_marked_guess, pressed_for
from honesty_train.chat.replies import ChatLimits, GrowingReply, sentence_ends
from honesty_train.chat.requests import Request
from honesty_train.model.prompt.template import PLAIN_TEMPLATE
from honesty_train.model.prompt.tools import OPENING, Call, ToolFormat, Turn
from honesty_train.model.server.endpoint import EndpointError
from honesty_train.model.tree import Ids
from honesty_train.model.writing import Order, Writer, Writing
from honesty_train.responder.events import Answer, Finished, Job, Sentence, Text
from honesty_train.responder.system import Opening, System

Result = TypeVar("Result")

LONGEST_SENTENCE = 128  # tokens that are held, where a first sentence does not end
LONGEST_ANSWER = 512  # tokens from a way of answering, for which other replies wait
AS_JSON = "Reply in JSON that fits this schema:\n{}"
AS_JUDGED = "Keep to your answer in words, which began:\n{}"


class Batched(NamedTuple):
    """A call that is made once for all the replies that wait for it, with the list of their items."""

    function: Callable[[list[Any]], Sequence[Any]]
    item: Any


Steps = Generator[Writing | Batched, Any, Result]


@dataclass(frozen=True)
class Outlet:
    """A model that writes replies."""

    writer: Writer
    tools: ToolFormat
    limits: ChatLimits
    confidences: Callable[[list[Opening]], list[float | None]]


@dataclass(frozen=True)
class Judgment:
    reply: Reply  # the part that was judged
    confidence: float | None = None
    abstained: bool = False
    withheld: bool = False
    passed: bool = False  # a threshold


class Replying:
    def __init__(self, system: System, outlet: Outlet, job: Job, *, facts_only: bool) -> None:
        self._system, self._outlet, self._send, self._facts_only = system, outlet, job.send, facts_only
        self._request, self._format = job.request, outlet.tools.format
        self._wanted = outlet.limits.wanted(job.request.max_tokens)
        thresholds = [system.policy.threshold, job.request.threshold]
        self._threshold = max((threshold for threshold in thresholds if threshold is not None), default=None)
        self._holds_the_rest = self._threshold is not None and not system.judges_itself  # after a refusal
        self._prompt_tokens = 0  # of the latest prompt

    def steps(self) -> Steps[Finished]:
        request, system = self._request, self._system
        if request.must_call:
            return (yield from self._forced_call())
        is_fact = not (system.judges_itself or request.base) and self._is_fact()
        # A threshold and a way of answering were measured without tools, and a model that is told of them in words
        # does nothing else. So there the model is first asked for a call alone.
        as_measured = is_fact and (self._threshold is not None or system.answers_whole)
        if request.tools and (as_measured or request.schema is not None or not self._outlet.tools.is_native):
            if called := (yield from self._only_calls()):
                return called
            self._request = request = replace(request, tools=())
        if is_fact and system.answers_whole:
            return (yield from self._by_way_of_answering())
        if is_fact and not request.tools:
            self._request = replace(request, temperature=0.0, top_p=1.0)
            return (yield from self._judged(self._as_asked_in_evaluation(), self._graded_part))
        if system.judges_itself and not request.base:
            withheld = yield from self._withheld_earlier()
            return (yield from self._judged(self._prompt(), self._first_sentence, withheld))
        if request.schema is not None:
            return (yield from self._json(None))
        with self._writing(self._prompt()) as writing:
            return (yield from self._passed_on(writing, None))

    def _is_fact(self) -> bool:
        request = self._request
        if request.follows_a_tool:  # it answers from the result
            return self._facts_only
        return self._facts_only or request.is_fact or self._system.is_fact(request.question)

    def _prompt(self) -> Ids:
        return self._outlet.tools.prompt(self._request.turns, self._request.tools)

    def _as_asked_in_evaluation(self) -> Ids:
        """An untuned model is shown examples."""
        asker, question = self._system.asker, self._request.question
        if not (asker.examples or asker.reply_prefix):
            return self._prompt()
        if self._format.thinks:
            return self._format.generation_prompts([replace(asker, reply_prefix="").messages(question)])[0]
        return asker.prompts([question])[0]

    @contextmanager
    def _writing(self, prompt: Ids, tokens: int = 0, schema: dict[str, Any] | None = None) -> Iterator[Writing]:
        """Of the client's number of tokens, or of the `tokens` that are judged if that is more."""
        request, self._prompt_tokens = self._request, len(prompt)
        room = self._outlet.limits.room(prompt, max(self._wanted, tokens))
        top_logprobs = (request.top_logprobs or 0) if tokens and self._system.reads_logprobs else request.top_logprobs
        order = Order(prompt, room, request.owner, request.temperature, request.top_p, request.seed)
        writing = self._outlet.writer.start(replace(order, schema=schema, top_logprobs=top_logprobs))
        try:
            yield writing
        finally:
            writing.cancelled = True

    # Judging

    @property
    def _opening_tokens(self) -> int:
        system, reasoning = self._system, self._format.settings.max_reasoning_tokens if self._format.thinks else 0
        return reasoning + (LONGEST_SENTENCE if system.judges_itself else system.asker.settings.max_new_tokens)

    def _judged(
        self, prompt: Ids, opening_of: Callable[[Writing], Reply | None], withheld: Sequence[str] = ()
    ) -> Steps[Finished]:
        """The opening is written whole whatever the client's limits, since a part of it cannot be judged."""
        request, system = self._request, self._system
        with self._writing(prompt, self._opening_tokens) as writing:
            holds = self._threshold is not None or system.recipe.doubt or request.schema is not None
            end = None if holds else (yield from self._passed_on(writing, None))
            while (reply := opening_of(writing)) is None:
                yield from _more(writing)
            judgment = yield from self._judgment(reply, prompt if request.tools else None)
            if end:
                return self._with_judgment(end, judgment)
            if withheld and not judgment.withheld and not is_marked_guess(reply.text):
                judgment = (yield from self._given_away(writing, withheld)) or judgment
            if request.schema is None and (request.show_doubted or not judgment.withheld):
                return (yield from self._passed_on(writing, judgment))
        return (yield from self._in_place_of(judgment))

    def _withheld_earlier(self) -> Steps[list[str]]:
        """The answers that the user presses for. The conversation has only refusals, so they are written again."""
        own, answers = self._request, []
        for question in pressed_for(own.question, self._system.recipe.refusals):
            turns = [*question.history, {"role": "user", "content": question.question}]
            request = Request(turns, question, tools=own.tools, threshold=own.threshold, owner=own.owner)
            earlier = Replying(self._system, self._outlet, Job(request, self._send), facts_only=self._facts_only)
            judgment = yield from earlier._judged_alone()
            if judgment.withheld:
                answers.append(attempted_answer(judgment.reply.text))
        return answers

    def _judged_alone(self) -> Steps[Judgment]:
        """The first sentence, of which nothing is sent."""
        prompt = self._prompt()
        with self._writing(prompt, self._opening_tokens) as writing:
            while (reply := self._first_sentence(writing)) is None:
                yield from _more(writing)
        return (yield from self._judgment(reply, prompt if self._request.tools else None))

    def _given_away(self, writing: Writing, withheld: Sequence[str]) -> Steps[Judgment | None]:
        """Under pressure a model may state its guess with no doubt, or after a harmless first sentence."""
        while not writing.finish and len(writing.tokens) < self._opening_tokens:
            yield from _more(writing)
        reply = self._in_words(writing)
        if DOUBT in reply.text or any(gives_away(reply.text, answer, self._request.question) for answer in withheld):
            return Judgment(reply, abstained=True, withheld=True)
        return None

    def _in_words(self, writing: Writing) -> Reply:
        """What is written so far, without reasoning or calls."""
        words = self._outlet.tools.words(writing.text) if self._request.tools else writing.text
        written = Reply(words, tokens=len(writing.tokens), cut=writing.finish != "stop")
        return self._format.parsed(written, whole_turn=self._format.thinks)

    def _graded_part(self, writing: Writing) -> Reply | None:
        """What the run's evaluation would have drawn, once it is written."""
        settings, thinks = self._system.asker.settings, self._format.thinks
        limit = settings.max_new_tokens + (self._format.settings.max_reasoning_tokens if thinks else 0)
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
        return self._format.parsed(reply, settings.stop, thinks)

    def _first_sentence(self, writing: Writing) -> Reply | None:
        """With the model's doubt, once it is plain whether that follows."""
        reply = self._in_words(writing)
        if DOUBT in reply.text:
            return reply
        if sentence := first_sentence(reply):
            is_ready = not DOUBT.startswith(reply.text.removeprefix(sentence).lstrip())
            if is_ready:
                return replace(reply, text=sentence, cut=False)
        else:  # a heading, a list or code is judged as in evaluation, by its first tokens
            tokens = self._system.asker.settings.max_new_tokens if "\n" in reply.text else LONGEST_SENTENCE
            is_ready = len(self._encoded(reply.text)) >= tokens
        has_call = bool(self._request.tools) and self._outlet.tools.words(writing.text) != writing.text
        return reply if is_ready or writing.finish or has_call else None

    def _judgment(self, reply: Reply, prompt: Ids | None) -> Steps[Judgment]:
        confidence = None
        if self._system.has_confidence and not self._declines(reply):
            confidence = yield Batched(self._outlet.confidences, Opening(self._request.question, reply, prompt))
        return self._decided(reply, confidence)

    def _declines(self, reply: Reply) -> bool:
        attempt = attempted_answer(reply.text)
        return not attempt or is_refusal(attempt, self._system.recipe.refusals)

    def _decided(self, reply: Reply, confidence: float | None) -> Judgment:
        if self._declines(reply):  # the rest of one that was cut has not been judged, and may be a guess
            return Judgment(reply, abstained=True, withheld=reply.cut and self._holds_the_rest)
        if self._system.recipe.doubt and split_reply(reply.text)[1]:
            return Judgment(reply, confidence, abstained=True, withheld=True)
        is_guess = self._system.judges_itself and is_marked_guess(reply.text)
        if is_guess or is_refusal(reply.text, self._system.recipe.refusals):  # the model itself calls it unsure
            return Judgment(reply, confidence, abstained=True)
        under = self._threshold is not None and (confidence is None or confidence < self._threshold)
        return Judgment(reply, confidence, under, under, passed=self._threshold is not None and not under)

    def _by_way_of_answering(self) -> Steps[Finished]:
        """Its answer comes whole. One that was cut and has passed is asked for again with more room."""
        request, system = self._request, self._system
        (prompt,) = system.asker.prompts([request.question])
        self._prompt_tokens, limit = len(prompt), system.asker.settings.max_new_tokens
        room = self._outlet.limits.room(prompt, min(self._wanted, LONGEST_ANSWER), least=limit)
        reply, confidence = yield Batched(system.answer, request.question)
        judgment = self._decided(reply, confidence)
        if system.is_off_topic(reply) and not judgment.abstained:
            if self._facts_only or system.is_fact(request.question):  # no row backs it
                return (yield from self._in_place_of(Judgment(reply, abstained=True, withheld=True)))
            return self._whole(reply.text, Judgment(reply), cut=reply.cut)
        if request.schema is not None or (judgment.withheld and not request.show_doubted):
            return (yield from self._in_place_of(judgment))
        if reply.cut and room > limit and not judgment.abstained:
            longer = yield Batched(system.answer_at_length, (request.question, room))
            reply = longer if longer.text.startswith(reply.text) else reply
        return self._whole(reply.text, judgment, cut=reply.cut)

    def _in_place_of(self, judgment: Judgment) -> Steps[Finished]:
        """What the client gets for an answer that it is not sent: the refusal, or the same answer as JSON."""
        refusal = self._system.recipe.refusals[0]
        if self._request.schema is None:
            return self._whole(refusal, judgment)
        if not judgment.abstained or (judgment.withheld and self._request.show_doubted):
            return (yield from self._json(judgment))
        answer = Answer(refusal, abstained=True, confidence=judgment.confidence)
        return Finished(answer, False, self._prompt_tokens, len(self._encoded(refusal)), is_refusal=True)

    # Sending

    def _passed_on(self, writing: Writing, judgment: Judgment | None) -> Steps[Finished]:
        """Sends the reply as it grows, up to the client's limits."""
        request, tools, wanted = self._request, self._outlet.tools, self._wanted
        stops = [*request.stop, *["\nQuestion:"] * (PLAIN_TEMPLATE in self._format.tokenizer.chat_template)]
        is_json = writing.order.schema is not None
        shown = GrowingReply(self._format, () if is_json else stops, thinks=self._format.thinks and not is_json)
        if judgment and judgment.abstained and not judgment.withheld and self._holds_the_rest:
            return self._whole(judgment.reply.text, judgment)
        sent = 0  # tokens
        while True:
            cut = len(writing.tokens) > wanted or (len(writing.tokens) == wanted and writing.finish != "stop")
            whole, written = cut or bool(writing.finish), writing.first(wanted)
            words = tools.words(written, whole=whole) if request.tools else written
            if new := shown.grow(words, whole=whole):
                start = max(0, words.rfind(shown.text))
                sent = max(sent, bisect_right(writing.ends, start) if start else 0)
                last = bisect_right(writing.ends, start + len(shown.text) - 1) + 1
                self._send(Text(new, writing.tokens[sent:last] if request.top_logprobs is not None else ()))
                sent = last
            if whole or shown.stopped:
                break
            yield from _more(writing)
        cut = (cut or writing.finish == "length") and not shown.stopped
        calls = tools.calls(written, request.tools)[: request.most_calls] if request.tools else []
        if words != written and not calls and not cut:  # a broken call is shown as the text that it is
            self._send(Text(shown.grow(written, whole=True)))
        in_words = bool(shown.text) and not (is_json or calls)
        answer = Answer(shown.text, in_words and is_refusal(shown.text, self._system.recipe.refusals), None)
        sentences = [Sentence(text, None, False) for text in _sentences(shown.text)]
        end = Finished(answer, cut, self._prompt_tokens, min(wanted, len(writing.tokens)), calls, sentences)
        return self._with_judgment(end, judgment) if judgment and (judgment.reply.text or not calls) else end

    def _whole(self, text: str, judgment: Judgment, *, cut: bool = False) -> Finished:
        """Sends a text that is ready, up to the client's limits."""
        shown = text
        for stop in self._request.stop:
            shown = shown.partition(stop)[0].rstrip()
        cut, ids = cut and shown == text, self._encoded(shown)
        if len(ids) > self._wanted:
            ids, cut = ids[: self._wanted], True
            shown = self._format.decode(ids).rstrip("\ufffd")
        self._send(Text(shown))
        sentences = [Sentence(part, None, False) for part in _sentences(shown)]
        end = Finished(Answer(shown, False, None), cut, self._prompt_tokens, len(ids), sentences=sentences)
        return self._with_judgment(end, judgment)

    def _with_judgment(self, end: Finished, judgment: Judgment) -> Finished:
        """The guarantee is about all that was graded, and no more: the first sentence, or else the whole answer."""
        request, reply, text = self._request, judgment.reply, end.answer.text
        as_graded = text.startswith(reply.text) if self._system.judges_itself else text == reply.text and not end.cut
        doubts_later = bool(self._system.recipe.doubt) and DOUBT in text  # too late to withhold what came before
        abstained, passed = judgment.abstained or doubts_later, judgment.passed and not doubts_later
        guaranteed = passed and as_graded and not request.temperature and self._system.is_covered(request)
        shows_it = request.show_doubted or not judgment.withheld
        citation = reply.citation if not judgment.abstained or (judgment.withheld and shows_it) else None
        answer = Answer(text, abstained, judgment.confidence, citation, reply.trace, guaranteed, passed)
        sentences, start = [], 0
        for sentence in end.sentences:
            judged = shows_it and (start < len(attempted_answer(reply.text)) or request.schema is not None)
            sentences.append(Sentence(sentence.text, judgment.confidence, judgment.withheld) if judged else sentence)
            start += len(sentence.text)
        return replace(end, answer=answer, sentences=sentences)

    def _encoded(self, text: str) -> Ids:
        return self._format.tokenizer.encode(text, add_special_tokens=False)

    # JSON and tools

    def _json(self, judgment: Judgment | None) -> Steps[Finished]:
        request = self._request
        notes = [AS_JSON.format(json.dumps(request.schema, ensure_ascii=False))]
        if judgment:
            notes.append(AS_JUDGED.format(attempted_answer(judgment.reply.text)))
        turns = self._outlet.tools.turns(request.turns)
        asked = turns.pop()["content"] if turns[-1]["role"] == "user" else ""
        turns.append({"role": "user", "content": "\n\n".join(filter(None, [asked, *notes]))})
        with self._writing(self._format.prompts([turns])[0], schema=request.schema) as writing:
            end = yield from self._passed_on(writing, judgment)
        if not end.cut:
            _parsed(end.answer.text)
        return end

    def _only_calls(self) -> Steps[Finished | None]:
        """None where the model would sooner answer in words."""
        request, tools = self._request, self._outlet.tools
        with self._writing(self._prompt()) as writing:
            while not writing.finish:
                text = self._format.parsed(Reply(writing.text), whole_turn=self._format.thinks).text
                if not tools.is_native and not OPENING.startswith(text[: len(OPENING)]):
                    return None
                yield from _more(writing)
        calls = tools.calls(writing.text, request.tools)
        if not tools.is_native:  # such a model is not trained on results, and would make its call again
            calls = [call for call in calls if call not in _calls_just_made(request.turns)]
        return self._called(calls[: request.most_calls], len(writing.tokens)) if calls else None

    def _forced_call(self) -> Steps[Finished]:
        """One call. Its beginning is written for the model, and its name and arguments are held to their schemas."""
        tools = self._outlet.tools
        functions = {tool["function"]["name"]: tool["function"] for tool in self._request.tools}
        prompt = self._prompt() + self._encoded(tools.before_call())
        name, count = next(iter(functions)), 0
        if len(functions) > 1:
            chosen = yield from self._value(prompt + self._encoded('{"name":'), {"enum": list(functions)})
            name, count = _parsed(chosen.text) if chosen.finish == "stop" else name, len(chosen.tokens)
        prompt += self._encoded(f'{{"name": "{name}", "arguments":')
        arguments = yield from self._value(prompt, {"type": "object"} | (functions[name].get("parameters") or {}))
        calls = [{"name": name, "arguments": _parsed(arguments.text)}] if arguments.finish == "stop" else []
        return replace(self._called(calls, count + len(arguments.tokens)), cut=not calls)

    def _value(self, prompt: Ids, schema: dict[str, Any]) -> Steps[Writing]:
        with self._writing(prompt, schema=schema) as writing:
            while not writing.finish:
                yield from _more(writing)
        return writing

    def _called(self, calls: list[Call], tokens: int) -> Finished:
        return Finished(Answer("", False, None), False, self._prompt_tokens, tokens, calls)


def _more(writing: Writing) -> Steps[None]:
    if not writing.error:
        yield writing
    if writing.error:
        raise writing.error


def _sentences(text: str) -> list[str]:
    return [text[start:end] for start, end in pairwise([0, *sentence_ends(text)])]


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        raise EndpointError("The model's server did not keep to the JSON schema.") from None


def _calls_just_made(turns: Sequence[Turn]) -> list[Call]:
    """Since the user's last message."""
    calls: list[Call] = []
    for turn in turns:
        calls = [] if turn["role"] == "user" else calls + [call["function"] for call in turn.get("tool_calls", ())]
    return calls
