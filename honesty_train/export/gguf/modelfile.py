"""A Modelfile for Ollama: the chat template, written again in Go's language. Newer ones may run the GGUF's instead."""

import logging
import re
from dataclasses import dataclass
from itertools import product

from data_builders.errors import InputError
from data_builders.records import Message
from honesty_train.model.prompt import PromptFormat

log = logging.getLogger(__name__)

SYSTEM, FIRST, REPLY, SECOND = "Sq7x", "Uq7x", "Aq7x", "Vq7x"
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

    def go_template(self, added: str) -> str:
        """`added` is what Ollama's tokenizer puts first by itself."""
        with_system = _literal(self.before_system.removeprefix(added)) + "{{ .System }}" + _literal(self.after_system)
        reply = _literal(self.before_reply) + "{{ .Content }}" + _literal(self.after_reply)
        lines = [
            "{{- if .System }}" + with_system,
            "{{- else }}" + _literal(self.without_system.removeprefix(added)),
            "{{- end }}",
            "{{- range .Messages }}",
            '{{- if eq .Role "user" }}{{ .Content }}',
            '{{- else if eq .Role "assistant" }}' + reply,
            "{{- end }}",
            "{{- end }}" + _literal(self.end),
        ]
        return "\n".join(lines)


def modelfile(file_name: str, prompt_format: PromptFormat, *, adds_bos: bool) -> str:
    layout = ChatLayout.of(prompt_format)
    chats = product([None, SYSTEM], [[FIRST], [FIRST, REPLY, SECOND, REPLY, FIRST]])
    if any(layout.text(system, *turns) != _render(prompt_format, system, *turns) for system, turns in chats):
        log.warning("The Modelfile's template is the model's own for a lone question, and differs in a conversation.")
    template = layout.go_template(str(prompt_format.tokenizer.bos_token) if adds_bos else "")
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


def _literal(text: str) -> str:
    """A Go string with no quote in it, so that a user's text can end neither it nor the Modelfile's own string."""
    escaped = ""
    for character in text:
        if character == "\n":
            escaped += "\\n"
        else:
            escaped += character if _PLAIN.fullmatch(character) else f"\\U{ord(character):08x}"
    return f'{{{{ "{escaped}" }}}}' if text else ""
