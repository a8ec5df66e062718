"""What a caller asks for: a conversation in OpenAI's form, checked, with the settings for one reply to it."""

import json
import re
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from data_builders.errors import InputError
from data_builders.questions.identity import question_id
from data_builders.records import Question
from honesty_train.model.prompt.tools import Tool, Turn, plain_turns

Conversation = Sequence[Mapping[str, Any]]

ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
_SURROGATE = re.compile("[\ud800-\udfff]")  # what Python makes of undecodable bytes


@dataclass(frozen=True)
class Request:
    turns: list[Turn]
    question: Question  # the same conversation, with any calls and results as text
    is_fact: bool = False  # the caller says so, and no classifier is asked
    tools: Sequence[Tool] = ()
    must_call: bool = False
    most_calls: int | None = None
    schema: dict[str, Any] | None = None  # of the JSON that the reply must be
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int = 0
    top_logprobs: int | None = None  # with None, no log-probabilities are wanted
    threshold: float | None = None  # where it is stricter than the run's
    show_doubted: bool = False
    base: bool = False  # the base model replies, as it is
    owner: Hashable = field(default_factory=object)  # the same for the choices of one request

    @property
    def follows_a_tool(self) -> bool:
        return self.turns[-1]["role"] == "tool"


def read_request(asked: str | Conversation, system: str | None = None, **settings: Any) -> Request:
    """`system` is the recipe's own system message. Sending it is the same as sending none."""
    turns = _turns(asked) if isinstance(asked, list | tuple) else [{"role": "user", "content": asked}]
    if turns[0] == {"role": "system", "content": system}:
        del turns[0]
    if turns[-1]["role"] == "user":
        if not isinstance(turns[-1]["content"], str) or not turns[-1]["content"].strip():
            raise InputError("A question must be text, and not empty.")
        turns[-1]["content"] = turns[-1]["content"].strip()
    if _SURROGATE.search(json.dumps(turns, ensure_ascii=False)):
        raise InputError("The question is not valid UTF-8.")
    *history, last = plain_turns(turns)
    # The id seeds the draws, as in evaluation.
    question = Question(question_id(last["content"], None, (), history), last["content"], history=tuple(history))
    return Request(turns, question, **settings)


def _turns(conversation: Sequence[Any]) -> list[Turn]:
    """With one system message at most, at the start: many templates take no other."""
    messages, names = [], dict[str, str]()
    for number, given in enumerate(conversation, start=1):
        message = _message(given, number)
        names |= {call["id"]: call["function"]["name"] for call in message.get("tool_calls", ())}
        if message["role"] == "tool":
            call = str(given.get("tool_call_id"))
            message |= {"tool_call_id": call, "name": names.get(call, str(given.get("name") or ""))}
        messages.append(message)
    turns = [message for message in messages if message["role"] != "system"]
    if not turns or turns[-1]["role"] == "assistant":
        raise InputError("A conversation must end in a message from the user or from a tool.")
    system = "\n\n".join(m["content"] for m in messages if m["role"] == "system" and m["content"].strip())
    return [{"role": "system", "content": system}, *turns] if system else turns


def _message(given: Any, number: int) -> Turn:
    role = given.get("role") if isinstance(given, Mapping) else None
    if not isinstance(role, str) or role not in ROLES:
        raise InputError(f"Message {number} needs a `role` of system, user, assistant or tool, and a `content`.")
    content = given.get("content")
    if role == "assistant" and content is None:
        content = given.get("refusal") or ""
    if isinstance(content, list) and all(map(_is_text_part, content)):
        content = "\n".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise InputError(f"The `content` of message {number} must be text.")
    message: Turn = {"role": ROLES[role], "content": content}
    if role == "assistant" and given.get("tool_calls"):
        message["tool_calls"] = _calls(given["tool_calls"], number)
    return message


def _calls(given: Any, number: int) -> list[Turn]:
    calls = []
    try:
        for call in given:
            name, arguments = str(call["function"]["name"]), call["function"].get("arguments") or {}
            function = {
                "name": name,
                "arguments": dict(json.loads(arguments) if isinstance(arguments, str) else arguments),
            }
            calls.append({"id": str(call.get("id")), "type": "function", "function": function})
    except (TypeError, LookupError, ValueError, AttributeError, RecursionError):
        raise InputError(
            f"Each of the `tool_calls` of message {number} needs a `function`, with a `name` and a JSON object as its "
            "`arguments`."
        ) from None
    return calls


def _is_text_part(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str)
