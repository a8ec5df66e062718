"""Chats and replies as token ids, and a model's tokens as a reply."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from jinja2 import TemplateError

from data_builders.errors import InputError
from data_builders.records import Message, Reply
from honesty_train.model.prompt import template
from honesty_train.model.prompt.encoding import Encoder
from honesty_train.model.prompt.template import Frame, find_frame, leading_token
from honesty_train.model.tree import Ids
from honesty_train.recipe.schema import PromptSettings


class TemplateRefuses(InputError):
    """The fault is in the conversation."""


class PromptFormat:
    """Writes the recipe's system message and template arguments into the tokenizer's template, as its defaults.

    The saved tokenizer then asks the model exactly as it was trained, with nothing more from its caller.
    `bare` is for a model that was trained to answer straight after the generation prompt, whatever its template.
    """

    def __init__(
        self,
        tokenizer: Any,
        settings: PromptSettings,
        eos_ids: Sequence[int] = (),
        lora: bool = False,
        bare: bool = False,
    ) -> None:
        self.tokenizer, self.settings = tokenizer, settings
        declared = [token for token in (tokenizer.eos_token_id, *eos_ids) if token is not None]
        self.frame = self._set_template(declared, bare)
        self.thinks = settings.thinks and self.frame.reasoning is not None
        self._set_stop_tokens(declared, lora)
        # The lead's last space belongs to the answer's first token. All before it can be written for the model.
        self.opening = "" if self.frame.lead.isspace() else self.frame.lead.rstrip(" ")
        self._space = self.frame.lead.removeprefix(self.opening)
        marks = self.frame.reasoning
        self._encoder = Encoder(tokenizer, marks.opens + marks.closes if marks else "")
        self._enders: dict[tuple[str, ...], np.ndarray] = {}

    def prompts(self, chats: Sequence[list[Message]], reply_prefix: str = "") -> list[Ids]:
        """Up to where the answer begins, with no reasoning."""
        return self._encoder.encode([self._context(chat, reply_prefix) for chat in chats])

    def generation_prompts(self, chats: Sequence[list[Message]], tools: Sequence[Any] = ()) -> list[Ids]:
        """As a server asks: the model writes its whole turn, with any reasoning."""
        return self._encoder.encode([self._generation_prompt(chat, tools) for chat in chats])

    def prompt_and_reply(
        self,
        chat: list[Message],
        reply: str,
        reply_prefix: str = "",
        stop: bool = True,
        as_trained: bool = False,
        reasoning: str | None = None,
    ) -> tuple[Ids, Ids]:
        """The prompt's ids are always those of `prompts`, even where a token would span the boundary."""
        text = self._context(chat, reply_prefix, reasoning)
        space = self._space
        if reply_prefix.strip() or (not space and as_trained and self.settings.leading_space and text[-1:] != " "):
            space = " "
        reply = space + self._encoder.as_text(reply) + (self.frame.closing if stop else "")
        prompt, whole = self._encoder.encode([text, text + reply])
        ids = whole[len(prompt) :] if whole[: len(prompt)] == prompt else self._encoder.encode([reply])[0]
        return prompt, [*ids, self.end_id] if stop else ids

    def opened_user_turn(self) -> Ids:
        """Up to where the user's first word would stand."""
        mark = "REQUEST-GOES-HERE"
        opening = self._generation_prompt([{"role": "user", "content": mark}]).partition(mark)[0]
        return self._encoder.encode([opening])[0]

    def open_answers_in_template(self) -> None:
        """From now on the generation prompt itself runs to where the answer begins."""
        self.tokenizer.chat_template += template.straight_to_answer(self.opening)
        self.opening = ""

    def decode(self, ids: Ids) -> str:
        # Special tokens stay: the marks around reasoning are among them.
        return self.tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)

    def reply_text(self, ids: Ids, stops: Sequence[str] = ()) -> str:
        return _until(self.decode(ids[:-1] if ids and ids[-1] in self.stop_ids else ids), stops)

    def parsed(self, reply: Reply, stops: Sequence[str] = (), whole_turn: bool = False) -> Reply:
        """With its answer as its text, and its reasoning apart. A `whole_turn` follows a generation prompt."""
        reasoning, whole = self.frame.split(reply.text, whole_turn and self.frame.prompt_opens_reasoning)
        answer = _until(whole, stops)
        return replace(reply, text=answer, reasoning=reasoning or None, cut=reply.cut and answer == whole)

    def tokens_that_may_end(self, stops: tuple[str, ...]) -> np.ndarray:
        """Tokens that hold a stop string's last character, or a part of some character."""
        if stops not in self._enders:
            endings = {stop[-1] for stop in stops} | {"\ufffd"}
            texts = self.tokenizer.batch_decode([[token] for token in range(len(self.tokenizer))])
            spaced = " " in endings  # some decoders drop a lone token's leading space
            self._enders[stops] = np.flatnonzero([spaced or not endings.isdisjoint(text) for text in texts])
        return self._enders[stops]

    def render(self, chat: list[Any], add_generation_prompt: bool, tools: Sequence[Any] = ()) -> str:
        try:
            return self.tokenizer.apply_chat_template(
                chat, tools=list(tools) or None, tokenize=False, add_generation_prompt=add_generation_prompt
            )
        except (TemplateError, TypeError) as error:
            raise TemplateRefuses(f"The model's chat template refuses the prompt: {error}.") from error

    def _set_template(self, eos_ids: Sequence[int], bare: bool) -> Frame:
        tokenizer, settings = self.tokenizer, self.settings
        _add_response_parser(tokenizer)
        own, arguments = template.own_template(tokenizer), settings.template_kwargs
        if "enable_thinking" in own and not bare:
            arguments = {"enable_thinking": False} | arguments
        tokenizer.chat_template = template.defaults(settings.system, arguments) + own
        frame = find_frame(self.render, tokenizer, eos_ids)
        if bare:
            end = leading_token(tokenizer, frame.closing) if frame.closing.strip() else frame.end
            return Frame(lead=frame.lead if frame.lead.isspace() else "", end=end)
        if frame.prompt_opens_reasoning and not settings.thinks:  # the template has no switch, so it gets one
            tokenizer.chat_template += template.straight_to_answer(frame.lead)
            return replace(frame, lead="")
        return frame

    def _set_stop_tokens(self, declared: list[int], lora: bool) -> None:
        end = self.frame.end
        self.eos_ids = list(dict.fromkeys(declared if end is None else [end, *declared]))
        if not self.eos_ids:
            raise InputError("The model's tokenizer has no end-of-sequence token, so its replies could never stop.")
        # A turn's end that the model does not list as an EOS may never have been trained, and LoRA cannot teach it.
        self.end_id = declared[0] if lora and declared and end not in declared else self.eos_ids[0]
        if self.tokenizer.pad_token is None:
            self.tokenizer.pad_token = self.tokenizer.convert_ids_to_tokens(self.end_id)
        # Our own sampling need not wait for the rest of the closing, unless the same token closes the reasoning.
        self.stop_ids = list(self.eos_ids)
        closer = leading_token(self.tokenizer, self.frame.closing)
        if closer is not None and not (self.frame.reasoning and self.decode([closer]) in self.frame.reasoning.closes):
            self.stop_ids.append(closer)

    def _context(self, chat: list[Message], reply_prefix: str = "", reasoning: str | None = None) -> str:
        opening = self.opening
        if self.thinks and self.frame.reasoning and (reasoning or not opening):
            marks = self.frame.reasoning
            opening = marks.opens + self._encoder.as_text(reasoning or "") + marks.closes
        prefix = reply_prefix.strip()
        return self._generation_prompt(chat) + opening + (self._space + prefix if prefix else "")

    def _generation_prompt(self, chat: list[Message], tools: Sequence[Any] = ()) -> str:
        turns, tools = self._encoder.turns_as_text(chat, self.settings.system), self._encoder.values_as_text(tools)
        try:
            return self.render(turns, True, tools)
        except TemplateRefuses:  # some templates insist that the user and the assistant take turns
            return self.render(alternating(turns), True, tools)


def alternating(chat: Sequence[Message]) -> list[Message]:
    """Joins messages in a row from one side, and drops a greeting that comes before the user's first message."""
    turns: list[Message] = []
    for turn in chat:
        previous = turns[-1] if turns else {"role": "system"}
        if turn["role"] == "assistant" and previous["role"] == "system":
            continue
        if turns and turn["role"] == previous["role"] != "tool":
            turns[-1] = turn | {"content": f"{previous['content']}\n\n{turn['content']}".strip()}
        else:
            turns.append(turn)
    return turns


def _until(text: str, stops: Sequence[str]) -> str:
    for stop in stops:
        text = text.partition(stop)[0]
    return text.strip()


def _add_response_parser(tokenizer: Any) -> None:
    """TRL knows a template by its exact text, so this comes before any edit. The parser is saved with the model."""
    if tokenizer.chat_template and not getattr(tokenizer, "response_template", None):
        from trl.chat_template_utils import add_response_schema

        with contextlib.suppress(ValueError):  # it has none for this template
            add_response_schema(tokenizer)
