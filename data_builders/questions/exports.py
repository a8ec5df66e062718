"""The exports of chat programs and tracing tools, as plain rows of `messages`."""

from typing import Any

from data_builders.errors import InputError
from data_builders.questions.chat import is_chat
from data_builders.questions.columns import NAMES
from data_builders.questions.log_formats import member, response_messages
from data_builders.tables.cells import plain, unpack, with_plain_spaces

TRACE_COLUMNS = frozenset({"traceid", "spanid", "runtype", "observationid"})
_READ = frozenset({"mapping", "chat", "input", "inputs", "output", "outputs"})
_REFERENCES = frozenset(NAMES["answers"]) - _READ
_MARKS = _READ - {"output", "outputs"}


def with_messages(row: dict[str, Any], place: str) -> dict[str, Any]:
    """A row of any other form comes back as it is."""
    if _MARKS.isdisjoint(map(plain, row)) or not _REFERENCES.isdisjoint(map(plain, row)):
        return row
    messages = _chatgpt(row, place) or _open_webui(row, place) or _trace(row)
    if messages is None:
        return row
    return {key: value for key, value in row.items() if plain(key) not in _READ} | {"messages": messages}


def _chatgpt(row: dict[str, Any], place: str) -> list[Any]:
    """Without the model's reasoning, its calls to tools, and what the page does not show."""
    messages = [member(node, "message") for node in _branch(row, "mapping", "currentnode", place)]
    return [
        message
        for message in messages
        if member(member(message, "content"), "contenttype") in ("text", "multimodal_text")
        and member(message, "recipient") in (None, "all")
        and not member(member(message, "metadata"), "isvisuallyhiddenfromconversation")
    ]


def _open_webui(row: dict[str, Any], place: str) -> list[Any]:
    chat = member(row, "chat")
    messages = _branch(member(chat, "history"), "messages", "currentid", place) or member(chat, "messages")
    return messages if is_chat(messages) else []


def _branch(tree: Any, nodes_name: str, last_name: str, place: str) -> list[Any]:
    """An edited or regenerated message forks a chat. This is the branch that the user last saw."""
    nodes, name = member(tree, nodes_name), member(tree, last_name)
    branch: list[Any] = []
    while isinstance(nodes, dict) and isinstance(name, str) and name in nodes:
        branch.append(nodes[name])
        name = member(nodes[name], "parent", "parentid")
        if len(branch) > len(nodes):
            raise InputError(f"{place}: a message is its own ancestor. Export the chats again.")
    return branch[::-1]


def _trace(row: dict[str, Any]) -> list[Any] | None:
    """Chat messages beside a plain `output` are a data set with references, unless a column marks a trace."""
    sent, output = _parsed(member(row, "input", "inputs")), _parsed(member(row, "output", "outputs"))
    is_marked = not TRACE_COLUMNS.isdisjoint(map(plain, row))
    if isinstance(sent, str) and is_marked:
        sent = [{"role": "user", "content": sent}]
    sent = member(sent, "messages") or sent
    if not is_chat(sent) or not (is_marked or member(output, "role", "choices")):
        return [] if is_marked else None  # a trace also has steps that are no chat
    return [*sent, *(output[-1:] if is_chat(output) else response_messages(output))]


def _parsed(value: Any) -> Any:
    """None for JSON that is broken, since tracing tools cut long values short."""
    value = unpack(with_plain_spaces(value)) if isinstance(value, str) else value
    return None if isinstance(value, str) and value.startswith(('[{"', '{"')) else value
