"""A model's chat template, with the recipe's choices written into it as defaults."""

import json
import re
from collections.abc import Mapping
from datetime import date
from typing import Any

from jinja2 import TemplateError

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
