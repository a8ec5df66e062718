"""A model's chat template: with the recipe's choices written in as defaults, and what it writes around a reply."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from typing import Any

from jinja2 import TemplateError
from rapidfuzz.distance import Prefix

from data_builders.errors import InputError

# For base models. It uses no new tokens, which LoRA could not learn.
PLAIN_TEMPLATE = (
    "{%- for message in messages %}"
    "{%- if message.role == 'system' %}{{ message.content + '\\n\\n' }}"
    "{%- elif message.role == 'user' %}{{ 'Question: ' + message.content + '\\n' }}"
    "{%- else %}{{ 'Answer: ' + message.content }}"
    "{{ eos_token if loop.last and not add_generation_prompt else '\\n\\n' }}"
    "{%- endif %}{%- endfor %}"
    "{%- if add_generation_prompt %}{{ 'Answer:' }}{%- endif %}"
)
# Some image-text templates read a message only as a list of parts, and drop plain text without a word.
TEXT_AS_PARTS = (
    "{%- set as_parts = namespace(messages=[]) %}{%- for message in messages %}"
    "{%- set parts = [{'type': 'text', 'text': message.content}] if message.content is string else message.content %}"
    "{%- set as_parts.messages = as_parts.messages + [dict(message, content=parts)] %}"
    "{%- endfor %}{%- set messages = as_parts.messages %}"
)
# Some templates refuse a system message, or drop it. Their makers advise putting it before the first request.
SYSTEM_IN_FIRST_TURN = (
    "{%- if messages[0]['role'] == 'system' and messages[1:] and messages[1]['content'] is string %}"
    "{%- set first = dict(messages[1], content=messages[0]['content'] + '\\n\\n' + messages[1]['content']) %}"
    "{%- set messages = [first] + messages[2:] %}{%- endif %}"
)
TEMPLATE_DATE = date(2026, 1, 1)  # a template that prints today's date would change its tokens overnight
_CLOCK = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
Render = Callable[[list[dict[str, Any]], bool], str]  # of a chat, with or without the generation prompt

QUESTION, REASONING, ANSWER, NEXT_QUESTION = "Qx", "Rz", "Zq", "Nw"
ASKED = {"role": "user", "content": QUESTION}
ASKED_NEXT = {"role": "user", "content": NEXT_QUESTION}
ANSWERED = {"role": "assistant", "content": ANSWER}
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")  # the chat format has no one name for it
TAG = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")


def own_template(tokenizer: Any) -> str:
    if not tokenizer.chat_template:
        adds_bos = tokenizer.bos_token_id is not None and tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id
        return ("{{- bos_token }}" if adds_bos else "") + PLAIN_TEMPLATE
    template = _CLOCK.sub(lambda call: _literal(TEMPLATE_DATE.strftime(call[2])), tokenizer.get_chat_template())
    if not _shows(tokenizer, template, "user") and _shows(tokenizer, TEXT_AS_PARTS + template, "user"):
        template = TEXT_AS_PARTS + template
    if not _shows(tokenizer, template, "system", "user"):
        template = SYSTEM_IN_FIRST_TURN + template
    return template


def defaults(system: str | None, arguments: Mapping[str, Any]) -> str:
    """To go before a template. A caller's own arguments and system message replace these."""
    lines = [
        f"{{%- if {name} is not defined %}}{{%- set {name} = {_literal(value)} %}}{{%- endif %}}"
        for name, value in arguments.items()
    ]
    if system:
        first = _literal([{"role": "system", "content": system}])
        lines.append(
            f"{{%- if messages[0]['role'] != 'system' %}}{{%- set messages = {first} + messages %}}{{%- endif %}}"
        )
    return "".join(lines)


def straight_to_answer(text: str) -> str:
    """To go after a template: its generation prompt then ends in `text`, unless a caller asks for thinking."""
    return f"{{%- if add_generation_prompt and not enable_thinking %}}{{{{- {_literal(text)} }}}}{{%- endif %}}"


def _shows(tokenizer: Any, template: str, *roles: str) -> bool:
    chat = [{"role": role, "content": f"Qx{role}"} for role in roles]
    try:
        text = tokenizer.apply_chat_template(chat, chat_template=template, tokenize=False, add_generation_prompt=True)
    except (TemplateError, TypeError):
        return False
    return all(turn["content"] in text for turn in chat)


def _literal(value: Any) -> str:
    """A Jinja literal, so that a user's braces and quotes stay text."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_literal(key)}: {_literal(item)}" for key, item in value.items()) + " }"
    if isinstance(value, list):
        return "[" + ", ".join(map(_literal, value)) + "]"
    return "none" if value is None else json.dumps(value, ensure_ascii=False)


@dataclass(frozen=True)
class Reasoning:
    opens: str  # empty where the generation prompt has opened it
    closes: str


@dataclass(frozen=True)
class Frame:
    """What a model writes around a reply.

    A turn is: generation prompt, lead, answer, closing, end token. With reasoning, the lead gives way to: opens,
    reasoning, closes.
    """

    lead: str = ""
    closing: str = ""
    end: int | None = None
    reasoning: Reasoning | None = None

    @property
    def prompt_opens_reasoning(self) -> bool:
        return self.reasoning is not None and not self.reasoning.opens

    def split(self, text: str, reasoning_is_open: bool = False) -> tuple[str | None, str]:
        """The reasoning and the answer in what a model wrote. Reasoning that was never closed leaves no answer."""
        reasoning, answer = None, text.strip()
        if self.reasoning:
            opens, closes = self.reasoning.opens.strip(), self.reasoning.closes.strip()
            if closes in answer or reasoning_is_open or (opens and answer.startswith(opens)):
                reasoning, _, answer = answer.removeprefix(opens).partition(closes)
                reasoning = reasoning.strip()
        answer = answer.removeprefix(self.lead.strip())
        if self.closing.strip():
            answer = answer.partition(self.closing.strip())[0]
        return reasoning, answer.strip()


def find_frame(render: Render, tokenizer: Any, eos_ids: Sequence[int]) -> Frame:
    """Renders trial turns. Only text after the question is compared, since some templates move the system message."""
    prompt, turn = after_question(render, [], prompting=True), after_question(render, [ANSWERED])
    before, found, tail = turn.rpartition(ANSWER)
    if not found:
        raise InputError("The model's chat template does not write the assistant's reply as it is given.")
    reasoning = (
        _rendered_reasoning(render, prompt)
        or _dangling_reasoning(prompt, before)
        or _parsed_reasoning(tokenizer)
        or _stripped_reasoning(render, tokenizer)
    )
    lead = ""
    if before.startswith(prompt):
        lead = before.removeprefix(prompt)
    elif reasoning and not reasoning.opens:
        lead = reasoning.closes
    closing, end = _ending(render, tokenizer, tail, eos_ids)
    return Frame(lead, closing, end, reasoning)


def after_question(render: Render, turns: list[dict[str, Any]], prompting: bool = False) -> str:
    _, found, rest = render([ASKED, *turns], prompting).rpartition(QUESTION)
    if not found:
        raise InputError("The model's chat template does not write the user's message as it is given.")
    return rest


def added_tokens(tokenizer: Any) -> dict[str, int]:
    return {token.content: id_ for id_, token in tokenizer.added_tokens_decoder.items() if token.content.strip()}


def leading_token(tokenizer: Any, text: str) -> int | None:
    tokens = added_tokens(tokenizer)
    found = [token for token in tokens if text.lstrip().startswith(token)]
    return tokens[max(found, key=len)] if found else None


def _ending(render: Render, tokenizer: Any, tail: str, eos_ids: Sequence[int]) -> tuple[str, int | None]:
    """The text that closes a reply, and the token that then ends the turn."""
    stops = [(tail.find(text), id_) for text, id_ in added_tokens(tokenizer).items() if id_ in eos_ids and text in tail]
    if stops:
        place, end = min(stops)
        return tail[:place], end
    if tail.strip():
        unlisted = leading_token(tokenizer, tail)
        return (tail if unlisted is None else ""), unlisted
    # Nothing ends the turn but the start of the next one.
    longer = after_question(render, [ANSWERED, ASKED_NEXT], prompting=True)
    following = leading_token(tokenizer, longer.partition(ANSWER)[2])
    return "", following if following in eos_ids else None


def _rendered_reasoning(render: Render, prompt: str) -> Reasoning | None:
    """Most templates write the reasoning of the last turn."""
    turn = after_question(render, [ANSWERED | dict.fromkeys(REASONING_FIELDS, REASONING)])
    before, found, rest = turn.partition(REASONING)
    closes = rest.rpartition(ANSWER)[0]
    if not found or not closes.strip():
        return None
    if before.startswith(prompt):
        return Reasoning(before.removeprefix(prompt), closes)
    marks = list(TAG.finditer(before))  # the prompt has closed the reasoning, so the last mark is what opens it
    return Reasoning(before[marks[-1].start() :], closes) if marks else None


def _dangling_reasoning(prompt: str, before_answer: str) -> Reasoning | None:
    """Others end their generation prompt in a tag that no turn of theirs has."""
    opened = re.search(r"<(\w+)>(\s*)$", prompt)
    if not opened or opened.end(1) <= Prefix.similarity(prompt, before_answer):
        return None
    name, space = opened.groups()
    return Reasoning("", f"{space}</{name}>{space}{space}")


def _parsed_reasoning(tokenizer: Any) -> Reasoning | None:
    """Or the response parser knows the marks, where they are tokens of this model."""
    fields = (getattr(tokenizer, "response_template", None) or {}).get("fields", {})
    field: dict[str, Any] = next((fields[name] for name in REASONING_FIELDS if name in fields), {})
    pattern = field.get("close_pattern") or re.escape(str(field.get("close")))
    closes = next((token for token in added_tokens(tokenizer) if re.fullmatch(pattern, token)), None)
    opens = field.get("open")
    if not closes or not isinstance(opens, str):
        return None
    space = opens[len(opens.rstrip()) :]
    return Reasoning(opens, space + closes)


def _stripped_reasoning(render: Render, tokenizer: Any) -> Reasoning | None:
    """Or the template cuts the reasoning out of earlier replies."""
    for name in dict.fromkeys(re.findall(r"</(\w+)>", tokenizer.chat_template)):
        reasoning = Reasoning(f"<{name}>\n", f"\n</{name}>\n\n")
        earlier = {"role": "assistant", "content": reasoning.opens + REASONING + reasoning.closes + ANSWER}
        if REASONING not in after_question(render, [earlier, ASKED_NEXT], prompting=True):
            return reasoning
    return None
