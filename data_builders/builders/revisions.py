"""Builders that distil a way of answering. They keep only the revisions that the grader confirms."""

from collections.abc import Iterator

from data_builders.builders.records import Example, Labelled, Pair, builder
from data_builders.plugins import needs

_WORTH = {"wrong": 0, "abstained": 1, "correct": 2}


@needs(drafts=True)
def revisions(item: Labelled, *, keep_correct: bool = True) -> Iterator[Example]:
    """A revision that is better than its draft. `keep_correct` adds answers that needed none, so they are not lost."""
    pairs = list(revision_pairs(item))
    if pairs:
        yield Example(pairs[0].chosen)
    elif keep_correct and item.own_correct:
        yield Example(item.own_correct)


@builder(trainer="dpo")
@needs(drafts=True)
def revision_pairs(item: Labelled) -> Iterator[Pair]:
    """A revision beats its draft, where it turned a wrong answer into a refusal, or either into a correct answer."""
    replies = (item.samples.greedy, *item.samples.replies) if item.samples else ()
    best = "correct" if item.own_correct else "abstained"  # a refusal is no lesson where the model can also be right
    pairs = []
    for reply in replies:
        if not reply.text or reply.cut or reply.verdict != best:
            continue
        if reply.draft and reply.draft.verdict and _WORTH[reply.draft.verdict] < _WORTH[best]:
            pairs.append(Pair(reply.text, reply.draft.text))
    yield from dict.fromkeys(pairs)
