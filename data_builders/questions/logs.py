"""A chat log into questions of fact and other requests, each once. No reply is the truth unless the user says so."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

from data_builders.errors import InputError
from data_builders.grading import is_refusal
from data_builders.questions.chat import is_chat
from data_builders.questions.columns import NAMES, candidates, missing_column, value_at
from data_builders.questions.facts import asks_for_a_fact
from data_builders.questions.identity import counted, question_id
from data_builders.questions.log_formats import (
    MESSAGE_COLUMNS,
    MESSAGE_NAMES,
    REQUEST_NAMES,
    LoggedChat,
    LoggedTurn,
    as_turns,
    is_a_message,
    logged_messages,
    member,
    split_cells,
    table_conversations,
)
from data_builders.questions.rows import RATING_COLUMNS, RATINGS, REPLY_COLUMNS, rating
from data_builders.questions.settings import ReadSettings
from data_builders.records import Question, stable_hash
from data_builders.tables.cells import as_text, plain, unpack
from data_builders.tables.rows import Rows

log = logging.getLogger(__name__)

LOG_COLUMNS = (*chain(*MESSAGE_COLUMNS.values()), *MESSAGE_NAMES, "request")
LONGEST_HISTORY = 20  # turns, beside the system message


@dataclass
class Exchange:
    conversation: LoggedChat
    index: int  # of the user's turn
    order: tuple[int, int]  # its place in the log
    replies: dict[str, None] = field(default_factory=dict)  # in order; several where it was asked again

    @property
    def turn(self) -> LoggedTurn:
        return self.conversation.turns[self.index]

    @property
    def history(self) -> list[LoggedTurn]:
        turns, start = self.conversation.turns, max(0, self.index - LONGEST_HISTORY)
        system = turns[:1] if start and turns[0].role == "system" else []
        return system + turns[start : self.index]


def distinct_exchanges(conversations: Sequence[LoggedChat]) -> list[Exchange]:
    """A request's earlier turns count only where the log lacks the requests that first held them."""
    found: dict[int, Exchange] = {}
    heard: dict[tuple[str, str], Exchange] = {}  # a client may shorten the history, or change the system message
    every = [item for number, conversation in enumerate(conversations) for item in _exchanges(conversation, number)]
    for key, is_repeat, exchange, reply in sorted(every, key=lambda item: item[1]):
        text = exchange.turn.text
        known = found.get(key)
        if known is None and is_repeat:
            known = heard.get((text, reply)) or heard.get((text, ""))
        if known is None:
            known = found[key] = exchange
        if reply and not (is_repeat and known.replies):
            known.replies[reply] = None
        heard.setdefault((text, reply), known)
    return sorted(found.values(), key=lambda exchange: exchange.order)


def _exchanges(conversation: LoggedChat, number: int) -> Iterator[tuple[int, bool, Exchange, str]]:
    """For each user's turn: a hash of the chat up to it, whether it is a repeat, the exchange and the reply."""
    turns, key = conversation.turns, 0
    for index, turn in enumerate(turns):
        key = stable_hash(key, turn)
        if turn.role == "user":
            reply = turns[index + 1].text if index + 1 < len(turns) and not turns[index + 1].is_disowned else ""
            is_repeat = conversation.is_request and index < len(turns) - 2
            yield key, is_repeat, Exchange(conversation, index, (number, index)), reply


def can_only_be_a_log(row: dict[str, Any], settings: ReadSettings, place: str) -> bool:
    """It has a log's layout, and would otherwise be refused for having no question column."""
    if settings.from_log is False or settings.question is not None:
        return False
    if any("question" in columns.paths for columns in candidates(tuple(row), settings, place)):
        return False
    is_a_request = isinstance(member(row, *REQUEST_NAMES), dict)
    return is_a_request or logged_messages(row) is not None or is_a_message(row, settings)


def has_replies(row: dict[str, Any], settings: ReadSettings, place: str) -> bool:
    """Whether a row is a record of what was said, as opposed to a request that is yet to be sent."""
    if can_only_be_a_log(row, settings, place):
        return True
    chat = _conversation(row, settings, place)
    return chat is not None and bool(chat.turns) and chat.turns[-1].role == "assistant"


def log_questions(rows: Rows, settings: ReadSettings, source: str) -> Iterator[tuple[LoggedChat, Question]]:
    """The turns that ask for a fact, each with its conversation."""
    if settings.answers:
        raise InputError(
            f"{source} is read as a chat log, in which `answers` names nothing. "
            "If its replies are right, set `from_log: questions_and_answers`."
        )
    with_answers = settings.from_log == "questions_and_answers" and settings.answers is not False
    exchanges = distinct_exchanges(_conversations(rows, settings, source))
    if not exchanges:
        raise InputError(f"{source}: the log has no message from a user. Check that it has rows, roles and texts.")
    faults = [_why_left_out(exchange, with_answers=with_answers) for exchange in exchanges]
    kept = [exchange for exchange, fault in zip(exchanges, faults, strict=True) if not fault]
    reasons = ", ".join(f"{count:,} {fault}" for fault, count in Counter(filter(None, faults)).most_common())
    turns, left_out = counted(len(exchanges), "distinct user turn"), f" Left out: {reasons}." if reasons else ""
    if not kept:
        raise InputError(f"{source}: the log has {turns}, and none gives a question.{left_out}")
    log.info("%s: took %s from the log's %s.%s", source, counted(len(kept), "question"), turns, left_out)
    if not with_answers:
        log.warning(
            "%s: a logged reply may be wrong, so these questions have no reference answers. `assistant` and "
            "`semantic_entropy` need none. If the replies are right, set `from_log: questions_and_answers`.",
            source,
        )
    # A later question shows the earlier ones with their replies, so they must all fall in one split.
    groups: dict[int, str] = {}
    for exchange in kept:
        chat, number = exchange.conversation, exchange.order[0]
        if number not in groups:
            first = next(turn.text for turn in chat.turns if turn.role == "user" and asks_for_a_fact(turn.text))
            groups[number] = chat.group or question_id(first, None, (), ())
        answers = _references(exchange) if with_answers else ()
        group = None if settings.group is False else groups[number]
        yield chat, replace(_question(exchange), answers=answers, group=group)


def log_requests(rows: Rows, settings: ReadSettings, source: str) -> list[Question]:
    """The turns that ask for no fact."""
    exchanges = distinct_exchanges(_conversations(rows, settings, source))
    requests = [_question(one) for one in exchanges if not (one.turn.has_attachment or asks_for_a_fact(one.turn.text))]
    if not requests:
        raise InputError(f"{source}: every turn of the log asks for a fact, so none is an ordinary request.")
    log.info("%s: took %s that ask for no fact.", source, counted(len(requests), "request"))
    return requests


def _why_left_out(exchange: Exchange, *, with_answers: bool) -> str:
    if exchange.turn.has_attachment:
        return "with an attachment"
    if not asks_for_a_fact(exchange.turn.text):
        return "that ask for no fact"
    if with_answers and not exchange.replies:
        return "with no usable reply"
    return "whose reply is a refusal" if with_answers and not _references(exchange) else ""


def _references(exchange: Exchange) -> tuple[str, ...]:
    return tuple(reply for reply in exchange.replies if not is_refusal(reply))


def _question(exchange: Exchange) -> Question:
    history = tuple({"role": turn.role, "content": turn.text or "[attachment]"} for turn in exchange.history)
    return Question(question_id(exchange.turn.text, None, (), history), exchange.turn.text, history=history)


def _conversations(rows: Rows, settings: ReadSettings, source: str) -> list[LoggedChat]:
    conversations, messages, others = [], [], []
    for place, row in rows:
        conversation = _conversation(row, settings, place)
        if conversation:
            conversations.append(conversation)
        elif is_a_message(row, settings):
            messages.append((place, row))
        else:
            others.append((place, tuple(row)))
    if others and not conversations and not messages:
        place, keys = others[0]
        raise InputError(
            f"{place}: found no chat log among {', '.join(keys[:20])}. A log has `messages`, a `request` that holds "
            "them, or a `role` and a `text` in each row. If this source is no log, give it as "
            "{path: FILE, from_log: false}."
        )
    if others:
        log.warning("%s: left out %s with no chat, such as %s.", source, counted(len(others), "row"), others[0][0])
    return [*conversations, *table_conversations(iter(messages), settings)]


def _conversation(row: dict[str, Any], settings: ReadSettings, place: str) -> LoggedChat | None:
    named = unpack(_named_value(row, settings.question)) if settings.question else None
    found = logged_messages(row | {"messages": named} if isinstance(named, list) else row) or _one_turn(row, named)
    if found is None or (named is not None and is_a_message(row, settings)):
        return None
    messages, is_request = found
    turns = as_turns([(place, message) for message in messages])
    ratings = [rating(value) for key, value in row.items() if plain(key) in RATING_COLUMNS]
    if turns and turns[-1].role == "assistant" and any(RATINGS.get(label) is False for label in ratings):
        turns.pop()
    group = as_text(_named_value(row, settings.group), place) if settings.group else None
    if settings.group and not any(plain(key) == plain(settings.group.split(".")[0]) for key in row):
        raise missing_column("group", settings.group, tuple(row), place)
    return LoggedChat(place, turns, group, is_request, split_cells(row))


def _one_turn(row: dict[str, Any], named: Any) -> tuple[list[Any], bool] | None:
    """A row of a user's text, or of the messages that were sent, beside the reply."""
    cells = {plain(key): value for key, value in row.items()}
    asked = named or next((cells[name] for name in (*NAMES["question"], "user") if cells.get(name)), None)
    column = next((name for name in (*REPLY_COLUMNS, "assistant") if name in cells), None)
    if column is None or not (isinstance(asked, str) or is_chat(asked)):
        return None
    sent, reply = unpack(asked), unpack(cells[column])
    sent = sent if is_chat(sent) else [{"role": "user", "content": asked}]
    return [*sent, *(reply if is_chat(reply) else [{"role": "assistant", "content": cells[column]}])], True


def _named_value(row: dict[str, Any], name: str) -> Any:
    return value_at({"row": row}, ("row", *name.split(".")))
