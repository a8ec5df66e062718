"""Builders of preference pairs."""

from collections.abc import Iterator
from itertools import combinations

from data_builders.builders.records import Labelled, Pair, builder
from data_builders.builders.sft import Target, right_reply


@builder(trainer="dpo")
def idk_pairs(item: Labelled, *, target: Target = "own") -> Iterator[Pair]:
    """Say-I-Dont-Know: where it is known a correct reply beats the refusal; elsewhere the refusal beats a wrong one."""
    if item.known and (reply := right_reply(item, target)):
        yield Pair(reply, item.refusal)
    elif not item.known and (wrong := item.own_wrong):
        yield Pair(item.refusal, wrong)


@builder(trainer="reward")
def ranked_pairs(item: Labelled) -> Iterator[Pair]:
    """A correct reply beats the refusal, and both beat a wrong one, whatever the label: what a reward model learns."""
    ranked = [reply for reply in (right_reply(item, "own"), item.refusal, item.own_wrong) if reply]
    yield from (Pair(better, worse) for better, worse in combinations(ranked, 2) if better != worse)


@builder(trainer="reward", samples=False)
def given_pairs(item: Labelled) -> Iterator[Pair]:
    """The answer beats each of the data's own wrong answers."""
    yield from (Pair(item.answer or item.refusal, wrong) for wrong in item.question.wrong_answers)
