"""Builders' output as rows in TRL's conversational formats."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from data_builders.builders.records import Builder, Built, Example, Judged, Labelled, Pair
from data_builders.errors import InputError
from data_builders.grading import UNSURE, is_refusal
from data_builders.prompts import question_messages
from data_builders.questions import read_rows
from data_builders.questions.chat import as_messages, ends_disowned, uses_tools
from data_builders.questions.identity import counted
from data_builders.questions.rows import RATING_COLUMNS, RATINGS, are_classes, rating
from data_builders.records import Keep, Message, Question, stable_hash
from data_builders.tables.cells import plain, unpack
from data_builders.trainers import TRAINERS

log = logging.getLogger(__name__)

Row = dict[str, Any]
CHAT_ID = "chat-"  # begins the id of a row of general chat
GivenPair = tuple[list[Message], str, str]  # a prompt, the chosen reply and the rejected one


@dataclass
class RowWriter:
    """Keeps count of the mix as rows go by."""

    builder: Builder
    trainer: str
    refusals: Sequence[str]
    system: str | None = None
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    passages: bool = True
    counts: Counter[str] = field(default_factory=Counter)
    weights: dict[bool, float] = field(default_factory=lambda: {True: 0.0, False: 0.0})  # by whether it refuses

    @property
    def refusal_share(self) -> float:
        return self.weights[True] / (sum(self.weights.values()) or 1)

    def rows(self, items: Iterable[Labelled]) -> Iterator[Row]:
        for item in items:
            built = list(self.builder.function(item) or ())
            self.counts["questions_without_rows"] += 0 if built else 1
            self.counts["rows"] += len(built)
            yield from (self._row(item, one) for one in built)

    def chat_rows(self, chats: Sequence[list[Message]], share: float, seed: int) -> Iterator[Row]:
        """General chats to follow the rows so far, making up `share` of the set if there are enough."""
        wanted = round(self.counts["rows"] * share / (1 - share))
        for chat in sorted(chats, key=lambda chat: stable_hash(seed, chat))[:wanted]:
            self.counts["chat_rows"] += 1
            self.weights[False] += 1
            yield {"id": f"{CHAT_ID}{stable_hash(chat):x}", **self._prompt(chat[:-1]), "completion": chat[-1:]}

    def pair_rows(self, pairs: Sequence[GivenPair]) -> Iterator[Row]:
        for prompt, chosen, rejected in pairs:
            self.counts["rows"] += 1
            self.weights[self._refuses(chosen)] += 1
            replies = {"chosen": _turn(chosen), "rejected": _turn(rejected)}
            yield {"id": f"pair-{stable_hash(prompt):x}", **self._prompt(prompt), **replies}

    def _row(self, item: Labelled, built: Built) -> Row:
        expected = TRAINERS[self.trainer].record
        if not isinstance(built, expected):
            raise InputError(
                f"The builder `{self.builder.name}` gave {type(built).__name__}, and the {self.trainer} trainer needs "
                f"{expected.__name__}. Change the builder or the round's `trainer`."
            )
        if isinstance(built, Question):
            return {
                "id": built.id,
                **self._prompt(question_messages(built, self.passages)),
                "question": built.to_json(),
            }
        # A question that the builder hands back is shown as it is, passage included.
        turns = question_messages(built.question or item.question, self.passages or built.question is not None)
        row = {"id": item.question.id, **self._prompt(turns)}
        reasoning = self._own_reasoning(item, built)
        if reasoning:
            row["reasoning"] = reasoning
        if isinstance(built, Pair):
            self.weights[self._refuses(built.chosen)] += 1
            return row | {"chosen": _turn(built.chosen), "rejected": _turn(built.rejected)}
        if isinstance(built, Judged):
            self.weights[self._refuses(built.reply)] += built.desirable
            return row | {"completion": _turn(built.reply), "label": bool(built.desirable)}
        if isinstance(built, Keep):
            self.counts["kept_rows"] += 1
            row |= {"keep": True} | ({"cut": True} if built.cut else {})
        if built.masked:
            row["masked"] = built.masked
        if not built.weight > 0:
            raise InputError(f"The builder `{self.builder.name}` gave the weight {built.weight}; it must be above 0.")
        self.weights[self._refuses(built.reply)] += built.weight
        return row | {"completion": _turn(built.reply)} | ({} if built.weight == 1 else {"weight": built.weight})

    def _own_reasoning(self, item: Labelled, built: Example | Pair | Judged) -> str | None:
        """What a thinking model wrote before this reply, or before one like it. A refusal takes a wrong reply's."""
        # A head is asked without any, and a right reply's would give its target away.
        if item.samples is None or built.question is not None or self.builder.needs.trains_head:
            return None
        texts = [built.chosen, built.rejected] if isinstance(built, Pair) else [built.reply]
        # Samples come first: training on them keeps the reasoning as it was, where greedy ones would narrow it.
        finished = [reply for reply in (*item.samples.replies, item.samples.greedy) if reply.reasoning and reply.text]
        same = [reply for text in texts for reply in finished if reply.text == text]
        if finished and self._refuses(texts[0]):
            alike = sorted(finished, key=lambda reply: reply.verdict == "correct")
        else:
            alike = [reply for reply in finished if reply.verdict == "correct"]
        return next((reply.reasoning for reply in (*same, *alike)), None)

    def _prompt(self, turns: list[Message]) -> Row:
        if self.system and turns[0]["role"] != "system":
            turns = [{"role": "system", "content": self.system}, *turns]
        return {"prompt": turns} | ({"chat_template_kwargs": self.template_kwargs} if self.template_kwargs else {})

    def _refuses(self, reply: str) -> bool:
        return reply in self.refusals or reply.endswith(UNSURE) or is_refusal(reply, self.refusals)


def read_chats(source: str) -> list[list[Message]]:
    """Rows with `messages`, or with `prompt` and `completion`. The last turn is the one trained on."""
    chats, labels, with_tools, disowned = [], [], 0, 0
    for place, cells in read_rows(source):
        row = {str(name).strip().lower(): value for name, value in cells.items()}
        whole = row.get("messages") or row.get("conversations")
        if any(uses_tools(turns, place) for turns in (whole, row.get("prompt"), row.get("completion"))):
            with_tools += 1
            continue
        if whole:
            chat = as_messages(whole, place)
        elif row.get("prompt") and row.get("completion"):
            chat = _turns(row["prompt"], "user", place) + _turns(row["completion"], "assistant", place)
        else:
            raise InputError(f"{place}: chat data needs `messages`, or `prompt` and `completion`.")
        if len(chat) < 2 or chat[-1]["role"] != "assistant":
            raise InputError(f"{place}: a chat must end with the assistant's reply to an earlier turn.")
        if ends_disowned(whole or row["completion"], place):
            disowned += 1
            continue
        chats.append(chat)
        labels.append(next((rating(row[name]) for name in row if plain(name) in RATING_COLUMNS), ""))
    if disowned and not chats:
        raise InputError(f"{source}: no chat is left to train on. Give some a last reply without `weight: 0`.")
    if disowned:
        log.warning(
            "%s: left out %s whose last reply has `weight: 0` or a thumbs down.", source, counted(disowned, "chat")
        )
    _report_tools(source, "chat", left_out=with_tools, kept=len(chats))
    good = [chat for chat, label in zip(chats, labels, strict=True) if RATINGS.get(label) is not False]
    if len(good) == len(chats) or are_classes(labels):
        return chats
    bad = counted(len(chats) - len(good), "chat")
    if not good:
        raise InputError(f"{source}: every chat is labelled false, so there is none to train on.")
    log.warning("%s: left out %s whose reply is labelled false.", source, bad)
    return good


def read_pairs(source: str) -> list[GivenPair]:
    """Rows with `prompt`, `chosen` and `rejected`. Without a prompt, the two are chats that differ in the last turn."""
    pairs, with_tools = [], 0
    for place, cells in read_rows(source):
        row = {str(name).strip().lower(): unpack(value, plural=False) for name, value in cells.items()}
        if not (row.get("chosen") and row.get("rejected")):
            raise InputError(f"{place}: a preference pair needs `chosen` and `rejected`, beside its `prompt`.")
        if any(uses_tools(row.get(name), place) for name in ("prompt", "question", "chosen", "rejected")):
            with_tools += 1
            continue
        chosen, rejected = (_turns(row[name], "assistant", place) for name in ("chosen", "rejected"))
        asked = row.get("prompt") or row.get("question")
        prompt = chosen[:-1] or (_turns(asked, "user", place) if asked else [])
        if not prompt or chosen[:-1] != rejected[:-1]:
            raise InputError(f"{place}: `chosen` and `rejected` must reply to one and the same `prompt`.")
        pairs.append((prompt, chosen[-1]["content"], rejected[-1]["content"]))
    _report_tools(source, "pair", left_out=with_tools, kept=len(pairs))
    if not pairs:
        raise InputError(f"{source} holds no preference pairs.")
    return pairs


def _report_tools(source: str, noun: str, *, left_out: int, kept: int) -> None:
    reason = "Without the tool's turns, a reply would teach the model to make up what the tool returned."
    if left_out and not kept:
        raise InputError(f"{source}: every {noun} uses a tool. {reason} Use data without tools.")
    if left_out:
        log.warning("%s: left out %s in which a tool is used. %s", source, counted(left_out, noun), reason)


def _turns(cell: Any, role: str, place: str) -> list[Message]:
    return as_messages(cell if isinstance(cell, list) else [{"role": role, "content": cell}], place)


def _turn(reply: str) -> list[Message]:
    return [{"role": "assistant", "content": reply}]
