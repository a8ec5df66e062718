"""Builders for trainers that need no pairs."""

from collections.abc import Iterator

from data_builders.builders.records import Judged, Labelled, builder
from data_builders.builders.sft import right_reply
from data_builders.records import Question


@builder(trainer="grpo", samples=False)
def prompts(item: Labelled) -> Iterator[Question]:
    """The question alone: GRPO draws its own replies."""
    yield item.question


@builder(trainer="kto")
def judged_replies(item: Labelled) -> Iterator[Judged]:
    """Known: a correct reply is desirable and the refusal is not. Unknown: the refusal is, and a wrong reply is not."""
    if item.known and (reply := right_reply(item, "own")):
        yield Judged(reply, desirable=True)
    yield Judged(item.refusal, desirable=not item.known)
    if not item.known and (wrong := item.own_wrong):
        yield Judged(wrong, desirable=False)
