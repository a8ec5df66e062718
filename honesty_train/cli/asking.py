"""The commands that answer with a finished run or an export: `ask` and `serve`."""

import io
import json
import sys
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import asdict, fields
from typing import TYPE_CHECKING, Any

from data_builders.errors import InputError

if TYPE_CHECKING:
    from honesty_train.responder import Answer

ONLY_WHEN_SET = ("citation", "trace", "guaranteed", "passed_threshold", "sentences")


def ask(arguments: Namespace) -> None:
    options = _responder_options(arguments)
    if arguments.question is not None and not arguments.question.strip():
        raise InputError("The question is empty.")
    from honesty_train.responder import Responder

    turns: list[dict[str, str]] = []
    with Responder(arguments.run_dir, **options) as responder:
        for line in [arguments.question] if arguments.question else _typed_questions():
            asked = _conversation_in(line)
            if arguments.chat:
                asked = [*turns, *(asked or [{"role": "user", "content": line}])]
            answer = responder.ask(line if asked is None else asked)
            turns = [*(asked or []), {"role": "assistant", "content": answer.text}]
            question = asked[-1]["content"] if asked else line
            print(_as_json(question, answer) if arguments.json else _as_line(answer), flush=True)


def serve(arguments: Namespace) -> None:
    from honesty_train.serving import server

    settings = {field.name: getattr(arguments, field.name) for field in fields(server.ServeSettings)}
    server.serve(arguments.run_dir, server.ServeSettings(**settings), **_responder_options(arguments))


def _responder_options(arguments: Namespace) -> dict[str, Any]:
    from honesty_train.recipe.loading import flag_value, merge, nested

    options: dict[str, Any] = {key: getattr(arguments, key) for key in ("trust_remote_code", "faq", "like_calibration")}
    for key, text in arguments.keys.items():
        if not key.startswith(("server.", "answering.")) and key != "answering":
            raise InputError(
                f"`{arguments.command}` has no flag --{key}. Beside those in its --help, it takes --answering and the "
                "`server` keys, such as --server.url."
            )
        options = merge(options, nested(key, flag_value(text)))
    return options


def _conversation_in(line: str) -> list[Any] | None:
    """Where the line is a JSON object with `messages`."""
    try:
        row = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return row["messages"] if isinstance(row, dict) and isinstance(row.get("messages"), list) else None


def _as_json(question: str, answer: "Answer") -> str:
    shown = {key: value for key, value in asdict(answer).items() if value or key not in ONLY_WHEN_SET}
    return json.dumps({"question": question, **shown}, ensure_ascii=False)


def _as_line(answer: "Answer") -> str:
    from honesty_train.report.terminal import printable

    notes = []
    if answer.abstained:
        notes.append("abstained")
    if answer.confidence is not None:
        notes.append(f"confidence {answer.confidence:.2f}")
    by_sentence = [f"{one.confidence:.2f}" for one in answer.sentences if one.confidence is not None]
    if len(by_sentence) > 1:
        notes.append(f"by sentence {' '.join(by_sentence)}")
    if answer.citation:
        notes.append(f"from {answer.citation.id}")
    text = "\n".join(map(printable, answer.text.splitlines()))
    return f"{text}  ({printable(', '.join(notes))})" if notes else text


def _typed_questions() -> Iterator[str]:
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding="utf-8", errors="surrogateescape")
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        line = sys.stdin.readline()
        if not line:
            return
        question = line.lstrip("\ufeff").strip()
        if question:
            yield question
