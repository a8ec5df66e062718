"""The forms of a chat log into plain chats: a row holds a conversation, a call to a chat API, or one message."""

import logging
import sys
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from itertools import pairwise
from typing import Any, NamedTuple

import dateutil.parser

from data_builders.errors import InputError
from data_builders.questions.chat import is_disowned, parse_spoken
from data_builders.questions.columns import missing_column
from data_builders.questions.settings import ReadSettings
from data_builders.tables.cells import as_text, plain, unpack, with_plain_spaces
from data_builders.tables.rows import SPLIT_COLUMNS, Rows

log = logging.getLogger(__name__)

UNNAMED = "\0"  # before the name of a file, in place of a conversation's
LONGEST_PAUSE = 30 * 60  # seconds within a conversation that has no name
LONGEST_UNNAMED = 40  # messages

ATTACHMENTS = ("image", "audio", "video", "file", "document", "inlinedata")

MESSAGE_NAMES = ("messages", "conversations", "conversation", "chat", "turns", "dialogue", "contents", "chatmessages")
REQUEST_NAMES = ("request", "requestbody", "req", "body")
RESPONSE_NAMES = ("response", "responsebody", "res")

# In order of preference, as `plain` spells them.
_MESSAGE_COLUMNS = {
    "conversation": "conversationid convid sessionid threadid chatid dialogid dialogueid ticketid conversation "
    "session thread chat ticket",
    "role": "role senderrole authorrole sendertype authortype speaker sender author from direction",
    "text": "text content message messagetext body utterance",
    "time": "timestamp createdat created sentat datetime time turn turnindex turnid sequence seq position date",
}
MESSAGE_COLUMNS = {part: tuple(names.split()) for part, names in _MESSAGE_COLUMNS.items()}


@dataclass(frozen=True, slots=True)
class LoggedTurn:
    role: str
    text: str
    has_attachment: bool = False
    is_disowned: bool = field(default=False, repr=False)  # it stays in the history, but is no reference


@dataclass(frozen=True)
class LoggedChat:
    place: str
    turns: list[LoggedTurn]
    group: str | None = None
    is_request: bool = False  # only its last exchange is new; the rest repeats earlier requests
    split: dict[str, Any] = field(default_factory=dict)  # the cells of its row that name a split


def as_turns(messages: list[tuple[str, Any]]) -> list[LoggedTurn]:
    """From messages with their places. Many chat templates accept only turns that alternate, the user's first."""
    turns: list[LoggedTurn] = []
    for place, message in messages:
        turn = _turn(message, place)
        if turn is None:
            continue
        has_begun = bool(turns) and turns[-1].role != "system"
        if turn.role == ("system" if has_begun else "assistant"):  # a notice, or the greeting of a chat window
            continue
        if not turns or turns[-1].role != turn.role:
            turns.append(turn)
        elif not f"\n{turns[-1].text}".endswith(f"\n{turn.text}") or turn.has_attachment:  # else it was sent twice
            text = f"{turns[-1].text}\n{turn.text}".strip()
            has_attachment = turns[-1].has_attachment or turn.has_attachment
            turns[-1] = LoggedTurn(turn.role, text, has_attachment, turns[-1].is_disowned or turn.is_disowned)
    return turns


def _turn(message: Any, place: str) -> LoggedTurn | None:
    role, text, other_parts = parse_spoken(message, place)
    has_attachment = any(word in kind for kind in other_parts for word in ATTACHMENTS)
    if role is None or not (text or has_attachment):
        return None
    # Interned, since a log of requests repeats each turn many times.
    return LoggedTurn(
        role, sys.intern(with_plain_spaces(unicodedata.normalize("NFC", text))), has_attachment, is_disowned(message)
    )


def logged_messages(row: dict[str, Any]) -> tuple[list[Any], bool] | None:
    """The messages with the response as the last, and whether the row is a request. None where it holds no chat."""
    request, response = _inside(row, REQUEST_NAMES), _inside(row, RESPONSE_NAMES)
    request = request if isinstance(request, dict) else row
    messages = member(request, *MESSAGE_NAMES)
    if messages is None:
        messages = _responses_input(request, response)
    if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
        return None
    system = member(request, "system", "systemprompt", "instructions")
    opening = [{"role": "system", "content": system}] if system else []
    return [*opening, *messages, *response_messages(response)], request is not row or response is not None or _is_sent(
        row
    )


def member(value: Any, *names: str) -> Any:
    """Under the first of the names that it has. Logs often hold JSON as text."""
    fields = {plain(str(key)): field for key, field in value.items()} if isinstance(value, dict) else {}
    return next((unpack(fields[name]) for name in names if fields.get(name) not in (None, "")), None)


def _is_sent(row: dict[str, Any]) -> bool:
    """A request that was logged without its response."""
    messages = member(row, "messages")
    return "model" in row and bool(messages) and member(messages[-1], "role") != "assistant"


def _inside(row: dict[str, Any], names: tuple[str, ...]) -> Any:
    value = member(row, *names)
    return member(value, "body") or value


def _responses_input(request: dict[str, Any], response: Any) -> Any:
    """OpenAI's Responses API. A request for embeddings has an `input` too, but gets no `output`."""
    given = member(request, "input")
    if isinstance(given, str):
        return [{"role": "user", "content": given}] if isinstance(member(response, "output"), list) else None
    return given


def response_messages(response: Any) -> list[Any]:
    """Empty for an error, and where the length limit cut the reply."""
    if isinstance(response, str):
        return [] if response.startswith(("data:", "event:")) else [{"role": "assistant", "content": response}]
    choice = _first_choice(response)
    if member(choice or response, "finishreason", "stopreason", "status") in ("length", "max_tokens", "incomplete"):
        return []
    output = member(response, "output")
    if isinstance(output, list):
        return [item for item in output if member(item, "role") == "assistant"]
    message = member(choice or response, "message") or response
    return [message | {"role": "assistant"}] if member(message, "content") else []


def _first_choice(response: Any) -> Any:
    choices = member(response, "choices")
    return choices[0] if isinstance(choices, list) and choices else None


class LoggedMessage(NamedTuple):
    place: str
    message: dict[str, Any]
    time: str
    split: dict[str, Any]


def is_a_message(row: dict[str, Any], settings: ReadSettings) -> bool:
    return bool(_column(row, "role") and (settings.question or _column(row, "text")))


def table_conversations(rows: Rows, settings: ReadSettings) -> Iterator[LoggedChat]:
    """Conversations may be interleaved, and the newest message may come first."""
    logged: dict[str, list[LoggedMessage]] = {}
    for place, row in rows:
        text = _named(row, "question", settings.question, place) or _column(row, "text")
        content = row.get(text)
        parts = unpack(content)
        if isinstance(parts, list) and parts and all(isinstance(part, dict) and "type" in part for part in parts):
            content = parts
        calls = unpack(row.get("tool_calls"))
        message = {"role": row.get(_column(row, "role")), "content": content, "tool_calls": calls}
        entry = LoggedMessage(place, message, _time(row, place), split_cells(row))
        logged.setdefault(_conversation(row, settings, place), []).append(entry)
    times = {name: _moments(entries) for name, entries in logged.items()}
    steps = [later - earlier for moments in times.values() for earlier, later in pairwise(moments)]
    is_newest_first = sum(step < 0 for step in steps) > sum(step > 0 for step in steps)
    for name, entries in logged.items():
        pairs = list(zip(times[name], entries, strict=True))
        pairs = sorted(pairs[::-1] if is_newest_first else pairs, key=lambda pair: pair[0])  # ties keep their order
        for chat in _unnamed_chats(pairs) if name.startswith(UNNAMED) else [[entry for _, entry in pairs]]:
            turns = as_turns([(entry.place, entry.message) for entry in chat])
            yield LoggedChat(chat[0].place, turns, split=chat[0].split)


def split_cells(row: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in row.items() if plain(key) in SPLIT_COLUMNS}


def _unnamed_chats(timed: list[tuple[float, LoggedMessage]]) -> list[list[LoggedMessage]]:
    """A long pause ends a conversation. In what is still too long for one, each message of a user begins one."""
    sittings = [[timed[0][1]]]
    for (earlier, _), (later, entry) in pairwise(timed):
        if later - earlier > LONGEST_PAUSE:
            sittings.append([])
        sittings[-1].append(entry)
    chats: list[list[LoggedMessage]] = []
    for sitting in sittings:
        for entry in sitting:
            is_too_long = len(sitting) > LONGEST_UNNAMED
            if entry is sitting[0] or (is_too_long and parse_spoken(entry.message, entry.place).role == "user"):
                chats.append([])
            chats[-1].append(entry)
    if len(chats) > 1:
        source = timed[0][1].place.rpartition(", ")[0]
        log.warning("%s: no column names the conversations, so the log was cut into %d.", source, len(chats))
    return chats


def _column(row: dict[str, Any], part: str) -> str:
    keys = {plain(key): key for key in row}
    return next((keys[name] for name in MESSAGE_COLUMNS[part] if name in keys), "")


def _named(row: dict[str, Any], key: str, name: str | bool | None, place: str) -> str:
    if not isinstance(name, str):
        return ""
    found = [column for column in row if plain(column) == plain(name)]
    if not found:
        raise missing_column(key, name, tuple(row), place)
    return found[0]


def _conversation(row: dict[str, Any], settings: ReadSettings, place: str) -> str:
    column = _named(row, "group", settings.group, place) or _column(row, "conversation")
    if not column and len(row) == 2 + bool(_column(row, "time")):
        return UNNAMED + place.rpartition(", ")[0]  # no column could name one
    if not column:
        raise InputError(
            f"{place}: no column among {', '.join(row)} says which conversation a message belongs to. "
            "Name it with `group: NAME`."
        )
    name = as_text(row[column], place)
    if not name:
        raise InputError(f"{place}: `{column}` is empty, so the message belongs to no conversation. Fill it in.")
    return name


def _time(row: dict[str, Any], place: str) -> str:
    column = _column(row, "time")
    day = next((key for key in row if plain(key) == "date"), None) if plain(column) == "time" else None
    return " ".join(as_text(row[key], place) for key in (day, column) if key).strip()


def _moments(entries: list[LoggedMessage]) -> list[float]:
    """Whether 01/02 has its day first is settled by the reading that makes the conversation shortest."""
    if not all(entry.time for entry in entries):
        return [0.0] * len(entries)
    readings = [[_moment(entry, day_first=day_first) for entry in entries] for day_first in (False, True)]
    return min(readings, key=lambda moments: max(moments) - min(moments))


def _moment(entry: LoggedMessage, *, day_first: bool) -> float:
    """In seconds. A large number counts milliseconds."""
    if entry.time.replace(".", "", 1).isdecimal():
        number = float(entry.time)
        is_days = 30_000 < number < 80_000  # as a spreadsheet counts
        return number * 86_400 if is_days else number / 1000 if number > 1e11 else number
    try:
        moment = dateutil.parser.parse(entry.time, dayfirst=day_first and not entry.time[:4].isdecimal())
        return (moment - datetime(1970, 1, 1, tzinfo=UTC if moment.tzinfo else None)).total_seconds()
    except (ValueError, OverflowError):
        raise InputError(
            f"{entry.place}: {entry.time[:40]!r} is no time by which to order messages. "
            "Write it as 2025-03-31 14:05:00, or as a number."
        ) from None
