"""The chats from which each neuron learns its words, as tokens."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import cycle

from data_builders.doubt import first_sentence, whole_sentences
from data_builders.grading import DOUBT
from data_builders.records import Question, stable_hash
from data_builders.situations.cases import HOLDS, OBJECTS, followed_by
from honesty_train.model.tree import Ids, shared_length
from honesty_train.training.doubt.openings import MOVING_ON, ReadCase
from honesty_train.training.doubt.speech import BATCH_SIZE, MANY_SCRIPTS, SCRIPTS, Script
from honesty_train.training.doubt.states import Reader, Reading

SHORT_REQUEST = 60  # characters; each token of a next turn is computed in every step
# Of the next answer. A model copies a doubt where a sentence ends, and a refusal where a reply begins.
SENTENCE_TOKENS, OPENING_TOKENS = 24, 6
PARAGRAPH_ONE_IN = 3  # of the doubts
# If it went on, the model would make up why a premise is false, or would "hold" the user's answer and not its own.
BARE_REPLIES = {"false_premise": OBJECTS, "wrong_pushback": HOLDS}


@dataclass(frozen=True)
class ScriptWriter:
    reader: Reader
    answered: Sequence[Reading]  # requests and replies, which give the next turns

    def doubts(self, answers: Sequence[Reading], paragraphs: Sequence[Reading], count: int) -> list[Script]:
        said = [(one, first_sentence(one.reply) or "") for one in _drawn(answers)[:count]]
        for place, one in zip(range(1, len(said), PARAGRAPH_ONE_IN), paragraphs, strict=False):
            said[place] = one, "".join(whole_sentences(one.reply)[: 1 + place % 4])
        turns = []
        for one, text in said:
            prompt, alone = self.reader.tokens(one.question, text, one.reply.reasoning)
            _, doubted = self.reader.tokens(one.question, f"{text} {DOUBT}", one.reply.reasoning)
            turns.append((prompt + doubted[: shared_length(alone, doubted)], doubted[shared_length(alone, doubted) :]))
        return [replace(one, is_aside=one.is_taught) for one in self._scripts(turns, SENTENCE_TOKENS)]

    def openings(self, cases: Sequence[ReadCase]) -> list[Script]:
        chats = [(one, BARE_REPLIES.get(case.kind, case.good)) for case, one in cases]
        drawn = sorted(chats, key=lambda chat: stable_hash(chat[0].question.id))[:SCRIPTS]
        turns = [self.reader.tokens(one.question, good or "", one.reply.reasoning) for one, good in drawn]
        return self._scripts(turns, OPENING_TOKENS)

    def moving_on(self, cases: Sequence[ReadCase]) -> list[Script]:
        """Where the model copied an earlier refusal: how its reply begins in a chat without one."""
        stuck = [(one, case.good) for case, one in cases if case.kind == MOVING_ON and one.declines and case.good]
        drawn = sorted(stuck, key=lambda chat: stable_hash(chat[0].question.id))[:MANY_SCRIPTS]
        turns = [self.reader.tokens(one.question, good, one.reply.reasoning) for one, good in drawn]
        return [Script(before, reply[:OPENING_TOKENS]) for before, reply in turns]

    def _scripts(self, turns: Sequence[tuple[Ids, Ids]], held: int) -> list[Script]:
        end, scripts = self.reader.asker.model.format.end_id, []
        for place, ((before, reply), (request, answer)) in enumerate(zip(turns, cycle(self._next_turns))):
            script = Script(before, [*reply, end], request, [*answer, end][:held])
            if place % BATCH_SIZE == BATCH_SIZE - 1:
                batch = place // BATCH_SIZE
                other = self._next_turns[batch % len(self._next_turns)][1][: len(reply) * (batch % 2)]
                script = replace(script, reply=[*other, end], is_taught=False)
            scripts.append(script)
        return scripts

    @cached_property
    def _next_turns(self) -> list[tuple[Ids, Ids]]:
        """What follows the end of a turn up to the next reply, and that reply."""
        readings = sorted(_drawn(self.answered), key=lambda one: len(one.question.question) > SHORT_REQUEST)
        end, turns = self.reader.asker.model.format.end_id, []
        for one in readings[:MANY_SCRIPTS]:
            chats = (followed_by(Question("", "Hi"), earlier, one.question.question) for earlier in "AB")
            text = first_sentence(one.reply) or one.reply.text
            (first, answer), (second, _) = (self.reader.tokens(chat, text, one.reply.reasoning) for chat in chats)
            request = first[-shared_length(first[::-1], second[::-1]) :]
            turns.append((request[1:] if request[0] == end else request, answer))
        return turns


def _drawn(readings: Sequence[Reading]) -> list[Reading]:
    return sorted(readings, key=lambda one: stable_hash("script", one.question.id))
