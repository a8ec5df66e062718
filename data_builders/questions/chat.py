"""Questions that are written as chat messages."""

from typing import Any

from data_builders.errors import InputError
from data_builders.records import Message
from data_builders.tables.cells import as_text

ROLES = {"system": "system", "user": "user", "human": "user", "assistant": "assistant", "gpt": "assistant"}


def as_messages(turns: Any, place: str) -> list[Message]:
    """From role/content or ShareGPT's from/value; content may be a list of text parts."""
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise InputError(f"{place}: expected text, or a list of chat messages with `role` and `content`.")
    messages = []
    for turn in turns:
        role = as_text(turn.get("role", turn.get("from")), place).lower()
        if role not in ROLES:
            raise InputError(f"{place}: a message has the role {role!r}. Use system, user or assistant.")
        content = turn.get("content", turn.get("value"))
        if isinstance(content, list):
            if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
                raise InputError(f"{place}: a message has a part that is not text. Only text can be read.")
            content = "\n".join(part["text"] for part in content)
        messages.append({"role": ROLES[role], "content": as_text(content, place)})
    return messages


def split_chat(turns: Any, place: str) -> tuple[list[Message], str, str]:
    """The turns before the last user message, that message, and the reply to it (empty when there is none)."""
    messages = as_messages(turns, place)
    asked = [i for i, message in enumerate(messages) if message["role"] == "user"]
    if not asked:
        raise InputError(f"{place}: the chat has no user message to take as the question. Add one or remove the row.")
    replies = [message["content"] for message in messages[asked[-1] :] if message["role"] == "assistant"]
    return messages[: asked[-1]], messages[asked[-1]]["content"], replies[-1] if replies else ""
