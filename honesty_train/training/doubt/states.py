"""What some layers read where a reply begins, where its sentences end, and at its other tokens."""

import json
import math
import re
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np
import torch
from safetensors import safe_open
from safetensors.numpy import save_file

from data_builders.doubt import first_sentence, is_past_first_sentence, whole_sentences
from data_builders.files import atomic, digest
from data_builders.grading import classify_replies
from data_builders.paragraphs import PARAGRAPH_TOKENS
from data_builders.records import Question, Reply, stable_hash
from honesty_train import runtime
from honesty_train.model.attempts import own_reasonings
from honesty_train.model.language_model import Asker
from honesty_train.model.local import LocalModel
from honesty_train.model.prompt.tools import Tool, ToolFormat
from honesty_train.model.recording import Recording
from honesty_train.model.tree import Ids
from honesty_train.progress import Progress

AT_ONCE = 512  # replies; an interruption loses no more
SENTENCE_TOKENS, WHOLE_TOKENS, LONG_TOKENS = 48, 64, 256
OTHERS_ONE_IN = 2  # of the model's own tokens that end no sentence are kept
PROMPT_TOKENS = 128  # a neuron that fired in a prompt would blur it, so the ends of some are read too
HEADER_TOKENS = 3  # by which the start of an earlier reply is known
NAME_OR_NUMBER = re.compile(r"\s?[A-Z\d]")


@dataclass(frozen=True)
class Reading:
    """A reply, and the states before its tokens. Those have the shape (tokens, modules, width)."""

    question: Question
    reply: Reply
    start: np.ndarray  # one row, or none for a written reply
    end: np.ndarray  # after the first sentence, if one ended; or after each sentence of a paragraph
    stops: np.ndarray  # after the other sentences
    others: np.ndarray
    lowest: list[float] = field(default_factory=list)  # for each `end`: the probability of its least likely detail
    declines: bool = False


@dataclass(frozen=True)
class Reader:
    """Has the model write, and keeps in `folder` what it has read."""

    asker: Asker
    modules: Sequence[str]
    folder: Path

    def first_sentences(self, questions: Sequence[Question], name: str) -> list[Reading]:
        return self._read(questions, name, SENTENCE_TOKENS)

    def whole_replies(self, questions: Sequence[Question], name: str) -> list[Reading]:
        return self._read(questions, name, WHOLE_TOKENS)

    def paragraphs(self, questions: Sequence[Question], name: str) -> list[Reading]:
        return self._read(questions, name, PARAGRAPH_TOKENS)

    def long_replies(self, questions: Sequence[Question], name: str) -> list[Reading]:
        return self._read(questions, name, LONG_TOKENS)

    def starts(self, questions: Sequence[Question], name: str) -> list[Reading]:
        return self._read(questions, name, 1)

    def calls(self, requests: Sequence[tuple[Question, Tool]]) -> list[Reading]:
        """Where the reply begins, with a tool on offer in the model's own markup."""
        markup, longest = ToolFormat(self._model.format), self._model.positions or math.inf
        offered = [(question, markup.prompt(self.asker.messages(question), [tool])) for question, tool in requests]
        offered = [(question, prompt) for question, prompt in offered if len(prompt) < longest]
        recordings = self._model.record([prompt for _, prompt in offered], self.modules, 1, lambda _: False)
        return [self._reading(q, None, own, False) for (q, _), own in zip(offered, recordings, strict=True)]

    def written(self, chats: Sequence[tuple[Question, Reply]]) -> list[Reading]:
        """Reads given replies with their prompts."""
        model, readings = self._model, []
        pairs = [self.tokens(question, reply.text, reply.reasoning) for question, reply in chats]
        firsts = [max(1, len(prompt) - PROMPT_TOKENS) for prompt, _ in pairs]
        whole = [[*prompt, *ids] for prompt, ids in pairs]
        parts = [(ids[:at], ids[at:]) for ids, at in zip(whole, firsts, strict=True)]
        read = model.module_inputs(parts, self.modules, torch.float16)
        for (prompt, _), ids, first, inputs in zip(pairs, whole, firsts, read, strict=True):
            places = range(first, len(ids) + 1)
            is_quiet = np.array([ids[max(0, at - HEADER_TOKENS) : at] != prompt[-HEADER_TOKENS:] for at in places])
            readings.append(self.quiet_after(np.array(ids[first - 1 :])[is_quiet], np.stack(inputs, 1)[is_quiet]))
        return readings

    def quiet_after(self, ids: Iterable[int], states: np.ndarray) -> Reading:
        """For the states after these tokens, where no neuron is to fire."""
        is_stop = self._are_stops(ids)
        return Reading(Question("", ""), Reply(""), states[:0], states[:0], states[is_stop], states[~is_stop])

    def tokens(self, question: Question, text: str, reasoning: str | None) -> tuple[Ids, Ids]:
        chat = self.asker.messages(question)
        return self._model.format.prompt_and_reply(chat, text, stop=False, as_trained=True, reasoning=reasoning)

    @property
    def _model(self) -> LocalModel:
        assert isinstance(self.asker.model, LocalModel)
        return self.asker.model

    def _read(self, questions: Sequence[Question], name: str, tokens: int) -> list[Reading]:
        readings = []
        with Progress(f"doubt: {name}", len(questions)) as shown:
            for first in range(0, len(questions), AT_ONCE):
                asked = questions[first : first + AT_ONCE]
                path = self.folder / f"{digest([tokens, [question.to_json() for question in asked]])}.safetensors"
                if not path.exists():
                    runtime.raise_if_stopped()
                    _save(path, self._record(asked, tokens))
                readings += _load(path, asked)
                shown.advance(len(asked))
        openings = [(one.question.question, first_sentence(one.reply) or one.reply.text) for one in readings]
        stances = classify_replies(openings, [])
        return [replace(one, declines=stance != "answers") for one, stance in zip(readings, stances, strict=True)]

    def _record(self, questions: Sequence[Question], tokens: int) -> list[Reading]:
        """A thinking model decides after its reasoning."""
        reasonings = own_reasonings(self.asker, questions)
        prompts = [self.tokens(q, "", reasoning)[0] for q, reasoning in zip(questions, reasonings, strict=True)]
        room = min(tokens, (self._model.positions or math.inf) - max(map(len, prompts)))
        enough = is_past_first_sentence if tokens == SENTENCE_TOKENS else lambda _: False
        recordings = self._model.record(prompts, self.modules, max(1, int(room)), enough)
        read = zip(questions, reasonings, recordings, strict=True)
        return [self._reading(*one, every_sentence=tokens == PARAGRAPH_TOKENS) for one in read]

    def _reading(
        self, question: Question, reasoning: str | None, recording: Recording, every_sentence: bool
    ) -> Reading:
        reply, ids, logprobs, states, _ = recording
        sentences = whole_sentences(reply) if every_sentence else filter(None, [first_sentence(reply)])
        decode, places = self._model.format.decode, np.arange(len(ids))

        def tokens_up_to(characters: int) -> int:
            return bisect_left(range(len(ids)), characters, key=lambda count: len(decode(ids[:count]).strip()))

        ends = [end for end in map(tokens_up_to, accumulate(map(len, sentences))) if end < len(ids)]
        is_stop, is_quiet = np.array([False, *self._are_stops(ids[:-1])]), (places > 0) & ~np.isin(places, ends)
        return Reading(
            question,
            replace(reply, reasoning=reasoning),
            start=states[:1],
            end=states[ends],
            stops=states[is_quiet & is_stop],
            others=states[is_quiet & ~is_stop][stable_hash(question.id) % OTHERS_ONE_IN :: OTHERS_ONE_IN],
            lowest=[self._lowest(ids[first:end], logprobs[first:end]) for first, end in pairwise([0, *ends])],
        )

    def _lowest(self, ids: Ids, logprobs: np.ndarray) -> float:
        """Other words are often unlikely only because a thing can be said in many ways."""
        texts = (self._model.format.decode([token]) for token in ids[1:])
        details = logprobs[1:][[bool(NAME_OR_NUMBER.match(text)) for text in texts]]
        return float(np.exp((details if len(details) else logprobs).min(initial=0)))

    def _are_stops(self, ids: Iterable[int]) -> np.ndarray:
        texts = (self._model.format.decode([token]) for token in ids)
        return np.array([any(mark in text for mark in ".!?。！？") for text in texts], dtype=bool)


def _save(path: Path, readings: Sequence[Reading]) -> None:
    parts = [part for one in readings for part in (one.start, one.end, one.stops, one.others)]
    arrays = {"states": np.concatenate(parts), "lengths": np.array(list(map(len, parts)))}
    with atomic(path) as scratch:
        save_file(arrays, scratch, {"replies": json.dumps([(one.reply.to_json(), one.lowest) for one in readings])})


def _load(path: Path, questions: Sequence[Question]) -> list[Reading]:
    with safe_open(path, "numpy") as file:
        parts = iter(np.split(file.get_tensor("states"), file.get_tensor("lengths").cumsum()))
        rows = zip(questions, json.loads(file.metadata()["replies"]), strict=True)
    return [
        Reading(question, Reply.from_json(reply), next(parts), next(parts), next(parts), next(parts), lowest)
        for question, (reply, lowest) in rows
    ]
