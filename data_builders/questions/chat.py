"""Chat messages, in the forms that OpenAI, Anthropic, Gemini, ShareGPT and support desks write them."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from data_builders.errors import InputError
from data_builders.grading.replies import final_reply
from data_builders.records import Message
from data_builders.tables.cells import as_text, plain

# All as `plain` spells them.
CALLS = ("tooluse", "toolcall", "functioncall")
RESULTS = ("toolresult", "toolresponse", "functionresponse")
THOUGHTS = ("thinking", "redactedthinking", "reasoning")
TEXTS = ("text", "inputtext", "outputtext")
ROLES: dict[str, str | None] = {  # None marks what neither side of the chat said
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "customer", "client", "visitor", "guest", "enduser", "contact"), "user"),
    **dict.fromkeys(("caller", "prompter", "inbound", "incoming"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "bot", "ai", "agent", "chatbot", "support", "staff"), "assistant"),
    **dict.fromkeys(("operator", "admin", "llm", "chatgpt", "claude", "gemini", "bard", "bing"), "assistant"),
    **dict.fromkeys(("outbound", "outgoing"), "assistant"),
    **dict.fromkeys(("tool", "function", "ipython", "observation", "functioncalloutput", *CALLS, *RESULTS)),
    **dict.fromkeys(("reasoning", "note", "internalnote", "event")),
}

_TOOL_AS_TEXT = re.compile(
    r"<\|?(?:tool_calls?|function_?calls?|tool_response|python_tag)\|?>|\[TOOL_(?:CALLS|RESULTS)\]|<function=\w"
    r'|<｜tool▁calls▁begin｜>|\A\{\s*"name":\s*"[\w.-]+",\s*"(?:arguments|parameters)":'
)
# Open WebUI's folded reasoning and calls, and ChatGPT's citations.
_ASIDE = re.compile(
    r'(?s)<details type="(?:reasoning|tool_calls|code_interpreter)".*?(?:</details>|\Z)|\ue200[^\ue201]{,200}\ue201'
)


class ParsedMessage(NamedTuple):
    role: str | None  # None for a call to a tool or its result: "Let me look that up" is no reply
    text: str
    other_parts: list[str]  # the kinds of those that are not text


def parse_message(message: Any, place: str) -> ParsedMessage:
    if not isinstance(message, dict):
        raise InputError(f"{place}: expected text, or a list of chat messages with `role` and `content`.")
    fields = {plain(str(key)): value for key, value in message.items() if value is not None}
    role = _role(_first(fields, "role", "from", "sender", "author", "speaker", "type"), place)
    content = _first(fields, "content", "value", "parts", "text", "message")
    if isinstance(content, dict) and "parts" in content:
        content = content["parts"]
    parts = [part for part in (content if isinstance(content, list) else [content]) if part is not None]
    kinds = [kind for kind in map(_kind, parts) if kind not in TEXTS]
    if role is None or fields.get("toolcalls") or fields.get("functioncall") or set(kinds) & set(CALLS):
        return ParsedMessage(None, "", [])
    texts = [_text(part, place) for part in parts if _kind(part) in TEXTS]
    return ParsedMessage(role, "\n".join(filter(None, texts)), kinds)


def parse_spoken(message: Any, place: str) -> ParsedMessage:
    """As `parse_message`, but also where thinking or a tool's turn is written into the text."""
    role, text, other_parts = parse_message(message, place)
    if role == "assistant":
        text = without_thinking(text)
    is_a_tools = _TOOL_AS_TEXT.search(text) if role == "assistant" else text.startswith("<tool_response>")
    return ParsedMessage(None, "", []) if is_a_tools else ParsedMessage(role, text, other_parts)


def without_thinking(reply: str) -> str:
    return final_reply(_ASIDE.sub("", reply))


def is_disowned(message: dict[str, Any]) -> bool:
    """Whether a reply has OpenAI's `weight: 0`, which keeps it out of training, or Open WebUI's thumbs down."""
    annotation = message.get("annotation")
    return message.get("weight") in (0, "0") or (isinstance(annotation, dict) and annotation.get("rating") == -1)


def ends_disowned(turns: Any, place: str) -> bool:
    """Whether the assistant's last reply is disowned. Earlier ones are only its context."""
    if not isinstance(turns, list):
        return False
    replies = [turn for turn in turns if parse_message(turn, place).role == "assistant"]
    return bool(replies) and is_disowned(replies[-1])


def as_messages(turns: Any, place: str, parse: Callable[[Any, str], ParsedMessage] = parse_message) -> list[Message]:
    """The text of each message. What a model thought, its calls to tools and their results are left out."""
    messages = []
    for turn in turns if isinstance(turns, list) else [None]:
        role, text, other_parts = parse(turn, place)
        if set(other_parts) - {*THOUGHTS, *RESULTS}:
            raise InputError(f"{place}: a message has a part that is not text. Only text can be read.")
        if role and (text or not other_parts):
            messages.append({"role": role, "content": text})
    return messages


def uses_tools(turns: Any, place: str) -> bool:
    """Whether `as_messages` leaves out a call to a tool, or what one returned."""
    if not isinstance(turns, list):
        return False
    messages = [parse_message(turn, place) for turn in turns if isinstance(turn, dict)]
    return any(message.role is None or set(message.other_parts) & set(RESULTS) for message in messages)


def is_chat(value: Any) -> bool:
    if not isinstance(value, list) or not value:
        return False
    return all(isinstance(turn, dict) and "role" in turn and "content" in turn for turn in value)


def split_chat(turns: Any, place: str) -> tuple[list[Message], str, str]:
    """The turns before the last user message, that message, and the reply to it (empty when there is none)."""
    messages = as_messages(turns, place, parse_spoken)
    asked = [i for i, message in enumerate(messages) if message["role"] == "user"]
    if not asked:
        raise InputError(f"{place}: the chat has no user message to take as the question. Add one or remove the row.")
    reply = last_reply(turns, place) if asked[-1] < len(messages) - 1 else ""
    return messages[: asked[-1]], messages[asked[-1]]["content"], reply


def last_reply(turns: list[Any], place: str) -> str:
    """Empty where it is disowned, or where the chat stops at a call to a tool."""
    for turn in reversed(turns):
        role, text, _ = parse_spoken(turn, place)
        if role != "system":
            return text if role == "assistant" and not is_disowned(turn) else ""
    return ""


def _role(value: Any, place: str) -> str | None:
    name = as_text(_first(value, "role", "type") if isinstance(value, dict) else value, place)
    if plain(name) in ROLES:
        return ROLES[plain(name)]
    words = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)
    roles = [ROLES[word.lower()] for word in words if word.lower() in ROLES]
    if not roles:
        raise InputError(f"{place}: a message has the role {name[:40]!r}. Use system, user, assistant or tool.")
    return roles[-1]  # a "customer support agent" is an agent


def _kind(part: Any) -> str:
    """Gemini's parts have no type, and are told by their key."""
    if not isinstance(part, dict):
        return "text"
    if part.get("thought"):
        return "thinking"
    keys = [key for key, value in part.items() if value is not None]
    return plain(
        str(part.get("type") or part.get("content_type") or ("text" if "text" in keys or not keys else keys[0]))
    )


def _text(part: Any, place: str) -> str:
    while isinstance(part, dict):
        part = _first(part, "text", "value", "content")
    return as_text(part, place)


def _first(fields: dict[str, Any], *keys: str) -> Any:
    """Arrow gives every object every key, with null where it had none."""
    return next((fields[key] for key in keys if fields.get(key) is not None), None)
