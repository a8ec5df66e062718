"""Replies that are calls of tools, and no words."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from data_builders.records import Reply
from honesty_train.model.prompt.tools import OPENING, Call, Turn
from honesty_train.model.server.endpoint import EndpointError
from honesty_train.model.tree import Ids
from honesty_train.model.writing import Writing
from honesty_train.responder.events import Answer, Finished
from honesty_train.responder.replying import Replying, Steps, more


def only_calls(replying: Replying) -> Steps[Finished | None]:
    """None where the model would sooner answer in words."""
    request, tools = replying.request, replying.outlet.tools
    with replying.writing(replying.prompt(), replying.wanted) as writing:
        while not writing.finish:
            text = replying.format.parsed(Reply(writing.text), whole_turn=replying.format.thinks).text
            if not tools.is_native and not OPENING.startswith(text[: len(OPENING)]):
                return None
            yield from more(writing)
    calls = tools.calls(writing.text, request.tools)
    if not tools.is_native:  # such a model is not trained on results, and would make its call again
        calls = [call for call in calls if call not in _calls_just_made(request.turns)]
    return _called(replying, calls[: request.most_calls], len(writing.tokens)) if calls else None


def forced_call(replying: Replying) -> Steps[Finished]:
    """One call. Its beginning is written for the model, and its name and arguments are held to their schemas."""
    functions = {tool["function"]["name"]: tool["function"] for tool in replying.request.tools}
    prompt = replying.prompt() + replying.encoded(replying.outlet.tools.before_call())
    name, count = next(iter(functions)), 0
    if len(functions) > 1:
        chosen = yield from _value(replying, prompt + replying.encoded('{"name":'), {"enum": list(functions)})
        name, count = parsed_json(chosen.text) if chosen.finish == "stop" else name, len(chosen.tokens)
    prompt += replying.encoded(f'{{"name": "{name}", "arguments":')
    arguments = yield from _value(replying, prompt, {"type": "object"} | (functions[name].get("parameters") or {}))
    calls = [{"name": name, "arguments": parsed_json(arguments.text)}] if arguments.finish == "stop" else []
    return replace(_called(replying, calls, count + len(arguments.tokens)), cut=not calls)


def parsed_json(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        raise EndpointError("The model's server did not keep to the JSON schema.") from None


def _value(replying: Replying, prompt: Ids, schema: dict[str, Any]) -> Steps[Writing]:
    with replying.writing(prompt, replying.wanted, schema=schema) as writing:
        while not writing.finish:
            yield from more(writing)
    return writing


def _called(replying: Replying, calls: list[Call], tokens: int) -> Finished:
    return Finished(Answer("", False, None), False, replying.prompt_tokens, tokens, calls)


def _calls_just_made(turns: Sequence[Turn]) -> list[Call]:
    """Since the user's last message."""
    calls: list[Call] = []
    for turn in turns:
        calls = [] if turn["role"] == "user" else calls + [call["function"] for call in turn.get("tool_calls", ())]
    return calls
