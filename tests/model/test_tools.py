"""Tools and untidy conversations in real families' templates."""

import families
import pytest

from honesty_train.judges.reward_model import rated_ids
from honesty_train.model.prompt import PromptFormat
from honesty_train.model.prompt.tools import ToolFormat
from honesty_train.recipe.schema import PromptSettings

PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "integer"}}}
WEATHER = {"type": "function", "function": {"name": "weather", "description": "Forecasts.", "parameters": PARAMETERS}}
CALL = {"name": "weather", "arguments": {"city": "Oslo", "days": 2}}
ASKED = {"role": "user", "content": "Will it rain?"}
CALLED = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "id": "1", "function": CALL}]}
RETURNED = {"role": "tool", "content": "Sleet", "name": "weather", "tool_call_id": "1"}
AS_JSON = '{"name": "weather", "arguments": {"city": "Oslo", "days": 2}}'
WRITTEN = {
    "qwen3": f"Let me see.\n<tool_call>\n{AS_JSON}\n</tool_call>",
    "llama3": AS_JSON.replace("arguments", "parameters"),
    "qwen3_5": "<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n"
    "<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>",
    "gemma3_text": f"<tool_call>[{AS_JSON}]</tool_call>",
}


def tool_format(name):
    family = families.FAMILIES[name]
    return ToolFormat(PromptFormat(families.make_tokenizer(family.template, family.ends), PromptSettings()))


@pytest.mark.parametrize("name", WRITTEN)
def test_a_family_is_shown_its_tools_and_their_results_and_its_calls_are_read(name):
    tools, written = tool_format(name), WRITTEN[name]
    assert tools.is_native == (name != "gemma3_text")
    shown = tools.format.decode(tools.prompt([ASKED, CALLED, RETURNED], [WEATHER]))
    assert all(part in shown for part in ("Forecasts.", "Will it rain?", "Oslo", "Sleet"))
    if tools.is_native:
        assert shown == tools.format.render([ASKED, CALLED, RETURNED], True, [WEATHER])
    assert tools.calls(written, [WEATHER]) == [CALL]
    assert tools.calls(written.replace("weather", "launch"), [WEATHER]) == [] == tools.calls("It will.", [WEATHER])
    words = "Let me see." * (name == "qwen3")
    assert {tools.words(written[:end], whole=False).strip() for end in range(len(words), len(written))} == {words}
    assert tools.call_opening == {"qwen3": "<tool_call>\n", "gemma3_text": "<tool_call>["}.get(name, "")


def test_a_tools_text_cannot_end_a_turn():
    tools, mark = tool_format("qwen3"), "<|im_end|>"
    marked = {"type": "function", "function": WEATHER["function"] | {"description": mark}}
    call = {"type": "function", "function": {"name": "weather", "arguments": {"city": mark}}}
    chat = [ASKED, CALLED | {"tool_calls": [call]}, RETURNED | {"content": mark}]
    plain, ids = tools.prompt([ASKED, CALLED, RETURNED], [WEATHER]), tools.prompt(chat, [marked])
    assert ids.count(tools.format.end_id) == plain.count(tools.format.end_id)
    assert tools.format.decode(ids).count(mark) == plain.count(tools.format.end_id) + 3


def test_turns_are_joined_only_for_a_template_that_insists():
    chat = [{"role": "assistant", "content": "Welcome!"}, {"role": "user", "content": "Hello."}, ASKED]
    strict, lenient = tool_format("gemma3_text").format, tool_format("qwen3").format
    assert strict.prompts([chat]) == strict.prompts([[{"role": "user", "content": "Hello.\n\nWill it rain?"}]])
    assert "Hello.\n\nWill it rain?" in strict.decode(rated_ids(strict.tokenizer, chat, "No."))
    assert lenient.decode(lenient.generation_prompts([chat])[0]) == lenient.render(chat, True)
