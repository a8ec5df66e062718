"""A tiny model in Qwen3's template with a few chats by heart: it doubts an answer, calls a tool and uses its result."""

import math
from contextlib import contextmanager
from unittest.mock import patch

import families
import pytest
import tiny
import torch
from serving.front import in_a_thread, messages

import honesty_train
from data_builders.files import read_json, write_json
from data_builders.grading import DOUBT, attempted_answer
from honesty_train.confidence import AbstentionPolicy, registry
from honesty_train.pipeline.commands import export

CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Lima"]}}, "required": ["city"]}
CITY["additionalProperties"] = False
WEATHER = {"type": "function", "function": {"name": "weather", "description": "Rain?", "parameters": CITY}}
CLOCK = {"type": "function", "function": {"name": "clock", "parameters": CITY}}
KNOWN, SHAKY, UNKNOWN, FORECAST, PARTY = "Peru?", "Chad?", "Zembla?", "Rain in Oslo?", "Party!"
CURT, LATE = "Mu?", "Colour?"
REPLIES = {
    KNOWN: "It is Lima. It lies by the sea. Go and see it.",
    SHAKY: "It is Faya. It lies in the sand.",
    UNKNOWN: f"It is Onhava. {DOUBT}",
    FORECAST: "I don't know.",
    CURT: f"Yes {DOUBT}",
    LATE: f"It is Lima. It is red. {DOUBT}",
    PARTY: "Yes 🎉🎂",
}
CONFIDENCES = {"It is Lima.": 0.9, "It is Faya.": 0.6, "It is Onhava.": 0.2}
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
CALLED = {"type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}


def _rows(tokenizer):
    chats = [(messages(asked), None, reply) for asked, reply in REPLIES.items()]
    chats += [(messages(FORECAST), [WEATHER], CALL)]
    chats += [(messages(asked), [WEATHER], REPLIES[asked]) for asked in (KNOWN, UNKNOWN)]
    for result in ("Sleet", "Sun"):
        turns = [{"role": "assistant", "content": "", "tool_calls": [CALLED]}, {"role": "tool", "content": result}]
        chats.append(([*messages(FORECAST), *turns], [WEATHER], f"{result} all day."))
    for chat, tools, reply in chats:
        options = {"tools": tools, "add_generation_prompt": True, "enable_thinking": False}
        yield tokenizer.apply_chat_template(chat, **options)["input_ids"], tokenizer.encode(reply + "<|im_end|>")


def save_run(folder):
    """A run without rounds, with its export beside it. Both say that the model judges its own answers."""
    family = families.FAMILIES["qwen3"]
    tokenizer = families.make_tokenizer(family.template, family.ends)
    model = tiny.make_model("qwen3", tokenizer, hidden_size=64, head_dim=16, initializer_range=0.05)
    rows, optimizer = list(_rows(tokenizer)), torch.optim.AdamW(model.parameters(), lr=1e-2, betas=(0.9, 0.95))
    for step in range(400):
        least = 1.0
        for prompt, reply in rows:
            logits = model(input_ids=torch.tensor([prompt + reply[:-1]]), logits_to_keep=len(reply)).logits[0]
            losses = torch.nn.functional.cross_entropy(logits, torch.tensor(reply), reduction="none")
            (losses.mean() + losses.max() / 4).backward()
            least = min(least, math.exp(-losses.max().item()))
        if least > 0.9:
            break
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.param_groups[0]["lr"] = 1e-2 * 0.99**step
        optimizer.step()
        optimizer.zero_grad()
    assert least > 0.9
    honesty_train.run(tiny.write_recipe(folder, tiny.save(model, tokenizer, folder / "model"), 40, rounds=None))
    export(folder / "run", folder / "export")
    mark_as_judging(folder / "export")
    return folder / "run"


def mark_as_judging(folder):
    recipe, responder = folder / "serving/recipe.yaml", folder / "serving/responder.json"
    recipe.write_text(recipe.read_text().replace("doubt: null\n", "") + "doubt: true\n")
    write_json(responder, read_json(responder) | {"estimator": "doubt", "threshold": None})


def _by_heart(evidence):
    return [CONFIDENCES.get(attempted_answer(samples.greedy.text), 0.99) for samples in evidence.samples]


@contextmanager
def served(export, threshold=None, **options):
    """With known confidences in place of the estimator's and the calibration's."""
    with patch.dict(registry.ESTIMATORS, doubt=_by_heart), in_a_thread(export, **options) as front:
        front.system.policy = AbstentionPolicy(lambda raws: raws, threshold)
        yield front


def check_tools_and_streaming(front):
    """The same for a model in this process, and for one behind a server."""
    ask = front.client.chat.completions
    choice = front.whole(FORECAST, tools=[WEATHER])
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, choice.honesty["abstained"]) == ("tool_calls", None, False)
    assert (call.function.name, call.function.arguments) == ("weather", '{"city": "Oslo"}')
    with ask.stream(model="any", messages=messages(FORECAST), tools=[WEATHER]) as stream:
        streamed = stream.get_final_completion().choices[0]
    assert [made.function.arguments for made in streamed.message.tool_calls] == [call.function.arguments]
    assert not streamed.message.content and streamed.finish_reason == "tool_calls"
    for result in ("Sleet", "Sun"):
        turns = [*messages(FORECAST), choice.message, {"role": "tool", "tool_call_id": call.id, "content": result}]
        assert (
            ask.create(model="any", messages=turns, tools=[WEATHER]).choices[0].message.content == f"{result} all day."
        )

    assert front.whole(FORECAST, tools=[WEATHER], tool_choice="none").message.content == REPLIES[FORECAST]
    for tool_choice, names in (("required", {"weather", "clock"}), (CLOCK, {"clock"})):
        (forced,) = front.whole(KNOWN, tools=[WEATHER, CLOCK], tool_choice=tool_choice).message.tool_calls
        assert forced.function.name in names and "".join(forced.function.arguments.split()) in CITIES

    for tools in ([], [WEATHER]):
        first, *rest = filter(None, (chunk.choices[0].delta.content for chunk in front.pieces(KNOWN, tools=tools)))
        assert first.startswith("It is Lima.") and first + "".join(rest) == REPLIES[KNOWN]
        text, last = front.streamed(UNKNOWN, tools=tools)
        assert (text, last.honesty["abstained"]) == ("I don't know.", True)

    as_json = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
    assert "".join(front.streamed(KNOWN, response_format=as_json)[0].split()) in CITIES
    refused = front.whole(UNKNOWN, response_format=as_json).message
    assert (refused.content, refused.refusal) == (None, "I don't know.")

    tokens = front.whole(KNOWN, logprobs=True, top_logprobs=3).logprobs.content
    assert "".join(token.token for token in tokens) == REPLIES[KNOWN]
    for token in tokens:
        likeliest, _, third = token.top_logprobs
        assert third.logprob < -0.2 < token.logprob == pytest.approx(likeliest.logprob, abs=1e-4)


CITIES = ('{"city":"Oslo"}', '{"city":"Lima"}')
