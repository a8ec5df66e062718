"""Questions that are written as chat messages."""

from typing import Any

from data_builders.errors import InputError
from data_builders.records import Message
from data_builders.tables.cells import as_text

ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "bot", "ai"), "assistant"),
}
TOOL_ROLES = ("tool", "function", "ipython", "observation", "function_call", "tool_call", "tool_response")
CALL_PARTS = ("tool_use", "tool_call", "function_call")
RESULT_PARTS = ("tool_result", "tool_response")
# What a model thought, and what a tool returned, is neither question nor answer.
SILENT_PARTS = ("thinking", "redacted_thinking", "reasoning", *RESULT_PARTS)


def as_messages(turns: Any, place: str) -> list[Message]:
    """From role/content or ShareGPT's from/value. Calls to tools and their results are left out."""
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise InputError(f"{place}: expected text, or a list of chat messages with `role` and `content`.")
    messages = []
    for turn in turns:
        if _is_for_a_tool(turn, place):
            continue
        role, content, parts = _role(turn, place), _content(turn), _parts(turn)
        if role not in ROLES:
            raise InputError(f"{place}: a message has the role {role!r}. Use system, user or assistant.")
        spoken = [part for part in parts if _kind(part) not in SILENT_PARTS]
        if parts and not spoken:
            continue
        if isinstance(content, list | dict):
            content = "\n".join(_part_text(part, place) for part in spoken)
        messages.append({"role": ROLES[role], "content": as_text(content, place)})
    return messages


def uses_tools(turns: Any, place: str) -> bool:
    """Whether `as_messages` leaves out a call to a tool, or what one returned."""
    if not isinstance(turns, list):
        return False
    return any(
        _is_for_a_tool(turn, place) or any(_kind(part) in RESULT_PARTS for part in _parts(turn))
        for turn in turns
        if isinstance(turn, dict)
    )


def is_chat(value: Any) -> bool:
    if not isinstance(value, list) or not value:
        return False
    return all(isinstance(turn, dict) and "role" in turn and "content" in turn for turn in value)


def split_chat(turns: Any, place: str) -> tuple[list[Message], str, str]:
    """The turns before the last user message, that message, and the reply to it (empty when there is none)."""
    messages = as_messages(turns, place)
    asked = [i for i, message in enumerate(messages) if message["role"] == "user"]
    if not asked:
        raise InputError(f"{place}: the chat has no user message to take as the question. Add one or remove the row.")
    return messages[: asked[-1]], messages[asked[-1]]["content"], last_reply(messages[asked[-1] :])


def last_reply(messages: list[Message]) -> str:
    return next((message["content"] for message in reversed(messages) if message["role"] == "assistant"), "")


def _is_for_a_tool(turn: dict[str, Any], place: str) -> bool:
    if _role(turn, place) in TOOL_ROLES or _first(turn, "tool_calls", "function_call"):
        return True
    return any(_kind(part) in CALL_PARTS for part in _parts(turn))


def _role(turn: dict[str, Any], place: str) -> str:
    return as_text(_first(turn, "role", "from"), place).lower()


def _content(turn: dict[str, Any]) -> Any:
    return _first(turn, "content", "value", "parts")


def _parts(turn: dict[str, Any]) -> list[Any]:
    content = _content(turn)
    return content if isinstance(content, list) else [content]


def _kind(part: Any) -> Any:
    return part.get("type") if isinstance(part, dict) else "text"


def _first(values: dict[str, Any], *keys: str) -> Any:
    """Arrow gives every object every key, with null where it had none."""
    return next((values[key] for key in keys if values.get(key) is not None), None)


def _part_text(part: Any, place: str) -> str:
    text = part
    if isinstance(part, dict):
        is_text = part.get("type") in ("text", "input_text", "output_text")
        text = _first(part, "text", "value", "content") if is_text else part.get("text")
    if isinstance(text, dict):  # {"type": "text", "text": {"value": ...}}
        text = text.get("value")
    if not isinstance(text, str):
        raise InputError(f"{place}: a message has a part that is not text. Only text can be read.")
    return text
