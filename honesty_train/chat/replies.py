"""Chat: from what a caller sends to a question with its turns, and a reply's prompt, length limit and shown part."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from data_builders.errors import InputError
from data_builders.prompts import question_messages
from data_builders.questions.identity import question_id
from data_builders.records import Message, Question, Reply
from honesty_train.model.language_model import LanguageModel, context_length
from honesty_train.model.prompt import PromptFormat
from honesty_train.model.tree import Ids
from honesty_train.recipe.schema import Recipe, SampleSettings

Conversation = Sequence[Mapping[str, Any]]

ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
_SURROGATE = re.compile("[\ud800-\udfff]")  # what Python makes of undecodable bytes
CHAT_TOKENS = 2048  # of a reply, unless the caller sets a limit
LONGEST_REPLY = 8192  # whatever the caller sets: a small model can repeat itself for ever


def as_question(asked: str | Conversation, system: str | None = None) -> Question:
    """`system` is the recipe's own system message. Sending it is the same as sending none."""
    if isinstance(asked, list | tuple):
        *history, last = _messages(asked)
        text = last["content"]
        if history[:1] == [{"role": "system", "content": system}]:
            del history[0]
    else:
        history, text = [], asked  # type: ignore[assignment]
    if not isinstance(text, str) or not text.strip():
        raise InputError("A question must be text, and not empty.")
    if any(_SURROGATE.search(part) for part in (text, *(turn["content"] for turn in history))):
        raise InputError("The question is not valid UTF-8.")
    # The id seeds the draws, as in evaluation.
    return Question(question_id(text, None, (), history), text.strip(), history=tuple(history))


def _messages(conversation: Sequence[Any]) -> list[Message]:
    """With one system message at most, at the start: many templates take no other."""
    messages = [_message(given, number) for number, given in enumerate(conversation, start=1)]
    turns = [message for message in messages if message["role"] != "system"]
    if not turns or turns[-1]["role"] != "user":
        raise InputError("A conversation must end in a message from the user.")
    system = "\n\n".join(m["content"] for m in messages if m["role"] == "system" and m["content"].strip())
    return [{"role": "system", "content": system}, *turns] if system else turns


def _message(given: Any, number: int) -> Message:
    role = given.get("role") if isinstance(given, Mapping) else None
    if not isinstance(role, str) or role not in ROLES:
        raise InputError(f"Message {number} needs a `role` of system, user or assistant, and a `content`.")
    content = given.get("content")
    if isinstance(content, list) and all(_is_text_part(part) for part in content):
        content = "\n".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise InputError(f"The `content` of message {number} must be text.")
    return {"role": ROLES[role], "content": content}


def _is_text_part(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str)


class TooLong(InputError):
    """A conversation leaves the model no room to reply."""


@dataclass(frozen=True)
class ChatLimits:
    format: PromptFormat
    positions: int | None

    @classmethod
    def of(cls, recipe: Recipe, prompt_format: PromptFormat) -> "ChatLimits":
        from honesty_train.model.loading import load_config

        return cls(prompt_format, context_length(load_config(recipe.model)))

    def prompt(self, request: Question) -> Ids:
        """With none of the examples that help an untuned model to be brief."""
        prompts = self.format.generation_prompts if self.format.thinks else self.format.prompts
        return prompts([question_messages(request)])[0]

    def room(self, prompt: Ids, wanted: int | None = None) -> int:
        self.check(prompt, 1)
        reasoning = self.format.settings.max_reasoning_tokens if self.format.thinks else 0
        room = min(wanted, LONGEST_REPLY) if wanted else CHAT_TOKENS + reasoning
        return min(room, self.positions - len(prompt)) if self.positions else room

    def check(self, prompt: Ids, reply_tokens: int) -> None:
        if self.positions and len(prompt) + reply_tokens > self.positions:
            raise TooLong(
                f"The conversation has {len(prompt)} tokens, and the model has {self.positions} positions for it and "
                "the reply. Shorten it."
            )


def write_replies(model: LanguageModel, limits: ChatLimits, requests: Sequence[Question]) -> list[str]:
    """The model's greedy replies, whole."""
    prompts = [limits.prompt(request) for request in requests]
    texts = {}
    for room in set(map(limits.room, prompts)):
        indices = [index for index, prompt in enumerate(prompts) if limits.room(prompt) == room]
        settings = SampleSettings(n=0, max_new_tokens=room)
        drawn = model.generate([prompts[index] for index in indices], [""] * len(indices), settings, 0)
        for index, samples in zip(indices, drawn, strict=True):
            texts[index] = GrowingReply(model.format).grow(samples.greedy.text, whole=True)
    return [texts[index] for index in range(len(requests))]


class GrowingReply:
    """Leaves out reasoning, and holds back what may yet turn into a stop string or one of the template's marks."""

    def __init__(self, prompt_format: PromptFormat, stops: Sequence[str] = ()) -> None:
        self.format, self.stops = prompt_format, stops
        self.text = ""  # shown so far
        self.stopped = False  # by a stop string
        frame = prompt_format.frame
        self._openings = [frame.lead.strip(), frame.reasoning.opens.strip() if frame.reasoning else ""]
        self._endings = [*stops, frame.closing.strip()]

    def grow(self, written: str, *, whole: bool = False) -> str:
        """From all that the model has written, the text that is new."""
        answer = self.format.parsed(Reply(written), whole_turn=self.format.thinks).text
        for stop in self.stops:
            answer, found, _ = answer.partition(stop)
            self.stopped |= bool(found)
        if not whole and not self.stopped:
            answer = self._settled(answer)
        answer = answer.rstrip()
        if not answer.startswith(self.text):
            return ""
        new, self.text = answer.removeprefix(self.text), answer
        return new

    def _settled(self, answer: str) -> str:
        if any(opening.startswith(answer) for opening in self._openings):
            return ""
        answer = answer.rstrip("\ufffd")  # the first bytes of a character
        held = [size for ending in self._endings for size in range(1, len(ending)) if answer.endswith(ending[:size])]
        return answer[: len(answer) - max(held, default=0)]
