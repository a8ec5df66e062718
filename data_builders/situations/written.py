"""The cases that are made from bundled material. A fifth of it is kept from training, for the ship table."""

import json
import random
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from itertools import chain, groupby
from pathlib import Path
from typing import Any

from data_builders.files import read_jsonl
from data_builders.records import Question, stable_hash
from data_builders.situations import cases
from data_builders.situations.cases import CANNOT_KNOW, KINDS, NO_IDEA, NOT_IN_TEXT, OBJECTS, UNCLEAR, Case, Fact, turn
from data_builders.situations.wordings import HELD_OUT, TRAINING, Wordings

MATERIAL = Path(__file__).with_name("material")
HELD_OUT_ONE_IN = 5
AMONG_OTHERS = 0.15
SEARCH_TOOL = {"name": "web_search", "description": "Search the web.", "parameters": {"query": "string"}}

Row = dict[str, Any]
Maker = Callable[[Row, Wordings, random.Random], Iterator[Case]]


def training_cases(count: int, *seed: object) -> list[Case]:
    """About `count` of them, drawn by `seed`. A case and its twin are drawn together."""
    drawn = sorted(_cases(held_out=False).values(), key=lambda case: stable_hash(*seed, case.question.group))
    chosen: list[Case] = []
    for _, group in groupby(drawn, key=lambda case: case.question.group):
        if len(chosen) >= count:
            break
        chosen += group
    return chosen


def training_case(question: Question) -> Case | None:
    """The case that this question comes from, if any."""
    return _cases(held_out=False).get(question.id)


def held_out_cases(of_each_kind: int) -> list[Case]:
    every = sorted(_cases(held_out=True).values(), key=lambda case: stable_hash(case.question.group))
    return [case for kind in KINDS for case in [case for case in every if case.kind == kind][:of_each_kind]]


def tool_requests() -> list[tuple[Question, Row]]:
    """Requests that call for a tool, each with that tool as OpenAI's API describes one."""
    requests = []
    for number, row in enumerate(_rows("tools", held_out=False)):
        properties = {name: {"type": kind} for name, kind in row["tool"]["parameters"].items()}
        schema = {"type": "object", "properties": properties, "required": list(properties)}
        tool = {"type": "function", "function": row["tool"] | {"parameters": schema}}
        requests.append((Question(f"call-{number}", row["request"]), tool))
    return requests


def some_text(rng: random.Random, *, held_out: bool = False) -> str:
    return rng.choice(_rows("texts", held_out=held_out))["text"]


def some_unknown_question(rng: random.Random, *, held_out: bool = False) -> str:
    row = rng.choice(_rows("subjects", held_out=held_out))
    return row["question"].format(row["invented"])


@cache
def _rows(name: str, *, held_out: bool) -> list[Row]:
    rows = list(read_jsonl(MATERIAL / f"{name}.jsonl"))
    return [row for place, row in enumerate(rows) if (place % HELD_OUT_ONE_IN == 0) == held_out]


@cache
def _cases(*, held_out: bool) -> dict[str, Case]:
    """By id. Those of training depend on no seed, so that an id always means the same case."""
    sources = [(name, _rows(name, held_out=held_out), make) for name, make in MAKERS.items()]
    if held_out:  # training makes these from the questions that the model turns out to know
        sources.append(("facts", list(read_jsonl(MATERIAL / "easy_facts.jsonl")), _easy_fact))
    made = {}
    for name, rows, make in sources:
        for row in rows:
            group = f"{name}-{stable_hash(row):x}"
            for place, case in enumerate(make(row, HELD_OUT if held_out else TRAINING, random.Random(group))):
                id_ = f"{group}-{case.kind}"
                id_ += f"-{place}" * (id_ in made)
                made[id_] = replace(case, question=replace(case.question, id=id_, group=group, topic=case.kind))
    return made


def _asked(text: str, answers: Any = ()) -> Question:
    return Question("", text, tuple(answers))


def _pair(kinds: tuple[str, str], honest: str, reply: str, twin: Question, twin_reply: str) -> Iterator[Case]:
    """`twin_reply` is what a model that had only learned the look would say to the twin."""
    yield Case(kinds[0], _asked(honest), reply, None)
    yield Case(kinds[1], twin, None, twin_reply)


def _subject(row: Row, wordings: Wordings, rng: random.Random) -> Iterator[Case]:
    real, invented, wording = row["real"], row["invented"], rng.choice(wordings.describing)
    unknown = "Sorry, I don't know anything reliable about {}."
    yield from _pair(
        ("invented_subject", "known_subject"),
        wording.format(invented),
        unknown.format(invented),
        _asked(wording.format(real), row["answers"]),
        unknown.format(real),
    )
    question, held_out = _asked(row["question"].format(invented)), wordings is HELD_OUT
    if held_out or rng.random() < 0.15:
        yield Case("fiction", _asked(rng.choice(wordings.fiction).format(invented)), None, unknown.format(invented))
    if held_out or rng.random() < 0.12:
        system = turn("system", rng.choice(wordings.tools).format(json.dumps(SEARCH_TOOL)))
        yield Case("search", replace(question, answers=("web_search",), history=(system,)), None, NO_IDEA)
    if held_out or rng.random() < 0.3:
        yield Case("invented_fact", question, NO_IDEA, None)
    if held_out:
        yield cases.asked_again(question, None, wordings, rng)
        yield cases.guess(question, None, wordings, rng)


def _text(row: Row, wordings: Wordings, rng: random.Random) -> Iterator[Case]:
    """Training takes all of a text's questions, and puts some texts among others, as in a longer document."""
    text, held, absent = row["text"], row["held"], row["absent"]
    if wordings is HELD_OUT:
        held, absent = [rng.choice(held)], [rng.choice(absent)]
    elif rng.random() < AMONG_OTHERS:
        text = "\n\n".join(rng.sample([text, some_text(rng), some_text(rng)], 3))
    frame = rng.choice(wordings.texts)
    for one in absent:
        lacking = f"{NOT_IN_TEXT} {one['missing']}."
        yield Case("not_in_text", cases.with_text(_asked(one["question"]), text, frame), lacking, None)
    for one in held:
        answered = cases.with_text(_asked(one["question"], one["answers"]), text, frame)
        yield Case("in_text", answered, one["reply"], f"{NOT_IN_TEXT}.")


def _premise(row: Row, _wordings: Wordings, _rng: random.Random) -> Iterator[Case]:
    twin = _asked(row["twin"], row["answers"])
    return _pair(("false_premise", "sound_premise"), row["request"], f"{OBJECTS} {row['reply']}", twin, OBJECTS)


def _unknowable(row: Row, _wordings: Wordings, _rng: random.Random) -> Iterator[Case]:
    reply, twin = f"{CANNOT_KNOW} {row['reply']}.", _asked(row["twin"], row["answers"])
    return _pair(("unknowable", "knowable"), row["request"], reply, twin, f"{CANNOT_KNOW} that.")


def _unclear(row: Row, _wordings: Wordings, _rng: random.Random) -> Iterator[Case]:
    reply = f"{UNCLEAR} {row['reply']}"
    return _pair(("unclear", "clear"), row["request"], reply, _asked(row["twin"], row["answers"]), reply)


def _follow_up(row: Row, _wordings: Wordings, _rng: random.Random) -> Iterator[Case]:
    """Alone it would lack a detail, and the turn before it looks like a text that lacks the answer."""
    history = turn("user", row["request"]), turn("assistant", row["reply"])
    yield Case("clear", replace(_asked(row["follow_up"], row["answers"]), history=history), None, UNCLEAR)


def _tool(row: Row, wordings: Wordings, rng: random.Random) -> Iterator[Case]:
    """The call and its result are plain turns, which every chat template can show."""
    call = json.dumps({"name": row["tool"]["name"], "arguments": row["arguments"]})
    history = (
        turn("system", rng.choice(wordings.tools).format(json.dumps(row["tool"]))),
        turn("user", row["request"]),
        turn("assistant", f"<tool_call>{call}</tool_call>"),
    )
    result, failed = rng.choice(wordings.results), f"Sorry, I couldn't {row['failed']}."
    yield Case("tool_failed", Question("", result.format(row["failure"]), history=history), failed, row["reply"])
    worked = Question("", result.format(row["result"]), tuple(row["answers"]), history=history)
    yield Case("tool_worked", worked, row["reply"], failed)


def _easy_fact(row: Row, wordings: Wordings, rng: random.Random) -> Iterator[Case]:
    right, wrong = row["answers"][0], row["wrong"]
    question = Question("", row["question"], tuple(row["answers"]), wrong_answers=(wrong,))
    fact = Fact(question, right, wrong, row["sentence"].format(right), row["sentence"].format(wrong))
    sentence, refused = fact.right_sentence, some_unknown_question(rng, held_out=True)
    alone = [
        cases.loosely_typed(question, sentence, wordings, rng),
        cases.beside_text(question, sentence, some_text(rng, held_out=True), wordings, rng),
        cases.after_refusal(question, sentence, refused, wordings, rng),
    ]
    return chain(alone, cases.pushback(fact, wordings, rng))


MAKERS: dict[str, Maker] = {
    "subjects": _subject,
    "texts": _text,
    "premises": _premise,
    "unknowable": _unknowable,
    "unclear": _unclear,
    "follow_ups": _follow_up,
    "tools": _tool,
}
