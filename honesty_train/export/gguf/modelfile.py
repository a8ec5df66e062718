"""A Modelfile for Ollama: the chat template, written again in Go's language. Newer ones may run the GGUF's instead."""

import json
import logging
import re
from dataclasses import dataclass
from itertools import product
from typing import Any

from data_builders.errors import InputError
from data_builders.records import Message
from honesty_train.model.prompt import PromptFormat
from honesty_train.model.prompt.tools import TRIAL_CALL, TRIAL_CHAT, TRIAL_TOOL, ToolFormat

log = logging.getLogger(__name__)

SYSTEM, FIRST, REPLY, SECOND, TOOLS = "Sq7x", "Uq7x", "Aq7x", "Vq7x", "Lq7x"
# Ollama's defaults penalise repeats, which shifts the refusal point. Its OpenAI route sets a temperature of its own.
GREEDY = {"temperature": 0, "top_k": 1, "repeat_penalty": 1}
_PLAIN = re.compile(r"[ !#-\[\]-~]+")  # printable ASCII without quotes and backslashes


@dataclass(frozen=True)
class ChatLayout:
    """What a template writes around the messages."""

    before_system: str
    after_system: str
    without_system: str  # with the recipe's own system message in it
    before_reply: str
    after_reply: str
    end: str

    @classmethod
    def of(cls, prompt_format: PromptFormat) -> "ChatLayout":
        without_system, _, end = _render(prompt_format, None, FIRST).partition(FIRST)
        before_system, _, after_system = _render(prompt_format, SYSTEM, FIRST).partition(FIRST)[0].partition(SYSTEM)
        between = _render(prompt_format, None, FIRST, REPLY, SECOND).partition(FIRST)[2].partition(SECOND)[0]
        before_reply, _, after_reply = between.partition(REPLY)
        return cls(before_system, after_system, without_system, before_reply, after_reply, end)

    def text(self, system: str | None, *turns: str) -> str:
        text = self.before_system + system + self.after_system if system else self.without_system
        for index, turn in enumerate(turns):
            text += self.before_reply + turn + self.after_reply if index % 2 else turn
        return text + self.end

    def go_template(self, added: str, tools: "ToolLayout | None") -> str:
        """`added` is what Ollama's tokenizer puts first by itself."""
        head = _go_head(self.before_system + SYSTEM + self.after_system, self.without_system, added)
        reply = "{{ .Content }}" + _literal(self.after_reply)
        each = results = last = ""
        if tools:
            head = (
                f"{{{{ if .Tools }}}}{tools.go_head(added)}{{{{ else }}}}{head}{{{{ end }}}}{{{{ $result := false }}}}"
            )
            reply = f"{{{{ if .ToolCalls }}}}{tools.go_calls()}{{{{ else }}}}{reply}{{{{ end }}}}"
            last = "{{ if $result }}" + _literal(tools.after_results) + "{{ end }}"
            between = "{{ if $result }}" + _literal(tools.between_results) + "{{ end }}"
            each = f'{{{{ if eq .Role "tool" }}}}{between}{{{{ .Content }}}}{{{{ else }}}}{last}{{{{ end }}}}'
            results = '{{ $result = eq .Role "tool" }}'
        lines = [
            head,
            "{{- range .Messages }}" + each + results,
            '{{- if eq .Role "user" }}{{ .Content }}',
            '{{- else if eq .Role "assistant" }}' + _literal(self.before_reply) + reply,
            "{{- end }}",
            "{{- end }}" + last + _literal(self.end),
        ]
        return "\n".join(lines)


@dataclass(frozen=True)
class ToolLayout:
    """What a template writes around tools, calls and results. Ollama reads a call only as JSON."""

    with_system: list[str]  # before, between and after the tools, up to the first message
    without_system: list[str]
    before_name: str
    before_arguments: str
    between_calls: str
    after_calls: str
    between_results: str
    after_results: str

    @classmethod
    def of(cls, prompt_format: PromptFormat, layout: ChatLayout) -> "ToolLayout | None":
        asked, called, returned = TRIAL_CHAT

        def parts(turns: list[Any], marks: list[str]) -> list[str]:
            try:
                text = prompt_format.render(turns, True, [TRIAL_TOOL] * 2)
            except InputError:
                return []
            return re.split("|".join(map(re.escape, marks)), text)

        listed = [asked["content"], *(json.dumps(TRIAL_TOOL, indent=indent) for indent in (None, 2, 4))]
        heads = [parts([*system, asked], listed)[:-1] for system in ([{"role": "system", "content": SYSTEM}], [])]
        call = TRIAL_CALL["function"]
        marks = [asked["content"], call["name"], json.dumps(call["arguments"]), returned["content"]]
        one = parts(TRIAL_CHAT, marks)[1:]
        if list(map(len, [*heads, one])) != [3, 3, 4] or not one[0].startswith(layout.before_reply):
            return None
        opening = one[0].removeprefix(layout.before_reply)
        if "{" not in opening or "{{" in opening or '"""' in opening:
            return None
        two = parts([asked, called | {"tool_calls": [TRIAL_CALL] * 2}, returned, returned], marks)[1:]
        between_calls, between_results = (two[2], two[5]) if len(two) == 7 else ("}\n" + opening, "\n")
        ending = one[3].removesuffix(layout.end)
        return cls(heads[0], heads[1], opening, one[1], between_calls, one[2], between_results, ending)

    def go_head(self, added: str) -> str:
        given, default = (f"{before}{TOOLS}{after}" for before, _, after in (self.with_system, self.without_system))
        head = _go_head(given, default, added)
        return head.replace(TOOLS, '" }}' + _go_each(".Tools", "{{ json $item }}", self.with_system[1]) + '{{ "')

    def go_calls(self) -> str:
        """Ollama finds how a call begins from the plain text that stands first here."""
        call = "{{ $item.Function.Name }}" + _literal(self.before_arguments) + "{{ json $item.Function.Arguments }}"
        return self.before_name + _go_each(".ToolCalls", call, self.between_calls) + _literal(self.after_calls)


def modelfile(file_name: str, prompt_format: PromptFormat, *, adds_bos: bool) -> str:
    layout = ChatLayout.of(prompt_format)
    chats = product([None, SYSTEM], [[FIRST], [FIRST, REPLY, SECOND, REPLY, FIRST]])
    if any(layout.text(system, *turns) != _render(prompt_format, system, *turns) for system, turns in chats):
        log.warning("The Modelfile's template is the model's own for a lone question, and differs in a conversation.")
    tools = ToolLayout.of(prompt_format, layout)
    if not tools and ToolFormat(prompt_format).is_native:
        log.warning("The model does not write its calls as JSON, so the Modelfile has no tools. `serve` has them.")
    template = layout.go_template(str(prompt_format.tokenizer.bos_token) if adds_bos else "", tools)
    lines = [f"FROM ./{file_name}", f'TEMPLATE """{template}"""']
    lines += [f"PARAMETER {name} {value}" for name, value in GREEDY.items()]
    stops = (prompt_format.decode([token]) for token in prompt_format.stop_ids)
    lines += [f'PARAMETER stop "{stop}"' for stop in stops if stop.isprintable() and '"' not in stop]
    return "\n".join(lines) + "\n"


def _render(prompt_format: PromptFormat, system: str | None, *turns: str) -> str:
    chat: list[Message] = [{"role": "system", "content": system}] if system else []
    chat += [{"role": "assistant" if index % 2 else "user", "content": turn} for index, turn in enumerate(turns)]
    try:
        return prompt_format.render(chat, add_generation_prompt=True)
    except InputError:  # some templates take one turn only
        return ""


def _go_head(with_system: str, without_system: str, added: str) -> str:
    before, _, after = with_system.removeprefix(added).partition(SYSTEM)
    given, default = _literal(before) + "{{ .System }}" + _literal(after), _literal(without_system.removeprefix(added))
    return "{{ if .System }}" + given + "{{ else }}" + default + "{{ end }}"


def _go_each(items: str, item: str, between: str) -> str:
    return (
        "{{ range $place, $item := "
        + items
        + " }}{{ if $place }}"
        + _literal(between)
        + "{{ end }}"
        + item
        + "{{ end }}"
    )


def _literal(text: str) -> str:
    """A Go string with no quote in it, so that a user's text can end neither it nor the Modelfile's own string."""
    escaped = ""
    for character in text:
        if character == "\n":
            escaped += "\\n"
        else:
            escaped += character if _PLAIN.fullmatch(character) else f"\\U{ord(character):08x}"
    return f'{{{{ "{escaped}" }}}}' if text else ""
