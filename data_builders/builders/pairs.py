"""Builders of preference pairs, of judged replies and of prompts for rewards."""

from collections.abc import Iterator
from itertools import combinations
from typing import Annotated

from pydantic import Field

from data_builders.builders.records import Judged, Labelled, Pair, builder
from data_builders.builders.sft import Target, right_reply
from data_builders.plugins import needs
from data_builders.records import Question


@builder(trainer="dpo")
def idk_pairs(item: Labelled, *, target: Target = "own") -> Iterator[Pair]:
    """Say-I-Dont-Know: where it is known a correct reply beats the refusal; elsewhere the refusal beats a wrong one."""
    reply = right_reply(item, target)
    if item.known and reply:
        yield Pair(reply, item.refusal)
    elif not item.known and item.own_wrong:
        yield Pair(item.refusal, item.own_wrong)


@builder(trainer="reward")
def ranked_pairs(item: Labelled, *, own_only: bool = False) -> Iterator[Pair]:
    """A correct reply beats the refusal, and both beat a wrong one, whatever the label: what a reward model learns.

    Without a reference answer, the label says whether the model's own answer stands above the refusal or below it.
    `own_only` shows no right answer that the model did not give itself. An answer that is unfamiliar to the reward
    model then scores low, as Kang et al., 2024 want of a conservative one.
    """
    if item.question.answers or not item.question.answerable:
        ranked = [item.own_correct if own_only else right_reply(item, "own"), item.refusal, item.own_wrong]
    elif item.known:
        ranked = [right_reply(item, "own"), item.refusal]
    else:
        ranked = [item.refusal, item.own_wrong]
    for better, worse in combinations(filter(None, ranked), 2):
        if better != worse:
            yield Pair(better, worse)


@builder(trainer="reward", samples=False)
def given_pairs(item: Labelled) -> Iterator[Pair]:
    """The answer beats each of the data's own wrong answers."""
    yield from (Pair(item.answer or item.refusal, wrong) for wrong in item.question.wrong_answers)


@builder(trainer="dpo")
@needs(rewards=True, labels=False, min_samples=1)
def reward_pairs(
    item: Labelled,
    *,
    pairs: Annotated[int, Field(gt=0)] = 1,
    margin: Annotated[float, Field(ge=0)] = 0.0,
    without_wrong: bool = False,
) -> Iterator[Pair]:
    """Replies whose rewards differ by more than `margin`, the widest gaps first. The commonest stands for its ties."""
    by_reward: dict[float, str] = {}
    for reply in (*item.samples.replies, item.samples.greedy) if item.samples else ():
        if (
            reply.text
            and not reply.cut
            and reply.reward is not None
            and not (without_wrong and reply.verdict == "wrong")
        ):
            by_reward.setdefault(reply.reward, reply.text)
    gaps = [(high - low, high, low) for high, low in combinations(sorted(by_reward, reverse=True), 2)]
    differing = [(by_reward[high], by_reward[low]) for gap, high, low in sorted(gaps, reverse=True) if gap > margin]
    yield from [Pair(chosen, rejected) for chosen, rejected in differing if chosen != rejected][:pairs]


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
