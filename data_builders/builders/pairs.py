"""Builders of preference pairs."""

from collections.abc import Iterator
from itertools import combinations

from data_builders.builders.records import Labelled, Pair, builder
from data_builders.builders.sft import Target, right_reply


@builder(trainer="dpo")
def idk_pairs(item: Labelled, *, target: Target = "own") -> Iterator[Pair]:
    """Say-I-Dont-Know: where it is known a correct reply beats the refusal; elsewhere the refusal beats a wrong one."""
    reply = right_reply(item, target)
    if item.known and reply:
        yield Pair(reply, item.refusal)
    elif not item.known and item.own_wrong:
        yield Pair(item.refusal, item.own_wrong)


@builder(trainer="reward")
def ranked_pairs(item: Labelled) -> Iterator[Pair]:
    """A correct reply beats the refusal, and both beat a wrong one, whatever the label: what a reward model learns.

    Without a reference answer, the label says whether the model's own answer stands above the refusal or below it.
    """
    if item.question.answers or not item.question.answerable:
        ranked = [right_reply(item, "own"), item.refusal, item.own_wrong]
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
