"""Tools in a prompt, and the calls to them in a reply.

A model gets them through its own template where that writes tools and transformers can parse its calls. Any other model
gets the system message of SmolLM2-1.7B-Instruct's card (Apache-2.0), which that model was trained on.
"""

import json
from collections.abc import Sequence
from typing import Any

from transformers.utils.chat_parsing import parse_response
from transformers.utils.chat_parsing.response_templates import load_response_template

from data_builders.errors import InputError
from honesty_train.model.prompt.format import PromptFormat, alternating
from honesty_train.model.tree import Ids

Tool = dict[str, Any]  # as in OpenAI's API: {"type": "function", "function": {"name", "description", "parameters"}}
Call = dict[str, Any]  # name and arguments
Turn = dict[str, Any]  # as transformers' templates take it: a call's `arguments` are an object, not its text

OFFER = """\
You are an expert in composing functions. You are given a question and a set of possible functions.\x20
Based on the question, you will need to make one or more function/tool calls to achieve the purpose.\x20
If none of the functions can be used, point it out and refuse to answer.\x20
If the given question lacks the parameters required by the function, also point it out.

You have access to the following tools:
<tools>{tools}</tools>

The output MUST strictly adhere to the following format, and NO other text MUST be included.
The example format is as follows. Please make sure the parameter type is correct. \
If no function call is needed, please make the tool calls an empty list '[]'.
<tool_call>[
{"name": "func_name1", "arguments": {"argument1": "value1", "argument2": "value2"}},
... (more tool calls as required)
]</tool_call>"""
OPENING = "<tool_call>"
OFFERED_CALLS = {
    "start_anchor": "assistant",
    "fields": {"tool_calls": {"open": OPENING, "close": "</tool_call>", "content": "json"}},
}
RESULT = "Here is the output of {call}:\n{result}"
# With the results after the question and no more said, SmolLM2 pleads that it has no access to such facts.
AFTER_RESULTS = "Based on the output above, answer this: {asked}"

_TRIAL_PARAMETERS = {"type": "object", "properties": {"Kq7x": {"type": "string", "description": "Pq7x"}}}
TRIAL_TOOL = {"type": "function", "function": {"name": "Tq7x", "description": "Dq7x", "parameters": _TRIAL_PARAMETERS}}
TRIAL_CALL: dict[str, Any] = {
    "type": "function",
    "id": "call0q7x0",
    "function": {"name": "Cq7x", "arguments": {"Kq7x": "Wq7x"}},
}
TRIAL_CHAT: list[Turn] = [
    {"role": "user", "content": "Uq7x"},
    {"role": "assistant", "content": "", "tool_calls": [TRIAL_CALL]},
    {"role": "tool", "content": "Rq7x", "name": "Cq7x", "tool_call_id": "call0q7x0"},
]


class ToolFormat:
    def __init__(self, prompt_format: PromptFormat) -> None:
        self.format = prompt_format
        own = getattr(prompt_format.tokenizer, "response_template", None) or {}
        trial = _trial(prompt_format) if "tool_calls" in own.get("fields", {}) else ""
        self.is_native = all(mark in trial for mark in ("Tq7x", "Cq7x", "Wq7x", "Rq7x"))
        self._parser = load_response_template(own if self.is_native else OFFERED_CALLS)
        self.call_opening = f"{OPENING}["  # what the model writes before a call's JSON, if it writes calls as JSON
        if self.is_native:
            before, found, _ = trial.partition('{"name": "Cq7x"')
            opening = self._parser.fields["tool_calls"].open_re.search(before, max(0, before.rfind("Uq7x")))
            self.call_opening = before[opening.start() :].lstrip() if found and opening else ""

    def prompt(self, chat: Sequence[Turn], tools: Sequence[Tool] = ()) -> Ids:
        """The model writes its whole turn after it. The chat may hold earlier calls and their results."""
        if self.is_native and tools:
            return self.format.generation_prompts([list(chat)], tools)[0]
        turns = self.turns(chat)
        if tools:
            own = turns.pop(0)["content"] + "\n\n" if turns[0]["role"] == "system" else ""
            offer = OFFER.replace("{tools}", json.dumps(list(tools), ensure_ascii=False))
            turns.insert(0, {"role": "system", "content": own + offer})
        prompts = self.format.generation_prompts if self.format.thinks else self.format.prompts
        return prompts([turns])[0]

    def before_call(self) -> str:
        """What leads from `prompt` to a call's JSON, with no reasoning."""
        frame = self.format.frame
        closes = frame.reasoning.closes if self.format.thinks and frame.reasoning and not frame.reasoning.opens else ""
        return closes + self.call_opening

    def turns(self, chat: Sequence[Turn]) -> list[Turn]:
        """The chat in a form that the template takes."""
        return list(chat) if self.is_native else plain_turns(chat)

    def words(self, written: str, *, whole: bool = True) -> str:
        """What comes before any call. Unless the text is `whole`, also less what may yet begin one."""
        opening = self._parser.fields["tool_calls"].open_re.search(written, partial=not whole)
        return written[: opening.start()] if opening else written

    def calls(self, written: str, tools: Sequence[Tool]) -> list[Call]:
        """The well-formed calls to these tools, in a reply without its stop token."""
        ending = self.format.decode([self.format.end_id]) if self.is_native else ""
        try:
            found = parse_response(written + ending, self._parser, prefix="", tools=list(tools)).get("tool_calls")
        except (ValueError, TypeError, KeyError):  # the model broke its own format
            return []
        names, calls = [tool["function"]["name"] for tool in tools], []
        for call in found if isinstance(found, list) else [found]:
            call = call.get("function", call) if isinstance(call, dict) else None
            if isinstance(call, dict) and call.get("name") in names and isinstance(call.get("arguments") or {}, dict):
                calls.append({"name": call["name"], "arguments": call.get("arguments") or {}})
        return calls


def plain_turns(chat: Sequence[Turn]) -> list[Turn]:
    """For a template without tools: calls and their results go before the user's message that they are for."""
    if not any(turn["role"] == "tool" or "tool_calls" in turn for turn in chat):
        return list(chat)
    turns, calls, results, asked = list[Turn](), dict[Any, str](), list[str](), ""
    for turn in chat:
        if turn["role"] == "tool":
            if not results:
                asked = turns.pop()["content"] if turns and turns[-1]["role"] == "user" else ""
                turns.append({})
            call = calls.get(turn.get("tool_call_id")) or turn.get("name") or "a tool"
            results.append(RESULT.format(call=call, result=turn["content"]))
            turns[-1] = {"role": "user", "content": "\n\n".join([*results, AFTER_RESULTS.format(asked=asked)])}
        elif "tool_calls" in turn:
            for made in turn["tool_calls"]:
                arguments = json.dumps(made["function"]["arguments"], ensure_ascii=False)
                calls[made.get("id")] = f"{made['function']['name']}({arguments})"
        else:
            turns.append(turn)
            results = []
    return alternating(turns)


def _trial(prompt_format: PromptFormat) -> str:
    try:
        return prompt_format.render(TRIAL_CHAT, True, [TRIAL_TOOL])
    except InputError:
        return ""
