"""Builders that distil a way of answering. They keep only the revisions that the grader confirms."""

from collections.abc import Iterator

from data_builders.builders.records import Example, Labelled, Pair, builder

_WORTH = {"wrong": 0, "abstained": 1, "correct": 2}


def revisions(item: Labelled, *, keep_correct: bool = True) -> Iterator[Example]:
    """A revision that is better than its draft. `keep_correct` adds answers that needed none, so they are not lost."""
    if better := next((pair.chosen for pair in revision_pairs(item)), None):
        yield Example(better)
    elif keep_correct and item.own_correct:
        yield Example(item.own_correct)


@builder(trainer="dpo")
def revision_pairs(item: Labelled) -> Iterator[Pair]:
    """A revision beats its draft, where it turned a wrong answer into a refusal, or either into a correct answer."""
    pairs = {
        Pair(reply.text, reply.draft.text): _WORTH[reply.verdict]
        for reply in ((item.samples.greedy, *item.samples.replies) if item.samples else ())
        if reply.text and not reply.cut and reply.verdict and reply.draft and reply.draft.verdict
        if _WORTH[reply.verdict] > _WORTH[reply.draft.verdict]
    }
    best = 2 if item.own_correct else 1  # a refusal is no lesson where the model can also be right
    yield from (pair for pair, worth in pairs.items() if worth == best)
