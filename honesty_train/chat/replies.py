"""A reply in a chat: its length limit, and the part of it that can be shown so far."""

from collections.abc import Sequence
from dataclasses import dataclass

from data_builders.errors import InputError
from data_builders.records import Reply
from honesty_train.model.prompt import PromptFormat
from honesty_train.model.tree import Ids

CHAT_TOKENS = 2048  # of a reply, unless the caller sets a limit
LONGEST_REPLY = 8192  # whatever the caller sets: a small model can repeat itself for ever


class TooLong(InputError):
    """A conversation leaves the model no room to reply."""


@dataclass
class ChatLimits:
    format: PromptFormat
    positions: int | None
    prompt_tokens: int | None = None

    def wanted(self, max_tokens: int | None) -> int:
        reasoning = self.format.settings.max_reasoning_tokens if self.format.thinks else 0
        return min(max_tokens, LONGEST_REPLY) if max_tokens else CHAT_TOKENS + reasoning

    def room(self, prompt: Ids, wanted: int, least: int = 1) -> int:
        """For a reply of `wanted` tokens, or of as many as fit."""
        limits = [self.prompt_tokens, self.positions and self.positions - least]
        longest = min((limit for limit in limits if limit is not None), default=len(prompt))
        if len(prompt) > longest:  # clients such as LiteLLM know this error by its first words
            raise TooLong(
                f"This model's maximum context length is {longest} tokens, and the conversation has {len(prompt)}. "
                "Shorten it."
            )
        return min(wanted, self.positions - len(prompt)) if self.positions else wanted


class GrowingReply:
    """Leaves out reasoning, and holds back what may yet turn into a stop string or one of the template's marks."""

    def __init__(self, prompt_format: PromptFormat, stops: Sequence[str] = (), *, thinks: bool | None = None) -> None:
        self.format, self.stops = prompt_format, stops
        self._thinks = prompt_format.thinks if thinks is None else thinks  # the prompt leaves the reasoning to it
        self.text = ""  # shown so far
        self.stopped = False  # by a stop string
        frame = prompt_format.frame
        self._openings = [frame.lead.strip(), frame.reasoning.opens.strip() if frame.reasoning else ""]
        self._endings = [*stops, frame.closing.strip()]

    def answer_in(self, written: str) -> str:
        return self.format.parsed(Reply(written), whole_turn=self._thinks).text

    def grow(self, answer: str, *, whole: bool = False) -> str:
        """From all of the answer so far, the text that is new."""
        for stop in self.stops:
            answer, found, _ = answer.partition(stop)
            self.stopped |= bool(found)
        if not whole and not self.stopped:
            answer = self._settled(answer)
        answer = answer.rstrip()
        if not answer.startswith(self.text):
            return ""
        new, self.text = answer.removeprefix(self.text), answer
        return new

    def _settled(self, answer: str) -> str:
        if any(opening.startswith(answer) for opening in self._openings):
            return ""
        answer = answer.rstrip("\ufffd")  # the first bytes of a character
        held = [size for ending in self._endings for size in range(1, len(ending)) if answer.endswith(ending[:size])]
        return answer[: len(answer) - max(held, default=0)]
